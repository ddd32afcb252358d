"""Block-diagonal attention: all else runs over one long row, and no score is computed between two examples."""

import itertools
from typing import Any, NamedTuple

import torch

from samerun.recipes.language import varlen
from samerun.recipes.language.packing import Row

_NAME = "samerun_blocks"


class Blocks(NamedTuple):
    lengths: list[int]
    masks: list[torch.Tensor | None]  # without one a block is plainly causal, which lets torch choose its flash kernel
    sequences: varlen.Sequences


def blocks_of(row: Row) -> Blocks:
    lengths = [sum(own) for own in row.parts]
    masks = [
        row.visible(slice(end - sum(own), end))[None, None] if len(own) > 2 else None
        for own, end in zip(row.parts, itertools.accumulate(lengths), strict=True)
    ]
    return Blocks(lengths, masks, varlen.sequences_of(row.parts, row.tokens.device))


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
    blocks: Blocks | None = None,
    **options: Any,
) -> Any:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    if blocks is None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    is_plain = not options.get("dropout") and options.get("position_bias") is None
    if is_plain and (output := varlen.attend(query, key, value, blocks.sequences, options.get("scaling"))) is not None:
        return output, None
    pieces = zip(*(each.split(blocks.lengths, dim=2) for each in (query, key, value)), blocks.masks, strict=True)
    return torch.cat([sdpa_attention_forward(module, *piece, **options)[0] for piece in pieces], dim=1), None
