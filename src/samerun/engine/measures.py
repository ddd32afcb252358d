"""A set of named metrics that see the same batches."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch

from samerun.base.errors import NotComputableError
from samerun.parallel.layout import Layout


class Seen(NamedTuple):
    """One batch, as a metric is shown it."""

    output: Any
    batch: Any = None
    size: int | None = None
    position: int = 0  # orders batches that went to different processes
    device: torch.device | None = None  # where the step saw the batch


class Measure(Protocol):
    is_running: bool

    def reset(self) -> None: ...
    def observe(self, seen: Seen) -> None: ...
    def finish_iteration(self) -> None: ...
    def synchronize(self, layout: Layout) -> None: ...
    def report(self, name: str) -> dict[str, Any]: ...
    def sources(self) -> Sequence["Measure"]: ...
    def state_dict(self) -> dict[str, Any]: ...
    def load_state_dict(self, saved: dict[str, Any]) -> None: ...


class Measures(dict[str, Measure]):
    def sources(self) -> list[Measure]:
        """The metrics that hold state, each once, however many others are computed from it."""
        return list({id(source): source for metric in self.values() for source in metric.sources()}.values())

    def reset(self, *, running_too: bool = True) -> None:
        for source in self.sources():
            if running_too or not source.is_running:
                source.reset()

    def observe(self, iteration: Sequence[Seen]) -> None:
        """Take in the batch of one iteration, in as many parts as it was run in."""
        for source in self.sources():
            for seen in iteration:
                source.observe(seen)
            source.finish_iteration()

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
