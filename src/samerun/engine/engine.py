"""An engine calls a function on every batch, and fires events around it."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from samerun.base import nested
from samerun.base.errors import ConfigError, DataError, require_count
from samerun.base.iterables import length_of
from samerun.base.log_buffer import LogBuffer, Timers
from samerun.engine.dispatcher import Dispatcher
from samerun.engine.events import DataPass, Events
from samerun.engine.metric_collection import MetricCollection, StepOutput
from samerun.engine.registry import Registry
from samerun.engine.state import State

_END = object()
# An interrupt waits for one of these, where no batch is half done and the state can be saved.
_SAFE_TO_PAUSE = (Events.STARTED, Events.EPOCH_STARTED, Events.ITERATION_COMPLETED, Events.EPOCH_COMPLETED)


class Engine(Dispatcher):
    """Runs `process_fn(engine, batch)` over data, epoch by epoch."""

    keeps_history = False  # true for a Trainer, which writes to its trackers itself
    run_dir: Path | None = None

    def __init__(self, process_fn: Callable[[Any, Any], Any]) -> None:
        if not callable(process_fn):
            raise TypeError(f"Engine needs a function of (engine, batch), not {process_fn!r}.")
        super().__init__()
        self.should_terminate = False
        self.should_interrupt = False
        self.attached_metrics = MetricCollection()
        self.parts = Registry()
        self.log_buffer = LogBuffer(Timers())
        self.scope = ExitStack()  # handlers enter contexts here, which exit when the run ends or fails
        self._pending_logs: dict[str, Any] = {}
        self._should_end_epoch = False
        self._process_fn = process_fn
        self._data: Iterable[Any] | None = None
        self._loop: Iterator[Events] | None = None
        self._batches_read = 0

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

    def terminate_epoch(self) -> None:
        """End the epoch after this iteration. The next one starts the data over."""
        self._should_end_epoch = True

    def terminate(self) -> None:
        """Finish the run early: `TERMINATE` and `COMPLETED` follow."""
        self.should_terminate = True

    def interrupt(self) -> None:
        """Pause the run: `INTERRUPT` follows, and running again carries on from there."""
        self.should_interrupt = True

    def run(
        self, data: Iterable[Any] | None = None, max_epochs: int | None = None, epoch_length: int | None = None
    ) -> State:
        """Run until `max_epochs` epochs are done in all, carrying on from wherever the engine stopped.

        A finished engine that is asked for one epoch starts from the beginning, so an evaluator can be run again.
        """
        require_count("max_epochs", max_epochs, least=0)
        require_count("epoch_length", epoch_length)
        self._prepare(data, max_epochs, epoch_length)
        self.should_terminate = self.should_interrupt = self._should_end_epoch = False
        self.state.status, self.state.is_spoiled = "running", False
        try:
            with self.scope, self.log_buffer:
                self._fire_all()
        except BaseException as error:
            self.state.status, self._loop = "failed", None
            if not self.is_watched(Events.EXCEPTION_RAISED):
                raise
            self.fire_event(Events.EXCEPTION_RAISED, error)
        return self.state

    def state_dict(self) -> dict[str, Any]:
        return self.state.state_dict() | {"batches_read": self._batches_read}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.state.load_state_dict(saved)
        self.state.status = "paused"
        self._batches_read, self._loop = saved["batches_read"], None

    def _prepare(self, data: Iterable[Any] | None, max_epochs: int | None, epoch_length: int | None) -> None:
        """Decide between starting afresh and carrying on."""
        state = self.state
        if data is not None and not isinstance(data, Iterable):
            raise TypeError(f"The data must be iterable, and a {type(data).__name__} is not.")
        length = epoch_length or length_of(data)
        other_length = length is not None and state.epoch_length not in (None, length)
        done = state.status == "finished" and state.has_done(state.max_epochs)
        has_new_data = state.status == "finished" and data is not None and not _is_same(data, self._data)
        is_exhausted = done or has_new_data or state.status == "failed" or (other_length and data is not self._data)
        single_pass = max_epochs == 1 or (max_epochs is None and (done or state.max_epochs == 1))
        if state.max_epochs is None or (is_exhausted and single_pass):
            if data is None and length is None:
                raise ConfigError("With no data, run() needs epoch_length to know how long an epoch is.")
            if length == 0:
                raise DataError("The data is empty, so there is nothing to run on.")
            state.load_state_dict(State().state_dict() | {"max_epochs": 1, "epoch_length": length})
            self._data, self._loop, self._batches_read = None, None, 0
            self.attached_metrics.reset()
        elif epoch_length is not None and other_length:
            raise ConfigError(
                f"This engine has been running epochs of {state.epoch_length} iterations, not {epoch_length}. "
                "To start afresh, set engine.state.max_epochs = None."
            )
        if max_epochs is not None:
            state.max_epochs = max_epochs
        if data is not None and data is not self._data:
            self._data, self._loop = data, None

    def _fire_all(self) -> None:
        event: Events | None = Events.STARTED
        self.state.is_starting_again = self.state.epoch > 0
        while event is not None:
            self.fire_event(event)
            self.state.is_starting_again = False
            self._collect_logged()
            if self.should_terminate:
                self.fire_event(Events.TERMINATE)
                break
            if self.should_interrupt and event in _SAFE_TO_PAUSE:
                self.state.status = "paused"
                self.fire_event(Events.INTERRUPT)
                return
            self._loop = self._loop or self._events()
            if (event := next(self._loop, None)) is None:
                self._loop = None
        self.state.status = "finished"
        self.fire_event(Events.COMPLETED)

    def _events(self) -> Iterator[Events]:
        """The loop, as a generator of the events to fire, so that it can pause and resume at any of them."""
        state, batches = self.state, self._batches()
        while not state.has_done(state.max_epochs):
            if not state.in_epoch:
                state.open_epoch()
                self.attached_metrics.reset(running_too=False)
                yield Events.EPOCH_STARTED
            while state.epoch_iteration != state.epoch_length and not self._should_end_epoch:
                yield Events.GET_BATCH_STARTED
                batch = next(batches)
                if batch is _END and state.epoch_length is None:
                    state.epoch_length = state.epoch_iteration
                    break
                state.batch, state.output = next(batches) if batch is _END else batch, None
                yield Events.GET_BATCH_COMPLETED
                state.count_iteration()
                yield Events.ITERATION_STARTED
                state.output = self._process_fn(self, state.batch)
                self._update_metrics()
                yield Events.ITERATION_COMPLETED
            if self._should_end_epoch:
                self._should_end_epoch, self._batches_read, batches = False, 0, self._batches()
                yield Events.TERMINATE_SINGLE_EPOCH
            state.in_epoch = False
            state.metrics.update(self.attached_metrics.report())
            yield Events.EPOCH_COMPLETED

    def _collect_logged(self) -> None:
        if logged := self.log_buffer.take():
            self._pending_logs |= logged
            self.state.metrics.update(logged)

    def _update_metrics(self) -> None:
        self._collect_logged()
        if metrics := self.attached_metrics:
            state = self.state
            metrics.observe([StepOutput(state.output, state.batch, nested.count_samples(state.batch), state.iteration)])
            state.metrics.update(metrics.report(only_running=True, if_computable=True))

    def _batches(self) -> Iterator[Any]:
        """The data over and over, with `_END` after each pass, starting where the engine left off."""
        data = itertools.repeat(None) if self._data is None else self._data
        if self._batches_read == length_of(data):
            self._batches_read = 0
        while True:
            self.fire_event(DataPass.STARTED, self._batches_read > 0)
            rest = iter(data)
            next(itertools.islice(rest, self._batches_read, self._batches_read), None)
            self.fire_event(DataPass.CAUGHT_UP)
            for batch in rest:
                self._batches_read += 1
                yield batch
            if self._batches_read == 0:
                raise DataError(
                    f"The data yielded no batch after {self.state.iteration} iterations. A generator can be "
                    "read only once: pass a list, a DataLoader or another object that can be iterated again."
                )
            self._batches_read = 0
            yield _END


def _is_same(data: Any, other: Any) -> bool:
    """Whether it is the same object, or a list, tuple or range with the same items."""
    if data is other or not (isinstance(data, list | tuple | range) and type(data) is type(other)):
        return data is other
    pairs = itertools.zip_longest(data, other)
    return all(one is two or (isinstance(one, int | float | str) and one == two) for one, two in pairs)
