"""The cross-entropy of an output layer, without its logits ever being there all at once."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from samerun.metrics.means import Mean
from samerun.parallel import shards

# torch's own choice is a few rows, for each of which it reads the whole output layer.
TARGETS_AT_ONCE = {"cpu": 256, "other": 2048}


class Losses(NamedTuple):
    """Means over the targets."""

    smoothed: torch.Tensor
    exact: torch.Tensor


def of_logits(logits: torch.Tensor, targets: torch.Tensor, smoothing: float) -> Losses:
    log_probabilities = logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
    exact = F.nll_loss(log_probabilities, targets)
    return Losses(exact.lerp(-log_probabilities.mean(), smoothing) if smoothing else exact, exact)


def of_states(head: Any, states: torch.Tensor, targets: torch.Tensor, smoothing: float) -> Losses:
    size = TARGETS_AT_ONCE["cpu" if states.is_cpu else "other"]
    if len(targets) <= size:
        return of_logits(head(states), targets, smoothing)
    # torch's kernel saves a second pass. It gives the loss in the precision of its input, and ignores autocast.
    is_full_precision = states.dtype == torch.float32 and not torch.is_autocast_enabled(states.device.type)
    if is_full_precision and not smoothing and not any(map(shards.is_sharded, head.parameters())):
        options = nn.LinearCrossEntropyOptions(batch_chunk_size=size, chunking_method=None)
        bias = getattr(head, "original_module", head).bias  # within peft's wrapper for added tokens
        loss = F.linear_cross_entropy(states, head.weight, targets, linear_bias=bias, options=options)
        return Losses(loss, loss)

    def total(states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return torch.stack(of_logits(head(states), targets, smoothing)) * len(targets)

    chunks = zip(states.split(size), targets.split(size), strict=True)
    totals = [checkpoint(total, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
    return Losses(*torch.stack(totals).sum(0) / len(targets))


class Perplexity(Mean):
    """Per target token."""

    higher_is_better = False

    def update(self, output: Any) -> None:
        self._add(_total=output["cross_entropy"].cpu().double() * output["targets"], _count=output["targets"])

    def compute(self) -> float:
        return torch.tensor(super().compute(), dtype=torch.float64).exp().item()
