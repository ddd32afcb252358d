"""The cross-entropy of an output layer, without its logits ever being there all at once."""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from samerun.parallel import shards
from samerun.parallel.compiling import compiled_for_any_length

TARGETS_AT_ONCE = {"cpu": 256, "mps": 2048}
_BYTES_OF_A_GPU_PER_LOGIT = 256
_ALIGNMENT = 128  # a GPU multiplies several times slower by a matrix of odd width, such as GPT-2's 50,257


class Losses(NamedTuple):
    """Means over the targets."""

    smoothed: Tensor
    exact: Tensor  # only to be measured


def of_logits(logits: Tensor, targets: Tensor, smoothing: float) -> Losses:
    log_probabilities = logits.log_softmax(-1, dtype=_at_least_float32(logits.dtype))
    exact = F.nll_loss(log_probabilities, targets)
    return Losses(exact.lerp(-log_probabilities.mean(), smoothing) if smoothing else exact, exact)


def of_states(head: Any, states: Tensor, targets: Tensor, smoothing: float, is_compiled: bool = False) -> Losses:
    weight, bias = head.weight, getattr(head, "original_module", head).bias  # within peft's wrapper for added tokens
    if shards.is_sharded(weight):
        return _of_a_split_head(head, states, targets, smoothing)
    if not torch.is_grad_enabled():
        states, weight, bias = states.detach(), weight.detach(), None if bias is None else bias.detach()
    softmax = _compiled_softmax() if is_compiled else _softmax
    return Losses(*_CrossEntropy.apply(states, weight, bias, targets, smoothing, softmax))  # type: ignore[no-untyped-call]


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that autocast would give `tensor`. Custom operators have to cast by hand."""
    kind = tensor.device.type
    is_cast = torch.is_autocast_enabled(kind) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(kind) if is_cast else tensor.dtype


def targets_at_once(device: torch.device, words: int) -> int:
    """By the size of a GPU, and not by what is free on it: the last bits depend on where the chunks end."""
    if device.type != "cuda":
        return TARGETS_AT_ONCE[device.type]
    logits = torch.cuda.get_device_properties(device).total_memory // _BYTES_OF_A_GPU_PER_LOGIT
    return int(max(logits // words // 256, 1) * 256)


class _CrossEntropy(torch.autograd.Function):
    """The gradients are made while a chunk's logits are at hand: three matrix products instead of four."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float, softmax: Any
    ) -> tuple[Tensor, Tensor]:
        kind, words, count = states.device.type, len(weight), len(targets)
        dtype = autocast_dtype(weight)
        states, weight, wide = states.to(dtype), _padded(weight, dtype), _at_least_float32(dtype)
        bias = None if bias is None else _padded(bias, dtype)
        needed = ctx.needs_input_grad[:3]
        of_states = torch.empty_like(states) if needed[0] else None
        of_weight = torch.empty_like(weight, dtype=wide) if needed[1] else None
        of_bias = weight.new_zeros(len(weight), dtype=wide) if needed[2] else None
        losses, size = [], targets_at_once(states.device, words)
        with torch.autocast(kind, enabled=False):
            for start in range(0, count, size):
                rows, wanted = states[start : start + size], targets[start : start + size, None]
                logits = F.linear(rows, weight, bias)
                logits[:, words:] = -torch.inf
                smoothed, exact, gradient = softmax(logits, wanted, words, smoothing)
                losses.append(torch.stack([smoothed, exact]))
                del logits
                if any(needed):  # near 1, a probability in half precision would lose what is left after the subtraction
                    places = torch.arange(len(rows), device=rows.device)[:, None], wanted
                    gradient[places] = ((-exact).expm1() + smoothing * (1 - 1 / words)).to(dtype)
                if of_states is not None:
                    torch.mm(gradient, weight, out=of_states[start : start + size])
                if of_weight is not None:
                    _add_product(of_weight, gradient.T, rows, is_first=start == 0)
                if of_bias is not None:
                    of_bias += gradient.sum(0, dtype=wide)
                del gradient
        ctx.save_for_backward(of_states, *(None if each is None else each[:words] for each in (of_weight, of_bias)))
        smoothed, exact = (each.mean() for each in torch.cat(losses, dim=1))
        ctx.mark_non_differentiable(exact)
        ctx.count = count
        return smoothed, exact

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, unused: Tensor) -> Any:
        of_states, *of_layer = ctx.saved_tensors
        scale = upstream / ctx.count
        of_states = None if of_states is None else of_states.to(scale.dtype) * scale
        return of_states, *(None if each is None else each.mul_(scale) for each in of_layer), None, None, None


def _softmax(logits: Tensor, targets: Tensor, words: int, smoothing: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each target's loss with and without smoothing, and the gradient of all logits but the target's own."""
    log_probabilities = logits.log_softmax(1, dtype=_at_least_float32(logits.dtype))
    exact = -log_probabilities.gather(1, targets)
    if not smoothing:
        return exact, exact, log_probabilities.exp_().to(logits.dtype)
    smoothed = exact.lerp(-log_probabilities[:, :words].mean(1, keepdim=True), smoothing)
    return smoothed, exact, log_probabilities.exp_().sub_(smoothing / words).to(logits.dtype)


@functools.cache
def _compiled_softmax() -> Any:
    return compiled_for_any_length(_softmax, lambda logits, targets, *_: [(logits, 0), (targets, 0)], "The loss")


def _padded(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if not tensor.is_cuda or len(tensor) % _ALIGNMENT == 0:
        return tensor.to(dtype)
    padded = tensor.new_empty(len(tensor) + -len(tensor) % _ALIGNMENT, *tensor.shape[1:], dtype=dtype)
    padded[: len(tensor)], padded[len(tensor) :] = tensor, 0
    return padded


def _add_product(total: Tensor, left: Tensor, right: Tensor, is_first: bool) -> None:
    """Without rounding the product to half precision. Before the first one, `total` may hold anything."""
    if total.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(not is_first), out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=int(not is_first))


def _of_a_split_head(head: Any, states: Tensor, targets: Tensor, smoothing: float) -> Losses:
    """Under tensor parallelism only the layer itself can make its logits, so each chunk is recomputed."""

    def total(states: Tensor, targets: Tensor) -> Tensor:
        return torch.stack(of_logits(head(states), targets, smoothing)) * len(targets)

    size = targets_at_once(states.device, len(head.weight))
    chunks = zip(states.split(size), targets.split(size), strict=True)
    totals = [checkpoint(total, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
    return Losses(*torch.stack(totals).sum(0) / len(targets))


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
