"""A whole row's attention in one call of torch's variable-length kernel, which needs a GPU and half precision."""

import functools
import itertools
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch.nn.attention.varlen import varlen_attn

from samerun.base import nested

_CAUSAL = (-1, 0)  # as a window, in which the last query lines up with the last key


class Sequences(NamedTuple):
    """The kernel takes no tree mask. So each distractor is a sequence whose keys begin with a copy of the context's."""

    query_edges: torch.Tensor
    key_edges: torch.Tensor
    most_queries: int
    most_keys: int
    key_places: torch.Tensor | None  # unless they are the row as it stands


def sequences_of(parts: list[list[int]], device: torch.device) -> Sequences:
    """`parts` has, for each example, the length of its context and of each candidate."""
    queries, keys, start = [], [], 0
    for context, reply, *distractors in parts:
        shared = np.arange(start, start + context)
        for number, length in enumerate(filter(None, [context + reply, *distractors])):
            own = np.arange(start, start + length)
            queries.append(length)
            keys.append(np.concatenate([shared, own]) if number else own)
            start += length
    sizes = [len(each) for each in keys]
    places = None if sizes == queries else torch.from_numpy(np.concatenate(keys))
    found: Sequences = nested.to_device(
        Sequences(_edges(queries), _edges(sizes), max(queries), max(sizes), places), device
    )
    return found


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sequences: Sequences, scale: float | None
) -> torch.Tensor | None:
    """From (1, heads, places, width) to (1, places, heads, width), or to None if the kernel does not take these."""
    kind = query.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else query.dtype  # it ignores autocast
    if not _is_supported(query.device, dtype, *((each.shape[1], each.shape[3]) for each in (query, key, value))):
        return None
    query, key, value = (each[0].transpose(0, 1).to(dtype) for each in (query, key, value))
    return _run(query, key, value, sequences, scale)[None]


def _run(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sequences: Sequences, scale: float | None
) -> torch.Tensor:
    query_edges, key_edges, most_queries, most_keys, places = sequences
    if places is not None:
        key, value = key.index_select(0, places), value.index_select(0, places)
    inputs = query.contiguous(), key.contiguous(), value.contiguous(), query_edges, key_edges, most_queries, most_keys
    return cast("torch.Tensor", varlen_attn(*inputs, scale=scale, window_size=_CAUSAL, enable_gqa=True))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_supported(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, int]) -> bool:
    return _passes_a_trial(device, dtype, *shapes)


@functools.cache
@torch.no_grad()
def _passes_a_trial(device: torch.device, dtype: torch.dtype, *shapes: tuple[int, int]) -> bool:
    """Which devices, types and widths it takes depends on how torch was built, so it is tried on a small tree."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(5, *shape, generator=generator, device="cpu").to(dtype) for shape in shapes]
    try:
        query, key, value = (each.to(device) for each in inputs)
        found = _run(query, key, value, sequences_of([[2, 1, 2]], device), None).float().cpu()
    except RuntimeError:
        return False
    visible = torch.ones(5, 5, dtype=torch.bool, device="cpu").tril()
    visible[3:, 2] = False
    query, key, value = (each.transpose(0, 1).float() for each in inputs)
    expected = F.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True).transpose(0, 1)
    return torch.allclose(found, expected.float(), atol=0.05)


def _edges(lengths: list[int]) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
