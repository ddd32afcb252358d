"""Attention over a packed row with one SDPA call per example, which works on any device and in any precision.

Queries, keys and values are (1, heads, tokens, head_dim).
"""

import itertools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from samerun.modeling.row_parts import cached_per_row

_MOST_MASKED = 256**2  # scores between candidates. Beyond that, a call for each candidate costs less.


def attend(query: Tensor, key: Tensor, value: Tensor, parts: Tensor, dropout: float, scale: float | None) -> Tensor:
    """Returns (1, tokens, heads, head_dim)."""
    if torch.compiler.is_compiling():
        output: Tensor = _attend_op(query, key, value, parts, dropout, scale)[0]
        return output
    return _attend(query, key, value, parts, dropout, scale)


def _attend(query: Tensor, key: Tensor, value: Tensor, parts: Tensor, dropout: float, scale: float | None) -> Tensor:
    calls = _calls(parts, query.device)
    if not query.is_cpu and (groups := query.shape[1] // key.shape[1]) > 1:  # enable_gqa would store all scores
        key, value = (each[:, :, None].expand(-1, -1, groups, -1, -1).flatten(1, 2) for each in (key, value))
    options: dict[str, Any] = {"dropout_p": dropout, "scale": scale, "enable_gqa": query.shape[1] > key.shape[1]}
    outputs, first = [], list[Tensor]()
    pieces = (each.split([call.length for call in calls], dim=2) for each in (query, key, value))
    for (_, context, mask), q, k, v in zip(calls, *pieces, strict=True):
        if context is None:
            first = [k, v]
        else:
            k, v = (torch.cat([shared[:, :, :context], own], dim=2) for shared, own in zip(first, (k, v), strict=True))
        outputs.append(F.scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, **options).transpose(1, 2))
    return torch.cat(outputs, dim=1).contiguous()


class _Call(NamedTuple):
    length: int
    context: int | None  # how many keys it takes from the call that starts its example, unless it is that call
    mask: Tensor | None  # without one, torch can choose a faster kernel


@cached_per_row
def _calls(parts: list[list[int]], device: torch.device) -> list[_Call]:
    calls = []
    for context, reply, *others in parts:
        if sum(one * other for one, other in itertools.combinations([reply, *others], 2)) <= _MOST_MASKED:
            mask = _tree_mask([context, reply, *others], device) if others else None
            calls.append(_Call(context + reply + sum(others), None, mask))
            continue
        calls.append(_Call(context + reply, None, None))
        for length in filter(None, others):
            mask = torch.ones(length, context + length, dtype=torch.bool, device=device).tril(context)
            calls.append(_Call(length, context, mask))
    return calls


def _tree_mask(lengths: list[int], device: torch.device) -> Tensor:
    branches = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths)).to(device, non_blocking=True)
    return ((branches == 0) | (branches[:, None] == branches)).tril()


@torch.library.custom_op("samerun::attention_by_example", mutates_args=())
def _attend_op(
    query: Tensor, key: Tensor, value: Tensor, parts: Tensor, dropout: float, scale: float | None
) -> tuple[Tensor, Tensor]:
    """A custom operator, or the compiler would unroll the loop for each row. Also returns dropout's RNG state."""
    rng_state = _rng_state(query.device)
    return _attend(query, key, value, parts, dropout, scale), rng_state


@_attend_op.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    rng_state = torch.empty(len(_rng_state(query.device)), dtype=torch.uint8, device="cpu")
    return query.new_empty(1, query.shape[2], query.shape[1], value.shape[3]), rng_state


@torch.library.custom_op("samerun::attention_by_example_backward", mutates_args=())
def _backward_op(
    gradient: Tensor, saved: list[Tensor], dropout: float, scale: float | None
) -> tuple[Tensor, Tensor, Tensor]:
    """A custom operator can save only its inputs and outputs, so the forward pass is recomputed."""
    query, key, value, parts, rng_state = saved
    later_state = _rng_state(query.device)
    _set_rng_state(rng_state, query.device)
    try:
        vjp = torch.func.vjp(lambda q, k, v: _attend(q, k, v, parts, dropout, scale), query, key, value)[1]
    finally:
        _set_rng_state(later_state, query.device)
    grad_query, grad_key, grad_value = (each.contiguous() for each in vjp(gradient))
    return grad_query, grad_key, grad_value


@_backward_op.register_fake
def _(gradient: Tensor, saved: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    return tuple(each.new_empty(each.shape) for each in saved[:3])


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.save_for_backward(*inputs[:4], output[1])
    ctx.options = inputs[4:]


def _backward(ctx: Any, gradient: Tensor, unused: Any) -> Any:
    return *_backward_op(gradient, list(ctx.saved_tensors), *ctx.options), None, None, None


_attend_op.register_autograd(_backward, setup_context=_save)


def _rng_state(device: torch.device) -> Tensor:
    return torch.get_rng_state() if device.type == "cpu" else torch.get_device_module(device).get_rng_state(device)


def _set_rng_state(state: Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)
