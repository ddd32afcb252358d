"""An optimizer's state keyed by parameter name, which holds on any layout, instead of by position."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samerun.base.modules import own_parameters
from samerun.parallel.placement import state_for

_OUTSIDE = "(outside the model) "
# These options choose a kernel, and do not change the update.
KERNEL_OPTIONS = ("foreach", "fused", "capturable", "differentiable")


def parameter_names(model: nn.Module, optimizer: Optimizer) -> list[list[str]]:
    """The names of the parameters in each group."""
    known = {id(parameter): name for name, parameter in own_parameters(model).items()}
    return [
        [known.get(id(parameter), f"{_OUTSIDE}{number}.{place}") for place, parameter in enumerate(group["params"])]
        for number, group in enumerate(optimizer.param_groups)
    ]


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    """A group's learning rate, weight decay and so on, without its parameters or any function it holds."""
    return {key: value for key, value in group.items() if key not in ("params", "param_names") and not callable(value)}


def optimizer_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """Whatever `state_dict` holds beyond torch's two usual entries is kept as it is, under "other"."""
    packed, named = optimizer.state_dict(), named_parameters(model, optimizer)
    return {
        "state": {name: packed["state"][at] for name, at in _indices(named, packed).items() if at in packed["state"]},
        "groups": [options_of(group) for group in packed.get("param_groups", optimizer.param_groups)],
        "members": parameter_names(model, optimizer),
        "outside": {name: parameter for name, parameter in named.items() if name.startswith(_OUTSIDE)},
        "other": {key: value for key, value in packed.items() if key not in ("state", "param_groups")},
    }


def load_optimizer_state(
    model: nn.Module,
    optimizer: Optimizer,
    saved: dict[str, Any],
    *,
    keep_options: Collection[str],
    unfit: Collection[str],
) -> None:
    """Load all but the options named in `keep_options` and the state of the parameters in `unfit`."""
    packed, named = optimizer.state_dict(), named_parameters(model, optimizer)
    states = {name: state for name, state in saved["state"].items() if name not in unfit}
    groups = packed.get("param_groups", [options_of(group) for group in optimizer.param_groups])
    if len(saved["groups"]) == len(groups):
        for group, options in zip(groups, saved["groups"], strict=True):
            group.update({key: value for key, value in options.items() if key not in keep_options})
    if "param_groups" in packed:
        by_index = {index: states[name] for name, index in _indices(named, packed).items() if name in states}
        optimizer.load_state_dict({**saved["other"], "state": by_index, "param_groups": groups})
    else:
        optimizer.load_state_dict(saved["other"])
        for group, options in zip(optimizer.param_groups, groups, strict=True):
            group.update(options)
    for name, parameter in named.items():
        if name in saved["outside"] and saved["outside"][name].shape == parameter.shape:
            parameter.detach().copy_(saved["outside"][name])
        # torch has cast the state to the parameter's type, and lost its memory format. Both change the bits.
        for key, value in states.get(name, {}).items():
            if isinstance(value, torch.Tensor) and not value.is_sparse and key != "step":
                optimizer.state[parameter][key] = state_for(parameter, key, value)


def add_later_groups(model: nn.Module, optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Add again the groups that a handler added in the course of the run."""
    by_name = own_parameters(model)
    for names in saved["members"][len(optimizer.param_groups) :]:
        optimizer.add_param_group({"params": [by_name[name] for name in names if name in by_name]})


def named_parameters(model: nn.Module, optimizer: Optimizer) -> dict[str, torch.Tensor]:
    groups = zip(parameter_names(model, optimizer), optimizer.param_groups, strict=True)
    return {name: each for names, group in groups for name, each in zip(names, group["params"], strict=True)}


def _indices(named: dict[str, torch.Tensor], packed: dict[str, Any]) -> dict[str, int]:
    """The number under which `state_dict` has each parameter."""
    indices = dict.fromkeys(index for group in packed.get("param_groups", ()) for index in group["params"])
    return dict(zip(named, indices, strict=False))
