"""Metrics that are a total over a count, and so do not depend on the batches."""

import copy
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from samerun.base import nested
from samerun.base.denominators import denominator_of
from samerun.base.errors import ConfigError, NotComputableError
from samerun.base.scalars import widest
from samerun.engine.metric_collection import StepOutput
from samerun.engine.usage import RUNNING_BATCH_WISE, SingleEpochRunningBatchWise, Usage
from samerun.metrics.adapters import as_metric
from samerun.metrics.merging import Rule
from samerun.metrics.metric import Device, Metric, Transform, pair_if_any
from samerun.metrics.per_class import Averaged, Classification, UndefinedMetricWarning
from samerun.parallel.layout import Layout


class Mean(Metric):
    merge: ClassVar[Mapping[str, Rule]] = {"_total": "sum", "_count": "sum"}

    def reset(self) -> None:
        self._total: Any = 0.0
        self._count: Any = 0.0

    def compute(self) -> Any:
        if not self._count:
            raise self._not_computable()
        mean = (self._total / self._count).cpu()
        return mean if mean.ndim else mean.item()


class Average(Mean):
    """The mean of a value per sample, `(N,)` or `(N, K)`, or of one number per batch.

    An engine weights that one number by the samples of its batch. By default it is the step's loss.
    """

    def update(self, output: Any, samples: int = 1) -> None:
        if isinstance(output, tuple) and len(output) > 1 and getattr(output[1], "ndim", 0) > 0:
            output = output[0]  # the loss of (loss, y_pred, y)
        elif isinstance(output, Mapping) and "loss" in output:
            output = sum(output["loss"].values()) if isinstance(output["loss"], Mapping) else output["loss"]
        try:
            values = _wide(output)
        except (TypeError, ValueError, RuntimeError):
            raise ConfigError(f"Average needs numbers, not a {type(output).__name__}. Set output_transform.") from None
        if values.ndim:
            self._add(_total=values.sum(0), _count=len(values))
        else:
            self._add(_total=values * samples, _count=samples)

    def _update_from(self, step: StepOutput) -> None:
        self.update(self._transformed(step), step.size or 1)


class Loss(Mean):
    """What `loss_fn(y_pred, y)` would give for all the samples as one batch.

    Each batch is weighted by the count that its loss is a mean over: `count_fn(y)` if given, else the
    denominator of a known torch loss, else the batch size. `batch_size` is Ignite's name for `count_fn`.
    """

    higher_is_better = False

    def __init__(
        self,
        loss_fn: Callable[[Any, Any], torch.Tensor],
        output_transform: Transform = None,
        batch_size: Callable[[Any], Any] | None = None,
        device: Device = None,
        *,
        count_fn: Callable[[Any], Any] | None = None,
        skip_unrolling: bool = True,
    ) -> None:
        if not skip_unrolling:
            raise ConfigError("Loss gives loss_fn the output as it is. Stack lists of samples in output_transform.")
        if count_fn is not None and batch_size is not None:
            raise ConfigError("batch_size and count_fn are two names for one function. Keep one.")
        denominator = denominator_of(loss_fn)
        self._loss_fn = loss_fn
        self._count_fn: Callable[[Any], Any] = count_fn or batch_size or denominator.count or nested.count_samples
        self._is_sum = denominator.is_sum
        super().__init__(output_transform, device)

    def update(self, output: Any) -> None:
        parts = self._arguments(output)  # not made into tensors: a loss may take tuples or dicts of them
        has_options = isinstance(parts, tuple | list) and len(parts) == 3 and isinstance(parts[2], Mapping)
        y_pred, y = (
            parts[:2] if has_options or (isinstance(parts, tuple | list) and len(parts) == 2) else self._pair(parts)
        )
        loss = _wide(self._loss_fn(y_pred, y, **(parts[2] if has_options else {})))
        if loss.ndim:
            raise ConfigError(f"loss_fn gave shape {tuple(loss.shape)}. It must reduce the batch to one number.")
        count = _wide(self._count_fn(y)).to(loss.device)
        share = loss if self._is_sum else loss * count
        self._add(_total=torch.where(count > 0, share, 0.0), _count=count)  # a mean over nothing is NaN

    def compute(self) -> float:
        mean: float = super().compute()
        return float(self._total) if self._is_sum else mean

    def _arguments(self, output: Any) -> Any:
        if isinstance(output, Mapping) and {"y_pred", "y", "criterion_kwargs"} <= output.keys():
            return output["y_pred"], output["y"], output["criterion_kwargs"]
        return pair_if_any(output)


class MeanSquaredError(Mean):
    """The mean squared error over every element."""

    higher_is_better = False
    power: ClassVar[int] = 2

    def update(self, output: Any) -> None:
        y_pred, y = (each.squeeze(1) if each.ndim == 2 else each for each in self._pair(output))
        if y_pred.shape != y.shape:  # broadcasting would give a number, and a wrong one
            raise ConfigError(
                f"{type(self).__name__} got y_pred of shape {tuple(y_pred.shape)} and y of shape {tuple(y.shape)}."
            )
        self._add(_total=(_wide(y_pred) - _wide(y)).abs().pow(self.power).sum(), _count=y.numel())


class MeanAbsoluteError(MeanSquaredError):
    """The mean absolute error over every element."""

    power = 1


class Perplexity(Classification, Mean):
    """The exponential of the cross-entropy per target. `y_pred` holds logits that line up with `y`."""

    higher_is_better = False

    def update(self, output: Any) -> None:
        logits, y = self._rows(output)
        if logits.ndim == y.ndim:
            raise ConfigError("Perplexity needs a logit for every class, and one label for every target.")
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        each = F.cross_entropy(logits, y.long(), ignore_index=self._ignore_index, reduction="none")
        self._add(_total=_wide(each).sum(), _count=self._counted(y).sum())

    def compute(self) -> float:
        return _wide(super().compute()).exp().item()


class RunningAverage(Metric):
    """`alpha * previous + (1 - alpha) * src` after each iteration. `src` defaults to `Average`.

    With `epoch_bound` it starts anew in each epoch. If given, that overrules the `usage` of `attach`, as in Ignite.
    """

    is_running = True

    def __init__(
        self,
        src: Any = None,
        alpha: float = 0.98,
        output_transform: Transform = None,
        epoch_bound: bool | None = None,
        device: Device = None,
    ) -> None:
        if not 0 < alpha <= 1:
            raise ConfigError(f"alpha must be above 0 and at most 1, not {alpha!r}.")
        if src is not None and (output_transform is not None or device is not None):
            raise ConfigError("With a src, RunningAverage takes no output_transform or device. Give them to src.")
        # A copy, since it is reset at every iteration and the original may be measuring the epoch.
        self._src = Average(output_transform, device) if src is None else copy.deepcopy(as_metric(src))
        self._alpha = alpha
        self._epoch_bound = epoch_bound
        self._usage = SingleEpochRunningBatchWise() if epoch_bound else RUNNING_BATCH_WISE
        self.has_own_source = src is not None
        self.higher_is_better = self._src.higher_is_better
        super().__init__()

    @property
    def depends_on_order(self) -> bool:
        return any(source.depends_on_order for source in self._src.sources())

    def default_usage(self) -> Usage:
        return self._usage

    def reset(self) -> None:
        self._value: Any = None
        self._holds_samples = False  # between iterations, only if it averages over epochs
        self._src.reset()

    def drop_samples(self) -> None:
        self._src.reset()

    def update(self, output: Any) -> None:
        self._src.update(output)
        self.finish_iteration()

    def observe(self, step: StepOutput) -> None:
        self._holds_samples = True
        for source in self._src.sources():
            source.observe(step)

    def synchronize(self, layout: Layout) -> None:
        self._holds_samples = True
        for source in self._src.sources():
            source.synchronize(layout)

    def prepare_to_merge(self) -> None:
        for source in self._src.sources():
            source.prepare_to_merge()

    def finish_iteration(self) -> None:
        self._holds_samples = False
        try:
            with warnings.catch_warnings(action="ignore", category=UndefinedMetricWarning):
                value = self._src.compute()
        except NotComputableError:  # a batch without targets changes nothing
            return
        self._src.reset()
        old = value if self._value is None else self._value
        if any(isinstance(source, Averaged) for source in self._src.sources()):
            value, old = _or_else(value, old), _or_else(old, value)  # skip classes that a batch leaves NaN
        self._value = value if self._value is None else old * self._alpha + (1 - self._alpha) * value

    def compute(self) -> Any:
        if self._value is None:
            raise self._not_computable()
        return self._value

    def state_dict(self) -> dict[str, Any]:
        return {"_value": self._value} | ({"_src": self._src.state_dict()} if self._holds_samples else {})

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self._holds_samples = "_src" in saved

    def _chosen(self, usage: str | Usage | None) -> Usage | None:
        return super()._chosen(usage) if self._epoch_bound is None else self._usage

    def _merged(self, states: Sequence[dict[str, Any]]) -> dict[str, Any]:
        return states[0]  # all ranks have the same value


def _wide(value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach().to(widest(value.device))
    return torch.as_tensor(value, dtype=torch.float64)


def _or_else(value: Any, fallback: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.where(value.isnan(), fallback, value)
    return fallback if math.isnan(value) else value
