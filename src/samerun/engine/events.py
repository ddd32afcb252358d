"""Events, and the filters that say on which of their occurrences a handler runs."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from enum import Enum
from typing import Any

from samerun.base.errors import ConfigError, require_count

EventFilter = Callable[[Any, int], bool]


@dataclass(frozen=True)
class Trigger:
    """One or more events, each with a filter or without."""

    entries: tuple[tuple[Hashable, EventFilter | None], ...]

    @classmethod
    def of(cls, event: Hashable) -> "Trigger":
        return event if isinstance(event, Trigger) else cls(((event, None),))

    def __or__(self, other: Hashable) -> "Trigger":
        return Trigger(self.entries + Trigger.of(other).entries)


class EventEnum(Enum):
    """Subclass this to name events of your own that take filters and `|`."""

    def __call__(
        self,
        event_filter: EventFilter | None = None,
        *,
        every: int | None = None,
        once: int | Iterable[int] | None = None,
    ) -> Trigger:
        """This event, but only every nth time, at the given counts, or when `event_filter(engine, count)`."""
        if sum(option is not None for option in (event_filter, every, once)) != 1:
            raise ConfigError(f"{self}(...) takes exactly one of every, once and event_filter.")
        if every is not None:
            require_count("every", every)
            return self(lambda engine, count: count % every == 0)
        if once is not None:
            counts = set(once) if isinstance(once, Iterable) else {once}
            for count in counts:
                require_count("once", count)
            return self(lambda engine, count: count in counts)
        if not callable(event_filter):
            raise TypeError(f"event_filter must be a function of (engine, count), not {event_filter!r}.")
        return Trigger(((self, event_filter),))

    def __or__(self, other: Hashable) -> Trigger:
        return Trigger.of(self) | other


class Events(EventEnum):
    STARTED = "started"
    EPOCH_STARTED = "epoch_started"
    ITERATION_STARTED = "iteration_started"
    ITERATION_COMPLETED = "iteration_completed"
    EVALUATION_COMPLETED = "evaluation_completed"
    EPOCH_COMPLETED = "epoch_completed"
    TERMINATE = "terminate"
    INTERRUPT = "interrupt"
    COMPLETED = "completed"
    EXCEPTION_RAISED = "exception_raised"


# The attribute of the state that a filter counts in. Any other event counts its own occurrences.
COUNTED_IN: dict[Hashable, str] = {
    Events.STARTED: "epoch",
    Events.EPOCH_STARTED: "epoch",
    Events.ITERATION_STARTED: "iteration",
    Events.ITERATION_COMPLETED: "iteration",
    Events.EPOCH_COMPLETED: "epoch",
    Events.COMPLETED: "epoch",
}
