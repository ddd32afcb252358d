"""Expanding the paths that a user gives into files, and creating output folders."""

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


def files_in(folder: Path, ancestors: frozenset[Path] = frozenset()) -> list[Path]:
    """Recursive and follows links. Skips hidden and temporary files, and run folders."""
    is_a_run = bool(ancestors) and any((folder / name).exists() for name in ("run.json", "folds.json"))
    if folder.resolve() in ancestors or is_a_run:  # links may form a cycle
        return []
    try:
        entries = sorted(path for path in folder.iterdir() if not path.name.startswith((".", "~", "__MACOSX")))
    except OSError as error:
        raise DataError(f"Cannot read {folder}: {error.strerror}. Name a folder that you can read.") from None
    ancestors |= {folder.resolve()}
    return [file for entry in entries for file in (files_in(entry, ancestors) if entry.is_dir() else [entry])]


def missing(path: Path) -> DataError:
    match = closest(path.name, (other.name for other in path.parent.glob("*")))
    offer = f"Did you mean {path.with_name(match)}?" if match else "Check the path."
    return DataError(f"There is no file {path}. {offer}")


def output_names(names: Sequence[Path], suffix: str) -> list[Path]:
    """Replaces each name's suffix with `suffix`, or appends it where two names would otherwise collide."""
    counts = Counter(name.with_suffix(suffix) for name in names)
    is_free = [counts[name.with_suffix(suffix)] == 1 or name.suffix == suffix for name in names]
    return [
        name.with_suffix(suffix if free else name.suffix + suffix) for name, free in zip(names, is_free, strict=True)
    ]


def require_unused(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(f"--out {out} is in use, and nothing in it is overwritten. Name a new or empty folder.")


@contextmanager
def new_folder(out: Path) -> Iterator[Path]:
    """Yields a staging folder to fill, which then becomes `out` atomically."""
    require_unused(out)
    with writing(out):
        (out := out.resolve()).parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".") as scratch:
            (staging := Path(scratch, "draft")).mkdir()
            yield staging
            staging.rename(out)
