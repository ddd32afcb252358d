"""Block-diagonal attention over one packed row of examples: no score is computed between two examples."""

import functools
import logging
from typing import Any

import torch
from torch import Tensor

from samerun.base import nested
from samerun.modeling import by_example, varlen
from samerun.modeling.loss import autocast_dtype
from samerun.modeling.reply_cache import ReplyCache
from samerun.parallel.compiling import declare_varying_axes

logger = logging.getLogger(__name__)

_NAME = "samerun_blocks"
_SHORTEST_COMPILED_ROW = 5  # a shorter row could be confused with another axis, such as 3 multimodal positions


def install(model: Any) -> bool:
    """Returns whether the model accepts this attention. A call without `row_parts` still runs stock SDPA."""
    import transformers
    from transformers.masking_utils import sdpa_mask

    declare_varying_axes(model, _varying_axes)  # so that `runtime.compile` makes one graph for rows of any length
    if model.config._attn_implementation == "sdpa" and not model.config.is_encoder_decoder:
        transformers.AttentionInterface.register(_NAME, _attend)
        transformers.AttentionMaskInterface.register(_NAME, sdpa_mask)
        model.set_attn_implementation(_NAME)
    return is_installed(model)


def is_installed(model: Any) -> bool:
    return bool(model.config._attn_implementation == _NAME)


def remove(model: Any) -> None:
    if is_installed(model):
        model.set_attn_implementation("sdpa")


def inputs(model: Any, positions: Tensor, **layout: Any) -> dict[str, Any]:
    """The model's arguments for one row, beside its tokens. `layout` is `row_parts`, `reply_cache` or both."""
    no_mask = positions.new_zeros(1, 1, 1, 1, dtype=model.dtype)  # any 4D mask stops transformers from building one
    return {"position_ids": positions[None], "attention_mask": no_mask, "use_cache": False, **layout}


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    row_parts: Tensor | None = None,
    reply_cache: ReplyCache | None = None,
    **options: Any,
) -> Any:
    if row_parts is None and reply_cache is None:
        from transformers.integrations.sdpa_attention import sdpa_attention_forward

        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    dtype = autocast_dtype(query)
    query, key, value = inputs = [each.to(dtype) for each in (query, key, value)]
    if reply_cache is not None:
        if row_parts is None:
            return reply_cache.attend(query, key, value, options.get("scaling")), None
        reply_cache.keep_prompts(key, value)
    assert row_parts is not None
    rest = row_parts, float(options.get("dropout") or 0), options.get("scaling")
    if varlen.is_supported(query.device, dtype, *((each.shape[1], each.shape[3]) for each in inputs)):
        return varlen.attend(*(each[0].transpose(0, 1) for each in inputs), *rest)[0][None], None
    if query.is_cuda:
        _explain_the_slow_path(dtype)
    return by_example.attend(query, key, value, *rest), None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _explain_the_slow_path(dtype: torch.dtype) -> None:
    _say_once(
        "runtime.mixed_precision=bf16 makes it one call for a whole row"
        if dtype == torch.float32
        else "torch's kernel for a whole row does not take this GPU, or this model's heads"
    )


@functools.cache
def _say_once(reason: str) -> None:
    logger.info("Attention runs example by example, which is slower: %s.", reason)


def _varying_axes(
    hidden_states: Tensor, *args: Any, row_parts: Tensor | None = None, **kwargs: Any
) -> list[tuple[Tensor, int]]:
    """The sequence axes of a transformer block's arguments. If there are none, the block runs uncompiled."""
    if row_parts is None or (length := hidden_states.shape[1]) < _SHORTEST_COMPILED_ROW:
        return []
    tensors = (each for each in nested.leaves([hidden_states, args, kwargs]) if isinstance(each, Tensor))
    return [(row_parts, 0), *((each, each.shape.index(length)) for each in tensors if length in each.shape)]
