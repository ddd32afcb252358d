"""An engine calls a function on every batch, and fires events around it."""

import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from samerun.base import nested
from samerun.base.errors import ConfigError, DataError, require_count
from samerun.base.iterables import length_of
from samerun.base.log_buffer import LogBuffer, Timers
from samerun.engine import replicas
from samerun.engine.cursor import END, Cursor
from samerun.engine.dispatcher import Dispatcher
from samerun.engine.events import Events, Phase
from samerun.engine.metric_collection import MetricCollection, StepOutput
from samerun.engine.registry import Registry
from samerun.engine.state import State

# An interrupt waits for one of these, where no batch is half done and the state can be saved.
_SAFE_TO_PAUSE = (Events.STARTED, Events.EPOCH_STARTED, Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED)
# These run even on an event that the user has asked to skip.
_NEVER_SKIPPED = (Phase.PREPARE, Phase.SCHEDULE, Phase.CHECKPOINT)
_NO_LENGTH = "With no data, run() needs epoch_length to know how long an epoch is."

ProcessFn = Callable[[Any, Any], Any]


class Engine(Dispatcher):
    """Runs `process_fn(engine, batch)` over data, epoch by epoch. `process_function` is Ignite's name for it.

    `logger` is for your messages, and at the level INFO also gets the time of each epoch. In a handler,
    `last_event_name` is the event that is firing.
    """

    keeps_history = False  # true for a Trainer, which writes to its trackers itself
    run_dir: Path | None = None

    def __init__(self, process_fn: ProcessFn | None = None, *, process_function: ProcessFn | None = None) -> None:
        process_fn = process_function if process_fn is None else process_fn
        if not callable(process_fn):
            raise TypeError(f"Engine needs a function of (engine, batch), not {process_fn!r}.")
        super().__init__()
        self.logger = logging.getLogger(__name__)
        self.should_terminate: Any = False  # or True, or "skip_completed"
        self.should_terminate_single_epoch: Any = False  # or True, or "skip_epoch_completed"
        self.should_interrupt = False
        self.reason_to_stop: str | None = None
        self.attached_metrics = MetricCollection()
        self.parts = Registry()
        self.log_buffer = LogBuffer(Timers())
        self.scope = ExitStack()  # handlers enter contexts here, which exit when the run ends or fails
        self.cursor = Cursor()
        self._pending_logs: dict[str, Any] = {}
        self._process_fn = process_fn
        self._data: Iterable[Any] | None = None  # what `run` was given
        self._data_was_set = False
        self._loop: Iterator[Events] | None = None
        self._skipped: Events | None = None
        self._has_compared_metrics = False
        self._head_start = 0  # the iterations of the next epoch that a loaded iteration has put behind it
        self._own_names = {*vars(self), "run_dir"}

    @property
    def state_dict_user_keys(self) -> list[str]:
        """Append the names of attributes of `state` that are to be saved with it."""
        return self.state.state_dict_user_keys

    @property
    def has_replaced_data(self) -> bool:
        """Whether it reads other data than `run` was given."""
        return self._data_was_set or self.state.dataloader is not self._data

    def own_names(self) -> set[str]:
        """Any other attribute is the user's."""
        return self._own_names | {name for name in vars(self) if name.startswith("_")}

    def register(self, name: str, obj: Any) -> None:
        """Save `obj` in every checkpoint and restore it on resume, by `state_dict` and `load_state_dict`."""
        if not (hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")):
            raise ConfigError(
                f"Cannot register {name!r}: a {type(obj).__name__} has no state_dict and load_state_dict."
            )
        self.parts.add(name, obj)

    def take_logged(self) -> dict[str, Any]:
        """What `sr.log` was given since the last call."""
        self._collect_logged()
        pending, self._pending_logs = self._pending_logs, {}
        return pending

    def terminate_epoch(self, skip_epoch_completed: bool = False) -> None:
        """End the epoch after this iteration. The next one starts the data over."""
        self.should_terminate_single_epoch = "skip_epoch_completed" if skip_epoch_completed else True

    def terminate(self, skip_completed: bool = False, *, reason: str | None = None) -> None:
        """Finish the run early: `TERMINATE` and `COMPLETED` follow. `reason` is kept as `reason_to_stop`."""
        self.reason_to_stop = reason
        self.should_terminate = "skip_completed" if skip_completed else True

    def interrupt(self, *, reason: str | None = None) -> None:
        """Pause the run: `INTERRUPT` follows, and running again carries on from there."""
        self.reason_to_stop = self.reason_to_stop if self.should_terminate else reason
        self.should_interrupt = True

    def set_data(self, data: Iterable[Any]) -> None:
        """Read `data` from its start. In a handler of `STARTED` on a resume, from the position that was saved."""
        _require_iterable(data)
        self.state.dataloader, self._data_was_set = data, True
        if self.state.is_starting_again:
            self.cursor.close()
        else:
            self.cursor.rewind()

    def run(
        self,
        data: Iterable[Any] | None = None,
        max_epochs: int | None = None,
        epoch_length: int | None = None,
        *,
        max_iters: int | None = None,
    ) -> State:
        """Run until `max_epochs` epochs or `max_iters` iterations are done in all, from wherever the engine stopped.

        A finished engine starts from the beginning if it is asked for one epoch, or for no more iterations than it
        has done, so an evaluator can be run again.

        To start afresh in any case, set `state.max_epochs` to `None`, or `state.max_iters` if the run had that. If
        `max_iters` ends the run inside an epoch, `TERMINATE` fires and that epoch does not complete.
        """
        _require_length(max_epochs, max_iters)
        require_count("epoch_length", epoch_length)
        self._prepare(data, max_epochs, max_iters, epoch_length)
        self.should_terminate = self.should_interrupt = self.should_terminate_single_epoch = False
        self.state.status, self.state.is_spoiled = "running", False
        try:
            with self.scope, self.log_buffer, replicas.watching_optimizers(self.state):
                self._fire_all()
        except BaseException as error:
            self.state.status = "failed"
            self._close_loop()
            if not self.is_watched(Events.EXCEPTION_RAISED):
                raise
            self.fire_event(Events.EXCEPTION_RAISED, error)
        return self.state

    def state_dict(self) -> dict[str, Any]:
        """The engine's position, and the numbers and texts on its `state`."""
        saved = self.state.state_dict()
        users = {name: saved["added"][name] for name in self.state_dict_user_keys}
        own = {"max_iters": self.state.max_iters, "head_start": self._head_start}
        return users | saved | own | self.cursor.state_dict()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Load a `state_dict`, or Ignite's: `epoch` or `iteration`, `epoch_length`, and `max_epochs` or `max_iters`."""
        if "batches_read" not in saved:
            saved = _from_ignite(saved, self.state_dict_user_keys)
        state = self.state
        state.load_state_dict(saved)
        vars(state).update({name: saved[name] for name in self.state_dict_user_keys if name in saved})
        state.status, state.max_iters, self._head_start = "paused", saved.get("max_iters"), saved.get("head_start", 0)
        self._close_loop()
        self.cursor.load_state_dict(saved)

    def _prepare(
        self, data: Iterable[Any] | None, max_epochs: int | None, max_iters: int | None, epoch_length: int | None
    ) -> None:
        """Decide between starting afresh and carrying on."""
        state = self.state
        if data is not None:
            _require_iterable(data)
        elif state.status == "new":
            data = state.dataloader
        length = epoch_length or length_of(data)
        other_length = length is not None and state.epoch_length not in (None, length)
        done = state.status == "finished" and state.is_over()
        if max_iters is None:
            has_new_data = state.status == "finished" and data is not None and not _is_same(data, self._data)
            is_exhausted = done or has_new_data or state.status == "failed" or (other_length and data is not self._data)
            starts_over = is_exhausted and (max_epochs == 1 or (max_epochs is None and (done or state.max_epochs == 1)))
        else:
            starts_over = state.status == "finished" and max_iters <= state.iteration
        limit = "max_epochs" if state.max_iters is None else "max_iters"
        afresh = f"To start afresh, set engine.state.{limit} = None."
        if starts_over or getattr(state, limit) is None:
            self._start_over(data, length)
        elif epoch_length is not None and other_length:
            raise ConfigError(
                f"This engine has been running epochs of {state.epoch_length} iterations, not {epoch_length}. {afresh}"
            )
        elif (max_iters if state.max_iters is None else max_epochs) is not None:
            raise ConfigError(f"This engine has been running until {limit}, so it can only go on with that. {afresh}")
        elif state.epoch_length is None and state.iteration == 0:
            state.epoch_length = length
        if (max_epochs, max_iters) != (None, None):
            state.max_epochs, state.max_iters = max_epochs, max_iters
        if data is not None and data is not self._data:
            self._take(data)
        if state.dataloader is None and state.epoch_length is None:
            raise ConfigError(_NO_LENGTH)

    def _start_over(self, data: Iterable[Any] | None, length: int | None) -> None:
        if data is None and length is None:
            raise ConfigError(_NO_LENGTH)
        if length == 0:
            raise DataError("The data is empty, so there is nothing to run on.")
        self.state.load_state_dict(State(max_epochs=1, epoch_length=length).state_dict())
        self.state.max_iters, self._head_start = None, 0
        self._take(data)
        self.cursor.rewind()
        self.attached_metrics.reset()

    def _take(self, data: Iterable[Any] | None) -> None:
        self._data = self.state.dataloader = data
        self._data_was_set = False
        self._close_loop()

    def _close_loop(self) -> None:
        self._loop = None
        self.cursor.close()

    def _fire_all(self) -> None:
        state = self.state
        event: Events | None = Events.STARTED
        state.is_starting_again = state.epoch > 0
        state.open_run()
        self._log_progress("The run starts after iteration %d.", state.iteration)
        while event is not None:
            self._fire_unless_skipped(event)
            state.is_starting_again = False
            self._collect_logged()
            if self.should_terminate or (state.max_iters is not None and self._is_cut_short(event)):
                self.fire_event(Events.TERMINATE)
                break
            if self.should_interrupt and event in _SAFE_TO_PAUSE:
                state.status = "paused"
                self.fire_event(Events.INTERRUPT)
                return
            self._loop = self._loop or self._events()
            if (event := next(self._loop, None)) is None:
                self._close_loop()
        state.status = "finished"
        state.close_run()
        self._skipped = Events.COMPLETED if self.should_terminate == "skip_completed" else None
        self._fire_unless_skipped(Events.COMPLETED)
        state.close_run()
        self._log_progress("The run took %.3f seconds.", state.times["COMPLETED"])

    def _is_cut_short(self, event: Events) -> bool:
        """Whether `max_iters` ends the run inside an epoch."""
        return event in _SAFE_TO_PAUSE and self.state.in_epoch and self.state.is_over()

    def _fire_unless_skipped(self, event: Events) -> None:
        if event is not self._skipped:
            self.fire_event(event)
            return
        self._skipped = None
        for each in self._subscriptions[event]:
            if each.phase in _NEVER_SKIPPED:
                each.handler(*[self] * each.takes_engine)

    def _events(self) -> Iterator[Events]:
        """The loop, as a generator of the events to fire, so that it can pause and resume at any of them."""
        state, cursor = self.state, self.cursor
        while not state.is_over():
            if not state.in_epoch:
                state.open_epoch()
                state.epoch_iteration, self._head_start = self._head_start, 0
                self.attached_metrics.reset(running_too=False)
                yield Events.EPOCH_STARTED
            while state.epoch_iteration != state.epoch_length and not self.should_terminate_single_epoch:
                yield Events.GET_BATCH_STARTED
                batch = cursor.next(self)
                if batch is END and state.epoch_length is None:
                    state.epoch_length = state.epoch_iteration
                    break
                if batch is END:
                    yield Events.DATALOADER_STOP_ITERATION
                    cursor.rewind()
                    batch = cursor.next(self)
                state.batch, state.output = batch, None
                yield Events.GET_BATCH_COMPLETED
                state.count_iteration()
                yield Events.ITERATION_STARTED
                state.output = self._process_fn(self, state.batch)
                self._update_metrics()
                yield Events.ITERATION_COMPLETED
            if ended_early := self.should_terminate_single_epoch:
                self.should_terminate_single_epoch = False
                cursor.rewind()
                yield Events.TERMINATE_SINGLE_EPOCH
            state.close_epoch()
            if ended_early == "skip_epoch_completed":
                self._skipped = Events.EPOCH_COMPLETED
            else:
                self._report_metrics()
            yield Events.EPOCH_COMPLETED
            state.close_epoch()
            self._log_progress("Epoch %d took %.3f seconds.", state.epoch, state.times["EPOCH_COMPLETED"])

    def _log_progress(self, message: str, *values: Any) -> None:
        """At the level INFO only for a logger that the user has set up, since a progress bar shows all others'."""
        self.logger.log(logging.INFO if self.logger.level else logging.DEBUG, message, *values)

    def _collect_logged(self) -> None:
        if logged := self.log_buffer.take():
            self._pending_logs |= logged
            self.state.metrics.update(logged)

    def _report_metrics(self) -> None:
        metrics = self.attached_metrics
        metrics.synchronize(None)
        values = metrics.report()
        self.state.metrics.update(values)
        if not self._has_compared_metrics and replicas.has_group():
            self._has_compared_metrics = True
            running = metrics.report(only_running=True)  # these only show progress, which may well differ by rank
            replicas.compare_metrics({name: value for name, value in values.items() if name not in running})

    def _update_metrics(self) -> None:
        self._collect_logged()
        if metrics := self.attached_metrics:
            state = self.state
            metrics.observe([StepOutput(state.output, state.batch, nested.count_samples(state.batch), state.iteration)])
            state.metrics.update(metrics.report(only_running=True, if_computable=True))


def _require_length(max_epochs: int | None, max_iters: int | None) -> None:
    require_count("max_epochs", max_epochs, least=0)
    require_count("max_iters", max_iters, least=0)
    if max_epochs is not None and max_iters is not None:
        raise ConfigError(f"Both max_epochs={max_epochs} and max_iters={max_iters} give the run's length. Keep one.")


def _require_iterable(data: object) -> None:
    if not isinstance(data, Iterable):
        raise TypeError(f"The data must be iterable, and a {type(data).__name__} is not.")


def _from_ignite(saved: Mapping[str, Any], user_keys: list[str]) -> dict[str, Any]:
    """Our `state_dict` for Ignite's, which has no position in the data: that is read from its start."""
    for names in (["epoch", "iteration"], ["epoch_length"], ["max_epochs", "max_iters"], *([key] for key in user_keys)):
        if sum(name in saved for name in names) != 1:
            wanted = f"exactly one of {names[0]!r} and {names[1]!r}" if names[1:] else repr(names[0])
            raise ConfigError(f"load_state_dict needs {wanted}, and was given the keys {list(saved)}.")
    unit, length = "epoch" if "epoch" in saved else "iteration", saved["epoch_length"]
    require_count(unit, saved[unit], least=0)
    require_count("epoch_length", length)
    if saved[unit] and length is None:
        raise ConfigError(f"load_state_dict needs a number as epoch_length, to place {unit} {saved[unit]}.")
    iteration = saved[unit] * (length or 1) if unit == "epoch" else saved[unit]
    epoch, head_start = divmod(iteration, length or 1)
    require_count("max_epochs", saved.get("max_epochs"), least=epoch)
    require_count("max_iters", saved.get("max_iters"), least=iteration)
    state = State(iteration=iteration, epoch=epoch, epoch_length=length, max_epochs=saved.get("max_epochs"))
    return {**saved, **state.state_dict(), "head_start": head_start, "batches_read": 0}


def _is_same(data: Any, other: Any) -> bool:
    """Whether it is the same object, or a list, tuple or range with the same items."""
    if data is other or not (isinstance(data, list | tuple | range) and type(data) is type(other)):
        return data is other
    pairs = itertools.zip_longest(data, other)
    return all(one is two or (isinstance(one, int | float | str) and one == two) for one, two in pairs)
