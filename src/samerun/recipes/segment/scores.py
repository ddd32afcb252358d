"""The loss and the metrics of a segmentation. Both take a (classes, ...) tensor of logits for each sample."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F

from samerun import listing
from samerun.metrics import Dice, IoU, Metric, MetricsLambda, NotComputableError, UndefinedMetricWarning

from .domain import IGNORE_INDEX

# Scores are binned by their log-odds, in steps of 1/128 from -32 to 32.
_BINS, _MAX_LOG_ODDS = 8192, 32
_SCORES_AT_ONCE = 1 << 20


def compute_loss(logits: Sequence[torch.Tensor], labels: Sequence[torch.Tensor], dice_weight: float) -> dict[str, Any]:
    """Dice is computed per sample, since over a batch it would depend on the micro-batch."""
    rows, truths = [each.flatten(1).T.float() for each in logits], [each.flatten() for each in labels]
    y_pred, y = torch.cat(rows), torch.cat(truths)
    terms = {"cross_entropy": F.cross_entropy(y_pred, y)}
    if dice_weight:
        has_labels = torch.stack([(truth != IGNORE_INDEX).any() for truth in truths])
        terms["dice"] = dice_weight * torch.stack(list(map(_dice_loss, rows, truths))).sum() / has_labels.sum()
    return {"loss": terms, "y_pred": y_pred, "y": y}


def count(dice_weight: float, batch: Any) -> dict[str, int]:
    labelled = [int((each != IGNORE_INDEX).sum()) for each in batch["labels"]]
    return {"cross_entropy": sum(labelled)} | ({"dice": sum(map(bool, labelled))} if dice_weight else {})


def metrics(names: list[str], background: int) -> dict[str, Metric]:
    # A class that occurs nowhere is NaN, so that the means leave it out.
    precision, iou, dice = BinnedAveragePrecision(), IoU(zero_division=torch.nan), Dice(zero_division=torch.nan)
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


class BinnedAveragePrecision(Metric):
    """Average precision per class from a histogram of scores, so that memory does not grow with the pixel count."""

    merge: ClassVar[Mapping[str, Any]] = {"_counts": "sum", "_nan_scores": "sum"}

    def reset(self) -> None:
        self._counts: Any = 0  # indexed by class, by whether it is the true class, and by bin
        self._nan_scores: Any = 0

    def update(self, output: Any) -> None:
        logits, y = output
        size = max(1, _SCORES_AT_ONCE // logits.shape[1])
        for chunk in zip(logits.split(size), y.split(size), strict=True):
            self._count(*chunk)

    def _count(self, logits: torch.Tensor, y: torch.Tensor) -> None:
        classes, counted = torch.arange(logits.shape[1], device=y.device), y != IGNORE_INDEX
        log_probs = logits.float().log_softmax(1)
        # The top probability may round to 1, so its complement is summed from the other classes.
        is_top = classes == log_probs.argmax(1, keepdim=True)
        others = log_probs.masked_fill(is_top, -torch.inf).logsumexp(1, keepdim=True)
        odds = log_probs - torch.where(is_top, others, (-log_probs.exp()).log1p())
        bins = ((odds.nan_to_num(0) + _MAX_LOG_ODDS) * (_BINS / 2 / _MAX_LOG_ODDS)).clamp(0, _BINS - 1).long()
        cells = (classes * 2 + (y[:, None] == classes)) * _BINS + bins
        weights = counted[:, None].expand_as(cells).flatten().long()
        counts = cells.new_zeros(len(classes) * 2 * _BINS).index_add_(0, cells.flatten(), weights)
        self._counts = self._counts + counts.view(-1, 2, _BINS)
        self._nan_scores = self._nan_scores + (logits.isnan().any(1) & counted).sum()

    def compute(self) -> Any:
        if not torch.is_tensor(self._counts):
            raise NotComputableError("Average precision needs at least one labelled sample.")
        false, true = self._counts.cpu().double().flip(2).unbind(1)
        precision = true.cumsum(1) / (true + false).cumsum(1).clamp(min=1)
        values = (precision * true).sum(1) / true.sum(1) * (torch.nan if self._nan_scores else 1)
        if undefined := listing(values.isnan().nonzero().flatten().tolist()):
            message = f"Average precision is NaN for class {undefined}: it is not among the targets, or a score is NaN."
            warnings.warn(message, UndefinedMetricWarning, 2)
        return values


def _dice_loss(logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """It is 0 for a sample with no labels."""
    truth = y[:, None] == torch.arange(logits.shape[1], device=y.device)
    probs = logits.softmax(1) * (y != IGNORE_INDEX)[:, None]
    return torch.as_tensor(1 - ((2 * (probs * truth).sum(0) + 1) / (probs.sum(0) + truth.sum(0) + 1)).mean())


def _by_name(names: list[str], values: torch.Tensor) -> dict[str, float]:
    return dict(zip(names, values.tolist(), strict=True))
