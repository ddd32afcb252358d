"""Metrics of how scores rank the targets. They are exact, so they keep every score, on the CPU by default."""

import math
import warnings
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch

from samerun.base.errors import ConfigError
from samerun.metrics.merging import Rule
from samerun.metrics.metric import Device, Transform
from samerun.metrics.per_class import Averaged


class Ranking(Averaged):
    """Each class is ranked against the rest by its scores as given, or after a softmax if `softmax` is set."""

    merge: ClassVar[Mapping[str, Rule]] = {"_scores": "cat", "_targets": "cat"}
    usual_average = "macro"
    undefined_when: ClassVar[str]
    usual_zero_division: ClassVar[float]

    def __init__(
        self,
        output_transform: Transform = None,
        check_compute_fn: bool = False,  # Ignite's. No batch can fail here: what is undefined has a value
        device: Device = "cpu",
        *,
        softmax: bool = False,
        **options: Any,
    ) -> None:
        self._softmax = softmax
        options.setdefault("zero_division", self.usual_zero_division)
        super().__init__(output_transform, device=device, **options)

    @staticmethod
    @abstractmethod
    def score(is_positive: np.ndarray, scores: np.ndarray) -> float: ...

    def reset(self) -> None:
        self._scores: list[torch.Tensor] = []
        self._targets: list[torch.Tensor] = []

    def update(self, output: Any) -> None:
        scores, y = self._rows(output)
        shape = self._pair(output)[1].shape
        if scores.ndim == 1 and len(shape) == 2 and shape[1] > 1 and self._average == "auto" and not self._scores:
            warnings.warn(
                f"{type(self).__name__} ranks the columns of y together, as one binary task. For the mean over them, "
                'as in scikit-learn and Ignite, set is_multilabel=True. To keep this, set average="micro".',
                stacklevel=2,
            )
        kept = self._counted(y).reshape(len(y), -1).any(1)
        self._scores.append(scores[kept].to(self.device or y.device))
        self._targets.append(y[kept].to(self.device or y.device))

    def compute(self) -> Any:
        if not sum(map(len, self._targets)):
            raise self._not_computable()
        scores, y = torch.cat(self._scores).cpu().double(), torch.cat(self._targets).cpu()
        is_binary, has_classes, counted = scores.ndim == 1, scores.ndim > y.ndim, self._counted(y)
        classes = scores.shape[1] if has_classes else 2
        if not torch.isin(y[counted].double(), torch.arange(classes).double()).all():
            raise ConfigError(
                f"{type(self).__name__} needs targets from 0 to {classes - 1} for these scores, and got others. "
                "Give a score for every class, or set ignore_index to the label that marks padding."
            )
        if has_classes:
            scores = scores.log_softmax(1) if self._softmax else scores  # softmax would round large scores to 1
            y = y[:, None] == torch.arange(classes)
            counted = counted[:, None].expand_as(y)
        averaging = "micro" if is_binary else self._averaging(is_binary=False)
        columns = [each.reshape(1, -1) if averaging == "micro" else each.T for each in (y == 1, scores, counted)]
        values = [self._of_one_class(truth[kept], score[kept]) for truth, score, kept in zip(*columns, strict=True)]
        support = columns[0].sum(1)
        fill = math.nan if (scores.isnan() & counted).any() else self._zero_division
        by_class = torch.tensor(values, dtype=torch.float64)
        return self._combine(by_class, support, support > 0, averaging, self.undefined_when, fill)

    def _of_one_class(self, is_positive: torch.Tensor, scores: torch.Tensor) -> float:
        if not is_positive.any() or scores.isnan().any():
            return math.nan
        # Scores are replaced by their ranks, since scikit-learn refuses infinite ones.
        return self.score(is_positive.numpy(), scores.unique(return_inverse=True)[1].numpy())


class RocAuc(Ranking):
    """The area under the ROC curve of each class against the rest, by default macro-averaged.

    It ranks the scores as given, or after a softmax with `softmax=True`. It is exact, so it keeps every score and
    label. A class that none or all of the targets have is NaN, and is left out of the average.
    """

    usual_zero_division = math.nan
    undefined_when = "none or all of the targets are of it, or a score is NaN"

    @staticmethod
    def score(is_positive: np.ndarray, scores: np.ndarray) -> float:
        from sklearn.metrics import roc_auc_score

        return math.nan if is_positive.all() else float(roc_auc_score(is_positive, scores))


class AveragePrecision(Ranking):
    """The area under the precision-recall curve, with the options of `RocAuc`.

    In a multi-class task, a class that no target has is 0, and is left out of the average.
    """

    usual_zero_division = 0
    undefined_when = "it is not among the targets, or a score is NaN"

    @staticmethod
    def score(is_positive: np.ndarray, scores: np.ndarray) -> float:
        from sklearn.metrics import average_precision_score

        return float(average_precision_score(is_positive, scores))
