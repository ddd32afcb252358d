"""Events, and the filters that say on which of their occurrences a handler runs."""

import sys
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from enum import Enum, IntEnum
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

    __hash__ = object.__hash__  # Enum's own is written in Python, and every update looks up several events

    def __call__(
        self,
        event_filter: EventFilter | None = None,
        *,
        every: int | None = None,
        once: int | Iterable[int] | None = None,
        before: int | None = None,
        after: int | None = None,
    ) -> Trigger:
        """This event, but only every nth time, at or between given counts, or when `event_filter(engine, count)`."""
        is_range = (every, before, after) != (None, None, None)
        if is_range + (once is not None) + (event_filter is not None) != 1:
            raise ConfigError(f"{self}(...) takes exactly one of once, event_filter, and every, before or after.")
        if is_range:
            for name, value, least in (("every", every, 1), ("before", before, 0), ("after", after, 0)):
                require_count(name, value, least)
            if before is None and after is None:
                return self(lambda engine, count: count % (every or 1) == 0)
            span = range((after or 0) + 1, sys.maxsize if before is None else before, every or 1)
            return self(lambda engine, count: count in span)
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
    """What an engine fires. An event takes the filters `every=`, `once=`, `before=`, `after=` and `event_filter=lambda
    engine, count: ...`, and `|` joins events.

    Only a `Trainer` fires `EVALUATION_COMPLETED`, and only a plain engine `DATALOADER_STOP_ITERATION`. A handler of
    `EXCEPTION_RAISED` is given the exception. A plain engine then ends without raising it, and a `Trainer` raises it.
    """

    STARTED = "started"
    EPOCH_STARTED = "epoch_started"
    GET_BATCH_STARTED = "get_batch_started"
    GET_BATCH_COMPLETED = "get_batch_completed"
    DATALOADER_STOP_ITERATION = "dataloader_stop_iteration"
    ITERATION_STARTED = "iteration_started"
    ITERATION_COMPLETED = "iteration_completed"
    EVALUATION_COMPLETED = "evaluation_completed"
    EPOCH_COMPLETED = "epoch_completed"
    TERMINATE_SINGLE_EPOCH = "terminate_single_epoch"
    TERMINATE = "terminate"
    INTERRUPT = "interrupt"
    COMPLETED = "completed"
    EXCEPTION_RAISED = "exception_raised"


class DataPass(EventEnum):
    """Fired around the start of each pass over the data, so that a resume can repeat the pass's shuffle."""

    STARTED = "sweep_started"
    CAUGHT_UP = "sweep_caught_up"  # the batches before the engine's position have been skipped


class Phase(IntEnum):
    """The order within one event, so that it does not matter in which order handlers were attached."""

    RESTORE = -2
    PREPARE = -1
    USERS = 0
    DECIDE = 1
    SCHEDULE = 2
    LOG = 3
    CHECKPOINT = 4


# The state attribute that filters such as `every=` read. Any other event counts its own occurrences.
COUNTED_IN: dict[Hashable, str] = {
    Events.STARTED: "epoch",
    Events.EPOCH_STARTED: "epoch",
    Events.GET_BATCH_STARTED: "iteration",
    Events.GET_BATCH_COMPLETED: "iteration",
    Events.ITERATION_STARTED: "iteration",
    Events.ITERATION_COMPLETED: "iteration",
    Events.EPOCH_COMPLETED: "epoch",
    Events.COMPLETED: "epoch",
    **dict.fromkeys(DataPass, "iteration"),
}
