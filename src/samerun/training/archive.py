"""A run's checkpoints and exported weights: which to resume from, and keeping the exports in step."""

import hashlib
import logging
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from samerun.base.errors import CheckpointError, listing
from samerun.base.files import set_aside, sync, unused_path, writing
from samerun.checkpoint import sealed
from samerun.checkpoint.background import Background
from samerun.checkpoint.codec import Snapshot
from samerun.checkpoint.format import STATE, Checkpoint, Needs
from samerun.checkpoint.pieces import Piece
from samerun.checkpoint.store import Store
from samerun.parallel.peers import Peers
from samerun.tracking.folder import RunFolder

logger = logging.getLogger(__name__)

Exporter = Callable[[Checkpoint, Path], None]


class Archive:
    """Every rank calls `save`, whose thread has `peers` to itself. All the rest is for rank 0."""

    def __init__(self, folder: RunFolder, keep: int, export: Exporter, peers: Peers) -> None:
        self.on_change: Callable[[], None] = lambda: None  # called when checkpoints and exports are in order
        self._peers = peers
        self.folder = folder
        self.store = store_of(folder)
        self.background = Background()
        self.keep = keep
        self.spare: dict[str, Piece] = {}  # the memory of the last snapshot, for the next
        self._export = export

    def newest(self) -> Checkpoint | None:
        self.store.clear_interrupted()
        return self.store.resume_point(ever_completed="checkpoint" in self.folder.read_record())

    def has_followed(self, path: Path, settings: Mapping[str, Any]) -> bool:
        """Whether this run already went on from `path`, so that the same command must not go back again."""
        origin = self.folder.read_record().get("resumed_from", {})
        if {**origin, **_origin(path, settings)} != origin:
            return False
        is_checkpoint = (path / sealed.MANIFEST).exists()
        return not is_checkpoint or sealed.read_manifest(path)["checksum"] == origin["checksum"]

    def go_back_to(self, checkpoint: Checkpoint, asked_as: Path, settings: Mapping[str, Any]) -> None:
        """Make `checkpoint` this run's newest, with the history that led to it. Nothing is deleted."""
        folder, home = self.folder, RunFolder(checkpoint.path.resolve().parent.parent)
        self.store.clear_interrupted()
        with writing(folder.path):
            if folder.history.exists():
                folder.shelf.mkdir(exist_ok=True)
                shutil.copyfile(folder.history, unused_path(folder.shelf / f"superseded-{folder.history.name}"))
            # W&B cannot forget what came later, so the run goes on there under a new id.
            for later in (folder.best, folder.final, folder.path / "wandb"):
                if later.exists():
                    set_aside(later, folder.shelf, "superseded")
            if home.path != folder.path.resolve():
                shutil.rmtree(folder.tensorboard, ignore_errors=True)  # it is rebuilt from the history
                folder.history.unlink(missing_ok=True)
                if home.samples.is_dir():
                    shutil.copytree(home.samples, folder.samples, dirs_exist_ok=True)
                if home.history.exists():
                    shutil.copyfile(home.history, folder.history)
        self.store.rewind_to(checkpoint)
        origin = {**_origin(asked_as, settings), "checksum": checkpoint.checksum}
        folder.record(resumed_from=origin, checkpoint=checkpoint.step)

    def roll_back_to(self, step: int) -> None:
        """Only the checkpoints after it are moved. Opening the run again cuts the rest back to match."""
        self.store.rewind_to(self.store.open(step))
        self.folder.record(checkpoint=step)

    def save(
        self,
        take_snapshot: Callable[[dict[str, Piece]], Snapshot],
        step: int,
        needs: Needs,
        *,
        final: bool,
        on_saved: Callable[[], None],
    ) -> None:
        """Take a snapshot now. In the background: write it, export from it, and only then prune."""
        self.background.wait()  # first, so that there is never more than one snapshot in memory
        held, peers = [take_snapshot(self.spare)], self._peers
        self.spare.clear()
        self.spare.update({} if final else held[0].pieces)

        def sync_history() -> None:
            with writing(self.folder.history):
                sync(self.folder.history)  # the lines that the checkpoint counts on

        def follow_up() -> None:
            on_saved()
            for export, is_due in ((self.folder.best, needs.best_step == step), (self.folder.final, final)):
                if is_due:
                    self._publish(export, step)
            self.prune()
            self.on_change()

        def write() -> None:
            peers.from_first("the history", sync_history)
            self.store.write(held.pop(), step, needs, peers)
            peers.from_first("the exports", follow_up)

        self.background.start(write)

    def repair(self, best_step: int | None, final_step: int | None) -> bool:
        """Finish what a kill left undone. `False` if the best weights are lost."""
        with writing(self.folder.path):
            for staging in sealed.recover(self.folder.path):
                shutil.rmtree(staging)
        if final_step is not None:
            self._rebuild(self.folder.final, final_step)
        try:
            self._rebuild(self.folder.best, best_step)
        except sealed.DamageError as error:
            logger.warning("The best weights cannot be rebuilt, so the next evaluation counts as best. %s", error)
            return False
        if final_step is not None:
            self.prune()
        return True

    def prune(self) -> None:
        self.store.prune(self.keep)

    def _rebuild(self, export: Path, step: int | None) -> None:
        if export.exists():
            try:
                exported = sealed.verify(export)["step"]
            except sealed.DamageError as error:
                logger.warning("%s It is set aside as %s.", error, set_aside(export, self.folder.shelf, "damaged"))
            else:
                if exported == step:
                    return
                if step is None or exported > step:  # an earlier one was about to be overwritten anyway
                    set_aside(export, self.folder.shelf, "superseded")
        if step is not None:
            self._publish(export, step)
            logger.info("Wrote %s again from the checkpoint at step %d.", export, step)

    def _publish(self, export: Path, step: int) -> None:
        checkpoint = self.store.open(step)
        with sealed.publishing(export, step=step) as staging:
            self._export(checkpoint, staging)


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


def _origin(path: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    return {"path": str(path.resolve()), "settings": hashlib.sha256(repr(settings).encode()).hexdigest()}
