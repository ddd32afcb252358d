"""Block-diagonal attention: all else runs over one long row, and no score is computed between two examples."""

import itertools
from typing import Any, NamedTuple

import torch

from samerun.recipes.language.packing import Row

_NAME = "samerun_blocks"


class Block(NamedTuple):
    length: int
    mask: torch.Tensor | None  # without one it is plainly causal, which lets torch choose its flash kernel


def blocks_of(row: Row) -> list[Block]:
    ends = itertools.accumulate(row.lengths)
    return [
        Block(length, row.visible(slice(end - length, end))[None, None] if row.has_branches else None)
        for length, end in zip(row.lengths, ends, strict=True)
    ]


def install(model: Any) -> bool:
    """Whether the model takes it. Unless it is given `blocks`, it then runs as before."""
    import transformers
    from transformers.masking_utils import sdpa_mask

    if model.config._attn_implementation == "sdpa" and not model.config.is_encoder_decoder:
        transformers.AttentionInterface.register(_NAME, _attend)
        transformers.AttentionMaskInterface.register(_NAME, sdpa_mask)
        model.set_attn_implementation(_NAME)
    return bool(model.config._attn_implementation == _NAME)


def remove(model: Any) -> None:
    if model.config._attn_implementation == _NAME:
        model.set_attn_implementation("sdpa")


def _attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: Any,
    blocks: list[Block] | None = None,
    **options: Any,
) -> Any:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if blocks is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    lengths, masks = zip(*blocks, strict=True)
    pieces = zip(*(each.split(list(lengths), dim=2) for each in (query, key, value)), masks, strict=True)
    return torch.cat([sdpa_attention_forward(module, *piece, **options)[0] for piece in pieces], dim=1), None
