"""When an attached metric is reset, updated and reported. The names are Ignite's."""

from typing import Any, ClassVar, Literal

from samerun.base.errors import require_choice
from samerun.engine.events import EventFilter, Events


class Usage:
    usage_name: ClassVar[str]
    resets_each: ClassVar[Literal["iteration", "epoch", "run"]] = "epoch"
    updates_each: ClassVar[Literal["iteration", "epoch"]] = "iteration"
    reports_each: ClassVar[Literal["iteration", "epoch"]] = "epoch"
    event_filter: EventFilter | None = None  # chooses the iterations that are measured

    @staticmethod
    def of(usage: "str | Usage") -> "Usage":
        if isinstance(usage, Usage):
            return usage
        require_choice("usage", usage, _BY_NAME)
        return _BY_NAME[usage]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Usage) and type(other) is type(self) and other.event_filter is self.event_filter

    def __hash__(self) -> int:
        return hash((type(self), self.event_filter))


class EpochWise(Usage):
    """The value of each epoch."""

    usage_name = "epoch_wise"


class BatchWise(Usage):
    """The value of each iteration."""

    usage_name = "batch_wise"
    resets_each = reports_each = "iteration"


class RunningBatchWise(Usage):
    """After each iteration, the value of the run so far."""

    usage_name = "running_batch_wise"
    resets_each, reports_each = "run", "iteration"


class SingleEpochRunningBatchWise(Usage):
    """After each iteration, the value of the epoch so far."""

    usage_name = "single_epoch_running_batch_wise"
    reports_each = "iteration"


class RunningEpochWise(Usage):
    """One update after each epoch: with the epoch's value of a `RunningAverage`'s source, else with the last output."""

    usage_name = "running_epoch_wise"
    resets_each, updates_each = "run", "epoch"


class BatchFiltered(Usage):
    """The value of each epoch, over the iterations that `Events.ITERATION_COMPLETED(*args, **kwargs)` chooses."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        ((_, self.event_filter),) = Events.ITERATION_COMPLETED(*args, **kwargs).entries


EPOCH_WISE, RUNNING_BATCH_WISE = EpochWise(), RunningBatchWise()

_BY_NAME = {
    kind.usage_name: kind()
    for kind in (EpochWise, BatchWise, RunningBatchWise, SingleEpochRunningBatchWise, RunningEpochWise)
}
