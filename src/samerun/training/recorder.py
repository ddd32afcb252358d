"""What a run reports as it goes: the progress bar, the history, the trackers, `run.json` and the report."""

import hashlib
import logging
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from samerun.checkpoint.manager import CheckpointManager
from samerun.engine.engine import Engine
from samerun.engine.state import Status
from samerun.parallel.layout import Layout
from samerun.tracking.board import TensorBoard
from samerun.tracking.history import Line
from samerun.tracking.journal import Journal
from samerun.tracking.progress import ProgressDisplay
from samerun.tracking.provenance import this_start
from samerun.tracking.report.page import write_report
from samerun.tracking.timing import summarise_time
from samerun.tracking.tracker import Tracker
from samerun.tracking.verification import Verification, starts_to_repeat
from samerun.training.settings import differences, shown
from samerun.training.state import Progress
from samerun.training.watch import Watch

logger = logging.getLogger(__name__)

_MOST_SHOWN = 8


class Recorder:
    """Only rank 0 writes. Without a run folder, that is to the terminal and the trackers alone."""

    def __init__(
        self,
        engine: Engine,
        progress: Progress,
        layout: Layout,
        checkpoints: CheckpointManager | None,
        best: Watch | None,
        shows_progress: bool,
        parameters: Sequence[torch.Tensor],
        metrics: Sequence[str],
    ) -> None:
        """`parameters` and the logged names of the `metrics` are for verifying a resume."""
        self._parameters, self._metrics = parameters, metrics
        self._engine, self._state, self._progress = engine, engine.state, progress
        self._layout, self._checkpoints, self._best = layout, checkpoints, best
        self._folder = checkpoints.folder if checkpoints is not None and layout.is_first else None
        running = [f"train/{name}" for name in engine.attached_metrics if engine.attached_metrics.is_running(name)]
        enabled, names = shows_progress and layout.is_first, ["train/loss", *running]
        self.progress = ProgressDisplay(engine.state.iteration, progress.total_steps, enabled=enabled, names=names)
        self.failed_line: Line | None = None  # of the update that ends the run
        self._journal = Journal(None, [], 0, 0, has_work=False)
        self._has_worked = False
        self._verification: Verification | None = None
        self._reported_skips: set[tuple[str, str]] = set()

    def open(self, has_work: bool, is_a_start: bool = True) -> None:
        """Truncate the history to where the run stands, and repair the exports."""
        peers = self._layout.peers
        if not peers.from_first("opening the run folder", lambda: self._open(has_work, has_work and is_a_start)):
            self._progress.best_step = self._progress.best_value = None
        if (watchdog := self._layout.world.watchdog) is not None:
            watchdog.last_words = lambda reason: self.record("failed", error=reason)

    def _open(self, has_work: bool, is_a_start: bool) -> bool:
        """Returns `False` if the best weights are lost."""
        progress, step, manager = self._progress, self._state.iteration, self._checkpoints
        trackers = self._engine.parts.of_kind(Tracker)
        if manager is not None and not any(isinstance(tracker, TensorBoard) for tracker in trackers):
            trackers.append(TensorBoard())
        self._journal = Journal(self._folder, trackers, progress.history_lines, step, has_work)
        progress.history_lines = self._journal.length
        if manager is None:
            return True
        has_best = manager.repair(progress.best_step, None if has_work else manager.saved_at)
        self._has_worked = has_work
        if is_a_start:
            self._record_start(manager.folder.read_record())
        manager.on_change()
        return has_best

    def _record_start(self, record: Mapping[str, Any]) -> None:
        progress, brief, parameters = self._progress, _brief(self._progress), self._parameters
        shapes = sorted(list(each.shape) for each in parameters if not is_lazy(each))
        experiment = hashlib.sha256(repr((progress.settings, progress.length, shapes)).encode())
        start = {**this_start(), "step": self._state.iteration, "layout": progress.conditions}
        start["experiment"] = experiment.hexdigest()[:16]
        if earlier := starts_to_repeat(record, start, brief):
            old_lines = self._journal.history.removed_lines()
            is_half = any(each.is_floating_point() and each.element_size() < 4 for each in parameters)
            self._verification = Verification(old_lines, earlier, start, self._metrics, is_half)
        if old := record.get("settings"):
            start["changes"] = {key: [shown(key, x) for x in pair] for key, pair in differences(old, brief).items()}
        latest = {name: start[name] for name in ("versions", "git_commit")}
        starts = [*record.get("starts", []), start]
        facts = {"total_steps": progress.total_steps, **latest, "starts": starts, "settings": brief}
        self.record("running", **facts, fingerprint=None, reason=None)
        if self._folder is not None and self._folder.report.exists():  # or a kill would leave it saying "finished"
            self.write_report()

    def log(self, line: Line) -> None:
        self._journal.write(line)
        self._progress.history_lines = self._journal.length
        if self._verification is not None:
            self._verification.compare(line)
            if self._verification.is_over:
                self._end_verification()

    def _end_verification(self) -> None:
        verification, self._verification = self._verification, None
        if verification is not None and verification.outcome is not None and self._folder is not None:
            verification.announce()
            self._folder.record(verified=[*self._folder.read_record().get("verified", []), verification.outcome])

    def log_update(self, line: Line, samples: int) -> None:
        self.log(line)
        self.progress.advance(self._state.iteration, samples, lambda: line)

    def count_skips(self, skips: Sequence[tuple[str, str]]) -> int:
        """Each is a reason, and the names of the optimizers. Returns how many updates have had a skip so far."""
        for reason, names in skips:
            is_news = reason == "non-finite" or (reason, names) not in self._reported_skips
            self._reported_skips.add((reason, names))
            what = f"The step of {names} at step" if names else "The update of step"
            message = "%s %d is skipped: %s. Skips are counted in train/skipped."
            logger.log(logging.WARNING if is_news else logging.DEBUG, message, what, self._state.iteration, reason)
        self._progress.skipped_updates += 1
        return self._progress.skipped_updates

    def show_evaluation(self, results: Mapping[str, Any]) -> None:
        state = self._state
        numbers = sorted(
            (name for name in results if isinstance(results[name], int | float)), key=lambda n: n.count("/")
        )
        numbers = [name for name in numbers if not re.search(r"/\d+/\d+$", name)]  # the entries of a matrix
        values = "  ".join(f"{name} {results[name]:.4g}" for name in numbers[:_MOST_SHOWN])
        mark = "  (best)" if self._progress.best_step == state.iteration else ""
        logger.info("step %d  epoch %d  %s%s", state.iteration, state.epoch, values, mark)

    def flush_for_checkpoint(self) -> Callable[[], None]:
        """Write out the history. Returns what rank 0 is to call once the checkpoint is on disk."""
        self._journal.flush()
        facts, lines, journal = self._facts(), self._progress.history_lines, self._journal

        def on_saved() -> None:
            assert self._folder is not None
            self._folder.record(checkpoint=facts["step"], **facts)
            journal.trackers.saved(lines)

        return on_saved

    def show_end(self) -> None:
        self._end_verification()
        timers, step = self._engine.log_buffer.timers, self._state.iteration
        timers.take()
        for line in summarise_time(timers.totals):
            logger.info("%s", line)
        if self._folder is not None:
            self._folder.record(seconds={name: round(each, 3) for name, each in timers.totals.items()})
        if self._progress.finished:
            logger.info("Finished at step %d.", step)
        elif self._checkpoints is None:
            logger.warning("Paused at step %d. Nothing is saved, since there is no run_dir.", step)
        else:
            logger.info("Paused and saved at step %d. Start it again to go on.", step)

    def record(self, status: Status, **facts: Any) -> None:
        self._state.status = status
        if self._folder is not None:
            self._folder.record(**{"error": None, **self._facts(), **facts}, status=status)

    def record_end(self, fingerprint: str | None) -> None:
        """A run that is opened again after its end keeps the reason for that."""
        progress, reason = self._progress, self._engine.reason_to_stop
        is_told = reason is not None and (progress.terminated or not progress.finished)
        facts = {"reason": reason} if is_told and self._has_worked else {}
        self.record("finished" if progress.finished else "paused", fingerprint=fingerprint, **facts)

    def close(self) -> None:
        """What is written here comes after the last checkpoint, so the next start truncates it again."""
        try:
            if self.failed_line is not None:
                self.log(self.failed_line)
            self._end_verification()
        finally:
            self._journal.close(self._state.status)

    def write_report(self) -> None:
        """It is no part of the result, so a failure costs only a warning."""
        if self._folder is not None and (self._has_worked or not self._folder.report.exists()):
            try:
                write_report([self._folder], self._folder.report)
            except Exception as error:
                logger.warning("%s could not be written: %s", self._folder.report, error)

    def _facts(self) -> dict[str, Any]:
        progress = self._progress
        has_best = self._best is not None and progress.best_step is not None
        best = {"of": str(self._best), "step": progress.best_step, "value": progress.best_value} if has_best else None
        return {"step": self._state.iteration, "best": best}


def _brief(progress: Progress) -> dict[str, str]:
    """The settings as text, without the long lists of parameter names."""
    texts = {name: str(value) for name, value in {"length": progress.length, **progress.settings}.items()}
    return {name: text for name, text in texts.items() if not re.match(r"frozen\.|optimizer\.(.+\.)?groups$", name)}
