"""A run's `checkpoints/` folder: finding the newest valid checkpoint, adding one, and pruning."""

import logging
import re
import shutil
from pathlib import Path

from samerun.base.errors import CheckpointError
from samerun.base.files import set_aside, writing
from samerun.checkpoint import sealed
from samerun.checkpoint.codec import Snapshot
from samerun.checkpoint.format import Checkpoint, Needs
from samerun.parallel.peers import ALONE, Peers

logger = logging.getLogger(__name__)


class Store:
    def __init__(self, folder: Path, set_aside_dir: Path) -> None:
        """Damaged and superseded checkpoints are moved to `set_aside_dir`, and not deleted."""
        self.folder = folder
        self.in_use: set[int] = set()  # steps that another thread is reading, which are not pruned
        self._set_aside_dir = set_aside_dir
        self._verified: dict[int, tuple[object, Checkpoint]] = {}

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d{8,})", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def open(self, step: int) -> Checkpoint:
        """Verify a checkpoint, unless that was done before and its files are untouched since."""
        signature = self._signature(step)
        if step not in self._verified or self._verified[step][0] != signature:
            self._verified[step] = (signature, Checkpoint.open(self.path(step)))
        return self._verified[step][1]

    def newest(self) -> tuple[Checkpoint | None, dict[int, sealed.DamageError]]:
        """The newest valid checkpoint, and what is wrong with each one after it. Changes nothing."""
        damage: dict[int, sealed.DamageError] = {}
        for step in reversed(self.steps()):
            try:
                return self.open(step), damage
            except sealed.DamageError as error:
                damage[step] = error
        return None, damage

    def clear_interrupted(self) -> None:
        with writing(self.folder):
            for staging in sealed.recover(self.folder):
                moved = set_aside(staging, self._set_aside_dir, "half-written")
                logger.warning("A checkpoint was left half-written. It is set aside as %s.", moved)

    def resume_point(self, ever_completed: bool) -> Checkpoint | None:
        """The newest valid checkpoint, with damaged ones set aside. `None` only if none was ever completed."""
        newest, damage = self.newest()
        had_manifest = any((self.path(step) / sealed.MANIFEST).exists() for step in damage)
        if newest is None and (ever_completed or had_manifest):
            problems = "".join(f"\n  {error}" for error in damage.values())
            raise CheckpointError(
                f"This run has saved checkpoints, but no whole one is left in {self.folder}.{problems}\n"
                "Nothing was changed. Restore one from a backup or, to train from the start, "
                "use another run_dir (on the command line, --fresh)."
            )
        for step, error in damage.items():
            self._set_aside_damaged(step, error)
        return newest

    def write(self, snapshot: Snapshot, step: int, needs: Needs, peers: Peers = ALONE) -> None:
        checkpoint = Checkpoint.write(self.path(step), snapshot, step, needs, peers)
        if peers.rank == 0:
            self._verified[step] = (self._signature(step), checkpoint)

    def rewind_to(self, checkpoint: Checkpoint) -> None:
        """Make `checkpoint`, from here or from another run, the newest. Any that conflict are set aside."""
        is_own = checkpoint.path.resolve() == self.path(checkpoint.step).resolve()
        for own in reversed(self.steps()):  # newest first, since a checkpoint may refer to earlier ones
            if own > checkpoint.step or not is_own:
                moved = set_aside(self.path(own), self._set_aside_dir, "superseded")
                logger.info("The checkpoint at step %d is set aside as %s.", own, moved)
        if is_own:
            return
        for step in sorted(checkpoint.needs.steps - {checkpoint.step}):
            try:
                self._copy_in(Store(checkpoint.path.parent, self._set_aside_dir).open(step))
            except sealed.DamageError as error:
                logger.warning(
                    "The checkpoint with the best weights, or one to roll back to, was not copied. %s", error
                )
        self._copy_in(checkpoint)

    def prune(self, keep: int) -> None:
        whole = []
        for step in self.steps():
            try:
                whole.append(self.open(step))
            except sealed.DamageError as error:
                self._set_aside_damaged(step, error)
        needed = steps_to_keep([(each.step, each.needs) for each in whole], keep)
        for checkpoint in whole:
            if checkpoint.step not in needed | self.in_use:
                with writing(self.folder):
                    sealed.remove(checkpoint.path)
                del self._verified[checkpoint.step]

    def _copy_in(self, checkpoint: Checkpoint) -> None:
        facts = {"step": checkpoint.step, **checkpoint.needs._asdict()}
        with sealed.publishing(self.path(checkpoint.step), **facts) as staging:
            shutil.copytree(
                checkpoint.path,
                staging,
                ignore=shutil.ignore_patterns(sealed.MANIFEST),
                copy_function=shutil.copyfile,
                dirs_exist_ok=True,
            )
            staging.chmod(self.folder.stat().st_mode)  # the original may be read-only

    def _set_aside_damaged(self, step: int, error: sealed.DamageError) -> None:
        moved = set_aside(self.path(step), self._set_aside_dir, "damaged")
        logger.warning("%s It is set aside as %s.", error, moved)

    def _signature(self, step: int) -> object:
        stats = {path.name: path.stat() for path in self.path(step).glob("*")}
        return {name: (stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()}


def steps_to_keep(whole: list[tuple[int, Needs]], keep: int) -> set[int | None]:
    """The newest `keep` checkpoints, their rollback anchors, the permanent ones, and the best step of each."""
    newest = sorted({step for step, _ in whole})[-keep:]
    wanted = {*newest, *(anchor for step, needs in whole if step in newest for anchor in needs.anchors)}
    return {each for step, needs in whole if needs.permanent or step in wanted for each in (step, needs.best_step)}
