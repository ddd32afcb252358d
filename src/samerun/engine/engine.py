"""An engine calls a function on every batch, and fires events around it."""

import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, Protocol, TypeVar

from samerun.base.errors import ConfigError, DataError, require_count
from samerun.base.iterables import length_of
from samerun.engine.events import COUNTED_IN, Events, Trigger
from samerun.engine.state import State
from samerun.engine.subscriptions import Handle, Subscription, takes_engine

HandlerT = TypeVar("HandlerT", bound=Callable[..., Any])

_END = object()


class Measure(Protocol):
    """What an engine needs of an attached metric."""

    def reset(self) -> None: ...
    def observe(self, output: Any) -> None: ...
    def report(self, name: str) -> dict[str, Any]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, saved: dict[str, Any]) -> None: ...


class Engine:
    """Runs `process_fn(engine, batch)` over data, epoch by epoch."""

    def __init__(self, process_fn: Callable[[Any, Any], Any]) -> None:
        if not callable(process_fn):
            raise TypeError(f"Engine needs a function of (engine, batch), not {process_fn!r}.")
        self.state = State()
        self.should_terminate = False
        self.should_interrupt = False
        self.attached_metrics: dict[str, Measure] = {}
        self._process_fn = process_fn
        # Tuples, so that a handler may add or remove handlers while an event is firing.
        self._subscriptions: dict[Hashable, tuple[Subscription, ...]] = dict.fromkeys(Events, ())
        self._counted_in = dict(COUNTED_IN)
        self._data: Iterable[Any] | None = None
        self._loop: Iterator[Events] | None = None
        self._batches_read = 0

    def add_event_handler(self, event: Hashable, handler: Callable[..., Any], *args: Any, **kwargs: Any) -> Handle:
        """Call `handler(engine, *args, **kwargs)` on `event`. The handler may leave out `engine`."""
        added = []
        for name, event_filter in Trigger.of(event).entries:
            self._require_known(name)
            from_event = (None,) if name is Events.EXCEPTION_RAISED else ()
            with_engine = takes_engine(handler, from_event + args, kwargs)
            added.append((name, Subscription(handler, event_filter, with_engine, args, kwargs)))
        for name, subscription in added:
            self._subscriptions[name] += (subscription,)
        return Handle(lambda: self._unsubscribe(event, lambda s: any(s is own for _, own in added)))

    def on(self, event: Hashable, *args: Any, **kwargs: Any) -> Callable[[HandlerT], HandlerT]:
        """`add_event_handler` as a decorator."""

        def subscribe(handler: HandlerT) -> HandlerT:
            self.add_event_handler(event, handler, *args, **kwargs)
            return handler

        return subscribe

    def has_event_handler(self, handler: Callable[..., Any], event: Hashable | None = None) -> bool:
        names = self._subscriptions if event is None else [name for name, _ in Trigger.of(event).entries]
        return any(s.handler == handler for name in names for s in self._subscriptions.get(name, ()))

    def remove_event_handler(self, handler: Callable[..., Any], event: Hashable) -> None:
        if not self.has_event_handler(handler, event):
            raise ConfigError(f"{handler!r} is not a handler of {event}, so it cannot be removed.")
        self._unsubscribe(event, lambda subscription: subscription.handler == handler)

    def is_watched(self, event: Hashable) -> bool:
        return bool(self._subscriptions[event])

    def register_events(self, *events: Hashable, event_to_attr: Mapping[Any, str] | None = None) -> None:
        """Admit events of your own. `event_to_attr` names the state attribute that a filter counts in."""
        for event in events:
            self._subscriptions.setdefault(event, ())
        for event, attribute in (event_to_attr or {}).items():
            self._counted_in[event] = attribute
            vars(self.state).setdefault(attribute, 0)

    def fire_event(self, event: Hashable, *event_args: Any) -> None:
        self._require_known(event)
        if attribute := self._counted_in.get(event):
            count = getattr(self.state, attribute)
        else:
            count = self.state.occurrences[str(event)] = self.state.occurrences.get(str(event), 0) + 1
        for each in self._subscriptions[event]:
            if each.event_filter is None or each.event_filter(self, count):
                leading = (self, *event_args) if each.takes_engine else event_args
                each.handler(*leading, *each.args, **each.kwargs)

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

        A finished engine that is asked for a single pass starts afresh, as an evaluator must.
        """
        require_count("max_epochs", max_epochs, least=0)
        require_count("epoch_length", epoch_length)
        self._prepare(data, max_epochs, epoch_length)
        assert self._loop is not None
        state = self.state
        state.status = "running"
        self.should_terminate = self.should_interrupt = False
        try:
            for event in itertools.chain([Events.STARTED], self._loop):
                self.fire_event(event)
                if self.should_terminate or self.should_interrupt:
                    break
            else:
                self._loop = None
            if self.should_interrupt and not self.should_terminate:
                state.status = "paused"
                self.fire_event(Events.INTERRUPT)
                return state
            if self.should_terminate:
                self.fire_event(Events.TERMINATE)
            state.status = "finished"
            self.fire_event(Events.COMPLETED)
        except BaseException as error:
            state.status, self._loop = "failed", None
            if not self.is_watched(Events.EXCEPTION_RAISED):
                raise
            self.fire_event(Events.EXCEPTION_RAISED, error)
        return state

    def state_dict(self) -> dict[str, Any]:
        return self.state.state_dict() | {"batches_read": self._batches_read}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.state.load_state_dict(saved)
        self.state.status = "paused"
        self._batches_read, self._loop = saved["batches_read"], None

    def _prepare(self, data: Iterable[Any] | None, max_epochs: int | None, epoch_length: int | None) -> None:
        """Decide between starting afresh and carrying on, and have `_loop` ready for either."""
        state = self.state
        if data is not None and not isinstance(data, Iterable):
            raise TypeError(f"The data must be iterable, and a {type(data).__name__} is not.")
        length = epoch_length or length_of(data)
        other_length = length is not None and state.epoch_length not in (None, length)
        done = state.status == "finished" and not state.in_epoch and state.epoch >= (state.max_epochs or 0)
        spent = done or state.status == "failed" or (other_length and data is not self._data)
        single_pass = max_epochs == 1 or (max_epochs is None and (done or state.max_epochs == 1))
        if state.max_epochs is None or (spent and single_pass):
            if data is None and length is None:
                raise ConfigError("With no data, run() needs epoch_length to know how long an epoch is.")
            if length == 0:
                raise DataError("The data is empty, so there is nothing to run on.")
            state.load_state_dict(State().state_dict() | {"max_epochs": 1, "epoch_length": length})
            self._data, self._loop, self._batches_read = None, None, 0
        elif epoch_length is not None and other_length:
            raise ConfigError(
                f"This engine has been running epochs of {state.epoch_length} iterations, not {epoch_length}. "
                "To start afresh, set engine.state.max_epochs = None."
            )
        if max_epochs is not None:
            state.max_epochs = max_epochs
        if data is not None and data is not self._data:
            self._data, self._loop = data, None
        self._loop = self._loop or self._events()

    def _events(self) -> Iterator[Events]:
        """The loop. It yields each event for `run` to fire, so it can be left and taken up at any of them."""
        state = self.state
        batches = self._batches()
        while state.epoch + (not state.in_epoch) <= (state.max_epochs or 0):
            if not state.in_epoch:
                state.open_epoch()
                for metric in self.attached_metrics.values():
                    metric.reset()
                yield Events.EPOCH_STARTED
            while state.epoch_iteration != state.epoch_length:
                batch = next(batches)
                if batch is _END:
                    state.epoch_length = state.epoch_length or state.epoch_iteration
                    continue
                state.batch, state.output = batch, None
                state.count_iteration()
                yield Events.ITERATION_STARTED
                state.output = self._process_fn(self, state.batch)
                for metric in self.attached_metrics.values():
                    metric.observe(state.output)
                yield Events.ITERATION_COMPLETED
            state.in_epoch = False
            for name, metric in self.attached_metrics.items():
                state.metrics.update(metric.report(name))
            yield Events.EPOCH_COMPLETED

    def _batches(self) -> Iterator[Any]:
        """The data over and over, with `_END` after each pass, starting where the engine left off."""
        data = itertools.repeat(None) if self._data is None else self._data
        if self._batches_read == length_of(data):
            self._batches_read = 0
        while True:
            for batch in itertools.islice(data, self._batches_read, None):
                self._batches_read += 1
                yield batch
            if self._batches_read == 0:
                raise DataError(
                    f"The data has nothing to give after {self.state.iteration} iterations. A generator can be "
                    "read only once: pass a list, a DataLoader or another object that can be iterated again."
                )
            self._batches_read = 0
            yield _END

    def _require_known(self, event: Hashable) -> None:
        if event not in self._subscriptions:
            raise ConfigError(f"{event!r} is not an event of this engine. Add it with register_events() first.")

    def _unsubscribe(self, event: Hashable, matches: Callable[[Subscription], bool]) -> None:
        for name, _ in Trigger.of(event).entries:
            self._subscriptions[name] = tuple(s for s in self._subscriptions[name] if not matches(s))
