"""Attaching handlers to events, and firing them."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from samerun.base.errors import ConfigError
from samerun.engine.events import COUNTED_IN, DataPass, Events, Phase, Trigger
from samerun.engine.state import State
from samerun.engine.subscriptions import Handle, Subscription, takes_engine

HandlerT = TypeVar("HandlerT", bound=Callable[..., Any])


class Dispatcher:
    def __init__(self) -> None:
        self.state = State()
        # Tuples, so that a handler may add or remove handlers while an event is firing.
        self._subscriptions: dict[Hashable, tuple[Subscription, ...]] = dict.fromkeys([*Events, *DataPass], ())
        self._counted_in = dict(COUNTED_IN)

    def add_event_handler(self, event: Hashable, handler: Callable[..., Any], *args: Any, **kwargs: Any) -> Handle:
        """Call `handler(engine, *args, **kwargs)` on `event`. The handler may leave out `engine`."""
        return self._subscribe(event, Phase.USERS, handler, args, kwargs)

    def add_phase(self, event: Hashable, phase: Phase, handler: Callable[..., Any]) -> Handle:
        """For built-in handlers, which have their place before or after the user's."""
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

    def _subscribe(
        self, event: Hashable, phase: Phase, handler: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Handle:
        added = []
        for name, event_filter in Trigger.of(event).entries:
            self._require_known(name)
            from_event = (None,) if name in (Events.EXCEPTION_RAISED, DataPass.STARTED) else ()
            with_engine = takes_engine(handler, from_event + args, kwargs)
            added.append((name, Subscription(handler, event_filter, with_engine, args, kwargs, phase)))
        for name, subscription in added:
            self._subscriptions[name] = tuple(sorted((*self._subscriptions[name], subscription), key=lambda s: s.phase))
        return Handle(lambda: self._unsubscribe(event, lambda s: any(s is own for _, own in added)))

    def _require_known(self, event: Hashable) -> None:
        if event not in self._subscriptions:
            raise ConfigError(f"{event!r} is not an event of this engine. Add it with register_events() first.")

    def _unsubscribe(self, event: Hashable, matches: Callable[[Subscription], bool]) -> None:
        for name, _ in Trigger.of(event).entries:
            self._subscriptions[name] = tuple(s for s in self._subscriptions[name] if not matches(s))
