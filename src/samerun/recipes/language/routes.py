"""Running a batch through a model, by the fastest route that matches the model's own forward pass."""

import logging
from typing import Any

import torch

from samerun.modeling import attention, loss
from samerun.modeling.hub import quiet_transformers
from samerun.modeling.row_parts import parts_tensor
from samerun.recipes.language.packing import Batch, Example, Packer, Route, Row

logger = logging.getLogger(__name__)

_LOGIT_TRANSFORMS = {"final_logit_softcapping": None, "logit_scale": 1, "logits_scaling": 1}
_PROBE = [
    Example([1, 2, 3, 4, 5], [False, False, False, True, True], [[6, 7]]),
    Example([7, 5, 3], [False, True, True], [[2, 4, 6]]),
]


def run(
    model: Any, batch: Batch, route: Route, smoothing: float, is_compiled: bool = False
) -> tuple[torch.Tensor, loss.Losses]:
    """The last hidden state of every token, and the language modelling loss."""
    if route != "plain":
        by_row = [_packed(model, row, route) for row in batch.rows]
        states = by_row[0] if len(by_row) == 1 else torch.cat(by_row)
        sources = states if len(batch.sources) == len(states) else states[batch.sources]
        head = model.get_output_embeddings()
        return states, loss.from_hidden_states(head, sources, batch.targets, smoothing, is_compiled and model.training)
    all_states, logits, start, first = [], [], 0, 0
    for row in batch.rows:
        tokens = {"input_ids": row.tokens[None]}
        if row.prompts is not None:
            tokens = {"input_ids": row.prompts.tokens[None], "decoder_input_ids": row.tokens[None]}
        states, output = _with_last_states(model, tokens, with_logits=True)
        all_states.append(states)
        logits.append(output.logits[0, batch.sources[first : first + row.targets] - start])
        start, first = start + len(row.tokens), first + row.targets
    return torch.cat(all_states), loss.from_logits(torch.cat(logits), batch.targets, smoothing)


def packer_for(model: Any, max_length: int, is_compiled: bool = False) -> Packer:
    packer = _fastest_packer(model, max_length)
    if is_compiled and packer.route != "blocks":
        logger.warning(
            "runtime.compile leaves %s uncompiled: it does not take all examples in one row, so every shape would "
            "need a graph of its own.",
            type(model).__name__,
        )
    return packer


def _fastest_packer(model: Any, max_length: int) -> Packer:
    """Rules routes out by the config, and then by comparing a small packed batch with the plain forward pass."""
    start = model.generation_config.decoder_start_token_id if model.config.is_encoder_decoder else None
    reason = _unsupported_feature(model.config.get_text_config(decoder=True), max_length)
    with quiet_transformers():
        if attention.install(model) and reason is None and _mismatch(model, Packer("blocks", start)) is None:
            return Packer("blocks", start)
        attention.remove(model)
        if reason is None and (reason := _mismatch(model, Packer("mask", start))) is None:
            return Packer("mask", start)
    logger.warning("%s runs each sequence by itself, which is slower, since %s.", type(model).__name__, reason)
    return Packer("plain", start)


def _unsupported_feature(config: Any, max_length: int) -> str | None:
    for name, neutral in _LOGIT_TRANSFORMS.items():
        if getattr(config, name, None) not in (None, neutral):
            return f"its logits are capped or scaled ({name})"
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    if any(window and window < max_length for window in windows) or "local" in getattr(config, "attention_layers", ()):
        return "its attention has a sliding window"
    return None


@torch.no_grad()
def _mismatch(model: Any, packer: Packer) -> str | None:
    packed, plain = packer(_PROBE), Packer("plain", packer.decoder_start)(_PROBE)
    expected, expected_loss = run(model, plain, "plain", 0)
    try:
        states, found_loss = run(model, packed, packer.route, 0)
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        return f"it does not accept a custom mask with position ids ({type(error).__name__})"
    expected, rounding = expected[plain.ends].float(), max(1e-4, 4 * torch.finfo(model.dtype).eps)
    gaps = (states[packed.ends] - expected).norm() / expected.norm(), abs(found_loss.exact / expected_loss.exact - 1)
    return None if all(gap < rounding for gap in gaps) else "packed rows give it another result"


def _packed(model: Any, row: Row, route: Route) -> torch.Tensor:
    if row.prompts is not None:
        return _packed_encoder_decoder(model, row, row.prompts)
    masking: dict[str, Any] = {"attention_mask": _additive(row.visible(), model)} if route == "mask" else {}
    if route == "blocks":  # any 4D mask stops transformers from building one for the whole row
        no_mask = row.tokens.new_zeros(1, 1, 1, 1, dtype=model.dtype)
        masking = {"attention_mask": no_mask, "row_parts": parts_tensor(row.parts)}
    output = model.base_model(input_ids=row.tokens[None], position_ids=row.positions[None], use_cache=False, **masking)
    return torch.as_tensor(output.last_hidden_state.squeeze(0))


def _packed_encoder_decoder(model: Any, row: Row, prompts: Row) -> torch.Tensor:
    encoded = model.get_encoder()(
        input_ids=prompts.tokens[None],
        position_ids=prompts.positions[None],
        attention_mask=_additive(prompts.examples[:, None] == prompts.examples, model),
    )
    inputs = {
        "encoder_outputs": encoded,
        "attention_mask": _additive(row.examples[:, None] == prompts.examples, model),
        "decoder_input_ids": row.tokens[None],
        "decoder_position_ids": row.positions[None],
        "decoder_attention_mask": _additive(row.visible(), model),
    }
    return _with_last_states(model, inputs, with_logits=False)[0]


def _with_last_states(model: Any, inputs: dict[str, Any], *, with_logits: bool) -> tuple[torch.Tensor, Any]:
    """Captures the input of the output layer, since a model may scale or transform its hidden states first."""
    taken = []

    def take(head: Any, arguments: tuple[torch.Tensor]) -> torch.Tensor | None:
        taken.append(arguments[0][0])
        return None if with_logits else arguments[0][:, :0]

    with model.get_output_embeddings().register_forward_pre_hook(take, prepend=True):
        output = model(**inputs, use_cache=False)
    return taken[0], output


def _additive(visible: torch.Tensor, model: Any) -> torch.Tensor:
    """Some attention implementations silently misread a boolean mask."""
    return torch.zeros_like(visible, dtype=model.dtype).masked_fill(~visible, torch.finfo(model.dtype).min)[None, None]
