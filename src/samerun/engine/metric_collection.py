"""A set of named metrics that see the same batches."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from samerun.base import nested, seeds
from samerun.base.errors import ConfigError, NotComputableError
from samerun.engine.usage import Usage
from samerun.parallel.layout import Layout


class StepOutput(NamedTuple):
    """The output of a step on one micro-batch, with what a metric may need beside it."""

    output: Any
    batch: Any = None
    size: int | None = None
    position: int = 0  # restores the order of micro-batches that went to different ranks
    device: torch.device | None = None  # the device that the step ran on
    key: seeds.Key | None = None  # seeds what a metric draws for it


class MetricLike(Protocol):
    is_running: bool
    has_own_source: bool

    @property
    def depends_on_order(self) -> bool: ...
    def default_usage(self) -> Usage: ...
    def reset(self) -> None: ...
    def drop_samples(self) -> None: ...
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
    """A source with a usage other than `EpochWise` or `BatchFiltered` is merged across ranks in every iteration."""

    def __init__(self, metrics: Mapping[str, MetricLike] | None = None) -> None:
        super().__init__(metrics or {})
        self._usages: dict[str, Usage] = {}  # those that were asked for
        self._is_chosen: dict[Usage, Callable[[], bool]] = {}  # whether a filter passes the current iteration
        self._last: Sequence[StepOutput] = ()
        self._sources_of: dict[str, MetricLike] | None = None
        self._by_source: Iterable[tuple[MetricLike, Usage]] = ()

    def add(self, name: str, metric: MetricLike, usage: Usage | None, engine: Any) -> None:
        if self.get(name, metric) is not metric:
            raise ConfigError(f"Another metric is attached as {name!r} already. Choose another name.")
        in_use = {id(source): each for source, each in self._sources()}
        for source in metric.sources():
            if id(source) in in_use and in_use[id(source)] != (usage or source.default_usage()):
                raise ConfigError(
                    f"{name!r} uses a {type(source).__name__} that is attached with another usage already, and one "
                    "object cannot measure both. Make one for each usage."
                )
        self[name], self._sources_of = metric, None
        if usage is not None:
            self._usages[name] = usage
            if passes := usage.event_filter:
                self._is_chosen[usage] = lambda: passes(engine, engine.state.iteration)

    def names_of(self, metric: MetricLike, usage: Usage | None) -> list[str]:
        """The names under which `metric` is attached: with `usage`, if one is given."""
        names = (name for name, each in self.items() if each is metric)
        return [name for name in names if usage is None or usage == self._usages.get(name, metric.default_usage())]

    def remove(self, name: str) -> None:
        del self[name]
        self._usages.pop(name, None)

    def is_running(self, name: str) -> bool:
        """Whether it is reported after every iteration."""
        return self._usages[name].reports_each == "iteration" if name in self._usages else self[name].is_running

    def sources(self) -> list[MetricLike]:
        """The metrics that hold state, each once, however many others are computed from it."""
        return [source for source, _ in self._sources()]

    def reset(self, *, running_too: bool = True) -> None:
        for source, usage in self._sources():
            if running_too or usage.resets_each != "run":
                source.reset()

    def observe(
        self, iteration: Sequence[StepOutput], layout: Layout | None = None, catch_up: Callable[[], None] = lambda: None
    ) -> None:
        """Update with all of this rank's micro-batches of one iteration. `catch_up` is that of a `Runner`."""
        for source, usage in self._sources():
            if usage.event_filter and not self._is_chosen[usage]():
                continue
            if usage.resets_each == "iteration":
                source.reset()
            if usage.updates_each == "iteration":
                _update(source, usage, iteration, layout, catch_up)
                source.finish_iteration()
            elif source.has_own_source:
                _update(source, usage, iteration, layout)
            else:
                self._last = iteration

    def synchronize(self, layout: Layout | None) -> None:
        """At the end of an epoch, make the updates that wait for it, and merge what `observe` has not merged."""
        for source, usage in self._sources():
            if usage.updates_each == "epoch":
                if not source.has_own_source:
                    _update(source, usage, self._last, layout)
                source.finish_iteration()
            elif layout is not None and not _is_always_merged(source, usage):
                _merge(source, layout)
        self._last = ()

    def report(self, prefix: str = "", *, only_running: bool = False, if_computable: bool = False) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, metric in sorted(self.items()):
            try:
                if not only_running or self.is_running(name):
                    values |= metric.report((prefix + name).rstrip("/"))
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
        states = self.state_dict()
        if layout.is_bitwise and layout.rank > 0:  # where the ranks take turns, rank 0 has all the samples
            in_turns = {name for name in self if all(each.depends_on_order for each in self[name].sources())}
            states = {name: each for name, each in states.items() if name not in in_turns}
        return layout.gather("the training metrics", _on_cpu(states))

    def load_own_share(self, by_rank: list[dict[str, Any]], layout: Layout) -> None:
        """Load this rank's saved state. With fewer ranks than before, the extra states are assigned round-robin."""
        self.reset()
        for name in by_rank[0].keys() & self.keys():
            metric, saved = self[name], [states[name] for states in by_rank if name in states]
            is_merged = _is_always_merged(metric, self._usages.get(name, metric.default_usage()))
            holders = 1 if layout.is_bitwise else layout.size  # turns at a metric start from rank 0's state
            share = saved[layout.rank :: holders] if layout.rank < holders else []
            if own := saved[:1] if is_merged else share:
                metric.load_merged(own)

    def _sources(self) -> Iterable[tuple[MetricLike, Usage]]:
        """Cached, since every iteration asks."""
        if self._sources_of != self:
            self._sources_of = dict(self)
            by_id = {
                id(source): (source, self._usages.get(name) or source.default_usage())
                for name, metric in self.items()
                for source in metric.sources()
            }
            self._by_source = list(by_id.values())
        return self._by_source


def is_measured_in_turns(source: MetricLike, layout: Layout) -> bool:
    """If so, observing it on that layout is a collective."""
    return layout.is_bitwise and layout.size > 1 and source.depends_on_order


def _is_always_merged(metric: MetricLike, usage: Usage) -> bool:
    return metric.is_running or usage.reports_each == "iteration" or usage.resets_each == "run"


def _update(
    source: MetricLike,
    usage: Usage,
    iteration: Sequence[StepOutput],
    layout: Layout | None,
    catch_up: Callable[[], None] = lambda: None,
) -> None:
    merging = layout if _is_always_merged(source, usage) else None
    if layout is not None and is_measured_in_turns(source, layout):
        _take_turns(source, iteration, layout, catch_up)
        if merging is None and layout.rank > 0:
            source.drop_samples()
        return
    if merging is not None and merging.rank > 0:  # every rank holds the earlier samples, which must count once
        source.drop_samples()
    for step in iteration:
        _observe(source, step)
    if merging is not None:
        _merge(source, merging)


def _take_turns(source: MetricLike, steps: Sequence[StepOutput], layout: Layout, catch_up: Callable[[], None]) -> None:
    """Hand rank 0's state from rank to rank, so that it sees the micro-batches in the order of one process."""
    own = {step.position: step for step in steps}
    first = None if layout.rank else _on_cpu(source.state_dict())
    catch_up()
    offers = layout.gather("the turns at a metric", (list(own), first))
    state: Any = offers[0][1]
    for position, rank in sorted((position, rank) for rank, (held, _) in enumerate(offers) for position in held):
        if rank == layout.rank:
            source.load_state_dict(state)
            _observe(source, own[position])
        catch_up()  # the metric may have called a sharded model
        state = layout.gather("a turn at a metric", _on_cpu(source.state_dict()) if rank == layout.rank else None)[rank]
    source.load_state_dict(state)


def _observe(source: MetricLike, step: StepOutput) -> None:
    if step.key is None:
        source.observe(step)
        return
    with seeds.preserved():
        seeds.reseed(step.key)
        source.observe(step)


def _merge(source: MetricLike, layout: Layout) -> None:
    if layout.is_bitwise and (layout.size == 1 or source.depends_on_order):
        # One process too computes the value on the CPU, where a merged state is.
        source.load_state_dict(layout.gather("the metrics", _on_cpu(source.state_dict()))[0])
    else:
        source.synchronize(layout)


def _on_cpu(state: dict[str, Any]) -> Any:
    return nested.to_device(state, torch.device("cpu"))
