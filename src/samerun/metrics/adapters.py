"""Metrics from elsewhere: those of torchmetrics, and plain functions."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from samerun.base import nested
from samerun.base.errors import ConfigError
from samerun.base.scalars import to_floats
from samerun.engine.metric_collection import MetricCollection, StepOutput
from samerun.metrics.merging import Rule
from samerun.metrics.metric import Metric, Transform
from samerun.metrics.torch_metric import TorchMetric


def as_metric(metric: Any, output_transform: Transform = None) -> Metric:
    """One of our metrics as it is, or a torchmetrics metric or a function `(batch, output)` made into one."""
    if isinstance(metric, Metric) and output_transform is None:
        return metric
    if any(cls.__module__.startswith("torchmetrics.") for cls in type(metric).__mro__):
        return TorchMetric(metric, output_transform)
    if callable(metric) and not isinstance(metric, type):
        return _Function(metric, output_transform)
    raise ConfigError(
        f"{metric!r} cannot be used as a metric. Give an instance of Metric, as in sr.metrics.Accuracy(), "
        "a torchmetrics metric, or a function (batch, output) that returns a dict of means."
    )


def as_collection(metrics: Any) -> MetricCollection:
    """From a dict by name, or from one function or collection whose own names are then used."""
    if isinstance(metrics, Metric | list | tuple):
        raise ConfigError('metrics must be a dict by name, such as {"accuracy": sr.metrics.Accuracy()}.')
    named = metrics if isinstance(metrics, Mapping) else {} if metrics is None else {"": metrics}
    return MetricCollection({name: as_metric(metric) for name, metric in named.items()})


class _Function(Metric):
    """Averages the means that a function returns for each batch, weighted by batch size."""

    merge: ClassVar[Mapping[str, Rule]] = {"_sums": lambda one, other: _added(one, other)}

    def __init__(self, function: Callable[[Any, Any], Any], output_transform: Transform) -> None:
        try:
            inspect.signature(function).bind("batch", "output")
        except TypeError:
            raise ConfigError(
                f"A function given as a metric takes (batch, output), and {function!r} does not. For one that needs "
                "all predictions at once, use sr.metrics.EpochMetric(lambda y_pred, y: ...)."
            ) from None
        self._function = function
        super().__init__(output_transform)

    def reset(self) -> None:
        self._sums: dict[str | None, tuple[Any, int]] = {}

    def update(self, output: Any) -> None:
        """Takes `(batch, output)`."""
        self._update_from(StepOutput(output[1], output[0], nested.count_samples(output[0])))

    def compute(self) -> Any:
        if not self._sums:
            raise self._not_computable()
        totals = to_floats([total for total, _ in self._sums.values()])
        means = {name: total / self._sums[name][1] for name, total in zip(self._sums, totals, strict=True)}
        return means.get(None, means)

    def _update_from(self, step: StepOutput) -> None:
        batch = step.batch if step.device is None else nested.to_device(step.batch, step.device)
        result, size = self._function(batch, self._transformed(step)), step.size or 1
        sums = {}
        for name, value in (result if isinstance(result, Mapping) else {None: result}).items():
            mean = value.detach() if isinstance(value, torch.Tensor) else torch.tensor(value, dtype=torch.float64)
            if mean.numel() != 1:
                raise ConfigError(f"The metric function gave shape {tuple(mean.shape)} for {name!r}. Return its mean.")
            sums[name] = ((mean if mean.is_mps else mean.double()).reshape(()) * size, size)
        self._sums = _added(self._sums, sums)


def _added(one: dict[Any, tuple[Any, int]], other: dict[Any, tuple[Any, int]]) -> dict[Any, tuple[Any, int]]:
    both = {name: (one[name][0] + total, one[name][1] + size) for name, (total, size) in other.items() if name in one}
    return one | other | both
