"""From the paths that a user gives to files, and to a folder of results."""

import glob
import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from samerun.base.errors import ConfigError, DataError, closest
from samerun.base.files import writing


def matches_of(given: Path) -> list[Path]:
    """`given` itself, unless it is a glob."""
    if given.exists() or not re.search(r"[*?[]", str(given)):
        return [given]
    if matches := sorted(map(Path, glob.glob(str(given), recursive=True))):  # noqa: PTH207
        return matches
    raise DataError(f"No file matches {given}. Check the pattern.")


def files_in(folder: Path, above: frozenset[Path] = frozenset()) -> list[Path]:
    """At any depth, through links too, without what editors and systems leave lying around."""
    is_a_run = bool(above) and any((folder / name).exists() for name in ("run.json", "folds.json"))
    if folder.resolve() in above or is_a_run:  # a link may lead in a circle, and a run's samples are no data
        return []
    try:
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "~", "__MACOSX")))
    except OSError as error:
        raise DataError(f"Cannot read {folder}: {error.strerror}. Name a folder that you can read.") from None
    above |= {folder.resolve()}
    return [file for entry in entries for file in (files_in(entry, above) if entry.is_dir() else [entry])]


def missing(path: Path) -> DataError:
    match = closest(path.name, (other.name for other in path.parent.glob("*")))
    offer = f"Did you mean {path.with_name(match)}?" if match else "Check the path."
    return DataError(f"There is no file {path}. {offer}")


def output_names(names: Sequence[Path], suffix: str) -> list[Path]:
    """Each with `suffix` for its own, or after its own where two would otherwise be the same."""
    counts = Counter(name.with_suffix(suffix) for name in names)
    is_free = [counts[name.with_suffix(suffix)] == 1 or name.suffix == suffix for name in names]
    return [
        name.with_suffix(suffix if free else name.suffix + suffix) for name, free in zip(names, is_free, strict=True)
    ]


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yields a scratch folder to fill. All of it then appears as `out`, or none."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(f"--out {out} is in use, and nothing in it is overwritten. Name a new or empty folder.")
    with writing(out):
        (out := out.resolve()).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as scratch:
            (draft := Path(scratch, "draft")).mkdir()
            yield draft
            draft.rename(out)
