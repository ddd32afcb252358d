"""What torch's own losses divide by, so that means over parts of a batch can be combined exactly."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

IGNORED_LABEL = -100
_FEW_LABELS = 256  # up to this many, counting in Python is faster than a call to torch

_PER_LABEL = {nn.CrossEntropyLoss, nn.NLLLoss, F.cross_entropy, F.nll_loss}
_PER_ELEMENT = {
    *(nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss),
    *(nn.KLDivLoss, nn.PoissonNLLLoss, nn.SoftMarginLoss, nn.HingeEmbeddingLoss),
    *(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.binary_cross_entropy),
    *(F.binary_cross_entropy_with_logits, F.kl_div, F.poisson_nll_loss, F.soft_margin_loss),
    F.hinge_embedding_loss,
}


@dataclass(frozen=True)
class Denominator:
    """`count` maps the targets to the number that the loss is a mean over; `None` if that is unknown."""

    count: Callable[[torch.Tensor], float | torch.Tensor] | None
    is_sum: bool


def denominator_of(loss_fn: Callable[..., Any]) -> Denominator:
    """Recognise a torch loss, given as a module, a function or a `functools.partial` of one."""
    kind: object = loss_fn
    options: dict[str, Any] = {}
    if isinstance(loss_fn, functools.partial):
        kind, options = loss_fn.func, loss_fn.keywords
    elif isinstance(loss_fn, nn.Module):
        # A subclass with a forward of its own may divide by anything.
        kind = next(cls for cls in type(loss_fn).__mro__ if "forward" in vars(cls))
        options = {**vars(loss_fn), "weight": getattr(loss_fn, "weight", None)}
    reduction = options.get("reduction", "mean")
    count: Callable[[torch.Tensor], float | torch.Tensor] | None = None
    if any(kind is known for known in _PER_LABEL):
        ignored = options.get("ignore_index", IGNORED_LABEL)
        count = functools.partial(count_labels, ignored=ignored, weight=options.get("weight"))
    elif any(kind is known for known in _PER_ELEMENT):
        count = len if reduction == "batchmean" else torch.numel
    return Denominator(count, is_sum=reduction == "sum")


def count_labels(
    labels: torch.Tensor, ignored: int = IGNORED_LABEL, weight: torch.Tensor | None = None
) -> float | torch.Tensor:
    if labels.is_floating_point():  # class probabilities, which torch averages without regard to weights
        return labels.numel() / labels.shape[1]
    if weight is None and labels.is_cpu and labels.ndim == 1 and labels.shape[0] <= _FEW_LABELS:
        listed = labels.tolist()
        return len(listed) - listed.count(ignored)
    kept = labels != ignored
    if weight is None:
        return kept.sum()
    return weight.to(labels.device)[labels[kept].long()].sum()
