"""Metrics that only count, in constant memory and without a device sync."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from samerun.base.errors import ConfigError, require_choice, require_count
from samerun.base.scalars import widest
from samerun.metrics.merging import Rule
from samerun.metrics.metric import Device, Transform
from samerun.metrics.per_class import Averaged, Classification, UndefinedMetricWarning


class Counting(Classification):
    """With one score per target, `threshold` is needed: 0 for logits, 0.5 for probabilities.

    Invalid labels and NaN scores are counted in `update` and reported by `compute`, which avoids a device sync.
    """

    merge: ClassVar[Mapping[str, Rule]] = dict.fromkeys(
        ("_targets", "_not_labels", "_out_of_range", "_nan_scores"), "sum"
    )
    _targets: Any
    _not_labels: Any
    _out_of_range: Any
    _nan_scores: Any

    def __init__(
        self,
        output_transform: Transform = None,
        is_multilabel: bool = False,
        device: Device = None,
        *,
        threshold: float | None = None,
        num_classes: int | None = None,
        **options: Any,
    ) -> None:
        require_count("num_classes", num_classes, least=2)
        self._threshold = threshold
        self._num_classes = num_classes
        super().__init__(output_transform, is_multilabel, device, **options)

    @property
    def depends_on_order(self) -> bool:
        return False  # whole numbers add up alike in any order

    def reset(self) -> None:
        vars(self).update(dict.fromkeys(self.merge, 0))

    def _labels(self, output: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, int | None]:
        """Predicted labels, true labels, a mask of those not ignored, and the number of classes if known."""
        y_pred, y = self._rows(output)
        counted, classes = self._counted(y), None
        if y_pred.ndim > y.ndim:
            classes, (top, y_pred) = y_pred.shape[1], y_pred.max(1)
            self._add(_nan_scores=(top.isnan() & counted).sum())
            if self._threshold is not None:
                raise ConfigError(
                    f"threshold needs one score per target, and y_pred has {classes}. "
                    "Leave it out, or set is_multilabel=True."
                )
            if self._num_classes not in (None, classes):
                raise ConfigError(f"y_pred has scores for {classes} classes, and num_classes is {self._num_classes}.")
        elif self._threshold is not None:
            self._add(_nan_scores=(y_pred.isnan() & counted).sum())
            y_pred = y_pred > self._threshold
        for labels in (y_pred, y):
            if labels.is_floating_point():
                self._add(_not_labels=((labels != labels.round()) & counted).sum())
        return y_pred.long(), y.long(), counted, classes

    def _clamped(self, classes: int, counted: torch.Tensor, *labels: torch.Tensor) -> list[torch.Tensor]:
        """The labels clamped to valid class indices. Those out of range are counted, for `compute` to report."""
        safe = [each.clamp(0, classes - 1) for each in labels]
        for before, after in zip(labels, safe, strict=True):
            self._add(_out_of_range=((before != after) & counted).sum())
        return safe

    def _unless_nan(self, value: Any) -> Any:
        """NaN if any score was, since a NaN score would otherwise count as a prediction of class 0."""
        if not self._nan_scores:
            return value
        message = f"{type(self).__name__} is NaN, because {int(self._nan_scores)} of its predictions are."
        warnings.warn(message, UndefinedMetricWarning, stacklevel=3)
        return value * math.nan

    def _require_valid(self) -> None:
        name = type(self).__name__
        if self._not_labels:
            raise ConfigError(
                f"{name} got fractions where it needs labels. If they are predictions, set "
                "threshold=0 for logits, or threshold=0.5 for probabilities. If they are soft targets, "
                "turn them into labels with output_transform."
            )
        if self._out_of_range:
            raise ConfigError(
                f"{name} got {int(self._out_of_range)} labels that are not among its classes. Set ignore_index to "
                "the label that marks padding or, if y_pred holds labels of more than two classes, set num_classes."
            )
        if not self._targets:
            raise self._not_computable()


class Accuracy(Counting):
    """The share of targets that were predicted exactly. For multi-label, of samples with every label right."""

    merge: ClassVar[Mapping[str, Rule]] = {**Counting.merge, "_correct": "sum"}
    _correct: Any

    def update(self, output: Any) -> None:
        y_pred, y, counted, classes = self._labels(output)
        if classes is not None:
            self._clamped(classes, counted, y)
        right = y_pred == y
        if self._is_multilabel:
            right, counted = (right | ~counted).all(1), counted.any(1)
        self._add(_correct=(right & counted).sum(), _targets=counted.sum())

    def compute(self) -> float:
        self._require_valid()
        return float(self._unless_nan(int(self._correct) / int(self._targets)))


class TopKAccuracy(Accuracy):
    """The share of targets that are among the `k` highest scores."""

    def __init__(self, k: int = 5, output_transform: Transform = None, device: Device = None, **options: Any) -> None:
        require_count("k", k)
        self._k = k
        super().__init__(output_transform, device=device, **options)

    def update(self, output: Any) -> None:
        scores, y = self._rows(output)
        if scores.ndim == y.ndim:
            raise ConfigError("TopKAccuracy needs a score for every class, and one label for every target.")
        counted = self._counted(y)
        (y,) = self._clamped(scores.shape[1], counted, y.long())
        top = scores.topk(min(self._k, scores.shape[1]))
        found = (top.indices == y[:, None]).any(1)
        self._add(_nan_scores=(top.values[:, 0].isnan() & counted).sum())
        self._add(_correct=(found & counted).sum(), _targets=counted.sum())


class ConfusionMatrix(Counting):
    """Counts with the true class by row and the predicted class by column. For multi-label, (C, 2, 2).

    `average` divides each row ("recall") or column ("precision") by its sum, or all by the number of "samples".
    """

    merge: ClassVar[Mapping[str, Rule]] = {**Counting.merge, "_matrix": "sum", "_samples": "sum"}
    higher_is_better = None
    _matrix: Any
    _samples: int

    def __init__(
        self,
        num_classes: int | None = None,
        average: str | Transform = None,
        output_transform: Transform = None,
        device: Device = None,
        **options: Any,
    ) -> None:
        if callable(average) and output_transform is None:  # output_transform may come second too
            average, output_transform = None, average
        require_choice("average", average, (None, "samples", "recall", "precision"))
        self._average = average
        super().__init__(output_transform, device=device, num_classes=num_classes, **options)

    def update(self, output: Any) -> None:
        y_pred, y, counted, classes = self._labels(output)
        size = 2 if self._is_multilabel else classes or self._num_classes or 2
        y_pred, y = self._clamped(size, counted, y_pred, y)
        cells, shape = y * size + y_pred, [size, size]
        if self._is_multilabel:
            cells, shape = cells + 4 * torch.arange(y.shape[1], device=y.device), [y.shape[1], 2, 2]
        self._add(_matrix=_bincount(cells, counted, torch.Size(shape).numel()).reshape(shape), _targets=counted.sum())
        self._samples += len(self._pair(output)[1])

    def compute(self) -> torch.Tensor:
        self._require_valid()
        matrix = self._matrix.to("cpu", copy=True)
        if self._average == "samples":
            matrix = matrix / self._samples
        elif self._average is not None:
            matrix = matrix / matrix.sum(-1 if self._average == "recall" else -2, keepdim=True).clamp(min=1)
        return torch.as_tensor(self._unless_nan(matrix))


class Overlap(Averaged, Counting):
    """A per-class ratio of three counts: true positives (`both`), predictions and targets."""

    merge: ClassVar[Mapping[str, Rule]] = {
        **Counting.merge,
        **dict.fromkeys(("_counts", "_binary_batches", "_by_sample"), "sum"),
    }
    averages = (*Averaged.averages, "samples")
    undefined_when: ClassVar[str] = "it is neither predicted nor among the targets"
    _counts: Any
    _binary_batches: int
    _by_sample: Any  # the sum of the samples' ratios, and how many are defined and undefined

    @property
    def depends_on_order(self) -> bool:
        return self._average == "samples"

    @staticmethod
    @abstractmethod
    def ratio(both: torch.Tensor, predicted: torch.Tensor, true: torch.Tensor) -> torch.Tensor: ...

    def update(self, output: Any) -> None:
        y_pred, y, counted, classes = self._labels(output)
        size = 2 if self._is_multilabel else classes or self._num_classes or 2
        y_pred, y = self._clamped(size, counted, y_pred, y)
        if self._is_multilabel:
            marks = [labels * counted for labels in (y_pred * y, y_pred, y)]
            counts = [each.sum(0) for each in marks]
            if self._average == "samples":
                ratios = self.ratio(*(each.sum(1).to(widest(y.device)) for each in marks))
                is_undefined = ratios.isnan()
                sums = ratios.nansum(), (~is_undefined).sum(), (is_undefined & counted.any(1)).sum()
                self._add(_by_sample=torch.stack(sums))
        else:
            counts = [
                _bincount(y, counted & (y_pred == y), size),
                _bincount(y_pred, counted, size),
                _bincount(y, counted, size),
            ]
        is_binary = not self._is_multilabel and classes is None and self._num_classes is None
        self._add(_counts=torch.stack(counts), _targets=counted.sum(), _binary_batches=int(is_binary))

    def compute(self) -> Any:
        self._require_valid()
        if self._average == "samples":
            return self._unless_nan(self._mean_over_samples())
        averaging, counts = self._averaging(self._binary_batches > 0), self._counts.cpu().double()
        if (ignored := self._ignored_class(counts.shape[1])) is not None:
            counts[:, ignored] = 0
        if averaging == "micro":
            counts = counts.sum(1, keepdim=True)
        values, occurs = self.ratio(*counts), counts.any(0)
        value = self._combine(values, counts[2], occurs, averaging, self.undefined_when, self._zero_division)
        return self._unless_nan(value)

    def _mean_over_samples(self) -> float:
        total, defined, undefined = self._by_sample.tolist()
        if undefined:
            is_filled = torch.tensor(not math.isnan(self._zero_division))
            self._warn(" for a sample without such labels", "samples", is_filled, ~is_filled)
            if is_filled:
                total, defined = total + undefined * self._zero_division, defined + undefined
        return float(total / defined) if defined else math.nan


class Precision(Overlap):
    """For each class, the share of its predictions that are right.

    `average` is `None` for a value per class, "macro", "micro", "weighted" or, for multi-label, "samples". By default a
    binary task gives the positive class. Ignite's `True` and `False` work too. An undefined class counts as
    `zero_division`, and `math.nan` leaves it out of averages. Like all classification metrics it takes the options
    `num_classes`, `threshold`, `class_dim` and `ignore_index`, by default -100.
    """

    undefined_when = "it is never predicted"

    @staticmethod
    def ratio(both: torch.Tensor, predicted: torch.Tensor, true: torch.Tensor) -> torch.Tensor:
        return both / predicted


class Recall(Overlap):
    """For each class, the share of its targets that are found. The options are those of `Precision`."""

    undefined_when = "it is not among the targets"

    @staticmethod
    def ratio(both: torch.Tensor, predicted: torch.Tensor, true: torch.Tensor) -> torch.Tensor:
        return both / true


class IoU(Overlap):
    """For each class, intersection over union. The options are those of `Precision`."""

    @staticmethod
    def ratio(both: torch.Tensor, predicted: torch.Tensor, true: torch.Tensor) -> torch.Tensor:
        return both / (predicted + true - both)


class Dice(Overlap):
    """For each class, the harmonic mean of precision and recall. The options are those of `Precision`."""

    @staticmethod
    def ratio(both: torch.Tensor, predicted: torch.Tensor, true: torch.Tensor) -> torch.Tensor:
        return 2 * both / (predicted + true)


class F1(Dice):
    """The same ratio as `Dice`, averaged over the classes unless asked otherwise."""

    usual_average = "macro"


def _bincount(labels: torch.Tensor, counted: torch.Tensor, size: int) -> torch.Tensor:
    """`torch.bincount` with a mask and a fixed size, which needs no device sync."""
    return labels.new_zeros(size).index_add_(0, labels.flatten(), counted.flatten().long())
