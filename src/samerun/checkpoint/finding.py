"""From a path that the user gives to a checkpoint, or to a folder of weights."""

from pathlib import Path

from samerun.base.errors import CheckpointError, listing
from samerun.checkpoint.format import STATE, Checkpoint
from samerun.checkpoint.store import Store
from samerun.tracking.folder import RunFolder


def store_of(folder: RunFolder) -> Store:
    return Store(folder.checkpoints, folder.shelf)


def open_checkpoint(path: Path) -> Checkpoint:
    """The checkpoint at `path`, or the newest whole one of the run there."""
    folder = RunFolder(path)
    if folder.holds_run and (newest := store_of(folder).newest()[0]):
        return newest
    if not (path / STATE).exists():
        nearby = listing(sorted(other.name for other in path.parent.glob("step-*")))
        hint = f"Beside it are {nearby}." if nearby else "Name a folder such as RUN/checkpoints/step-00000100."
        raise CheckpointError(f"There is no checkpoint at {path}. {hint}")
    return Checkpoint.open(path)


def find_weights(folder: RunFolder, which: str | None = None) -> Path:
    """`which` is "best", "final" or a step. Without it: the best, else the final, else the newest."""
    store = store_of(folder)
    available = {name: path for name, path in (("best", folder.best), ("final", folder.final)) if path.is_dir()}
    available |= {str(step): store.path(step) for step in reversed(store.steps())}
    if not available:
        raise CheckpointError(f"{folder.path} has no weights yet. Let it train until its first checkpoint.")
    if which is None:
        return next(iter(available.values()))
    name = which.removeprefix("step-").lstrip("0") or "0"
    if name not in available:
        raise CheckpointError(f"{folder.path} has no weights {which!r}. It has: {listing(available, most=30)}.")
    return available[name]


def locate_weights(path: Path) -> Path:
    """`path` itself, unless it is a run."""
    folder = RunFolder(path)
    return find_weights(folder) if folder.holds_run else path
