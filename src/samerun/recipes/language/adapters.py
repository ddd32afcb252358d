"""LoRA on a language model, and its two export formats: a peft adapter, or merged weights."""

import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from samerun import ConfigError, rank
from samerun.modeling import lora
from samerun.modeling.hub import quiet_transformers
from samerun.recipes.language.config import LanguageModel
from samerun.recipes.language.pretrained import actual_ties_only

_ADAPTER = "adapter_model.safetensors"
_TOKEN_DELTA = ".token_adapter.trainable_tokens_delta.default"

State = Mapping[str, torch.Tensor]


def add(model: Any, options: LanguageModel, added_tokens: range, *, is_training: bool) -> "AdapterFormat | None":
    """If LoRA is on, trains only adapters and the embeddings of added tokens, and returns the export format."""
    if options.lora.rank is None:
        return None
    names = {module: name for name, module in model.named_modules()}
    embeddings, head = model.get_input_embeddings(), model.get_output_embeddings()
    if any(f".{names[head]}".endswith(f".{target}") for target in options.lora.targets):
        raise ConfigError(f"model.lora.targets names the output layer, {names[head]}. Leave it out.")
    tables = [embeddings] if head.weight is embeddings.weight else [embeddings, head]
    rows = {names[table]: list(added_tokens) for table in tables} if added_tokens else None
    # Only the rank that will merge keeps a CPU reference to the base weights, which may be sharded or moved.
    merges = rank() == 0 and (bool(added_tokens) or not is_training)
    base = _detached(model.state_dict(keep_vars=True)) if merges else {}
    task = "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"
    with actual_ties_only(model):
        config = lora.add_lora(model, options.lora, "all-linear", trainable_token_indices=rows, task_type=task)
    config.base_model_name_or_path = options.name
    return AdapterFormat(model, config, base, added_tokens)


class AdapterFormat:
    """Writes a peft adapter. With added tokens it also writes the merged model, since the base lacks them."""

    def __init__(self, model: Any, config: Any, base: State, added_tokens: range) -> None:
        self._model = model
        self._config = config
        self._base = base
        self._added = slice(added_tokens.start, added_tokens.stop) if added_tokens else None

    def write(self, state: State, folder: Path, *, stands_alone: bool) -> None:
        if stands_alone or self._added:
            with quiet_transformers():
                self._model.save_pretrained(folder, state_dict=self._merged(state))
        else:
            config = copy.copy(self._config)
            config.inference_mode, config.target_modules = True, sorted(config.target_modules)
            config.save_pretrained(folder)
            self._model.generation_config.save_pretrained(folder)
        if not stands_alone:
            save_file({_peft_name(name): each for name, each in state.items()}, folder / _ADAPTER, {"format": "pt"})

    def read(self, folder: Path) -> State | None:
        if not (folder / _ADAPTER).exists():
            return None
        names = {_peft_name(name): name for name in self._model.state_dict()}
        return {names.get(name, name): tensor for name, tensor in load_file(folder / _ADAPTER).items()}

    def _merged(self, state: State) -> State:
        """Merges tensors directly: this runs beside training, and building a model would advance the global RNG."""
        base, changed, others = self._base, {}, {}
        for name, tensor in state.items():
            if name.endswith(".lora_A.default.weight"):
                layer = name.removesuffix(".lora_A.default.weight")
                weight, module = base[f"{layer}.weight"], self._model.get_submodule(layer)
                delta = state[f"{layer}.lora_B.default.weight"] @ tensor * module.scaling["default"]
                changed[weight] = (weight + (delta.T if module.fan_in_fan_out else delta)).to(weight.dtype)
            elif name.endswith(_TOKEN_DELTA):
                weight = base[f"{name.removesuffix(_TOKEN_DELTA)}.weight"]
                changed[weight] = weight.clone()
                changed[weight][self._added] = tensor
            elif ".lora_B." not in name:
                others[name] = tensor
        return {name: changed.get(weight, weight) for name, weight in base.items()} | others


def _detached(state: State) -> State:
    """Tied weights stay one tensor."""
    detach = functools.cache(torch.Tensor.detach)
    return {name: detach(tensor) for name, tensor in state.items()}


def _peft_name(name: str) -> str:
    return f"base_model.model.{name.replace('.default', '')}"
