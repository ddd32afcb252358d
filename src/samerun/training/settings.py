"""The settings that make an experiment what it is, and refusing to resume when they have changed."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samerun.base import nested
from samerun.base.errors import ConfigError, ResumeError, listing, suggestion
from samerun.base.freezing import frozen_parts
from samerun.base.version import __version__
from samerun.checkpoint.optimizers import KERNEL_OPTIONS, options_of, parameter_names
from samerun.checkpoint.state import qualified
from samerun.data.spec import DataSpec
from samerun.training.executor import Executor
from samerun.training.optimizers import Optimizers
from samerun.training.options import Plan, Runtime
from samerun.training.watch import Watch
from samerun.training.weight_checks import digest_of

Changes = dict[str, tuple[Any, Any]]


def of_run(
    plan: Plan,
    train: DataSpec,
    valid: Mapping[str, DataSpec],
    optimizers: Optimizers,
    best: Watch | None,
    declared: Mapping[str, Any],
    frozen: Mapping[str, nn.Module],
    parts: Mapping[str, Any],
) -> dict[str, Any]:
    """What the result depends on. The names and their order are part of the format, since run.json has their hash."""
    found = {
        "seed": plan.seed,
        "batch_size": train.batch_size,
        "data_length": train.length,
        "data_order": train.order + (", dropping the last batch" if train.drop_last else ""),
        "valid_length": {prefix.rstrip("/"): spec.length for prefix, spec in valid.items()},
        "epoch_length": plan.epoch_length,
        **{qualified("schedule", name): schedule.describe() for name, schedule in optimizers.schedules.items()},
        "max_grad_norm": optimizers.max_grad_norm,
        "evaluate_every": str(plan.evaluate_every or "never"),
        "evaluate_first": plan.evaluate_first,
        "best": str(best),
        **declared,
        **{f"frozen_weights.{name}": digest_of(module) for name, module in frozen.items()},
    }
    for _, part in sorted(parts.items()):
        if callable(getattr(part, "resume_settings", None)):
            found |= part.resume_settings()
    return found


def conditions(executor: Executor) -> dict[str, Any]:
    """What only the last bits of the result depend on."""
    layout, device = executor.layout, executor.layout.device
    chosen = ("micro_batch_size", "eval_batch_size", "compile", "recompute", "bitwise")
    processor = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.backends.cpu.get_cpu_capability()
    return {
        "processes": layout.peers.size,
        "shard_size": layout.shard_size,
        "tensor_parallel": layout.tensor_size,
        "threads": torch.get_num_threads(),
        "device": device.type,
        "processor": processor,
        "samerun": __version__,
        "torch": str(torch.__version__),
        "mixed_precision": executor.precision,
        "deterministic": executor.deterministic,
        **{name: getattr(executor.runtime, name) for name in chosen},
    }


class DeclaredSettings:
    """The model's and the optimizers' settings as the user made them, although a run may itself change them."""

    def __init__(self, model: nn.Module, optimizers: Mapping[str, Optimizer]) -> None:
        self._model, self._optimizers = model, optimizers
        self._declared: dict[str, Any] = {}
        self._after_last_fit: dict[str, Any] = {}

    def read(self) -> dict[str, Any]:
        now = self._now().items()
        self._declared |= {name: value for name, value in now if self._after_last_fit.get(name, self) != value}
        return self._declared

    def note_changes_by_the_run(self) -> None:
        self._after_last_fit = self._now()

    def _now(self) -> dict[str, Any]:
        kinds: dict[str, Any] = {}
        options: dict[str, Any] = {}
        for name, optimizer in self._optimizers.items():
            section, members = qualified("optimizer", name), enumerate(parameter_names(self._model, optimizer))
            kinds[f"{section}.class"] = type(optimizer).__name__
            kinds[f"{section}.groups"] = [f"{number}:{each}" for number, names in members for each in sorted(names)]
            options |= {f"{section}.{key}": value for key, value in _options_by_group(optimizer).items()}
        return kinds | {f"frozen.{kind}": names for kind, names in frozen_parts(self._model).items()} | options


def _options_by_group(optimizer: Optimizer) -> dict[str, Any]:
    groups, found = [options_of(group) for group in optimizer.param_groups], {}
    for options in groups:
        options["lr"] = options.pop("initial_lr", options.get("lr"))  # a torch scheduler has moved "lr"
    for key in dict.fromkeys(key for options in groups for key in options if key not in KERNEL_OPTIONS):
        values = [nested.map_leaves(_plain, options.get(key)) for options in groups]
        found[key] = values[0] if len(values) == 1 else tuple(values)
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
        listed = [*lines[:20], f"and {len(lines) - 20} more"] if len(lines) > 21 else lines
        names = list(dict.fromkeys([*(accepted or ()), *map(_short, refused)]))
        raise ResumeError(
            f"The run stands at step {step} with other settings than it has now been given:\n  "
            + "\n  ".join(listed)
            + f"\nPut them back, or start a new run in another run_dir (--fresh). To go on from step {step} with "
            f"the new values, pass accept_changes={names} (--accept-changes)."
        )


def require_same_bits(conditions: Mapping[str, Any], runtime: Runtime, step: int) -> None:
    """`conditions` are those of the run so far."""
    reasons = {
        "micro_batch_size": "The gradient is summed and dropout is drawn micro-batch by micro-batch",
        "threads": "A kernel splits its sums among the threads",
    }
    for name, reason in reasons.items() if runtime.bitwise and conditions.get("bitwise") else ():
        if (new := getattr(runtime, name)) not in (None, old := conditions[name]):
            raise ResumeError(
                f"This bitwise run stands at step {step} with {name}={old}, and has now been given {new}. {reason}, "
                f"so it would not keep its bits. Put {old} back, or start a new run in another run_dir (--fresh). "
                "To go on with other bits, pass accept_changes=True (--accept-changes)."
            )


def describe(name: str, old: Any, new: Any) -> str:
    if isinstance(old, list) and isinstance(new, list) and max(len(old), len(new)) > 4:
        before, after = set(map(str, old)), set(map(str, new))
        if before != after:
            gone, come = listing(sorted(before - after), most=4), listing(sorted(after - before), most=4)
            return f"{name}: no longer has [{gone}], and now has [{come}]"
    return f"{name}: was {shown(name, old)}, is now {shown(name, new)}"


def shown(name: str, value: Any) -> str:
    """An optimizer's option is shown once if all its parameter groups share it."""
    alike = re.fullmatch(r"\((.+?)(, \1)+\)", str(value)) if name.startswith("optimizer.") else None
    return alike[1] if alike else str(value)


def _spellings(name: str) -> set[str]:
    """`optimizer.lr` and `optimizer.critic.lr` also answer to `optimizer` and to `lr`."""
    section, _, rest = name.partition(".")
    return {name, section, _short(name)} if rest else {name}


def _short(name: str) -> str:
    section, _, rest = name.partition(".")
    option = rest.rpartition(".")[2]
    return option if section == "optimizer" and option not in ("", "class", "groups") else section


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, torch.Tensor) else value
