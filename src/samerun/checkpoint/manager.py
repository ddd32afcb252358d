"""When a run is saved, which checkpoint it resumes from, and keeping best/ and model/ in step with them."""

import hashlib
import logging
import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from samerun.base.durations import Cadence, Duration, interval
from samerun.base.errors import require_choice, require_count
from samerun.base.files import set_aside, sync, unused_path, writing
from samerun.checkpoint import sealed
from samerun.checkpoint.background import Background
from samerun.checkpoint.finding import store_of
from samerun.checkpoint.format import Checkpoint, Needs
from samerun.checkpoint.pieces import Piece
from samerun.checkpoint.state import CheckpointState
from samerun.tracking.folder import RunFolder
from samerun.tracking.history import History

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Checkpoints:
    """When to save and what to keep. `best` names a metric, and `mode` says which way is better.

    `mirror` is an fsspec URL, to which the run is copied as it goes, and from which it can resume.
    """

    every: str | int = "10 minutes"
    keep: int = 3
    keep_every: str | int | None = None
    best: str | None = None
    mode: Literal["min", "max"] | None = None
    mirror: str | os.PathLike[str] | None = None
    interval: Duration | None = field(init=False, repr=False)
    keep_interval: Duration | None = field(init=False, repr=False)

    def __post_init__(self) -> None:
        require_count("keep", self.keep or 0)
        require_choice("mode", self.mode, (None, "min", "max"))
        object.__setattr__(self, "interval", interval(self.every, "checkpoints' every", clock=True))
        object.__setattr__(self, "keep_interval", interval(self.keep_every, "checkpoints' keep_every"))


class CheckpointManager:
    """Every rank asks `is_due` and calls `save`. Only rank 0 calls the methods that read or move files."""

    def __init__(self, folder: RunFolder, options: Checkpoints, state: CheckpointState) -> None:
        self.folder = folder
        self.options = options
        self.store = store_of(folder)
        self.background = Background()
        self.on_change: Callable[[], None] = lambda: None  # called when checkpoints and exports are up to date
        self.spare: dict[str, Piece] = {}  # the last snapshot's memory, which the next one reuses
        self._state = state

    def start_from(self, saved_at: int | None, epoch_length: int | None, total_steps: int | None) -> None:
        """Start the intervals, once the run's length is known. `saved_at` is the step that it has resumed from."""
        self.saved_at = saved_at
        self._permanent_at: int | None = None
        self._saving = Cadence(self.options.interval, epoch_length, total_steps)
        self._keeping = Cadence(self.options.keep_interval, epoch_length, total_steps)

    def is_due_on_this_rank(self) -> bool:
        """By the clock, or because a write has failed, which saving reports. Other ranks may not see either yet."""
        return self._saving.has_run_out() or self.background.has_failed

    def is_due(self, step: int, ended_epoch: int | None, needed: Sequence[int | None]) -> bool:
        """By the step count, on which all ranks agree. The `needed` steps must have a checkpoint."""
        if step > 0 and self._keeping.is_due(step, ended_epoch):
            self._permanent_at = step
        is_needed = step != self.saved_at and (step == self._permanent_at or step in needed)
        return is_needed or (step > 0 and self._saving.is_due(step, ended_epoch))

    def save(
        self, step: int, best_step: int | None, pinned: Sequence[int], *, final: bool, on_saved: Callable[[], None]
    ) -> None:
        """Take a snapshot now. In the background: write it, export from it, and only then prune."""
        self.background.wait()  # first, so that there is never more than one snapshot in memory
        held, peers = [self._state.snapshot(self.spare)], self._state.layout.world.background_peers
        needs = Needs(best_step, step == self._permanent_at, pinned)
        self.spare.clear()
        self.spare.update({} if final else held[0].pieces)

        def sync_history() -> None:
            with writing(self.folder.history), suppress(FileNotFoundError):  # a deleted one is written again soon
                sync(self.folder.history)  # the checkpoint counts on these lines

        def follow_up() -> None:
            on_saved()
            for export, is_due in ((self.folder.best, best_step == step), (self.folder.final, final)):
                if is_due:
                    self._publish(export, step)
            self.prune()
            self.on_change()

        def write() -> None:
            peers.from_first("the history", sync_history)
            self.store.write(held.pop(), step, needs, peers)
            peers.from_first("the exports", follow_up)

        self.background.start(write)
        self.saved_at = step
        self._saving.restart_clock()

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
            # W&B cannot delete the later steps, so the run goes on there under a new id.
            for later in (folder.best, folder.final, folder.path / "wandb"):
                if later.exists():
                    set_aside(later, folder.shelf, "superseded")
            if home.path != folder.path.resolve():
                shutil.rmtree(folder.tensorboard, ignore_errors=True)  # it is rebuilt from the history
                folder.history.unlink(missing_ok=True)
                if home.samples.is_dir():
                    shutil.copytree(home.samples, folder.samples, dirs_exist_ok=True)
                if home.history.exists():  # without the other run's later lines, which this one need not repeat
                    shutil.copyfile(home.history, folder.history)
                    History(folder.history, checkpoint.section("standing")["history_lines"], checkpoint.step).close()
        self.store.rewind_to(checkpoint)
        origin = {**_origin(asked_as, settings), "checksum": checkpoint.checksum}
        folder.record(resumed_from=origin, checkpoint=checkpoint.step)

    def roll_back_to(self, step: int) -> None:
        """Set the later checkpoints aside. The logs and exports follow when the run is opened again."""
        self.store.rewind_to(self.store.open(step))
        self.folder.record(checkpoint=step, rolled_back_to=step)

    def repair(self, best_step: int | None, final_step: int | None) -> bool:
        """Write again the exports that a kill left missing or stale. Returns `False` if the best weights are lost."""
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
        self.store.prune(self.options.keep)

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
            self._state.export(checkpoint, staging)


def _origin(path: Path, settings: Mapping[str, Any]) -> dict[str, str]:
    return {"path": str(path.resolve()), "settings": hashlib.sha256(repr(settings).encode()).hexdigest()}
