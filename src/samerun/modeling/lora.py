"""LoRA, and frozen pretrained weights, which a checkpoint identifies by a digest instead of copying them."""

import hashlib
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from samerun.base.errors import ConfigError, listing
from samerun.base.modules import own_parameters
from samerun.config.schema import Lora
from samerun.modeling.hub import import_optional
from samerun.training.handler import Handler

ALL_LINEAR = "all-linear"  # peft's name for every linear layer but the output layer

_KEY = "frozen_weights"


class Reference(Handler):
    """A handler that refuses a resume if the frozen pretrained weights have changed."""

    def __init__(self, model: nn.Module, name: str, preprocessing: dict[str, Any]) -> None:
        """Removes frozen weights from the model's `state_dict`, and stores their digest in `preprocessing`."""
        parameters = own_parameters(model)
        trained = {key for key, parameter in parameters.items() if parameter.requires_grad}
        for path, module in model.named_modules():  # such as the statistics of a BatchNorm that trains
            if any(each.requires_grad for each in module.parameters(recurse=False)):
                trained |= {name for name, _ in module.named_buffers(path, recurse=False)}
        self._digest = digest_of(parameter for key, parameter in parameters.items() if key not in trained)
        if preprocessing.setdefault(_KEY, self._digest) != self._digest:
            raise ConfigError(
                f"This run was trained on other pretrained weights than {name} has now, and holds no copy of them. "
                "Put those back."
            )

        def keep_trainable(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
            for key in [key for key in state if key.startswith(prefix) and key.removeprefix(prefix) not in trained]:
                del state[key]

        model.register_state_dict_post_hook(keep_trainable)

    def resume_settings(self) -> dict[str, Any]:
        return {_KEY: self._digest}


def digest_of(parameters: Iterable[torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for parameter in parameters:
        digest.update(parameter.detach().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:16]


def add_lora(model: Any, options: Lora, default_targets: Any, **more: Any) -> Any:
    """Freezes the model and adds adapters in place, so that it keeps its class. Returns peft's config."""
    peft = import_optional("peft")
    layers = [name for name, module in model.named_modules() if _is_matrix(module)]
    targets = ALL_LINEAR if options.targets == [ALL_LINEAR] else options.targets or default_targets
    # peft ignores a target that matches nothing, if another one matches.
    for target in () if targets == ALL_LINEAR else options.targets:
        if target == ALL_LINEAR:
            raise ConfigError(f"model.lora.targets has {ALL_LINEAR} beside other names. Give it alone, or only names.")
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            kinds = listing(dict.fromkeys(name.rpartition(".")[2] for name in layers), most=20)
            raise ConfigError(f"model.lora.targets names {target}, and the model has no such layer. It has: {kinds}.")
    alpha = options.alpha or 2 * (options.rank or 0)
    config = peft.LoraConfig(
        r=options.rank, lora_alpha=alpha, lora_dropout=options.dropout, target_modules=targets, **more
    )
    try:
        with warnings.catch_warnings(action="ignore"):  # such as the one about GPT-2's transposed layers
            peft.inject_adapter_in_model(config, model)
    except ValueError as error:
        raise ConfigError(
            f"peft cannot add these adapters: {error} Change model.lora.targets or its other keys."
        ) from None
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.float()
    return config


def _is_matrix(module: nn.Module) -> bool:
    is_layer = not list(module.children()) and not isinstance(module, nn.Embedding)
    return is_layer and getattr(getattr(module, "weight", None), "ndim", 0) >= 2
