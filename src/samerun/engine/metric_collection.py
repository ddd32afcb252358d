"""A set of named metrics that see the same batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from samerun.base import nested
from samerun.base.errors import NotComputableError
from samerun.parallel.layout import Layout


class StepOutput(NamedTuple):
    """The output of a step on one micro-batch, with what a metric may need beside it."""

    output: Any
    batch: Any = None
    size: int | None = None
    position: int = 0  # restores the order of micro-batches that went to different ranks
    device: torch.device | None = None  # the device that the step ran on


class MetricLike(Protocol):
    is_running: bool

    def reset(self) -> None: ...
    def observe(self, step: StepOutput) -> None: ...
    def finish_iteration(self) -> None: ...
    def synchronize(self, layout: Layout) -> None: ...
    def load_merged(self, states: Sequence[dict[str, Any]]) -> None: ...
    def prepare_to_merge(self) -> None: ...
    def report(self, name: str) -> dict[str, Any]: ...
    def sources(self) -> Sequence["MetricLike"]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, saved: dict[str, Any]) -> None: ...


class MetricCollection(dict[str, MetricLike]):
    def sources(self) -> list[MetricLike]:
        """The metrics that hold state, each once, however many others are computed from it."""
        return list({id(source): source for metric in self.values() for source in metric.sources()}.values())

    def reset(self, *, running_too: bool = True) -> None:
        for source in self.sources():
            if running_too or not source.is_running:
                source.reset()

    def observe(self, iteration: Sequence[StepOutput], layout: Layout | None = None) -> None:
        """Update with all of this rank's micro-batches of one iteration."""
        for source in self.sources():
            for step in iteration:
                source.observe(step)
            if layout is not None and source.is_running:
                source.synchronize(layout)
            source.finish_iteration()

    def synchronize(self, layout: Layout) -> None:
        """Merge each metric across ranks. Running metrics are skipped, since `observe` has merged them."""
        for source in self.sources():
            if not source.is_running:
                source.synchronize(layout)

    def report(self, prefix: str = "", *, only_running: bool = False, if_computable: bool = False) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, metric in sorted(self.items()):
            try:
                values |= metric.report((prefix + name).rstrip("/")) if metric.is_running or not only_running else {}
            except NotComputableError:
                if not if_computable:
                    raise
        return values

    def state_dict(self) -> dict[str, Any]:
        return {name: metric.state_dict() for name, metric in sorted(self.items())}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in saved.keys() & self.keys():
            self[name].load_state_dict(saved[name])

    def states_by_rank(self, layout: Layout) -> list[dict[str, Any]]:
        """Each rank's state, unmerged: merging would change the order of summation in the rest of the epoch."""
        return layout.gather("the training metrics", nested.to_device(self.state_dict(), torch.device("cpu")))

    def load_own_share(self, by_rank: list[dict[str, Any]], layout: Layout) -> None:
        """Load this rank's saved state. With fewer ranks than before, the extra states are assigned round-robin."""
        self.reset()
        for name in by_rank[0].keys() & self.keys():
            metric, saved = self[name], [states[name] for states in by_rank]
            if own := saved[:1] if metric.is_running else saved[layout.rank :: layout.size]:
                metric.load_merged(own)
