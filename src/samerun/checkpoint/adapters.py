"""Exporting a user's peft model: one from `get_peft_model`, `add_adapter` or `inject_adapter_in_model`."""

import copy
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from samerun.base.errors import listing
from samerun.base.modules import own_parameters

logger = logging.getLogger(__name__)

ADAPTER = "adapter_model.safetensors"
PREFIX = "base_model.model."  # of the names in that file

_METADATA = {"format": "pt"}
_PROMPT_ENCODER = "prompt_encoder."


def has_adapters(module: nn.Module) -> bool:
    """Found out without importing peft."""
    return isinstance(configs := getattr(module, "peft_config", None), dict) and bool(configs)


def write(module: Any, state: Mapping[str, torch.Tensor], folder: Path) -> None:
    """As peft lays them out: the default adapter in `folder`, and any other in a subfolder of its name."""
    import peft

    is_wrapped = isinstance(module, peft.PeftModel | peft.PeftMixedModel)
    base = module.get_base_model() if isinstance(module, peft.PeftModel) else module
    saved: set[int] = set()
    for name, live_config in module.peft_config.items():
        config, place = copy.copy(live_config), folder if name == "default" else folder / name
        source = _with_prompt_encoder_from(state, module, name) if config.is_prompt_learning else module
        own = peft.get_peft_model_state_dict(source, dict(state), name)
        saved |= set(map(id, own.values()))
        config.inference_mode = True
        config.base_model_name_or_path = config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
        base_class = {"base_model_class": type(base).__name__.removeprefix("FSDP"), "parent_library": "transformers"}
        is_ambiguous = config.task_type is None and hasattr(base, "name_or_path")
        config.save_pretrained(str(place), auto_mapping_dict=base_class if is_ambiguous else None)
        copies = {key: each.clone(memory_format=torch.contiguous_format) for key, each in own.items()}  # untied
        save_file({PREFIX * (not is_wrapped) + key: each for key, each in copies.items()}, place / ADAPTER, _METADATA)
    trained = (name for name, each in own_parameters(module).items() if each.requires_grad and name in state)
    if lacking := [name for name in trained if id(state[name]) not in saved and not name.startswith(_PROMPT_ENCODER)]:
        logger.warning(
            "The exported adapter lacks %s, which train too. Add them to modules_to_save in peft's config, or load "
            "model.safetensors, which has every weight.",
            listing(lacking, most=4),
        )


def merged(module: Any) -> nn.Module | None:
    """The base model with the active adapters merged into it, which uses up `module`. `None` if they do not merge."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    if any(config.is_prompt_learning or config.is_adaption_prompt for config in module.peft_config.values()):
        return None
    if hasattr(module, "merge_and_unload"):
        base: nn.Module = module.merge_and_unload()
        return base
    # The adapters were added in place, and peft has no function that takes those out.
    for name, layer in reversed(list(module.named_modules())):
        if isinstance(layer, AuxiliaryTrainingWrapper):
            module.set_submodule(name, layer.unload_and_optionally_merge_module(True, False, None))
        elif isinstance(layer, BaseTunerLayer) and not name.endswith(".token_adapter"):
            layer.merge()
            module.set_submodule(name, layer.get_base_layer())
    module._hf_peft_config_loaded = False
    del module.peft_config
    return module  # type: ignore[no-any-return]


def _with_prompt_encoder_from(state: Mapping[str, torch.Tensor], module: Any, adapter: str) -> Any:
    """peft computes a prompt from the model's own encoder, which has trained on since `state` was taken."""
    live, prefix = module.prompt_encoder[adapter], f"{_PROMPT_ENCODER}{adapter}."
    weights = {id(each): nn.Parameter(state[prefix + name]) for name, each in live.named_parameters()}
    view = copy.copy(module)
    vars(view)["prompt_encoder"] = {adapter: copy.deepcopy(live, weights).cpu().eval()}
    return view
