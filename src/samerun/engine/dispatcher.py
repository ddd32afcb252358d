"""Attaching handlers to events, and firing them."""

import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from samerun.base.errors import ConfigError
from samerun.engine.events import COUNTED_IN, DataPass, EventFilter, Events, Phase, Trigger
from samerun.engine.state import State

HandlerT = TypeVar("HandlerT", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class Subscription:
    handler: Callable[..., Any]
    event_filter: EventFilter | None
    takes_engine: bool
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    phase: Phase


class RemovableHandle:
    """Removes a handler on `remove()`, or at the end of a `with` block."""

    def __init__(self, remove: Callable[[], None]) -> None:
        self.remove = remove

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class Dispatcher:
    def __init__(self) -> None:
        self.state = State()
        # Tuples, so that a handler may add or remove handlers while an event is firing.
        self._subscriptions: dict[Hashable, tuple[Subscription, ...]] = dict.fromkeys([*Events, *DataPass], ())
        self._counted_in = dict(COUNTED_IN)
        self.last_event_name: Hashable | None = None

    def add_event_handler(
        self, event: Hashable = None, handler: Any = None, *args: Any, **kwargs: Any
    ) -> RemovableHandle:
        """Call `handler(engine, *args, **kwargs)` on `event`. The handler may leave out `engine`.

        The handle that comes back has `remove()`, and works in a `with` block.
        """
        event = kwargs.pop("event_name", None) if event is None else event  # Ignite's keyword
        return self._subscribe(event, Phase.USERS, handler, args, kwargs)

    def add_phase(self, event: Hashable, phase: Phase, handler: Callable[..., Any]) -> RemovableHandle:
        """Add a built-in handler. `phase` says whether it runs before or after the user's handlers."""
        return self._subscribe(event, phase, handler, (), {})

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

    def event_handlers(self, *events: Hashable) -> list[functools.partial[Any]]:
        """Those of `events`, or else of all events, each with the arguments that it was added with."""
        found = (each for event in events or self._subscriptions for each in self._subscriptions[event])
        return [functools.partial(each.handler, *each.args, **each.kwargs) for each in found]

    def is_watched(self, event: Hashable) -> bool:
        return bool(self._subscriptions[event])

    def has_registered_events(self, event: Hashable) -> bool:
        return event in self._subscriptions

    def register_events(self, *events: Hashable, event_to_attr: Mapping[Any, str] | None = None) -> None:
        """Add custom events. `event_to_attr` names the state attribute that filters such as `every=` read."""
        for event in events:
            self._subscriptions.setdefault(event, ())
        for event, attribute in (event_to_attr or {}).items():
            self._counted_in[event] = attribute
            vars(self.state).setdefault(attribute, 0)

    def fire_event(self, event: Hashable, *event_args: Any, through: Callable[[Any, Any], None] | None = None) -> None:
        """Call the handlers of `event`. `through(handler, call)` makes each call, in order to watch it."""
        self._require_known(event)
        self.last_event_name = event
        if attribute := self._counted_in.get(event):
            count = getattr(self.state, attribute)
        else:
            count = self.state.occurrences[str(event)] = self.state.occurrences.get(str(event), 0) + 1
        for each in self._subscriptions[event]:
            if each.event_filter is None or each.event_filter(self, count):
                leading = (self, *event_args) if each.takes_engine else event_args
                if through is None:
                    each.handler(*leading, *each.args, **each.kwargs)
                else:
                    through(each.handler, functools.partial(each.handler, *leading, *each.args, **each.kwargs))

    def _subscribe(
        self, event: Hashable, phase: Phase, handler: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> RemovableHandle:
        added = []
        for name, event_filter in Trigger.of(event).entries:
            self._require_known(name)
            from_event = (None,) if name in (Events.EXCEPTION_RAISED, DataPass.STARTED) else ()
            with_engine = _takes_engine(handler, from_event + args, kwargs)
            added.append((name, Subscription(handler, event_filter, with_engine, args, kwargs, phase)))
        for name, subscription in added:
            self._subscriptions[name] = tuple(sorted((*self._subscriptions[name], subscription), key=lambda s: s.phase))
        return RemovableHandle(lambda: self._unsubscribe(event, lambda s: any(s is own for _, own in added)))

    def _require_known(self, event: Hashable) -> None:
        if event not in self._subscriptions:
            raise ConfigError(f"{event!r} is not an event of this engine. Add it with register_events() first.")

    def _unsubscribe(self, event: Hashable, matches: Callable[[Subscription], bool]) -> None:
        for name, _ in Trigger.of(event).entries:
            self._subscriptions[name] = tuple(s for s in self._subscriptions[name] if not matches(s))


def _takes_engine(handler: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether `handler` accepts the engine before `args`. Raises if it cannot be called with or without it."""
    if not callable(handler):
        raise TypeError(f"A handler must be callable, not {handler!r}.")
    try:
        signature = inspect.signature(handler)
    except ValueError:  # some built-in functions have no signature
        return True
    for leading in ((None,), ()):
        try:
            signature.bind(*leading, *args, **kwargs)
        except TypeError:
            continue
        return bool(leading)
    raise ConfigError(
        f"The handler {getattr(handler, '__name__', handler)}{signature} cannot be called with "
        f"{len(args)} positional arguments and {sorted(kwargs) or 'no keywords'}, with or without the engine first."
    )
