"""What a run leaves behind as it goes: progress, history, checkpoints and its status."""

import logging
import re
from collections.abc import Mapping
from typing import Any

from samerun.base.durations import Cadence
from samerun.base.errors import NonFiniteError, SamerunError, listing
from samerun.checkpoint.format import Needs
from samerun.engine.state import Status
from samerun.parallel.peers import on_every_rank
from samerun.tracking.board import TensorBoard
from samerun.tracking.history import Line
from samerun.tracking.journal import Journal
from samerun.tracking.progress import ProgressDisplay
from samerun.tracking.provenance import this_start
from samerun.tracking.report.page import write_report
from samerun.tracking.timing import summarise_time
from samerun.tracking.tracker import Tracker
from samerun.training.archive import Archive
from samerun.training.contents import Contents
from samerun.training.handler import Handler
from samerun.training.modes import non_finite_parameters
from samerun.training.setup import Job
from samerun.training.state import Standing
from samerun.training.update import Update

logger = logging.getLogger(__name__)

_MOST_SHOWN = 8


class Recorder:
    """With no archive, only the terminal and the trackers hear of the run. They hear from rank 0 alone."""

    def __init__(self, job: Job, contents: Contents, archive: Archive | None, saved_at: int | None) -> None:
        engine, standing, options = contents.engine, contents.standing, job.setup.checkpoints
        state, layout = engine.state, contents.layout
        enabled = job.setup.executor.runtime.progress and layout.is_first
        running = [f"train/{name}" for name, metric in engine.attached_metrics.items() if metric.is_running]
        self.progress = ProgressDisplay(
            state.iteration, standing.total_steps, enabled=enabled, names=["train/loss", *running]
        )
        self._state = state
        self._timers = engine.log_buffer.timers
        self._standing = standing
        self._best = job.best
        self._contents = contents
        self._handlers = engine.parts.of_kind(Handler)
        self._has_worked = False
        self._archive = archive
        self._peers = layout.peers
        self._folder = archive.folder if archive is not None and layout.is_first else None
        self._journal = Journal(None, [], 0, 0, has_work=False)
        self._saving = Cadence(options.interval, state.epoch_length, standing.total_steps)
        self._keeping = Cadence(options.keep_interval, state.epoch_length, standing.total_steps)
        self._saved_at = saved_at
        self._permanent_at: int | None = None
        self.last_words: Line | None = None  # the line of an update that ends the run
        self._infinite_by_design = set(non_finite_parameters(contents.model, layout.peers))

    def open(self, has_work: bool, is_a_start: bool = True) -> None:
        """Cut the history back to where the run stands, and repair the exports."""
        if not self._peers.from_first("opening the run folder", lambda: self._open(has_work, has_work and is_a_start)):
            self._standing.best_step = self._standing.best_value = None

    def _open(self, has_work: bool, is_a_start: bool) -> bool:
        """`False` if the best weights are lost."""
        standing, step, archive = self._standing, self._state.iteration, self._archive
        trackers = self._contents.engine.parts.of_kind(Tracker)
        if archive is not None and not any(isinstance(tracker, TensorBoard) for tracker in trackers):
            trackers.append(TensorBoard())
        self._journal = Journal(archive.folder if archive else None, trackers, standing.history_lines, step, has_work)
        standing.history_lines = self._journal.length
        if archive is None:
            return True
        has_best = archive.repair(standing.best_step, None if has_work else self._saved_at)
        self._has_worked = has_work
        if is_a_start:
            start = {**this_start(), "step": step, "layout": standing.conditions}
            starts = [*archive.folder.read_record().get("starts", []), start]
            latest = {name: start[name] for name in ("versions", "git_commit")}
            self.record("running", total_steps=standing.total_steps, **latest, starts=starts, settings=_brief(standing))
        archive.on_change()
        return has_best

    def log(self, line: Line) -> None:
        self._journal.write(line)
        self._standing.history_lines = self._journal.length

    def log_update(self, line: Line, samples: int) -> None:
        self.log(line)
        self.progress.advance(self._state.iteration, samples, lambda: line)

    def show_evaluation(self, results: Mapping[str, Any]) -> None:
        state = self._state
        numbers = sorted(
            (name for name in results if isinstance(results[name], int | float)), key=lambda n: n.count("/")
        )
        numbers = [name for name in numbers if not re.search(r"/\d+/\d+$", name)]  # the entries of a matrix
        values = "  ".join(f"{name} {results[name]:.4g}" for name in numbers[:_MOST_SHOWN])
        mark = "  (best)" if self._standing.best_step == state.iteration else ""
        logger.info("step %d  epoch %d  %s%s", state.iteration, state.epoch, values, mark)

    @property
    def wants_to_save(self) -> bool:
        """For a reason that other ranks may not see yet: the clock, or a failed write, which saving brings to light."""
        return self._archive is not None and (self._saving.has_run_out() or self._archive.background.has_failed)

    def is_save_due(self, epoch_ended: bool) -> bool:
        if self._archive is None:
            return False
        step, epoch = self._state.iteration, self._state.epoch if epoch_ended else None
        if step > 0 and self._keeping.is_due(step, epoch):
            self._permanent_at = step
        is_needed = step != self._saved_at and step in (self._permanent_at, self._standing.best_step, *self._anchors())
        return is_needed or (step > 0 and self._saving.is_due(step, epoch))

    def _anchors(self) -> list[int]:
        return [step for handler in self._handlers for step in handler.anchors()]

    def save(self) -> None:
        if self._archive is None:
            return
        archive, standing, step = self._archive, self._standing, self._state.iteration
        facts, lines = self._facts(), standing.history_lines

        def on_saved() -> None:
            archive.folder.record(checkpoint=step, **facts)
            self._journal.trackers.saved(lines)

        with self._timers.on_host("checkpoint"):
            self._require_finite_weights()
            self._journal.flush()
            needs = Needs(standing.best_step, step == self._permanent_at, self._anchors())
            archive.save(self._contents.snapshot, step, needs, final=standing.finished, on_saved=on_saved)
        self._saved_at = step
        self._saving.restart_clock()

    def save_and_wait(self) -> None:
        """Before leaving. A checkpoint of this very step will do, unless the run has ended since."""
        if self._saved_at != self._state.iteration or self._standing.finished or self._standing.terminated:
            self.save()
        if self._archive is not None:
            with self._timers.on_host("checkpoint"):
                self._archive.background.wait()

    def report_non_finite(self, update: Update, line: Line) -> SamerunError:
        self.last_words, step = line, self._state.iteration
        self._require_finite_weights()
        saved = "" if self._archive is None else f"The run is saved as it was at step {step - 1}. "
        error = update.error(
            step,
            f"{saved}Look at those samples for NaN or extreme values, or lower the learning rate or set "
            "max_grad_norm, and start it again with accept_changes=[...] (--accept-changes). "
            "To pass over such updates, add the handler SkipNonFinite.",
        )
        return on_every_rank(error)

    def show_time(self) -> None:
        self._timers.take()
        for line in summarise_time(self._timers.totals):
            logger.info("%s", line)
        if self._folder is not None:
            self._folder.record(seconds={name: round(each, 3) for name, each in self._timers.totals.items()})

    def record(self, status: Status, **facts: Any) -> None:
        self._state.status = status
        if self._folder is not None:
            self._folder.record(**{"error": None, **self._facts(), **facts}, status=status)

    def close(self) -> None:
        """What is written here comes after the last checkpoint, so the next start cuts it off again."""
        if self.last_words is not None:
            self._journal.write(self.last_words)
        self._journal.close(is_finished=self._state.status == "finished")

    def write_report(self) -> None:
        """It is no part of the result, so a failure costs only a warning."""
        if self._folder is not None and (self._has_worked or not self._folder.report.exists()):
            try:
                write_report([self._folder], self._folder.report)
            except Exception as error:
                logger.warning("%s could not be written: %s", self._folder.report, error)

    def _require_finite_weights(self) -> None:
        """An optimizer can make NaN from finite gradients. Saving that would prune a good checkpoint for it."""
        not_finite = non_finite_parameters(self._contents.model, self._peers)
        if spoiled := [name for name in not_finite if name not in self._infinite_by_design]:
            self._standing.mid_step = True
            raise NonFiniteError(
                f"By step {self._state.iteration} the optimizer has made {listing(spoiled, most=3)} NaN or infinite, "
                "although the gradients were finite. These weights are not saved, and the checkpoints are intact. "
                "Lower the learning rate or, if the weights are in half precision, keep them in float32 and use "
                "Runtime(mixed_precision=...).",
                self._state.iteration,
            )

    def _facts(self) -> dict[str, Any]:
        standing = self._standing
        has_best = self._best is not None and standing.best_step is not None
        best = {"of": str(self._best), "step": standing.best_step, "value": standing.best_value} if has_best else None
        return {"step": self._state.iteration, "best": best}


def _brief(standing: Standing) -> dict[str, str]:
    """The settings as text, without the long lists of names."""
    texts = {name: str(value) for name, value in {"length": standing.length, **standing.settings}.items()}
    return {name: text for name, text in texts.items() if not name.startswith(("frozen.", "optimizer.groups"))}
