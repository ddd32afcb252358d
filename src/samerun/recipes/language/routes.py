"""Running a batch through a model, by the fastest route that matches the model's own forward pass."""

import logging
from collections.abc import Callable
from typing import Any

import torch

from samerun import ConfigError
from samerun.modeling import attention, loss
from samerun.modeling.hub import quiet_transformers
from samerun.modeling.row_parts import parts_tensor
from samerun.recipes.language.packing import Batch, Example, Packer, Route, Row

logger = logging.getLogger(__name__)

# What a model does to the logits of its output layer, by the key in its config.
_LOGIT_TRANSFORMS: dict[str, Callable[[torch.Tensor, float], torch.Tensor]] = {
    "logit_scale": torch.mul,
    "logits_scaling": torch.div,
    "final_logit_softcapping": lambda logits, cap: (logits / cap).tanh() * cap,
}
_PROBE = [
    Example([1, 2, 3, 4, 5], [False, False, False, True, True], [[6, 7]]),
    Example([7, 5, 3], [False, True, True], [[2, 4, 6]]),
]


def run(
    model: Any, batch: Batch, route: Route, smoothing: float, is_compiled: bool = False
) -> tuple[torch.Tensor, loss.Losses]:
    """The last hidden state of every token, and the language modelling loss."""
    if route != "plain":
        states = hidden_states(model, batch, route)
        sources = states if len(batch.sources) == len(states) else states[batch.sources]
        head = model.get_output_embeddings()
        return states, loss.from_hidden_states(head, sources, batch.targets, smoothing, is_compiled and model.training)
    all_states, logits, start, first = [], [], 0, 0
    for row in batch.rows:
        states, output = _with_last_states(model, _plain_inputs(row), with_logits=True)
        all_states.append(states)
        logits.append(output.logits[0, batch.sources[first : first + row.targets] - start])
        start, first = start + len(row.tokens), first + row.targets
    return torch.cat(all_states), loss.from_logits(torch.cat(logits), batch.targets, smoothing)


def hidden_states(model: Any, batch: Batch, route: Route) -> torch.Tensor:
    """What the output layer would get for every token. No logits are computed."""
    by_row = [_states_of_row(model, row, route) for row in batch.rows]
    return by_row[0] if len(by_row) == 1 else torch.cat(by_row)


def logits_of(model: Any, states: torch.Tensor) -> torch.Tensor:
    """For some of the `hidden_states`. It is right for a model that has passed `require_known_logits`."""
    logits: torch.Tensor = model.get_output_embeddings()(states)
    for name, value in _logit_transforms(model).items():
        logits = _LOGIT_TRANSFORMS[name](logits, value)
    return logits + model.final_logits_bias if hasattr(model, "final_logits_bias") else logits  # as in BART


@torch.no_grad()
def require_known_logits(model: Any, key: str) -> None:
    (row,) = Packer("plain", _decoder_start(model))([Example([1, 2, 3, 4], [False, False, True, True])]).rows
    with quiet_transformers():
        states, output = _with_last_states(model, _plain_inputs(row), with_logits=True)
    if not _is_close(logits_of(model, states), output.logits[0], model):
        raise ConfigError(
            f"{key} is a {type(model).__name__}, which changes its logits in a way that samerun does not know, so "
            "they cannot be computed in chunks. Name a model of another kind."
        )


def packer_for(model: Any, max_length: int, is_compiled: bool = False) -> Packer:
    packer, reason = fastest_packer(model, max_length)
    if reason is not None:
        logger.warning("%s runs each sequence by itself, which is slower, since %s.", type(model).__name__, reason)
    if is_compiled and packer.route != "blocks":
        logger.warning(
            "runtime.compile leaves %s uncompiled: it does not take all examples in one row, so every shape would "
            "need a graph of its own.",
            type(model).__name__,
        )
    return packer


def fastest_packer(model: Any, max_length: int) -> tuple[Packer, str | None]:
    """Also the reason, if it packs nothing.

    Routes are ruled out by the config, and then by comparing a small packed batch with the plain forward pass.
    """
    start, reason = _decoder_start(model), unsupported_feature(model, max_length)
    with quiet_transformers():
        if attention.install(model) and reason is None and _mismatch(model, Packer("blocks", start)) is None:
            return Packer("blocks", start), None
        attention.remove(model)
        if reason is None and (reason := _mismatch(model, Packer("mask", start))) is None:
            return Packer("mask", start), None
    return Packer("plain", start), reason


def unsupported_feature(model: Any, max_length: int) -> str | None:
    for name in _logit_transforms(model):
        return f"its logits are capped or scaled ({name})"
    config = model.config.get_text_config(decoder=True)
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    if any(window and window < max_length for window in windows) or "local" in getattr(config, "attention_layers", ()):
        return "its attention has a sliding window"
    return "its rotary embedding changes with the length" if rescales_positions(model, max_length) else None


def rescales_positions(model: Any, max_length: int) -> bool:
    """LongRoPE switches to other frequencies for a whole batch, as soon as one sequence in it is long."""
    config = model.config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    return rope.get("rope_type") == "longrope" and rope["original_max_position_embeddings"] < max_length


def _logit_transforms(model: Any) -> dict[str, float]:
    values = {name: getattr(model.config.get_text_config(decoder=True), name, None) for name in _LOGIT_TRANSFORMS}
    return {name: value for name, value in values.items() if value and (value != 1 or name.endswith("capping"))}


def _decoder_start(model: Any) -> int | None:
    return model.generation_config.decoder_start_token_id if model.config.is_encoder_decoder else None


@torch.no_grad()
def _mismatch(model: Any, packer: Packer) -> str | None:
    def results(packer: Packer) -> list[torch.Tensor]:
        batch = packer(_PROBE)
        if model.get_output_embeddings() is None:  # as in a reward model
            return [hidden_states(model, batch, packer.route)[batch.ends]]
        states, losses = run(model, batch, packer.route, 0)
        return [states[batch.ends], losses.exact]

    expected = results(Packer("plain", packer.decoder_start))
    try:
        pairs = zip(results(packer), expected, strict=True)
    except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
        return f"it does not accept a custom mask with position ids ({type(error).__name__})"
    return None if all(_is_close(*pair, model) for pair in pairs) else "packed rows give it another result"


def _is_close(found: torch.Tensor, expected: torch.Tensor, model: Any) -> bool:
    rounding = max(1e-4, 4 * torch.finfo(model.dtype).eps)
    return bool((found.float() - expected.float()).norm() < rounding * expected.float().norm())


def _plain_inputs(row: Row) -> dict[str, torch.Tensor]:
    if row.prompts is None:
        return {"input_ids": row.tokens[None]}
    return {"input_ids": row.prompts.tokens[None], "decoder_input_ids": row.tokens[None]}


def _states_of_row(model: Any, row: Row, route: Route) -> torch.Tensor:
    if route == "plain" and model.get_output_embeddings() is not None:
        return _with_last_states(model, _plain_inputs(row), with_logits=False)[0]
    if row.prompts is not None:
        return _packed_encoder_decoder(model, row, row.prompts)
    inputs: dict[str, Any] = {"input_ids": row.tokens[None], "use_cache": False}
    if route == "mask":
        inputs |= {"position_ids": row.positions[None], "attention_mask": _additive(row.visible(), model)}
    if route == "blocks":
        inputs |= attention.inputs(model, row.positions, row_parts=parts_tensor(row.parts))
    return torch.as_tensor(model.base_model(**inputs).last_hidden_state.squeeze(0))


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
