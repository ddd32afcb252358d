"""Attention over a packed row in one call of the variable-length flash kernel. It needs a GPU and half precision.

Queries, keys and values are (tokens, heads, head_dim). It is a custom operator so that the compiler sees neither the
number of sequences nor their lengths.
"""

import functools
import itertools
import logging
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from samerun.base import torch_compat
from samerun.modeling.row_parts import cached_per_row, parts_tensor

logger = logging.getLogger(__name__)


class _Sequences(NamedTuple):
    """The kernel takes no tree mask. So each distractor is a sequence whose keys begin with a copy of the context's."""

    bounds: tuple[Tensor, Tensor, int, int]  # cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    key_indices: Tensor | None  # None if the keys are the row itself

    def gathered(self, keys: Tensor) -> Tensor:
        return keys if self.key_indices is None else keys.index_select(0, self.key_indices)

    def scattered(self, gradient: Tensor, length: int) -> Tensor:
        if self.key_indices is None:
            return gradient.contiguous()
        return gradient.new_zeros(length, *gradient.shape[1:]).index_add_(0, self.key_indices, gradient)


@cached_per_row
def _sequences(parts: list[list[int]], device: torch.device) -> _Sequences:
    queries, keys, start = [], [], 0
    for context, reply, *distractors in parts:
        shared = np.arange(start, start + context)
        for number, length in enumerate(filter(None, [context + reply, *distractors])):
            own = np.arange(start, start + length)
            queries.append(length)
            keys.append(np.concatenate([shared, own]) if number else own)
            start += length
    sizes = [len(each) for each in keys]

    def to_device(values: Any) -> Tensor:
        tensor = torch.from_numpy(np.array(values, np.int32))
        return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)

    cu_seqlens_q, cu_seqlens_k = (to_device([0, *itertools.accumulate(each)]) for each in (queries, sizes))
    tokens = None if sizes == queries else to_device(np.concatenate(keys))
    return _Sequences((cu_seqlens_q, cu_seqlens_k, max(queries), max(sizes)), tokens)


@torch.library.custom_op("samerun::varlen_attention", mutates_args=())
def attend(
    query: Tensor, key: Tensor, value: Tensor, parts: Tensor, dropout: float, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, and what the backward pass needs."""
    found = _sequences(parts, query.device)
    inputs = query, found.gathered(key), found.gathered(value), *found.bounds
    output, logsumexp, rng_state = torch_compat.causal_flash_attention(*inputs, dropout=dropout, scale=scale)
    return output.contiguous(), logsumexp, rng_state


@attend.register_fake
def _(query: Tensor, *rest: Any) -> tuple[Tensor, Tensor, Tensor]:
    tokens, heads, _ = query.shape
    logsumexp = query.new_empty(heads, tokens, dtype=torch.float32)
    return query.new_empty(query.shape), logsumexp, query.new_empty(2, dtype=torch.uint64)


@torch.library.custom_op("samerun::varlen_attention_backward", mutates_args=())
def _backward_op(
    gradient: Tensor, saved: list[Tensor], dropout: float, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    query, key, value, parts, output, logsumexp, rng_state = saved
    found = _sequences(parts, query.device)
    inputs = gradient, query, found.gathered(key), found.gathered(value), output, logsumexp, *found.bounds
    grad_query, grad_key, grad_value = torch_compat.causal_flash_attention_backward(
        *inputs, dropout=dropout, rng_state=rng_state, scale=scale
    )
    return grad_query.contiguous(), found.scattered(grad_key, len(key)), found.scattered(grad_value, len(value))


@_backward_op.register_fake
def _(gradient: Tensor, saved: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in saved[:3])


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.options = inputs[4:]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, gradient: Tensor, *unused: Any) -> Any:
    return *_backward_op(gradient, list(ctx.saved_tensors), *ctx.options), None, None, None


attend.register_autograd(_backward, setup_context=_save)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_supported(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, int]) -> bool:
    """`shapes` are the (heads, head_dim) of the queries, keys and values."""
    return _passes_a_trial(device, dtype, *shapes)


@functools.cache
@torch.no_grad()
def _passes_a_trial(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, int]) -> bool:
    """Support depends on how torch was built, so the kernel is checked against a reference on a small example."""
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(5, *shape, generator=generator, device="cpu").to(dtype) for shape in shapes)
    inputs = [query.to(device), key.to(device), value.to(device), parts_tensor([[2, 1, 2]])]
    try:
        output, logsumexp, rng_state = attend(*inputs, 0.0, 0.1)
        grad_value = _backward_op(torch.ones_like(output), [*inputs, output, logsumexp, rng_state], 0.0, 0.1)[2]
    except torch.OutOfMemoryError:
        raise  # which says nothing about the kernel
    except RuntimeError as error:
        level = logging.INFO if device.type == "cuda" else logging.DEBUG
        logger.log(level, "Flash attention: %s", str(error).partition("\n")[0])
        return False
    visible = torch.ones(5, 5, dtype=torch.bool, device="cpu").tril()
    visible[3:, 2] = False
    groups = query.shape[1] // key.shape[1]
    scores = torch.einsum("qhgw,khw->hgqk", query.double().unflatten(1, (-1, groups)), key.double())
    weights = (0.1 * scores).masked_fill(~visible, -torch.inf).softmax(-1)
    expected = torch.einsum("hgqk,khw->qhgw", weights, value.double()).flatten(1, 2), weights.sum((1, 2)).T[..., None]
    pairs = zip((output, grad_value), expected, strict=True)
    is_right = all(torch.allclose(found.cpu().double(), each, rtol=0.05, atol=0.05) for found, each in pairs)
    return is_right and logsumexp.shape == (query.shape[1], 5)
