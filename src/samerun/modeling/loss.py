"""An output layer and its cross-entropy, which never hold more than a chunk of the logits."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from samerun.base import torch_compat
from samerun.parallel import shards
from samerun.parallel.compiling import compiled_for_any_length

TARGETS_AT_ONCE = {"cpu": 256, "mps": 2048}
_BYTES_OF_A_GPU_PER_LOGIT = 256
_ALIGNMENT = 128  # GPU matmuls are several times slower at an unaligned size, such as GPT-2's 50,257


class Losses(NamedTuple):
    """Means over the targets."""

    smoothed: Tensor
    exact: Tensor  # without label smoothing, for metrics only


def from_logits(logits: Tensor, targets: Tensor, smoothing: float) -> Losses:
    log_probabilities = logits.log_softmax(-1, dtype=_at_least_float32(logits.dtype))
    exact = F.nll_loss(log_probabilities, targets)
    return Losses(exact.lerp(-log_probabilities.mean(), smoothing) if smoothing else exact, exact)


def from_hidden_states(
    head: Any, states: Tensor, targets: Tensor, smoothing: float, is_compiled: bool = False
) -> Losses:
    # Only the layer itself can use a sharded weight. On a CPU, released runs resume to the bits of torch's operators.
    if shards.is_sharded(_base_layer(head).weight) or (states.is_cpu and not is_compiled):
        return _with_torch_operators(head, states, targets, smoothing)
    return fused(head, states, targets, smoothing, is_compiled)


def fused(head: Any, states: Tensor, targets: Tensor, smoothing: float, is_compiled: bool = False) -> Losses:
    """In any precision, with or without smoothing, the backward pass only scales what the forward pass has made."""
    weight, bias = head.weight, _base_layer(head).bias
    if not torch.is_grad_enabled():
        states, weight, bias = states.detach(), weight.detach(), None if bias is None else bias.detach()
    softmax = _compiled_softmax() if is_compiled else _softmax
    return Losses(*_CrossEntropy.apply(states, weight, bias, targets, smoothing, softmax))  # type: ignore[no-untyped-call]


def in_chunks(per_token: Callable[..., Tensor], vocab_size: int, *rows: Tensor) -> Tensor:
    """`per_token(*rows)` for a function that makes logits. A chunk's are made again in the backward pass, not kept."""
    size = targets_at_once(rows[0].device, vocab_size)
    if len(rows[0]) <= size:
        return per_token(*rows)
    chunks = zip(*(each.split(size) for each in rows), strict=True)
    return torch.cat([checkpoint(per_token, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks])


def log_softmax(logits: Tensor, temperature: float = 1.0) -> Tensor:
    logits = logits.to(_at_least_float32(logits.dtype))
    return (logits if temperature == 1 else logits / temperature).log_softmax(-1)


def autocast_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype that autocast would give `tensor`. Custom operators have to cast by hand."""
    device_type = tensor.device.type
    is_cast = torch.is_autocast_enabled(device_type) and tensor.dtype != torch.float64
    return torch.get_autocast_dtype(device_type) if is_cast else tensor.dtype


def targets_at_once(device: torch.device, vocab_size: int) -> int:
    """Depends on a GPU's total memory, not its free memory, since the chunk size affects the last bits."""
    if device.type != "cuda":
        return TARGETS_AT_ONCE[device.type]
    logits = torch.cuda.get_device_properties(device).total_memory // _BYTES_OF_A_GPU_PER_LOGIT
    return int(max(logits // vocab_size // 256, 1) * 256)


class _CrossEntropy(torch.autograd.Function):
    """Computes the gradients in the forward pass, while a chunk's logits exist: three matmuls instead of four."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float, softmax: Any
    ) -> tuple[Tensor, Tensor]:
        device_type, vocab_size, count = states.device.type, len(weight), len(targets)
        dtype = autocast_dtype(weight)
        states, weight, sum_dtype = states.to(dtype), _padded(weight, dtype), _at_least_float32(dtype)
        bias = None if bias is None else _padded(bias, dtype)
        needed = ctx.needs_input_grad[:3]
        grad_states = torch.empty_like(states) if needed[0] else None
        grad_weight = torch.empty_like(weight, dtype=sum_dtype) if needed[1] else None
        grad_bias = weight.new_zeros(len(weight), dtype=sum_dtype) if needed[2] else None
        losses, size = [], targets_at_once(states.device, vocab_size)
        with torch.autocast(device_type, enabled=False):
            for start in range(0, count, size):
                rows, labels = states[start : start + size], targets[start : start + size, None]
                logits = F.linear(rows, weight, bias)
                logits[:, vocab_size:] = -torch.inf
                smoothed, exact, gradient = softmax(logits, labels, vocab_size, smoothing)
                losses.append(torch.stack([smoothed, exact]))
                del logits
                if any(needed):  # p - 1 would cancel in half precision, so the target's entry uses expm1
                    indices = torch.arange(len(rows), device=rows.device)[:, None], labels
                    gradient[indices] = ((-exact).expm1() + smoothing * (1 - 1 / vocab_size)).to(dtype)
                if grad_states is not None:
                    torch.mm(gradient, weight, out=grad_states[start : start + size])
                if grad_weight is not None:
                    _add_product(grad_weight, gradient.T, rows, is_first=start == 0)
                if grad_bias is not None:
                    grad_bias += gradient.sum(0, dtype=sum_dtype)
                del gradient
        unpadded = (None if each is None else each[:vocab_size] for each in (grad_weight, grad_bias))
        ctx.save_for_backward(grad_states, *unpadded)
        smoothed, exact = (each.mean() for each in torch.cat(losses, dim=1))
        ctx.mark_non_differentiable(exact)
        ctx.count = count
        return smoothed, exact

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, unused: Tensor) -> Any:
        grad_states, *grad_layer = ctx.saved_tensors
        scale = upstream / ctx.count
        grad_states = None if grad_states is None else grad_states.to(scale.dtype) * scale
        return grad_states, *(None if each is None else each.mul_(scale) for each in grad_layer), None, None, None


def _softmax(logits: Tensor, targets: Tensor, vocab_size: int, smoothing: float) -> tuple[Tensor, Tensor, Tensor]:
    """Each target's loss with and without smoothing, and the gradient of all logits but the target's own."""
    log_probabilities = logits.log_softmax(1, dtype=_at_least_float32(logits.dtype))
    exact = -log_probabilities.gather(1, targets)
    if not smoothing:
        return exact, exact, log_probabilities.exp_().to(logits.dtype)
    smoothed = exact.lerp(-log_probabilities[:, :vocab_size].mean(1, keepdim=True), smoothing)
    return smoothed, exact, log_probabilities.exp_().sub_(smoothing / vocab_size).to(logits.dtype)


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
    """`total += left @ right` without rounding the product to half precision. If `is_first`, it overwrites."""
    if total.is_cuda and left.dtype != total.dtype:
        torch.addmm(total, left, right, out_dtype=total.dtype, beta=int(not is_first), out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype), beta=int(not is_first))


def _with_torch_operators(head: Any, states: Tensor, targets: Tensor, smoothing: float) -> Losses:
    layer = _base_layer(head)
    size = targets_at_once(states.device, len(layer.weight))
    if len(targets) <= size:
        return from_logits(head(states), targets, smoothing)
    # torch's own fused loss saves recomputing the logits, but it ignores autocast and gives no unsmoothed loss.
    is_plain = autocast_dtype(states) == torch.float32 and not (smoothing or shards.is_sharded(layer.weight))
    if is_plain and torch_compat.HAS_LINEAR_CROSS_ENTROPY:
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=size, chunking_method=None)
        loss = F.linear_cross_entropy(states, head.weight, targets, linear_bias=layer.bias, options=options)
        return Losses(loss, loss)

    def total(states: Tensor, targets: Tensor) -> Tensor:
        return torch.stack(from_logits(head(states), targets, smoothing)) * len(targets)

    chunks = zip(states.split(size), targets.split(size), strict=True)
    totals = [checkpoint(total, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
    return Losses(*torch.stack(totals).sum(0) / len(targets))


def _base_layer(head: Any) -> Any:
    """peft wraps the layer for added tokens. Each read of that wrapper's `weight` copies the whole matrix."""
    return getattr(head, "original_module", head)


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
