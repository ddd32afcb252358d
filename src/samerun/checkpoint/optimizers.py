"""An optimizer's state keyed by parameter name, which holds on any layout, instead of by position."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samerun.base.modules import own_parameters
from samerun.parallel.placement import state_for

_OUTSIDE = "(outside the model) "


def parameter_names(model: nn.Module, optimizer: Optimizer) -> list[list[str]]:
    """The names of the parameters in each group."""
    known = {id(parameter): name for name, parameter in own_parameters(model).items()}
    return [
        [known.get(id(parameter), f"{_OUTSIDE}{number}.{place}") for place, parameter in enumerate(group["params"])]
        for number, group in enumerate(optimizer.param_groups)
    ]


def options_of(group: dict[str, Any]) -> dict[str, Any]:
    """A group's rate, decay and so on, without its parameters or any function it holds."""
    return {key: value for key, value in group.items() if key not in ("params", "param_names") and not callable(value)}


def optimizer_state(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    packed = optimizer.state_dict()
    entries = _entries(model, optimizer, packed)
    return {
        "state": {name: packed["state"][index] for name, index, _ in entries if index in packed["state"]},
        "groups": [options_of(group) for group in packed["param_groups"]],
        "members": parameter_names(model, optimizer),
        "outside": {name: parameter for name, _, parameter in entries if name.startswith(_OUTSIDE)},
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
    packed = optimizer.state_dict()
    entries = _entries(model, optimizer, packed)
    states = {name: state for name, state in saved["state"].items() if name not in unfit}
    if len(saved["groups"]) == len(packed["param_groups"]):
        for group, options in zip(packed["param_groups"], saved["groups"], strict=True):
            group.update({key: value for key, value in options.items() if key not in keep_options})
    by_index = {index: states[name] for name, index, _ in entries if name in states}
    optimizer.load_state_dict({**saved["other"], "state": by_index, "param_groups": packed["param_groups"]})
    for name, _, parameter in entries:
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


def _entries(model: nn.Module, optimizer: Optimizer, packed: dict[str, Any]) -> list[tuple[str, int, torch.Tensor]]:
    groups = zip(parameter_names(model, optimizer), packed["param_groups"], optimizer.param_groups, strict=True)
    return [
        entry for names, indexed, live in groups for entry in zip(names, indexed["params"], live["params"], strict=True)
    ]
