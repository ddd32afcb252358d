"""The loss and the metrics of a segmentation. Both take a (classes, ...) tensor of logits for each sample."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from samerun.base.denominators import IGNORED_LABEL
from samerun.metrics import Dice, IoU, Metric, MetricsLambda
from samerun.metrics.merging import Rule
from samerun.metrics.per_class import Averaged

# Scores are told apart by their log-odds, in steps of 1/128 up to 32 either way.
_BINS, _REACH = 8192, 32
_SCORES_AT_ONCE = 1 << 20


def judge(logits: Sequence[torch.Tensor], labels: Sequence[torch.Tensor], dice_weight: float) -> dict[str, Any]:
    """Dice is taken sample by sample, since over a batch it would depend on the micro-batch."""
    rows, truths = [each.flatten(1).T.float() for each in logits], [each.flatten() for each in labels]
    y_pred, y = torch.cat(rows), torch.cat(truths)
    terms = {"cross_entropy": F.cross_entropy(y_pred, y)}
    if dice_weight:
        has_labels = torch.stack([(truth != IGNORED_LABEL).any() for truth in truths])
        terms["dice"] = dice_weight * torch.stack(list(map(_dice_loss, rows, truths))).sum() / has_labels.sum()
    return {"loss": terms, "y_pred": y_pred, "y": y}


def count(dice_weight: float, batch: Any) -> dict[str, int]:
    labelled = [int((each != IGNORED_LABEL).sum()) for each in batch["labels"]]
    return {"cross_entropy": sum(labelled)} | ({"dice": sum(map(bool, labelled))} if dice_weight else {})


def metrics(names: list[str], background: int) -> dict[str, Metric]:
    precision, iou, dice = BinnedAveragePrecision(), IoU(), Dice()
    others = [at for at in range(len(names)) if at != background]
    found: dict[str, Metric] = {
        "mean_iou": MetricsLambda(torch.nanmean, iou),
        "mean_dice": MetricsLambda(torch.nanmean, dice),
        "mean_ap": MetricsLambda(lambda values: values[others].nanmean(), precision),
    }
    for name, metric in {"ap": precision, "iou": iou, "dice": dice}.items():
        found[name] = MetricsLambda(functools.partial(_by_name, names), metric)
    for each in found.values():
        each.higher_is_better = True
    return found


class BinnedAveragePrecision(Averaged):
    """From a histogram of each class's scores, so that its memory does not grow with the pixels seen."""

    merge: ClassVar[Mapping[str, Rule]] = {"_counts": "sum", "_nan_scores": "sum"}

    def reset(self) -> None:
        self._counts: Any = 0  # by class, by whether it is the true one, and by bin
        self._nan_scores: Any = 0

    def update(self, output: Any) -> None:
        logits, y = self._rows(output)
        size = max(1, _SCORES_AT_ONCE // logits.shape[1])
        for part in zip(logits.split(size), y.split(size), strict=True):
            self._count(*part)

    def _count(self, logits: torch.Tensor, y: torch.Tensor) -> None:
        classes, counted = torch.arange(logits.shape[1], device=y.device), self._counted(y)
        shares = logits.float().log_softmax(1)
        # Of the likeliest class from the sum of the others, since its own probability may round to 1.
        is_top = classes == shares.argmax(1, keepdim=True)
        others = shares.masked_fill(is_top, -torch.inf).logsumexp(1, keepdim=True)
        odds = shares - torch.where(is_top, others, (-shares.exp()).log1p())
        bins = ((odds.nan_to_num(0) + _REACH) * (_BINS / 2 / _REACH)).clamp(0, _BINS - 1).long()
        cells = (classes * 2 + (y[:, None] == classes)) * _BINS + bins
        weights = counted[:, None].expand_as(cells).flatten().long()
        counts = cells.new_zeros(len(classes) * 2 * _BINS).index_add_(0, cells.flatten(), weights)
        self._add(_counts=counts.view(-1, 2, _BINS), _nan_scores=(logits.isnan().any(1) & counted).sum())

    def compute(self) -> Any:
        if not torch.is_tensor(self._counts):
            raise self._not_computable()
        false, true = self._counts.cpu().double().flip(2).unbind(1)
        precision = true.cumsum(1) / (true + false).cumsum(1).clamp(min=1)
        values = (precision * true).sum(1) / true.sum(1) * (torch.nan if self._nan_scores else 1)
        return self._combine(values, true.sum(1), None, "it is not among the targets, or a score is NaN")


def _dice_loss(logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """It is 0 for a sample with no labels."""
    truth = y[:, None] == torch.arange(logits.shape[1], device=y.device)
    shares = logits.softmax(1) * (y != IGNORED_LABEL)[:, None]
    return torch.as_tensor(1 - ((2 * (shares * truth).sum(0) + 1) / (shares.sum(0) + truth.sum(0) + 1)).mean())


def _by_name(names: list[str], values: torch.Tensor) -> dict[str, float]:
    return dict(zip(names, values.tolist(), strict=True))
