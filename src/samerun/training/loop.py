"""The training loop. Every step goes through the same phases in the same order."""

import logging
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any

from samerun.base import seeds
from samerun.base.durations import Cadence
from samerun.base.errors import DataError, NotComputableError
from samerun.data.batches import GlobalBatch
from samerun.data.feed import Feed
from samerun.engine.engine import Engine
from samerun.engine.events import Events
from samerun.tracking.history import Line
from samerun.training.rates import Rates
from samerun.training.recorder import Recorder
from samerun.training.setup import Job
from samerun.training.state import TrainerState
from samerun.training.update import Update, Updater

logger = logging.getLogger(__name__)


class Loop:
    def __init__(
        self, engine: Engine, state: TrainerState, job: Job, updater: Updater, rates: Rates, recorder: Recorder
    ) -> None:
        self._engine = engine
        self._state = state
        self._job = job
        self._plan = job.setup.plan
        self._standing = job.setup.standing
        self._updater = updater
        self._rates = rates
        self._recorder = recorder
        self._evaluation = Cadence(self._plan.evaluate_every, state.epoch_length, self._standing.total_steps)
        self._reported_skips: set[str] = set()

    def train(self) -> None:
        """Until the run is over or asked to pause."""
        engine, state, standing, executor = self._engine, self._state, self._standing, self._job.setup.executor
        self.fire(Events.STARTED)
        if self._plan.evaluate_first and self._job.valid and state.iteration == 0 and standing.evaluated_at is None:
            self._recorder.log(self._evaluate())
            self._rates.decide(state.metrics, self._job.plateau)
            self._save_if_due(epoch_ended=False)
        feed = Feed(self._job.train, executor.layout, self._plan.seed, True, executor.runtime.micro_batch_size)
        with closing(feed.batches(standing.position, state.iteration + 1)) as batches:
            while not self._is_stopping:
                if state.in_epoch:
                    self._step(batches)
                    continue
                state.open_epoch()
                for metric in engine.attached_metrics.values():
                    metric.reset()
                self.fire(Events.EPOCH_STARTED)
        standing.terminated |= engine.should_terminate

    def finish(self) -> None:
        if self._standing.terminated:
            self.fire(Events.TERMINATE)
        elif self._state.iteration > 0:
            self._require_learning()
        if self._job.valid and self._standing.evaluated_at != self._state.iteration:
            self._recorder.log(self._evaluate())
        self._standing.finished = True

    def fire(self, event: Events) -> None:
        if self._engine.is_watched(event):  # what a handler draws must not depend on where the run started
            seeds.reseed((self._plan.seed, event.value, self._state.iteration))
        self._engine.fire_event(event)

    @property
    def is_over(self) -> bool:
        state, plan = self._state, self._plan
        if plan.steps is not None:
            return self._standing.terminated or state.iteration >= plan.steps
        return self._standing.terminated or state.epoch + (not state.in_epoch) > (plan.epochs or 0)

    @property
    def _is_stopping(self) -> bool:
        return self.is_over or self._engine.should_terminate or self._engine.should_interrupt

    def _step(self, batches: Iterator[GlobalBatch]) -> None:
        state, standing = self._state, self._standing
        with self._rates.applied(state.iteration + 1):
            batch, update, line = self._update(batches)
            standing.position, standing.mid_step = batch.after, True
            epoch_length = self._plan.epoch_length
            epoch_ended = batch.after.ends_sweep if epoch_length is None else state.epoch_iteration >= epoch_length
            line |= self._measure(update, epoch_ended)
            state.output = update.losses
            state.metrics.update((name, value) for name, value in line.items() if name.startswith("train/"))
            self.fire(Events.ITERATION_COMPLETED)
            is_due = self._job.valid and self._evaluation.is_due(state.iteration, state.epoch if epoch_ended else None)
            evaluation = self._evaluate() if is_due else None
            if epoch_ended:
                self._require_learning()
                state.in_epoch = False
                self.fire(Events.EPOCH_COMPLETED)
        if evaluation is not None:
            self._rates.decide(state.metrics, self._job.plateau)
        self._rates.advance(state.iteration, epoch_ended)
        self._recorder.log_update(line, batch.size)
        if evaluation is not None:
            self._recorder.log(evaluation)
        standing.mid_step = False
        self._save_if_due(epoch_ended)

    def _update(self, batches: Iterator[GlobalBatch]) -> tuple[GlobalBatch, Update, Line]:
        """If this raises, the run is as it was after the step before."""
        state, started = self._state, time.perf_counter()
        batch = state.global_batch = next(batches)
        loaded = time.perf_counter()
        state.count_iteration()
        try:
            self.fire(Events.ITERATION_STARTED)
            key = (self._plan.seed, "update", state.iteration)
            update = self._updater.update(batch, key, keep_outputs=bool(self._engine.attached_metrics))
            seconds = time.perf_counter() - started
            line = {
                "step": state.iteration,
                "epoch": state.epoch,
                "lr": self._rates.current(),
                "train/loss": None,
                **{f"train/{name}": value for name, value in update.losses.items()},
                "train/grad_norm": update.grad_norm,
                "time/data": loaded - started,
                "time/step": seconds,
                "speed/samples_per_second": batch.size / seconds,
            }
            if update.verdict == "non-finite":
                raise self._recorder.report_non_finite(update, batch, line)
        except BaseException:
            state.count_iteration(-1)
            raise
        return batch, update, line

    def _measure(self, update: Update, epoch_ended: bool) -> Line:
        standing, measured = self._standing, {}
        standing.has_learned |= update.verdict in ("applied", "overflow")
        if update.verdict != "applied":
            standing.skipped_updates += 1
            measured["train/skipped"] = standing.skipped_updates
            level = logging.DEBUG if update.verdict in self._reported_skips else logging.WARNING
            self._reported_skips.add(update.verdict)
            message = "The update of step %d is skipped: %s. Skips are counted in train/skipped."
            logger.log(level, message, self._state.iteration, update.verdict)
        for name, metric in self._engine.attached_metrics.items():
            for output in update.outputs if update.verdict == "applied" else ():
                metric.observe(output)
            if epoch_ended:
                with suppress(NotComputableError):  # every update of the epoch was skipped
                    measured |= metric.report(f"train/{name}")
        return measured

    def _evaluate(self) -> Line:
        state, standing, best, started = self._state, self._standing, self._job.best, time.perf_counter()
        results: dict[str, Any] = {}
        for prefix, source in self._job.valid.items():
            results |= {prefix + name: value for name, value in self._job.setup.evaluator.evaluate(source).items()}
        seconds = time.perf_counter() - started
        state.metrics.update(results)
        standing.evaluated_at = state.iteration
        self.fire(Events.EVALUATION_COMPLETED)
        if best is not None and best.improves(value := best.read(state.metrics), standing.best_value):
            standing.best_step, standing.best_value = state.iteration, value
        self._recorder.show_evaluation(results)
        return {"step": state.iteration, "epoch": state.epoch, **results, "time/evaluation": seconds}

    def _save_if_due(self, epoch_ended: bool) -> None:
        if self._recorder.is_save_due(epoch_ended) and not self._is_stopping:  # stopping saves anyway
            self._recorder.save()

    def _require_learning(self) -> None:
        if not self._standing.has_learned:
            raise DataError(
                f"None of the first {self._state.iteration} steps had anything to learn from: the data has no "
                "targets (every count is 0), or the loss reaches no parameter of the optimizer. Check that the "
                "labels are not all ignored, what count_fn returns, and that the loss is not detached."
            )
