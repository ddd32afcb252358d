"""A loss over all samples, whatever batches they came in."""

from collections.abc import Callable
from typing import Any

import torch

from samerun.base.denominators import denominator_of
from samerun.metrics.metric import Metric


class Loss(Metric):
    """What `loss_fn(y_pred, y)` would give for all the samples as one batch.

    Each batch counts as much as the number that its loss is a mean over: `count_fn(y)`, or else the
    true denominator of one of torch's losses, or else its samples.
    """

    higher_is_better = False

    def __init__(
        self,
        loss_fn: Callable[[Any, Any], torch.Tensor],
        output_transform: Callable[[Any], Any] | None = None,
        *,
        count_fn: Callable[[Any], Any] | None = None,
    ) -> None:
        denominator = denominator_of(loss_fn)
        self._loss_fn = loss_fn
        self._count_fn: Callable[[Any], Any] = count_fn or denominator.count or len
        self._is_sum = denominator.is_sum
        super().__init__(output_transform)

    def reset(self) -> None:
        self._total: Any = 0.0
        self._count: Any = 0.0

    def update(self, output: Any) -> None:
        y_pred, y = self._pair(output)
        loss = self._loss_fn(y_pred, y).detach()
        widest = torch.float32 if loss.is_mps else torch.float64
        count = torch.as_tensor(self._count_fn(y), dtype=widest, device=loss.device)
        share = loss.to(widest) if self._is_sum else loss.to(widest) * count
        self._total = self._total + torch.where(count > 0, share, 0.0)  # a mean over nothing is NaN
        self._count = self._count + count

    def compute(self) -> float:
        if not self._count:
            raise self._not_computable()
        return float(self._total if self._is_sum else self._total / self._count)
