"""The settings that make an experiment what it is, and refusing to resume when they have changed."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samerun.base import nested
from samerun.base.errors import ConfigError, ResumeError, listing, suggestion
from samerun.checkpoint.optimizers import options_of, parameter_names
from samerun.training.modes import frozen_parts

Changes = dict[str, tuple[Any, Any]]

# These choose a kernel, not an update.
KERNEL_OPTIONS = ("foreach", "fused", "capturable", "differentiable")


def of_live_objects(model: nn.Module, optimizer: Optimizer) -> dict[str, Any]:
    """The settings that are read off the model and optimizer, and that a run may itself go on to change."""
    groups = [options_of(group) for group in optimizer.param_groups]
    for options in groups:
        options["lr"] = options.pop("initial_lr", options.get("lr"))  # a torch scheduler has moved the rate
    found = {
        "optimizer.class": type(optimizer).__name__,
        "optimizer.groups": [
            f"{number}:{name}"
            for number, names in enumerate(parameter_names(model, optimizer))
            for name in sorted(names)
        ],
        **{f"frozen.{kind}": names for kind, names in frozen_parts(model).items()},
    }
    for key in dict.fromkeys(key for options in groups for key in options if key not in KERNEL_OPTIONS):
        values = [nested.map_leaves(_plain, options.get(key)) for options in groups]
        found[f"optimizer.{key}"] = values[0] if len(values) == 1 else tuple(values)
    return found


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Changes:
    """A setting that only one side has belongs to a part that was added or removed, which is allowed."""
    return {name: (old[name], new[name]) for name in new if name in old and old[name] != new[name]}


def require_known(accepted: Collection[str] | bool, settings: Collection[str]) -> None:
    if isinstance(accepted, str):
        raise ConfigError(f"accept_changes takes a list of names: [{accepted!r}].")
    known = {spelling: None for name in ("model", *settings) for spelling in _spellings(name)}
    for name in () if isinstance(accepted, bool) else accepted:
        if name not in known:
            choices = list(dict.fromkeys(_short(setting) for setting in ("model", *settings)))
            raise ConfigError(f"accept_changes names {name!r}, which is no setting. {suggestion(name, choices)}")


def require_accepted(changes: Changes, accepted: Collection[str] | bool, step: int) -> None:
    if accepted is True:
        return
    refused = {name: pair for name, pair in changes.items() if _spellings(name).isdisjoint(accepted or ())}
    if refused:
        lines = [describe(name, *pair) for name, pair in refused.items()]
        shown = [*lines[:20], f"and {len(lines) - 20} more"] if len(lines) > 21 else lines
        names = list(dict.fromkeys([*(accepted or ()), *map(_short, refused)]))
        raise ResumeError(
            f"The run stands at step {step} with other settings than it has now been given:\n  "
            + "\n  ".join(shown)
            + f"\nPut them back, or start a new run in another run_dir (--fresh). To go on from step {step} with "
            f"the new values, pass accept_changes={names} (--accept-changes)."
        )


def describe(name: str, old: Any, new: Any) -> str:
    if isinstance(old, list) and isinstance(new, list) and max(len(old), len(new)) > 4:
        before, after = set(map(str, old)), set(map(str, new))
        if before != after:
            gone, come = listing(sorted(before - after), most=4), listing(sorted(after - before), most=4)
            return f"{name}: no longer has [{gone}], and now has [{come}]"
    return f"{name}: was {old}, is now {new}"


def _spellings(name: str) -> set[str]:
    """`optimizer.lr` also answers to `optimizer` and to `lr`."""
    section, _, rest = name.partition(".")
    return {name, section, _short(name)} if rest else {name}


def _short(name: str) -> str:
    section, _, rest = name.partition(".")
    return rest if section == "optimizer" and rest not in ("", "class", "groups") else section


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor) else value
