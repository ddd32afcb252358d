"""From the paths that a user gives to files."""

import glob
import re
from pathlib import Path

from samerun.base.errors import DataError


def matches_of(given: Path) -> list[Path]:
    """`given` itself, unless it is a glob."""
    if given.exists() or not re.search(r"[*?[]", str(given)):
        return [given]
    if matches := sorted(map(Path, glob.glob(str(given), recursive=True))):  # noqa: PTH207
        return matches
    raise DataError(f"No file matches {given}. Check the pattern.")


def files_in(folder: Path) -> list[Path]:
    """At any depth, through links too, without what editors and systems leave lying around."""
    found = map(Path, glob.glob("**", root_dir=folder, recursive=True))  # noqa: PTH207
    own = (path for path in found if not any(part.startswith(("~", "__MACOSX")) for part in path.parts))
    return sorted(folder / path for path in own if (folder / path).is_file())
