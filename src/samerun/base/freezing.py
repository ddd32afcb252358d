"""The parts of a model that do not train: parameters without gradients, modules in eval mode, and `frozen` modules."""

import functools
from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from torch import nn

from samerun.base.errors import ConfigError
from samerun.base.modules import own_name, unwrap

ModuleT = TypeVar("ModuleT", bound=nn.Module)

_MARK = "_samerun_frozen"


def frozen(module: ModuleT) -> ModuleT:
    """Mark a teacher or a reference model, and return it.

    It stays in eval mode and gets no gradients. Checkpoints and exports leave it out, and a resume checks its digest.

    Inside the model it is sharded with the rest. Elsewhere, such as in `loss_fn`, each rank holds all of it. Changing
    it during the run is an error.
    """
    if not isinstance(module, nn.Module):
        raise ConfigError(f"sr.frozen takes an nn.Module, not a {type(module).__name__}.")
    vars(module).update({_MARK: True, "train": functools.partial(_stay_in_eval_mode, module)})
    return module.requires_grad_(False).eval()


def _stay_in_eval_mode(module: nn.Module, mode: bool = True) -> nn.Module:
    return type(module).train(module, False)


def frozen_modules(model: nn.Module) -> dict[str, nn.Module]:
    """Those that `frozen` has marked, by name."""
    named = unwrap(model).named_modules(remove_duplicate=False)
    return {own_name(name): module for name, module in named if _MARK in vars(module)}


def without_frozen(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    prefixes = tuple(f"{name}.".lstrip(".") for name in frozen_modules(model))
    return {name: value for name, value in state.items() if not name.startswith(prefixes)}


def frozen_parts(model: nn.Module) -> dict[str, list[str]]:
    """The names of the parameters that get no gradient, and of the modules that are in eval mode."""
    module = unwrap(model)
    return {
        "parameters": sorted(own_name(name) for name, p in module.named_parameters() if not p.requires_grad),
        "modules": sorted({own_name(name) for name, part in module.named_modules() if not part.training}),
    }


def freeze_exactly(model: nn.Module, parameters: Collection[str], modules: Collection[str]) -> None:
    """Put back what `frozen_parts` has returned."""
    fixed, in_eval_mode = set(parameters), set(modules)
    for name, parameter in unwrap(model).named_parameters():
        parameter.requires_grad = own_name(name) not in fixed
    for name, part in unwrap(model).named_modules():
        part.training = own_name(name) not in in_eval_mode
