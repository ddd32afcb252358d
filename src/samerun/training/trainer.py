"""The `Trainer`, which owns time: resume, and then for each batch update, evaluate, decide, log and save."""

import dataclasses
import functools
import logging
import math
import os
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext, suppress
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from samerun.base import seeds
from samerun.base.denominators import denominator_of
from samerun.base.durations import Cadence, interval
from samerun.base.errors import (
    ConfigError,
    DataError,
    NonFiniteError,
    SamerunError,
    SpikeError,
    StorageError,
    require_count,
)
from samerun.base.log_buffer import LogBuffer, Timers
from samerun.base.signals import pausing_on_signals
from samerun.checkpoint.attributes import WATCHED_STEPS, Attributes
from samerun.checkpoint.format import Checkpoint
from samerun.checkpoint.manager import CheckpointManager, Checkpoints
from samerun.checkpoint.run_lock import owning_run_folder
from samerun.checkpoint.state import CheckpointState
from samerun.checkpoint.weights import leaving_out_frozen
from samerun.data import sampling
from samerun.data.batches import GlobalBatch, Position
from samerun.data.loader import BatchIterator
from samerun.data.spec import DataSpec, for_training, named_sets
from samerun.engine.dispatcher import RemovableHandle
from samerun.engine.engine import Engine
from samerun.engine.events import COUNTED_IN, Events
from samerun.metrics.adapters import as_collection
from samerun.parallel.layout import Layout
from samerun.parallel.peers import on_every_rank
from samerun.parallel.world import join
from samerun.tracking import logs
from samerun.tracking.folder import RunFolder
from samerun.tracking.history import Line, loggable
from samerun.training import checks, losses, modes, resume, settings
from samerun.training.batch_loss import BatchLoss
from samerun.training.custom_update import CustomUpdate
from samerun.training.evaluation import Evaluator
from samerun.training.executor import Executor
from samerun.training.found_handlers import register_stateful_handlers
from samerun.training.handler import Handler
from samerun.training.lr_finder import LearningRateSweep, find_lr
from samerun.training.optimizers import Optimizers
from samerun.training.options import Plan, Runtime
from samerun.training.recorder import Recorder
from samerun.training.schedule import Schedule
from samerun.training.state import Progress, TrainerState
from samerun.training.steps import CountFn, StepFn, choose_step
from samerun.training.unsaved import UnsavedState
from samerun.training.update import Hooks, Outcome, Update
from samerun.training.watch import Mode, Watch, Watched, plateau_watches
from samerun.training.weight_checks import WeightChecks, find_frozen, fingerprint_of, warn_of_unsaved_buffers

logger = logging.getLogger(__name__)

T = TypeVar("T")
PathLike = str | os.PathLike[str]
AnySchedule = Schedule | LRScheduler | None

_NOTHING = nullcontext()


class StopRequest(NamedTuple):
    """What any one rank may ask for, and all must then do."""

    saves: bool = False
    pauses: bool = False
    terminates: bool = False

    @classmethod
    def of_any(cls, requests: Sequence["StopRequest"]) -> "StopRequest":
        return requests[0] if len(requests) == 1 else cls(*map(any, zip(*requests, strict=True)))

    @property
    def stops(self) -> bool:
        return self.pauses or self.terminates


class _Rollback(Exception):
    """Its argument is the step whose checkpoint the run goes on from."""


class Trainer(Engine):
    """Trains `model` so that the result depends on the experiment, and not on how it was run. It is an `Engine`.

    - `optimizer`: one, a list, or a dict by name. Without one, the trainer can only evaluate and predict.
    - `step_fn(model, batch)`: gives the loss of a micro-batch. Without it the step is `loss_fn(model(x), y)`, else the
      model's `train_step(batch)` and `test_step(batch)`, else `model(**batch).loss`.
    - `count_fn(batch)`: the number that the loss is a mean over, or a dict by loss term. It gets the batch on the CPU.
    - `update_fn(u)`: replaces the default update, which is `u.backward(step_fn); u.step()`.
    - `batch_size`: the samples in one update, however `runtime` splits them.
    - `epochs` or `steps`: the length of the run. `epoch_length` makes an epoch that many updates instead of one pass.
    - `seed`: decides the order of the data and all noise.
    - `max_grad_norm`, `schedule`: one for all optimizers, or a dict by name.
    - `metrics`: by name, for evaluation. They are logged as `valid/NAME`.
    - `evaluate_every`: a duration, or "never". With `evaluate_first` it also evaluates before the first update.
    - `run_dir`: the run folder. Without one, nothing is written.

    Handlers may read `model`, `update_fn`, `handlers`, `run_dir`, `optimizers` (by name, and a lone one is named "")
    and `valid_data` (by prefix, such as "valid/"). Its `state` also has `batch_size`, `samples` (this rank's indices),
    `counts`, `stepped` (names of optimizers) and `fingerprint`.
    """

    state: TrainerState
    keeps_history = True

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer] | None = None,
        *,
        step_fn: StepFn | None = None,
        loss_fn: StepFn | None = None,
        count_fn: CountFn | None = None,
        update_fn: Callable[[Update], Any] | None = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        epoch_length: int | None = None,
        seed: int = 0,
        max_grad_norm: float | Mapping[str, float | None] | None = None,
        schedule: AnySchedule | Mapping[str, AnySchedule] = None,
        metrics: Mapping[str, Any] | Callable[[Any, Any], Any] | None = None,
        evaluate_every: str | int = "1 epoch",
        evaluate_first: bool = False,
        checkpoints: Checkpoints | None = None,
        handlers: Iterable[Any] = (),
        runtime: Runtime | None = None,
        run_dir: PathLike | None = None,
    ) -> None:
        checks.require_arguments(model, checkpoints, runtime, run_dir)
        require_count("seed", seed, least=0)
        self._step = choose_step(model, step_fn, loss_fn, count_fn, update_fn)
        super().__init__(self._step.train)
        self._progress = Progress()
        self.state = TrainerState(self._progress)
        self.model, self.optimizer, self.update_fn, self.run_dir = model, optimizer, update_fn, _path(run_dir)
        self.optimizers = Optimizers(optimizer, schedule, max_grad_norm)
        self.valid_data: dict[str, DataSpec] = {}  # during fit, by the prefix of their metrics
        evaluation_interval = interval(evaluate_every, "evaluate_every")
        self._plan = Plan(batch_size, epochs, steps, epoch_length, int(seed), evaluation_interval, evaluate_first)
        self._checkpoint_options = checkpoints or Checkpoints()
        self._metrics = as_collection(metrics)

        runtime = runtime or Runtime()
        splits = runtime.shard, runtime.shard_size, runtime.tensor_parallel
        layout = Layout.of(join(), runtime.device, *splits, runtime.bitwise)
        checks.require_mergeable(self._metrics, self.attached_metrics, layout)
        with layout.world.watched(runtime.timeout_seconds):
            self._executor = Executor(model, loss_fn, self.optimizers.values(), layout, runtime, self._plan.seed)
        self._layout = layout
        self.optimizers.loss_scale.is_enabled = runtime.mixed_precision == "fp16"
        fitted_sizes = self._progress.fitted_sizes
        self._evaluator = Evaluator(self._executor, self._step, self._metrics, fitted_sizes, self._evaluation_weights)
        self._declared = settings.DeclaredSettings(model, self.optimizers)
        self._frozen: dict[str, nn.Module] = {}
        self._users_code = {"": model, "loss_fn": loss_fn, "step_fn": step_fn, "update_fn": update_fn}
        self._add_frozen(self._users_code)
        self._is_fitting = False
        self._spent_iterator: Any = None
        # The class weights in one of torch's own losses are a setting, and no state.
        if isinstance(loss_fn, nn.Module) and loss_fn.state_dict() and denominator_of(loss_fn).count is None:
            self.register("loss_fn", loss_fn)
        self._own_names |= vars(self).keys()
        for handler in handlers:
            checks.require_attachable(handler)
            handler.attach(self)
            self.parts.add_handler(handler)

    def fit(
        self,
        train: Any,
        valid: Any = None,
        *,
        resume_from: PathLike | None = None,
        init_from: PathLike | None = None,
        accept_changes: Collection[str] | bool = (),
    ) -> TrainerState:
        """Train to the end, going on from the newest whole checkpoint in `run_dir` if there is one.

        `valid` may be a dict of named sets. `resume_from` names another checkpoint to go on from, and
        `init_from` weights to start a new run with. `accept_changes` names the settings that may differ
        from the checkpoint's; `True` accepts them all.

        The names are those of the trainer's options, of an optimizer's (`lr`, `optimizer.critic.lr`, or `optimizer` for
        all) and of handler classes, and `data_length`, `data_order`, `valid_length`, `best`, `model` (what still fits
        is loaded), `frozen` (which parameters start frozen) and `frozen_weights` (those of `sr.frozen` modules). After
        a change to `best`, the validation sets or the model, the best score starts anew.
        """
        if self._is_fitting:
            raise ConfigError("fit() was called from inside fit(). Use a second Trainer.")
        start, layout = resume.Start(_path(resume_from), _path(init_from), accept_changes), self._layout
        self._is_fitting = True
        try:
            with self._executor.watched():
                self._prepare_fit(train, valid)
                with self.scope as scope:
                    signals = scope.enter_context(pausing_on_signals(lambda: self.interrupt(reason="It got a signal.")))
                    scope.enter_context(logs.to_terminal(self._executor.runtime.log_level, layout.peers.rank))
                    if (manager := self._checkpoints) is not None:
                        self._saved.require_saveable()
                        scope.callback(manager.spare.clear)
                        scope.enter_context(owning_run_folder(manager, layout, lambda: self._progress.finished))
                    scope.enter_context(layout.activated())
                    scope.enter_context(seeds.preserved())
                    scope.enter_context(self.log_buffer)
                    scope.callback(self._declared.note_changes_by_the_run)
                    self._resume_and_train(start)
                signals = [each for received in layout.peers.gather("the end of fit", signals) for each in received]
        finally:
            self._is_fitting = False
        if signals:
            raise SystemExit(128 + signals[0])
        return self.state

    def evaluate(self, data: Any) -> dict[str, Any]:
        """The loss and the metrics over `data`, with the weights that the model has now.

        Every sample counts once, in dataset order: a loader's shuffling, weights and `drop_last` are ignored, and a
        sampler that picks a subset is honoured. Weights, buffers, modes and generators are left as they were.
        """
        return self._evaluator.evaluate(self._evaluator.spec(data, self._plan.batch_size))

    def predict(self, data: Any, step_fn: StepFn | None = None, *, limit: int | None = None) -> Any:
        """The model's outputs, or those of `step_fn(model, batch)`, for `data` in its order, or its first `limit`.

        Without `step_fn` it uses the model's `predict_step(batch)`, else the training step's `y_pred` unless the batch
        is a lone `x`, else `model(x)` or `model(**batch).logits`. Outputs are on the CPU, and a list if their shapes
        differ.
        """
        require_count("limit", limit)
        return self._evaluator.predict(data, self._plan.batch_size, step_fn, limit)

    def find_lr(self, data: Any, *, start: float = 1e-6, end: float = 1.0, steps: int = 100) -> LearningRateSweep:
        """Train briefly at rising learning rates, suggest the one where the loss falls fastest, and undo it all.

        The result has `suggestion`, `rates` and `losses`. No handler takes part, so freeze by hand what a `Freeze`
        would.
        """
        with self._executor.watched():
            spec = for_training(data, self._plan.batch_size)
            return find_lr(self._executor, self.optimizers, self._step, spec, start, end, steps)

    def run(
        self,
        data: Any = None,
        max_epochs: int | None = None,
        epoch_length: int | None = None,
        *,
        max_iters: int | None = None,
    ) -> TrainerState:
        """`fit`, with the arguments of `Engine.run`."""
        if (max_epochs, max_iters) != (None, None):
            self._plan = dataclasses.replace(self._plan, epochs=max_epochs, steps=max_iters)
        self._plan = dataclasses.replace(self._plan, epoch_length=epoch_length or self._plan.epoch_length)
        return self.fit(data)

    def terminate_epoch(self, skip_epoch_completed: bool = False) -> None:
        raise ConfigError("A Trainer's epochs have a fixed length. To shorten them, give it epoch_length.")

    def terminate(self, skip_completed: bool = False, *, reason: str | None = None) -> None:
        """Finish the run after this iteration. The report and `samerun status` show `reason`."""
        if skip_completed:
            raise ConfigError("A Trainer always fires COMPLETED. To leave without it, call interrupt().")
        super().terminate(reason=reason)

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        if "batches_read" not in saved:
            raise ConfigError("A Trainer takes its position from a checkpoint. Use run_dir, or fit(resume_from=...).")
        super().load_state_dict(saved)

    def add_event_handler(self, *args: Any, **kwargs: Any) -> RemovableHandle:
        before = self.is_watched(Events.DATALOADER_STOP_ITERATION)
        handle = super().add_event_handler(*args, **kwargs)
        if self.is_watched(Events.DATALOADER_STOP_ITERATION) and not before:
            logger.warning("A Trainer reads ahead, and never fires DATALOADER_STOP_ITERATION. Use EPOCH_COMPLETED.")
        return handle

    def register(self, name: str, obj: Any) -> None:
        self._add_frozen({name: obj} if isinstance(obj, nn.Module) else {})
        super().register(name, leaving_out_frozen(obj))
        self._executor.registered |= {name: obj} if isinstance(obj, nn.Module) else {}

    # For handlers

    @property
    def handlers(self) -> list[Handler]:
        return self.parts.of_kind(Handler)

    @property
    def runtime(self) -> Runtime:
        """With the device, the precision and the kernels that are in use in the place of "auto"."""
        executor = self._executor
        in_use = {"mixed_precision": executor.precision, "deterministic": executor.deterministic}
        return dataclasses.replace(executor.runtime, device=self._layout.device, threads=executor.threads, **in_use)

    def gather(self, value: T) -> list[T]:
        """The value of each rank that has samples of its own, in order. All ranks call this together."""
        return self._layout.gather("a handler's call of trainer.gather", value)

    def samples_to_come(self) -> dict[str, list[int]]:
        """The indices, in order, of the samples that the rest of this fit will read, under "train", "valid" and so on.

        It is for a handler of `STARTED` that prepares something for each. A stream has no indices.
        """
        state, seed = self.state, self._plan.seed
        steps = None if self._progress.total_steps is None else self._progress.total_steps - state.iteration
        found = {"train": sampling.indices_read(self._train_data, seed, self._progress.position, steps)}
        for prefix, spec in self.valid_data.items():
            found[prefix.rstrip("/")] = sampling.indices_read(spec, seed, Position(), spec.batches_per_pass())
        return found

    def watch(self, metric: Watched, mode: Mode | None, watcher: str) -> Watch:
        """Follow a metric from one evaluation to the next. A name that cannot come up is refused now."""
        could_be_added = self._step.is_users or "" in self._metrics or self.is_watched(Events.EVALUATION_COMPLETED)
        return Watch.checked(
            metric, mode, watcher, self.valid_data, self._metrics, self.attached_metrics, could_be_added
        )

    # Starting and ending

    def _prepare_fit(self, train: Any, valid: Any) -> None:
        """Refuse what cannot work, before anything is read or written."""
        plan, options = self._plan, self._checkpoint_options
        if plan.epochs is None and plan.steps is None:
            raise ConfigError("The run has no length. Give the Trainer epochs or steps.")
        self._executor.keep_frozen()
        self.optimizers.require_trainable(self.model, may_share=self.update_fn is not None)
        warn_of_unsaved_buffers(self._users_code, [self.model, *self.parts.values()], self.optimizers.parameters())
        self._train_data = for_training(train, plan.batch_size)
        self.state.open_fit(train, plan.steps)
        sets = named_sets(train, valid) if plan.evaluate_every else {}
        self.valid_data = {key: self._evaluator.spec(data, self._train_data.batch_size) for key, data in sets.items()}
        self._spent_iterator = checks.require_enough_data(plan, self._train_data, self.valid_data, self._spent_iterator)
        self._best = None
        if options.best is not None:
            self._best = self.watch(options.best, options.mode, f"Checkpoints(best={options.best!r})")
        self._plateaus = plateau_watches(self.optimizers.schedules.values(), self._best, "valid/" in self.valid_data)
        checks.require_separate(self._metrics, self.attached_metrics)
        self._handlers = self.handlers
        for handler in self._handlers:
            checks.require_rollback_possible(handler, self.run_dir, self._train_data)
            handler.before_fit(self)
        checks.require_mergeable(self._metrics, self.attached_metrics, self._layout)
        if self._layout.peers.size > 1:
            specs = {"training ": self._train_data, **self.valid_data}
            checks.require_same_on_all_ranks(
                self, self._executor, self._settings(), plan, options, specs, self._metrics
            )

        schedulers = {name: schedule.scheduler for name, schedule in self.optimizers.schedules.items()}
        self._register_stateful_handlers()
        modules = {"model": self.model, "loss_fn": self._users_code["loss_fn"], **self._executor.registered}
        modules = {name: each for name, each in modules.items() if isinstance(each, nn.Module)}
        may_roll_back = any(map(checks.can_roll_back, self._handlers))
        self._saved = CheckpointState(
            self,
            self._layout,
            self.model,
            self.optimizers,
            schedulers,
            self.optimizers.carried_gradients,
            self._evaluation_weights,
            self._progress,
            self.optimizers.loss_scale,
            Attributes({**modules, "trainer": self, "state": self.state}, self._layout, keeps_copies=may_roll_back),
        )
        self._unsaved = None
        if self.run_dir is not None:
            saved = [*modules.values(), *self._frozen.values(), *self.optimizers.parameters()]
            self._unsaved = UnsavedState(self._saved, self._read_in_training() | {"train": train}, saved)
        self._checkpoints = (
            None if self.run_dir is None else CheckpointManager(RunFolder(self.run_dir), options, self._saved)
        )
        self.should_terminate = self.should_interrupt = False
        self.reason_to_stop = None
        self.log_buffer = LogBuffer(Timers(self._layout.device))
        modes.enter_training(self.model)

    def _register_stateful_handlers(self) -> None:
        schedulers = (schedule.scheduler for schedule in self.optimizers.schedules.values())
        register_stateful_handlers(self, [self.model], [*schedulers, *self._metrics.values(), *self._metrics.sources()])

    def _read_in_training(self) -> dict[str, Any]:
        step, spec = self._step, self._train_data
        steps = vars(step.train) if isinstance(step.train, BatchLoss) else {"step_fn": step.train}
        return {
            **spec.parts(),
            **steps,
            "count_fn": step.count_fn,
            "loss_fn": self._users_code["loss_fn"],
            "update_fn": self.update_fn,
        }

    def _settings(self) -> dict[str, Any]:
        data, declared = (self._train_data, self.valid_data), self._declared.read()
        return settings.of_run(self._plan, *data, self.optimizers, self._best, declared, self._frozen, self.parts)

    def _resume_and_train(self, start: resume.Start) -> None:
        state, progress, executor = self.state, self._progress, self._executor
        self._train_data = resume.as_first_read(
            self._train_data, self._plan.batch_size, self._checkpoints, self._layout.peers
        )
        checkpoint = self._resume(start)
        executor.keep_settings_of(progress.conditions)
        self.optimizers.loss_scale.is_enabled = executor.precision == "fp16"
        resume.tell_of_threads(executor, is_new=state.iteration == 0)
        self.scope.enter_context(executor.activated())
        progress.finished &= self._is_over()
        if progress.finished:
            how = "was ended early" if progress.terminated else "is already finished"
            logger.info("This run %s at step %d. There is nothing to train.", how, state.iteration)
        else:
            resume.warn_of_old_best(progress, self._best, self._metrics)
            resume.announce(executor, self._train_data, progress, checkpoint, start)
        self._recorder.open(has_work=not progress.finished)
        try:
            state.status = "finished" if progress.finished else "running"
            with resume.starting(self._saved, checkpoint):
                self._announce(Events.STARTED)
            if not progress.finished:
                self._train_and_save()
            if progress.finished:
                state.fingerprint = fingerprint_of(self.model, self._evaluation_weights(), self._layout.peers)
                logger.info("The fingerprint of the final weights is %s.", state.fingerprint)
            self._recorder.record_end(state.fingerprint)
            if progress.finished:
                self.optimizers.leave_training()
            for handler in self._handlers:
                handler.after_fit(self)
            state.close_run()
            self._announce(Events.COMPLETED if progress.finished else Events.INTERRUPT)
        except BaseException as error:
            self._fail(error)
            raise
        self._recorder.close()
        self._recorder.write_report()

    def _resume(self, start: resume.Start) -> Checkpoint | None:
        """Load the checkpoint, if there is one, and set up all that depends on where the run stands."""
        state, progress, manager, runtime = self.state, self._progress, self._checkpoints, self._executor.runtime
        checkpoint, self._learning_rates = resume.restore_and_plan(
            self._saved, manager, start, self._settings(), self._plan, self._train_data, self.optimizers, runtime
        )
        self.optimizers.enter_training()
        if manager is not None:
            manager.start_from(checkpoint.step if checkpoint else None, state.epoch_length, progress.total_steps)
        self._evaluations = Cadence(self._plan.evaluate_every, state.epoch_length, progress.total_steps)
        self._weight_checks = WeightChecks(self.model, self._frozen, self._layout.peers)
        metrics = [prefix + name for prefix in self.valid_data for name in self._metrics if name]
        metrics += [f"train/{name}" for name in self.attached_metrics]
        shows_progress, parameters = self._executor.runtime.progress, list(self.model.parameters())
        self._recorder = Recorder(
            self, progress, self._layout, manager, self._best, shows_progress, parameters, metrics
        )
        self._agreed = StopRequest()  # by all ranks, whereas the engine's own flags are this rank's
        return checkpoint

    def _train_and_save(self) -> None:
        self._register_stateful_handlers()  # again, for those that a handler of STARTED has attached
        if self._unsaved is not None:
            self.scope.enter_context(self._unsaved.watching())
        self._watched_until, self._is_first_evaluation = self.state.iteration + WATCHED_STEPS, True
        if (unclaimed := self.parts.unclaimed) and self._layout.is_first:  # which may have handlers that others lack
            logger.warning("The checkpoint has state for %s, which this run no longer has.", ", ".join(unclaimed))
            unclaimed.clear()
        while True:
            try:
                with self._recorder.progress.shown():
                    self._train()
                break
            except _Rollback as rollback:
                step = rollback.args[0]
            self._roll_back(step)
        self._save_and_wait()
        self._recorder.show_end()

    def _roll_back(self, step: int) -> None:
        """Like a resume from that step's checkpoint, but it does not count as another start."""
        manager, conditions = self._checkpoints, self._progress.conditions
        assert manager is not None
        manager.background.wait()
        self._recorder.close()
        self.take_logged()
        self._layout.peers.from_first("a rollback", lambda: manager.roll_back_to(step))
        self._saved.attributes.undo()
        checkpoint = self._resume(resume.Start(None, None, accept_changes=True))
        assert checkpoint is not None
        self._saved.restore_attributes(checkpoint)
        self._progress.conditions = conditions
        self.parts.unclaimed.clear()
        self._recorder.open(has_work=True, is_a_start=False)

    def _fail(self, error: BaseException) -> None:
        """Save if the run is whole and all ranks are here. Whatever happens, record the failure."""
        state, watchdog = self.state, self._layout.world.watchdog
        elsewhere = watchdog and watchdog.blame(error)
        can_save = isinstance(error, NonFiniteError | DataError) and (watchdog is None or error.is_on_every_rank)
        try:
            if can_save and not self._progress.mid_step and state.in_epoch and state.status == "running":
                self._save_and_wait()
            elif self._checkpoints is not None and not isinstance(error, SystemExit):
                self._checkpoints.background.wait()
        finally:
            reason = elsewhere.reason if elsewhere else f"{type(error).__name__}: {error}"
            with suppress(StorageError):  # the first error is the one to show
                self._recorder.record("failed", error=reason)
            with suppress(StorageError):
                self._recorder.close()
            if isinstance(error, Exception):
                self._recorder.write_report()
        if isinstance(error, Exception):
            self.fire_event(Events.EXCEPTION_RAISED, error)

    # The loop

    def _train(self) -> None:
        """Until the run is over or asked to pause."""
        state, progress = self.state, self._progress
        if self._plan.evaluate_first and self.valid_data and state.iteration == 0 and progress.evaluated_at is None:
            self._recorder.log(self._evaluate())
            self._decide()
            self._recorder.progress.restart_clock()  # or that evaluation would count as the time of a step
        if state.iteration == 0:
            self._save_if_due(epoch_ended=False)

        self._update = self._make_update()
        self._reading_time, self._logging_time = map(self.log_buffer.timers.on_host, ("data", "log"))
        with closing(self._update.batches):
            while not (self._is_over() or self._agreed.stops):
                if state.in_epoch:
                    self._iterate()
                elif not self._agrees_to_stop():
                    state.open_epoch()
                    progress.epoch_losses = {}
                    self.attached_metrics.reset(running_too=False)
                    self._announce(Events.EPOCH_STARTED)
        self._update.batches.hint_if_slow()
        self._agrees_to_stop()
        progress.terminated |= self._agreed.terminates
        if self._agreed.pauses:
            return

        if progress.terminated:
            self._announce(Events.TERMINATE)
        elif state.iteration > 0:
            checks.require_learning(progress, state.iteration, self._step, is_last=True)
        if self.valid_data and progress.evaluated_at != state.iteration:
            self._recorder.log(self._evaluate())
        progress.finished = True

    def _iterate(self) -> None:
        """One iteration. Its phases have this order, whatever order the handlers were attached in."""
        state, progress, timers = self.state, self._progress, self.log_buffer.timers
        started = time.perf_counter()
        batch, totals = self._read_batch()
        if batch is None:
            return
        try:
            with self._saved.attributes.watching_a_step() if state.iteration < self._watched_until else _NOTHING:
                outcome, line = self._run_update(batch, totals)
            progress.position, progress.mid_step = batch.after, True
            if self._handlers or self._layout.is_bitwise:  # which needs its seeding
                self._after_update(outcome, line)
            epoch_length = self._plan.epoch_length
            epoch_ended = batch.after.ends_pass if epoch_length is None else state.epoch_iteration >= epoch_length
            line |= self._training_metrics(outcome, epoch_ended)
            seconds = time.perf_counter() - started
            self._fire(Events.ITERATION_COMPLETED)
            line |= self.take_logged()
            line |= timers.take()
            line["speed/samples_per_second"] = 10 * batch.size // seconds / 10
            evaluation = None
            if self.valid_data and self._evaluations.is_due(state.iteration, state.epoch if epoch_ended else None):
                evaluation = self._evaluate()
                self._decide()
                self._learning_rates.apply(state.iteration)  # so that handlers see what was decided
            if epoch_ended:
                checks.require_learning(progress, state.iteration, self._step, is_last=False)
                self._weight_checks.require_frozen_unchanged(state.iteration)
                state.close_epoch()
                self._fire(Events.EPOCH_COMPLETED)
                line |= self.take_logged()
        finally:
            self._learning_rates.release()
        self._learning_rates.after_step(state.iteration)
        if epoch_ended:
            self._learning_rates.after_epoch()
        with self._logging_time:
            self._recorder.log_update(line, batch.size)
            if evaluation is not None:
                self._recorder.log(evaluation)
        progress.mid_step = False
        self._save_if_due(epoch_ended)

    def _read_batch(self) -> tuple[GlobalBatch | None, losses.Counts]:
        """The next batch and its global counts, or `None` if any rank asks to stop.

        Stop requests share the all-gather of the loss counts, which saves a collective.
        """
        request, batch = self._own_request(), None

        def read() -> tuple[StopRequest, list[losses.Counts]]:
            nonlocal batch
            if request.stops:
                return request, []
            with self._reading_time:
                batch = self._update.batches.next()
                return request, self._update.count(batch)

        if not request.stops:
            self._fire(Events.GET_BATCH_STARTED)
        reports = self._layout.peers.gather_results("the start of an update", read)
        self._agreed = StopRequest.of_any([each for each, _ in reports])
        totals = losses.add_up(self._layout.in_order([counts for _, counts in self._layout.data_parallel(reports)]))
        return None if self._agreed.stops else batch, totals

    def _run_update(self, batch: GlobalBatch, totals: losses.Counts) -> tuple[Outcome, Line]:
        """If this raises, the run is as it was after the iteration before, or else is marked as `mid_step`."""
        state, outcome = self.state, Outcome()
        state.global_batch = batch
        self._fire(Events.GET_BATCH_COMPLETED)
        state.count_iteration()
        try:
            self._learning_rates.apply(state.iteration)
            self._fire(Events.ITERATION_STARTED)
            if not self.model.training:  # a handler has evaluated by hand, and left it so
                modes.enter_training(self.model)
            for handler in self._handlers:
                handler.before_update(self)
            line = {
                "step": state.iteration,
                "epoch": state.epoch,
                **self._learning_rates.current(),
                **self.take_logged(),
            }
            if self._handlers and any(handler.skips_batch(self) for handler in self._handlers):
                outcome.skips.append(("to blame for a spike", ""))
            else:
                self._update.run(state.iteration, batch, totals, outcome, keeps_outputs=bool(self.attached_metrics))
            output, measured = outcome.summary()
            line |= measured
            line |= self.take_logged()
            if outcome.error is not None:
                raise self._non_finite_error(outcome.error, outcome, line)
        except BaseException:
            self._progress.mid_step |= outcome.is_half_done
            state.count_iteration(-1)
            raise
        state.output, state.counts, state.stepped = output, outcome.counts, outcome.stepped
        state.metrics.update(measured)
        return outcome, line

    def _after_update(self, outcome: Outcome, line: Line) -> None:
        seeds.reseed((self._plan.seed, "after the update", self.state.iteration))
        skips = [skip for skip, _ in outcome.skips]
        loss = math.nan if "non-finite" in skips else None if "overflow" in skips else self.state.output.get("loss")
        try:
            for handler in self._handlers:
                if (step := handler.rolls_back_to(self, loss)) is not None:
                    raise _Rollback(step)
        except SpikeError as error:
            self._recorder.failed_line = line
            raise on_every_rank(error) from None
        for handler in self._handlers if outcome.stepped else ():
            handler.after_update(self)

    def _training_metrics(self, outcome: Outcome, epoch_ended: bool) -> Line:
        """The training metrics, and the mean loss of the epoch."""
        progress, metrics = self._progress, self.attached_metrics
        measured: dict[str, Any] = {}
        if metrics:  # some draw random numbers, as a bootstrap does
            seeds.reseed((self._plan.seed, "metrics", self.state.iteration))
        progress.has_learned |= bool(outcome.stepped)
        if outcome.skips:
            progress.has_learned |= any(skip not in ("no targets", "no gradient") for skip, _ in outcome.skips)
            measured["train/skipped"] = self._recorder.count_skips(outcome.skips)
        else:
            for name, value in outcome.terms.items():
                (total, weight), count = progress.epoch_losses.get(name, (0.0, 0.0)), outcome.counts[name]
                progress.epoch_losses[name] = (total + value * count, weight + count)
            if metrics:
                metrics.observe(outcome.outputs or [], self._layout)
        if epoch_ended:
            metrics.synchronize(self._layout)
        if metrics:  # none is computable if every update so far was skipped
            measured |= metrics.report("train/", only_running=not epoch_ended, if_computable=True)
        if epoch_ended and progress.epoch_losses:
            measured["train/epoch_loss"] = sum(total / weight for total, weight in progress.epoch_losses.values())
        if not measured:
            return measured
        self.state.metrics.update(measured)
        return loggable(measured)

    def _evaluate(self) -> Line:
        state, progress, best, timers = self.state, self._progress, self._best, self.log_buffer.timers
        results: dict[str, Any] = {}
        watching = self._saved.attributes.watching_a_step() if self._is_first_evaluation else _NOTHING
        self._is_first_evaluation = False
        with timers.on_host("evaluation"), watching:
            for prefix, spec in self.valid_data.items():
                results |= {prefix + name: value for name, value in self._evaluator.evaluate(spec).items()}
            for handler in self._handlers:
                handler.after_evaluation(self)
        state.metrics.update(results)
        progress.evaluated_at = state.iteration
        self._fire(Events.EVALUATION_COMPLETED)
        logged = self.take_logged()
        state.metrics.update((f"valid/{name}", value) for name, value in logged.items() if "/" not in name)
        # A handler may have added a score on rank 0 only, and every rank decides by it.
        scores = {name: value for name, value in state.metrics.items() if isinstance(value, Real)}
        state.metrics.update(self._layout.peers.from_first("the end of an evaluation", lambda: scores))
        results = loggable(results) | logged
        if best is not None and best.improves(value := best.read(state.metrics), progress.best_value):
            progress.best_step, progress.best_value = state.iteration, value
        self._recorder.show_evaluation(results)
        return {"step": state.iteration, "epoch": state.epoch, **results, **timers.take()}

    def _decide(self) -> None:
        self._learning_rates.release()
        for scheduler, watch in self._plateaus:
            scheduler.step(watch.read(self.state.metrics))
        for handler in self._handlers:
            handler.decide(self, self.state.metrics)

    # Saving

    def _save_if_due(self, epoch_ended: bool) -> None:
        if self._checkpoints is None:
            return
        state, needed = self.state, [self._progress.best_step, *self._pinned_steps()]
        is_due = self._checkpoints.is_due(state.iteration, state.epoch if epoch_ended else None, needed)
        if (is_due or self._agreed.saves) and not self._is_over() and not self._agrees_to_stop():  # stopping saves too
            self._save(self._checkpoints)

    def _save_and_wait(self) -> None:
        """Before leaving. A checkpoint of this very step will do, unless the run has ended since."""
        if (manager := self._checkpoints) is not None:
            if manager.saved_at != self.state.iteration or self._progress.finished or self._progress.terminated:
                self._save(manager)
            with self.log_buffer.timers.on_host("checkpoint"):
                manager.background.wait()

    def _save(self, manager: CheckpointManager) -> None:
        step, progress = self.state.iteration, self._progress
        with self.log_buffer.timers.on_host("checkpoint"):
            self._require_finite_weights()
            self._weight_checks.require_frozen_unchanged(step)
            if self._unsaved is not None:
                self._unsaved.check_before_saving()
            on_saved = self._recorder.flush_for_checkpoint()
            manager.save(step, progress.best_step, self._pinned_steps(), final=progress.finished, on_saved=on_saved)

    def _pinned_steps(self) -> list[int]:
        return [step for handler in self._handlers for step in handler.checkpoint_steps()]

    def _require_finite_weights(self) -> None:
        try:
            self._weight_checks.require_finite(self.state.iteration)
        except NonFiniteError:
            self._progress.mid_step = True
            raise

    def _non_finite_error(self, found: NonFiniteError, outcome: Outcome, line: Line) -> SamerunError:
        self._recorder.failed_line = line
        self._require_finite_weights()
        if self.update_fn is not None:  # which may have changed a registered object, such as a queue
            outcome.is_half_done |= any(not name.startswith("handlers/") for name in self.parts)
        if outcome.is_half_done:
            changed = "An optimizer had stepped" if outcome.stepped else "update_fn may have changed its state"
            saved = f"{changed} earlier in this update, so that half-done state is not saved. "
        else:
            saved = "" if self._checkpoints is None else f"The run is saved as it was at step {found.step - 1}. "
        message = (
            f"{found} The update was not applied. {saved}Look at those samples for NaN or extreme values, or lower "
            "the learning rate or set max_grad_norm, and start it again with accept_changes=[...] "
            "(--accept-changes). To pass over such updates, add the handler SkipNonFinite."
        )
        return on_every_rank(NonFiniteError(message, found.step, found.samples))

    # Small things that the phases share

    def _make_update(self) -> Update:
        def overriding(name: str) -> list[Any]:
            own = (each for each in self._handlers if getattr(type(each), name) is not getattr(Handler, name))
            return [functools.partial(getattr(each, name), self) for each in own]

        sizes, is_custom = self._progress.fitted_sizes, self.update_fn is not None
        loader = self._executor.training_loader(self._train_data, sizes, is_custom)
        batches = BatchIterator(loader, self._progress.position, self.state.iteration + 1)
        kind, hooks = CustomUpdate if is_custom else Update, Hooks(*map(overriding, Hooks._fields))
        return kind(self._executor, self.optimizers, self._step, batches, self.log_buffer, sizes, hooks)

    def _is_over(self) -> bool:
        if self._plan.steps is not None:
            return self._progress.terminated or self.state.iteration >= self._plan.steps
        return self._progress.terminated or self.state.has_done(self._plan.epochs)

    def _own_request(self) -> StopRequest:
        saves = self._checkpoints is not None and self._checkpoints.is_due_on_this_rank()
        return StopRequest(saves, self.should_interrupt, self.should_terminate)

    def _agrees_to_stop(self) -> bool:
        """Between epochs and before a save, where there are no counts to share a collective with."""
        self._agreed = StopRequest.of_any(self._layout.peers.gather("a pause between steps", self._own_request()))
        return self._agreed.stops

    def _fire(self, event: Events) -> None:
        if self._subscriptions[event]:  # what a handler draws must not depend on where the run was resumed
            seeds.reseed((self._plan.seed, event.value, 0 if event is Events.STARTED else self.state.iteration))
            (self.fire_event if self._unsaved is None else self._unsaved.fire)(event)
        elif event not in COUNTED_IN:
            self.fire_event(event)

    def _announce(self, event: Events) -> None:
        """Fire an event that belongs to no iteration. What its handlers log gets a line of its own."""
        self._fire(event)
        if (logged := self.take_logged()) and not self.state.is_starting_again:
            self._recorder.log({"step": self.state.iteration, "epoch": self.state.epoch, **logged})

    def _evaluation_weights(self) -> dict[nn.Parameter, torch.Tensor]:
        averaged = {live: value for each in self.handlers for live, value in each.evaluation_weights().items()}
        return self.optimizers.evaluation_weights() | {live: value.to(live.dtype) for live, value in averaged.items()}

    def _add_frozen(self, roots: Mapping[str, Any]) -> None:
        found = {name: each for name, each in find_frozen(roots).items() if each not in self._frozen.values()}
        self._frozen |= found
        self._executor.add_frozen(found.values())


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()
