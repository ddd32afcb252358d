"""What a run leaves behind as it goes: progress, history, checkpoints and its status."""

import logging
from collections.abc import Mapping
from typing import Any

from samerun.base.durations import Cadence
from samerun.base.errors import NonFiniteError
from samerun.data.batches import GlobalBatch
from samerun.engine.state import Status
from samerun.tracking.history import Line
from samerun.tracking.journal import Journal
from samerun.tracking.progress import Progress
from samerun.tracking.provenance import this_start
from samerun.training.archive import Archive
from samerun.training.contents import Contents
from samerun.training.setup import Job
from samerun.training.update import Update

logger = logging.getLogger(__name__)


class Recorder:
    """With no archive, nothing is written."""

    def __init__(self, job: Job, contents: Contents, archive: Archive | None, saved_at: int | None) -> None:
        state, standing, options = contents.engine.state, contents.standing, job.setup.checkpoints
        self.progress = Progress(state.iteration, standing.total_steps, enabled=job.setup.executor.runtime.progress)
        self._state = state
        self._standing = standing
        self._best = job.best
        self._contents = contents
        self._archive = archive
        self._journal: Journal | None = None
        self._saving = Cadence(options.interval, state.epoch_length, standing.total_steps)
        self._keeping = Cadence(options.keep_interval, state.epoch_length, standing.total_steps)
        self._saved_at = saved_at
        self._permanent_at: int | None = None
        self._last_words: Line | None = None

    def open(self, has_work: bool) -> None:
        """Cut the folder's history back to where the run stands, and repair its exports."""
        if self._archive is None:
            return
        standing, folder = self._standing, self._archive.folder
        self._journal = Journal(folder, standing.history_lines)
        if not self._archive.repair(standing.best_step, None if has_work else self._saved_at):
            standing.best_step = standing.best_value = None
        if has_work:
            start = {**this_start(), "step": self._state.iteration, "layout": standing.conditions}
            starts = [*folder.read_record().get("starts", []), start]
            latest = {name: start[name] for name in ("versions", "git_commit")}
            self.record("running", total_steps=standing.total_steps, **latest, starts=starts)

    def log(self, line: Line) -> None:
        if self._journal is not None:
            self._journal.write(line)
            self._standing.history_lines = self._journal.length

    def log_update(self, line: Line, samples: int) -> None:
        self.log(line)
        self.progress.advance(line, samples)

    def show_evaluation(self, results: Mapping[str, Any]) -> None:
        state = self._state
        values = "  ".join(f"{name} {value:.4g}" for name, value in results.items() if isinstance(value, int | float))
        mark = "  (best)" if self._standing.best_step == state.iteration else ""
        logger.info("step %d  epoch %d  %s%s", state.iteration, state.epoch, values, mark)

    def is_save_due(self, epoch_ended: bool) -> bool:
        if self._archive is None:
            return False
        self._archive.background.check()
        step, epoch = self._state.iteration, self._state.epoch if epoch_ended else None
        if step > 0 and self._keeping.is_due(step, epoch):
            self._permanent_at = step
        return step in (self._permanent_at, self._standing.best_step) or (step > 0 and self._saving.is_due(step, epoch))

    def save(self) -> None:
        if self._archive is None or self._journal is None:
            return
        step, standing = self._state.iteration, self._standing
        self._journal.flush()
        permanent = step == self._permanent_at
        self._archive.save(
            self._contents.gather(),
            step,
            standing.best_step,
            permanent=permanent,
            final=standing.finished,
            facts=self._facts(),
        )
        self._saved_at = step
        self._saving.restart_clock()

    def save_and_wait(self) -> None:
        """Before leaving. A checkpoint of this very step will do, unless the run has ended since."""
        if self._saved_at != self._state.iteration or self._standing.finished or self._standing.terminated:
            self.save()
        if self._archive is not None:
            self._archive.background.wait()

    def report_non_finite(self, update: Update, batch: GlobalBatch, line: Line) -> NonFiniteError:
        self._last_words, step = line, self._state.iteration
        saved = "" if self._archive is None else f"The run is saved as it was at step {step - 1}. "
        return update.error(
            step,
            batch,
            f"{saved}Look at those samples for NaN or extreme values, or lower the learning rate or set "
            "max_grad_norm, and start it again with accept_changes=[...] (--accept-changes).",
        )

    def close(self, status: Status, error: BaseException | None = None) -> None:
        self._state.status = status
        if self._archive is None or self._journal is None:
            return
        if self._last_words is not None:  # after the checkpoint, which does not count it
            self._journal.write(self._last_words)
        self._journal.flush()
        self.record(status, error=None if error is None else f"{type(error).__name__}: {error}")

    def record(self, status: Status, **facts: Any) -> None:
        if self._archive is not None:
            self._archive.folder.record(**{"error": None, **self._facts(), **facts}, status=status)

    def _facts(self) -> dict[str, Any]:
        standing = self._standing
        has_best = self._best is not None and standing.best_step is not None
        best = {"of": str(self._best), "step": standing.best_step, "value": standing.best_value} if has_best else None
        return {"step": self._state.iteration, "best": best}
