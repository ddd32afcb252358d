"""LoRA on a language model."""

from typing import Any

from samerun import ConfigError, Handler
from samerun.modeling import lora
from samerun.modeling.adapter_format import AdapterFormat, base_weights
from samerun.recipes.language.config import LanguageModel
from samerun.recipes.language.pretrained import actual_ties_only, adapter_task


def add(model: Any, options: LanguageModel, added_tokens: range, *, is_training: bool) -> AdapterFormat | None:
    """If LoRA is on, trains only adapters and the embeddings of added tokens, and returns the export format."""
    if options.lora.rank is None:
        return None
    names = {module: name for name, module in model.named_modules()}
    is_scorer = model.get_output_embeddings() is None
    embeddings, head = model.get_input_embeddings(), model.score if is_scorer else model.get_output_embeddings()
    if any(f".{names[head]}".endswith(f".{target}") for target in options.lora.targets):
        raise ConfigError(f"model.lora.targets names the output layer, {names[head]}. Leave it out.")
    tables = [embeddings] if is_scorer or head.weight is embeddings.weight else [embeddings, head]
    rows = {names[table]: list(added_tokens) for table in tables} if added_tokens else None
    has_no_base = bool(added_tokens) or adapter_task(options.name) is not None  # none that peft could load
    base = base_weights(model) if has_no_base or not is_training else {}
    task = "SEQ_CLS" if is_scorer else "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    with actual_ties_only(model):
        config = lora.add_lora(model, options.lora, lora.ALL_LINEAR, trainable_token_indices=rows, task_type=task)
    if is_scorer:  # its output layer is new
        head.float().requires_grad_()
        config.modules_to_save = [names[head]]
    config.base_model_name_or_path, config.revision = options.name, options.revision
    return AdapterFormat(model, config, base, added_tokens, has_no_base)


def guards(model: Any, options: LanguageModel, preprocessing: dict[str, Any]) -> list[Handler]:
    """Under LoRA, what keeps the frozen weights out of checkpoints and notices if they change. Call it last."""
    if options.quantize:
        preprocessing["quantize"] = options.quantize
    return [] if options.lora.rank is None else [lora.Reference(model, options.name, preprocessing)]
