"""The training loop. Every step goes through the same phases in the same order."""

import logging
import math
import time
from numbers import Real
from typing import Any

from samerun.base import seeds
from samerun.base.durations import Cadence
from samerun.base.errors import DataError, SpikeError
from samerun.data.batches import GlobalBatch
from samerun.engine.engine import Engine
from samerun.engine.events import COUNTED_IN, Events
from samerun.tracking.history import Line, loggable
from samerun.training import modes
from samerun.training.handler import Handler
from samerun.training.rates import Rates
from samerun.training.recorder import Recorder
from samerun.training.setup import Job
from samerun.training.state import TrainerState
from samerun.training.stepper import Stepper, Wish
from samerun.training.update import Update

logger = logging.getLogger(__name__)


class GoBack(Exception):
    """Its argument is the step whose checkpoint the run goes on from."""


class Loop:
    def __init__(
        self, engine: Engine, state: TrainerState, job: Job, stepper: Stepper, rates: Rates, recorder: Recorder
    ) -> None:
        self._engine = engine
        self._state = state
        self._job = job
        self._plan = job.setup.plan
        self._standing = job.setup.standing
        self._stepper = stepper
        self._rates = rates
        self._recorder = recorder
        self._timers = engine.log_buffer.timers
        self._handlers = engine.parts.of_kind(Handler)
        self._evaluation = Cadence(self._plan.evaluate_every, state.epoch_length, self._standing.total_steps)
        self._reported_skips: set[str] = set()
        self._layout = job.setup.executor.layout
        self._agreed = Wish()  # what the engine's own flags say holds for this rank only

    def train(self) -> None:
        """Until the run is over or asked to pause."""
        engine, state, standing = self._engine, self._state, self._standing
        if self._plan.evaluate_first and self._job.valid and state.iteration == 0 and standing.evaluated_at is None:
            self._recorder.log(self._evaluate())
            self._decide()
            self._recorder.progress.restart_clock()  # or that evaluation would count as the time of a step
        if state.iteration == 0:
            self._save_if_due(epoch_ended=False)
        with self._stepper.reading_from(standing.position, state.iteration + 1):
            while not self.is_over and not self._agreed.stops:
                if state.in_epoch:
                    self._step()
                elif not self._agrees_to_stop():
                    state.open_epoch()
                    standing.epoch_losses = {}
                    engine.attached_metrics.reset(running_too=False)
                    self.announce(Events.EPOCH_STARTED)
        self._agrees_to_stop()
        standing.terminated |= self._agreed.terminates

    @property
    def is_paused(self) -> bool:
        return self._agreed.pauses

    def finish(self) -> None:
        if self._standing.terminated:
            self.announce(Events.TERMINATE)
        elif self._state.iteration > 0:
            self._require_learning()
        if self._job.valid and self._standing.evaluated_at != self._state.iteration:
            self._recorder.log(self._evaluate())
        self._standing.finished = True

    def announce(self, event: Events) -> None:
        """Fire an event that belongs to no step. What its handlers log gets a line of its own."""
        self._fire(event)
        if (notes := self._engine.take_logged()) and not self._state.is_starting_again:
            self._recorder.log({"step": self._state.iteration, "epoch": self._state.epoch, **notes})

    @property
    def is_over(self) -> bool:
        state, plan = self._state, self._plan
        if plan.steps is not None:
            return self._standing.terminated or state.iteration >= plan.steps
        return self._standing.terminated or state.has_done(plan.epochs)

    def _own_wish(self) -> Wish:
        engine = self._engine
        return Wish(self._recorder.wants_to_save, engine.should_interrupt, engine.should_terminate)

    def _agrees_to_stop(self) -> bool:
        """Between epochs and before a save. Between two updates, the wishes travel with the batch's counts."""
        self._agreed = Wish.of_any(self._layout.peers.gather("a pause between steps", self._own_wish()))
        return self._agreed.stops

    def _step(self) -> None:
        engine, state, standing = self._engine, self._state, self._standing
        started = time.perf_counter()
        if not (wish := self._own_wish()).stops:
            self._fire(Events.GET_BATCH_STARTED)
        self._agreed = self._stepper.read_batch(wish)
        if self._agreed.stops:
            return
        try:
            batch, update, line = self._update()
            standing.position, standing.mid_step = batch.after, True
            if self._handlers:
                self._after_update(update, line)
            epoch_length = self._plan.epoch_length
            epoch_ended = batch.after.ends_pass if epoch_length is None else state.epoch_iteration >= epoch_length
            line |= self._measure(update, epoch_ended)
            seconds = time.perf_counter() - started
            self._fire(Events.ITERATION_COMPLETED)
            line |= engine.take_logged() | self._timers.take()
            line["speed/samples_per_second"] = 10 * batch.size // seconds / 10
            evaluation = None
            if self._job.valid and self._evaluation.is_due(state.iteration, state.epoch if epoch_ended else None):
                evaluation = self._evaluate()
                self._decide()
                self._rates.apply(state.iteration)  # so that handlers see what was decided
            if epoch_ended:
                self._require_learning()
                state.in_epoch = False
                self._fire(Events.EPOCH_COMPLETED)
                line |= engine.take_logged()
        finally:
            self._rates.release()
        self._rates.after_step(state.iteration)
        if epoch_ended:
            self._rates.after_epoch()
        with self._timers.on_host("log"):
            self._recorder.log_update(line, batch.size)
            if evaluation is not None:
                self._recorder.log(evaluation)
        standing.mid_step = False
        self._save_if_due(epoch_ended)

    def _update(self) -> tuple[GlobalBatch, Update, Line]:
        """If this raises, the run is as it was after the step before."""
        engine, state, model = self._engine, self._state, self._job.setup.executor.model
        batch = state.global_batch = self._stepper.batch
        self._fire(Events.GET_BATCH_COMPLETED)
        state.count_iteration()
        try:
            self._rates.apply(state.iteration)
            self._fire(Events.ITERATION_STARTED)
            if not model.training:  # a handler has evaluated by hand, and left it so
                modes.enter_training(model)
            for handler in self._handlers:
                handler.before_update(engine)
            line = {"step": state.iteration, "epoch": state.epoch, **self._rates.current(), **engine.take_logged()}
            if self._handlers and any(handler.skips_batch(engine) for handler in self._handlers):
                update = Update("to blame for a spike", {}, {}, {}, None, [], [])
            else:
                update = self._stepper.update(
                    state.iteration, engine.log_buffer, keep_outputs=bool(engine.attached_metrics)
                )
            measured: Line = {"train/loss": None}
            for name, value in update.losses.items():
                measured["train/" + name] = value
            measured["train/grad_norm"] = update.grad_norm
            line |= measured | engine.take_logged()
            if update.verdict == "non-finite" and not any(handler.skips_non_finite() for handler in self._handlers):
                raise self._recorder.report_non_finite(update, line)
        except BaseException:
            state.count_iteration(-1)
            raise
        state.output, state.counts = update.losses, update.counts
        state.metrics.update(measured)
        return batch, update, line

    def _after_update(self, update: Update, line: Line) -> None:
        seeds.reseed((self._plan.seed, "after the update", self._state.iteration))
        loss = None if update.verdict == "overflow" else update.losses.get("loss")
        loss = math.nan if update.verdict == "non-finite" else loss
        try:
            for handler in self._handlers:
                if (step := handler.goes_back_to(self._engine, loss)) is not None:
                    raise GoBack(step)
        except SpikeError:
            self._recorder.last_words = line
            raise
        for handler in self._handlers if update.verdict == "applied" else ():
            handler.after_update(self._engine)

    def _measure(self, update: Update, epoch_ended: bool) -> Line:
        standing, metrics = self._standing, self._engine.attached_metrics
        standing.has_learned |= update.verdict not in ("no targets", "no gradient")
        measured: dict[str, Any] = {}
        if metrics:  # some draw, as a bootstrap does
            seeds.reseed((self._plan.seed, "metrics", self._state.iteration))
        if update.verdict == "applied":
            for name, value in update.terms.items():
                (total, weight), count = standing.epoch_losses.get(name, (0.0, 0.0)), update.counts[name]
                standing.epoch_losses[name] = (total + value * count, weight + count)
            if metrics:
                metrics.observe(update.seen, self._layout)
        else:
            measured["train/skipped"] = self._count_skip(update)
        if epoch_ended:
            metrics.synchronize(self._layout)
        if metrics:  # none is computable if every update so far was skipped
            measured |= metrics.report("train/", only_running=not epoch_ended, if_computable=True)
        if epoch_ended and standing.epoch_losses:
            measured["train/epoch_loss"] = sum(total / weight for total, weight in standing.epoch_losses.values())
        self._state.metrics.update(measured)
        return measured and loggable(measured)

    def _count_skip(self, update: Update) -> int:
        self._standing.skipped_updates += 1
        is_news = update.verdict == "non-finite" or update.verdict not in self._reported_skips
        self._reported_skips.add(update.verdict)
        message = "The update of step %d is skipped: %s. Skips are counted in train/skipped."
        logger.log(logging.WARNING if is_news else logging.DEBUG, message, self._state.iteration, update.verdict)
        return self._standing.skipped_updates

    def _evaluate(self) -> Line:
        engine, state, standing, best = self._engine, self._state, self._standing, self._job.best
        results: dict[str, Any] = {}
        with self._timers.on_host("evaluation"):
            for prefix, source in self._job.valid.items():
                results |= {prefix + name: value for name, value in self._job.setup.evaluator.evaluate(source).items()}
            for handler in self._handlers:
                handler.after_evaluation(engine)
        state.metrics.update(results)
        standing.evaluated_at = state.iteration
        self._fire(Events.EVALUATION_COMPLETED)
        notes = engine.take_logged()
        state.metrics.update((f"valid/{name}", value) for name, value in notes.items() if "/" not in name)
        # A handler may have added a score on rank 0 only, and every rank decides by it.
        scores = {name: value for name, value in state.metrics.items() if isinstance(value, Real)}
        state.metrics.update(self._layout.peers.from_first("the end of an evaluation", lambda: scores))
        results = loggable(results) | notes
        if best is not None and best.improves(value := best.read(state.metrics), standing.best_value):
            standing.best_step, standing.best_value = state.iteration, value
        self._recorder.show_evaluation(results)
        return {"step": state.iteration, "epoch": state.epoch, **results, **self._timers.take()}

    def _decide(self) -> None:
        self._rates.decide(self._state.metrics, self._job.plateau)
        for handler in self._handlers:
            handler.decide(self._engine, self._state.metrics)

    def _fire(self, event: Events) -> None:
        if self._engine.is_watched(event):  # what a handler draws must not depend on where the run started
            seeds.reseed((self._plan.seed, event.value, self._state.iteration))
        elif event in COUNTED_IN:
            return
        self._engine.fire_event(event)

    def _save_if_due(self, epoch_ended: bool) -> None:
        is_due = self._recorder.is_save_due(epoch_ended) or self._agreed.saves
        if is_due and not self.is_over and not self._agrees_to_stop():  # stopping saves anyway
            self._recorder.save()

    def _require_learning(self) -> None:
        if not self._standing.has_learned:
            raise DataError(
                f"None of the first {self._state.iteration} steps had anything to learn from: the data has no "
                "targets (every count is 0), or the loss reaches no parameter of the optimizer. Check that the "
                "labels are not all ignored, what count_fn returns, and that the loss is not detached."
            )
