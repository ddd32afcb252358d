"""The base of all metrics, and metrics that are computed from others."""

import functools
import operator
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
import torch

from samerun.base import nested
from samerun.base.errors import ConfigError, NotComputableError, require_choice
from samerun.checkpoint.codec import is_saveable
from samerun.engine.engine import Engine
from samerun.engine.metric_collection import StepOutput
from samerun.engine.usage import EPOCH_WISE, RUNNING_BATCH_WISE, Usage
from samerun.metrics.merging import POSITIONS, Rule, merge_states
from samerun.parallel.layout import Layout

Transform = Callable[[Any], Any] | None
Device = str | torch.device | None

# A larger matrix is reported only whole, and so stays out of the logs.
_MOST_MATRIX_ENTRIES = 1024


def _operator(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    """The method for `metric + x`, and the one for `x + metric`."""
    return lambda self, x: MetricsLambda(function, self, x), lambda self, x: MetricsLambda(function, x, self)


class Metric(ABC):
    """A subclass implements `reset`, `update` and `compute`.

    `merge` names the attributes that hold the state, each with the way to join it across processes:
    "sum", "min", "max", "cat" for a list, or a function of two values. Without it, every attribute that
    holds plain data is saved in checkpoints, and the metric works on one process only.

    `higher_is_better` spares users from giving a `mode`. `update` gets `(y_pred, y)` from the step's output, or the
    entries that `required_output_keys` names, or `output_transform(output)`. Metrics combine by arithmetic, indexing
    and a tensor's methods. A matrix of more than 1,024 entries is returned but not logged.
    """

    merge: ClassVar[Mapping[str, Rule]] = {}
    higher_is_better: bool | None = None
    is_running = False  # reported after every iteration, and not reset between epochs
    has_own_source = False  # gathers samples in another metric, until `finish_iteration` takes its value
    required_output_keys: tuple[str, ...] | None = None  # the entries of a dict output that `update` is given

    # Class-level defaults, for a subclass that does not call `super().__init__`.
    output_transform: Transform = None
    device: torch.device | None = None

    def __init__(self, output_transform: Transform = None, device: Device = None) -> None:
        if isinstance(output_transform, Metric):
            raise TypeError(
                f"{type(self).__name__} reads the step's output, not another metric. Leave out the "
                f'{type(output_transform).__name__}. For Ignite\'s mIoU(cm), write IoU(average="macro").'
            )
        if output_transform is not None and not callable(output_transform):
            raise TypeError(f"output_transform must be a function of the step's output, not {output_transform!r}.")
        for name, rule in self.merge.items():
            if not callable(rule):
                require_choice(f"The merge rule of {name}", rule, ("sum", "min", "max", "cat"))
        self.output_transform = output_transform
        self.device = None if device is None else torch.device(device)
        vars(self).setdefault("_device", self.device or torch.device("cpu"))  # which metrics written for Ignite read
        self.reset()

    @abstractmethod
    def reset(self) -> None:
        """Forget every sample."""

    @abstractmethod
    def update(self, output: Any) -> None:
        """Take in a batch, usually as `(y_pred, y)`."""

    @abstractmethod
    def compute(self) -> Any:
        """The value over all samples since `reset`. It never waits for another process."""

    def attach(self, engine: Engine, name: str, usage: str | Usage | None = None) -> None:
        """Measure `engine`, and put the value in `engine.state.metrics`: before each epoch ends, or as `usage` says.

        `usage` is an object such as `EpochWise()`, or its name, such as "epoch_wise" or "running_batch_wise".
        """
        engine.attached_metrics.add(name, self, self._chosen(usage), engine)

    def detach(self, engine: Engine, usage: str | Usage | None = None) -> None:
        for name in engine.attached_metrics.names_of(self, self._chosen(usage)):
            engine.attached_metrics.remove(name)

    def is_attached(self, engine: Engine, usage: str | Usage | None = None) -> bool:
        return bool(engine.attached_metrics.names_of(self, self._chosen(usage)))

    @property
    def depends_on_order(self) -> bool:
        """Whether the state's last bits depend on the order of the batches. Under `bitwise`, ranks then take turns."""
        return any(rule not in ("cat", "min", "max") for rule in self.merge.values())

    def default_usage(self) -> Usage:
        return RUNNING_BATCH_WISE if self.is_running else EPOCH_WISE

    def state_dict(self) -> dict[str, Any]:
        if self.merge:
            state = {name: getattr(self, name) for name in self.merge} | {POSITIONS: vars(self).get(POSITIONS, {})}
        else:
            inner = {name: value.state_dict() for name, value in vars(self).items() if isinstance(value, Metric)}
            state = {name: value for name, value in vars(self).items() if is_saveable(value)} | inner
        return {name: nested.copied(value) for name, value in state.items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name, value in nested.to_device(saved, self.device or torch.device("cpu")).items():
            held = vars(self).get(name)
            if isinstance(held, Metric):
                held.load_state_dict(value)
            elif isinstance(held, defaultdict):
                vars(self)[name] = defaultdict(held.default_factory, value)
            else:
                vars(self)[name] = value

    def observe(self, step: StepOutput) -> None:
        """`update` with the part of a step's output that this metric reads."""
        earlier = {name: len(getattr(self, name)) for name, rule in self.merge.items() if rule == "cat"}
        with torch.no_grad():
            self._update_from(step)
        for name, count in earlier.items():
            positions = vars(self).setdefault(POSITIONS, {}).setdefault(name, [])
            positions[count:] = [step.position] * (len(getattr(self, name)) - count)

    def finish_iteration(self) -> None:  # noqa: B027
        """Called once all parts of an iteration's batch have been observed."""

    def drop_samples(self) -> None:
        """Forget what `synchronize` merges."""
        self.reset()

    def synchronize(self, layout: Layout) -> None:
        """Merge in the states of the other ranks. This is a collective."""
        if layout.size > 1:
            self.load_merged(layout.gather("the metrics", nested.to_device(self.state_dict(), torch.device("cpu"))))

    def load_merged(self, states: Sequence[dict[str, Any]]) -> None:
        """Load the merge of several `state_dict`s."""
        self.load_state_dict(states[0] if len(states) == 1 else self._merged(states))

    def prepare_to_merge(self) -> None:
        if not self.merge:
            raise ConfigError(
                f"{type(self).__name__} does not say how to join its state across processes. "
                'Name the attributes that hold it, as in merge = {"total": "sum", "count": "sum"}.'
            )

    def _merged(self, states: Sequence[dict[str, Any]]) -> dict[str, Any]:
        self.prepare_to_merge()
        return merge_states(states, self.merge)

    def report(self, name: str) -> dict[str, Any]:
        """The value under `name`, and each entry of an array or a dict under `name/entry`."""
        return _entries(name, self.compute())

    def sources(self) -> list["Metric"]:
        return [self]

    __add__, __radd__ = _operator(operator.add)
    __sub__, __rsub__ = _operator(operator.sub)
    __mul__, __rmul__ = _operator(operator.mul)
    __truediv__, __rtruediv__ = _operator(lambda a, b: _quotient(a, b))
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv)
    __mod__, __rmod__ = _operator(operator.mod)
    __pow__, __rpow__ = _operator(operator.pow)
    __iter__ = None  # or Python would iterate through __getitem__ for ever

    def __neg__(self) -> "MetricsLambda":
        return MetricsLambda(operator.neg, self)

    def __getitem__(self, entry: Any) -> "MetricsLambda":
        return self._in_same_direction(lambda value: value[entry])

    def mean(self) -> "MetricsLambda":
        return self._in_same_direction(lambda value: value if isinstance(value, float) else value.mean())

    if not TYPE_CHECKING:  # or no misspelt attribute would be a type error

        def __getattr__(self, name):
            """A tensor's method makes a metric that applies it to the value, as in `matrix.diag().sum()`."""
            if name.startswith("_") or not callable(getattr(torch.Tensor, name, None)):
                return object.__getattribute__(self, name)
            return functools.partial(MetricsLambda, functools.partial(_call_method, name), self)

    def _chosen(self, usage: str | Usage | None) -> Usage | None:
        return None if usage is None else Usage.of(usage)

    def _in_same_direction(self, function: Callable[[Any], Any]) -> "MetricsLambda":
        derived = MetricsLambda(function, self)
        derived.higher_is_better = self.higher_is_better
        return derived

    def _update_from(self, step: StepOutput) -> None:
        output, keys = self._transformed(step), self.required_output_keys
        if keys is not None and isinstance(output, Mapping):
            if missing := [key for key in keys if key not in output]:
                raise ConfigError(f"{type(self).__name__} needs {missing[0]!r}, and the step gave {list(output)}.")
            self.update(nested.detach(tuple(output[key] for key in keys)))
        else:
            self.update(nested.detach(self._arguments(output)))

    def _arguments(self, output: Any) -> Any:
        return pair_if_any(output)

    def _transformed(self, step: StepOutput) -> Any:
        return step.output if self.output_transform is None else self.output_transform(step.output)

    def _pair(self, output: Any) -> tuple[torch.Tensor, torch.Tensor]:
        pair = pair_if_any(output)
        if isinstance(pair, tuple | list) and len(pair) == 2:
            y_pred = torch.as_tensor(pair[0]).detach()
            return y_pred, torch.as_tensor(pair[1], device=y_pred.device).detach()
        given = f"a dict with {list(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise ConfigError(
            f'{type(self).__name__} needs predictions and targets, and got {given}. Return "y_pred" and "y" '
            "from the step, or pick them out with output_transform."
        )

    def _add(self, **amounts: Any) -> None:
        """Add to the named attributes. They stay tensors on their device, so no batch needs a device sync."""
        for name, amount in amounts.items():
            total = getattr(self, name)
            if isinstance(amount, torch.Tensor):
                amount = amount.to(self.device or amount.device)
                total = total.to(amount.device) if isinstance(total, torch.Tensor) else total
            setattr(self, name, total + amount)

    def _not_computable(self) -> NotComputableError:
        return NotComputableError(f"{type(self).__name__} has not seen a sample with a target yet.")


class MetricsLambda(Metric):
    """`function(*args, **kwargs)`, with each metric among the arguments replaced by its value."""

    def __init__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._function = function
        self._args = args
        self._kwargs = kwargs
        self.is_running = all(source.is_running for source in self.sources())

    def sources(self) -> list[Metric]:
        metrics = [each for each in (*self._args, *self._kwargs.values()) if isinstance(each, Metric)]
        return list({id(source): source for metric in metrics for source in metric.sources()}.values())

    def reset(self) -> None:
        for source in self.sources():
            source.reset()

    def update(self, output: Any) -> None:
        for source in self.sources():
            source.update(output)

    def compute(self) -> Any:
        def value_of(argument: Any) -> Any:
            return argument.compute() if isinstance(argument, Metric) else argument

        value = self._function(
            *map(value_of, self._args), **{key: value_of(each) for key, each in self._kwargs.items()}
        )
        return value.item() if isinstance(value, torch.Tensor) and value.ndim == 0 else value

    def state_dict(self) -> dict[str, Any]:
        return {"sources": [source.state_dict() for source in self.sources()]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for source, state in zip(self.sources(), saved["sources"], strict=True):
            source.load_state_dict(state)

    def load_merged(self, states: Sequence[dict[str, Any]]) -> None:
        for number, source in enumerate(self.sources()):
            source.load_merged([state["sources"][number] for state in states])


def pair_if_any(output: Any) -> Any:
    if isinstance(output, Mapping) and "y_pred" in output and "y" in output:
        return output["y_pred"], output["y"]
    if isinstance(output, tuple | list) and len(output) == 3 and getattr(output[0], "ndim", None) == 0:
        return output[1], output[2]  # after the loss
    return output


def _call_method(name: str, value: Any, *args: Any, **kwargs: Any) -> Any:
    tensor = torch.tensor(value, dtype=torch.float64) if isinstance(value, float) else torch.as_tensor(value)
    return getattr(tensor, name)(*args, **kwargs)


def _quotient(one: Any, other: Any) -> Any:
    """Dividing by 0 gives NaN or infinity with a warning, as it does for arrays, rather than ending a run."""
    are_numbers = isinstance(one, int | float) and isinstance(other, int | float)
    return float(np.float64(one) / other) if are_numbers else one / other


def _entries(name: str, value: Any) -> dict[str, Any]:
    plain = value
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        if value.ndim > 1 and np.prod(value.shape) > _MOST_MATRIX_ENTRIES:
            return {name: value}
        plain = value.tolist()
    parts = nested.children(plain)
    if parts is None:
        return {name: plain}
    entries = {name: value} if name else {}
    for part, item in parts.items():
        inner = _entries(f"{name}/{part}" if name else str(part), item)
        entries |= {key: each for key, each in inner.items() if nested.children(each) is None}
    return entries
