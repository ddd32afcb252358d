"""The share of targets that were predicted exactly."""

from collections.abc import Callable
from typing import Any

import torch

from samerun.base.denominators import IGNORED_LABEL
from samerun.base.errors import ConfigError
from samerun.metrics.metric import Metric


class Accuracy(Metric):
    """`y_pred` holds a score per class along `class_dim`, or has the shape of `y` and holds labels.

    Binary scores need `threshold`: 0 for logits, 0.5 for probabilities. It is never guessed.
    """

    higher_is_better = True

    def __init__(
        self,
        output_transform: Callable[[Any], Any] | None = None,
        *,
        threshold: float | None = None,
        ignore_index: int = IGNORED_LABEL,
        class_dim: int = 1,
    ) -> None:
        self._threshold = threshold
        self._ignore_index = ignore_index
        self._class_dim = class_dim
        super().__init__(output_transform)

    def reset(self) -> None:
        # Tensors after the first batch, so that no batch waits for the device.
        self._correct: Any = 0
        self._targets: Any = 0
        self._not_labels: Any = 0

    def update(self, output: Any) -> None:
        y_pred, y = self._pair(output)
        labels, counted = self._labels(y_pred, y), y != self._ignore_index
        if labels.is_floating_point():
            self._not_labels = self._not_labels + (labels != labels.round()).sum()
        self._correct = self._correct + ((labels == y) & counted).sum()
        self._targets = self._targets + counted.sum()

    def compute(self) -> float:
        if self._not_labels:
            raise ConfigError(
                "Accuracy got one score per target instead of a label. "
                "Say where to cut: threshold=0 for logits, or threshold=0.5 for probabilities."
            )
        if not self._targets:
            raise self._not_computable()
        return int(self._correct) / int(self._targets)

    def _labels(self, y_pred: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        has_classes = y_pred.ndim == y.ndim + 1 and y_pred.ndim > 1
        if has_classes:
            single = y_pred.shape[self._class_dim] == 1
            labels = y_pred.squeeze(self._class_dim) if single else y_pred.argmax(self._class_dim)
            has_classes = not single
        else:
            labels = y_pred
        if labels.shape != y.shape:
            raise ConfigError(
                f"Accuracy cannot compare y_pred of shape {tuple(y_pred.shape)} with y of shape {tuple(y.shape)}. "
                f"It looks for the classes in dimension {self._class_dim}; if they come last, set class_dim=-1."
            )
        return labels if has_classes or self._threshold is None else labels > self._threshold
