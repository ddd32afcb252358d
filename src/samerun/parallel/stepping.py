"""An optimizer's step on weights that are split."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import optim
from torch.optim import Optimizer

from samerun.parallel import shards

logger = logging.getLogger(__name__)

Step = Callable[[Optimizer], Any]
Group = dict[str, Any]

_ELEMENTWISE = (
    *(optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.SGD, optim.ASGD, optim.RMSprop, optim.Adagrad, optim.Adadelta),
)


def step_on_shards(optimizer: Optimizer, step: Step, is_bitwise: bool) -> None:
    """Call `step(optimizer)`. Where the result on shards would depend on the split, it gets whole tensors."""
    groups = optimizer.param_groups
    try:
        # Muon orthogonalises in bfloat16, where the split would show far above the last bits.
        if isinstance(optimizer, optim.Muon) or (is_bitwise and _rounds_by_position(optimizer)):
            for group in groups:
                for parameter in (each for each in group["params"] if each.grad is not None):
                    _step_on_whole_tensors(optimizer, step, [group | {"params": [parameter]}])
            return
        if is_bitwise and type(optimizer) not in _ELEMENTWISE:
            _warn_of_memory(type(optimizer).__name__)
            _step_on_whole_tensors(optimizer, step, groups)
            return
        # An optimizer's foreach kernels need all of a group's tensors on one device mesh, or none on any.
        parts = [_by_mesh(group) for group in groups]
        optimizer.param_groups = [part for each in parts for part in each]
        step(optimizer)
    finally:
        optimizer.param_groups = groups
    for group, each in zip(groups, parts, strict=True):  # some optimizers count their steps in the group
        group.update(*each[:1], params=group["params"])


def _rounds_by_position(optimizer: Optimizer) -> bool:
    """On a CPU, fused kernels and half-precision `add(alpha=)` round a tensor's last elements in another way."""
    if type(optimizer) not in _ELEMENTWISE:
        return False
    for group in optimizer.param_groups:
        is_half = any(each.is_cpu and each.element_size() < 4 for each in group["params"])
        is_on_cpu = any(each.is_cpu for each in group["params"])
        if is_half or (group.get("fused") and (is_on_cpu or not isinstance(optimizer, optim.Adam))):
            return True  # of the fused kernels, only Adam's takes DTensors at all
    return False


def _step_on_whole_tensors(optimizer: Optimizer, step: Step, groups: list[Group]) -> None:
    wholes = {each: shards.whole(each) for group in groups for each in group["params"] if shards.is_sharded(each)}
    for parameter, whole in wholes.items():
        whole.requires_grad, whole.grad = parameter.requires_grad, shards.whole(parameter.grad)
        if parameter in optimizer.state:
            optimizer.state[whole] = {key: shards.whole(each) for key, each in optimizer.state.pop(parameter).items()}
    stand_ins = [group | {"params": [wholes.get(each, each) for each in group["params"]]} for group in groups]
    optimizer.param_groups = stand_ins
    step(optimizer)
    for group, stand_in in zip(groups, stand_ins, strict=True):
        group.update(stand_in, params=group["params"])
    for parameter, whole in wholes.items():
        shards.local(parameter).detach().copy_(shards.local(shards.placed_like(parameter, whole)))
        for key, value in optimizer.state.pop(whole, {}).items():
            is_split = torch.is_tensor(value) and value.shape == whole.shape
            optimizer.state[parameter][key] = shards.placed_like(parameter, value) if is_split else value


@functools.cache
def _warn_of_memory(name: str) -> None:
    logger.warning(
        "%s may sum over a tensor or over all of them, which depends on the sharding. So under bitwise=True every "
        "rank gathers all its weights, gradients and state for each step, and needs the memory for that.",
        name,
    )


def _by_mesh(group: Group) -> list[Group]:
    members: dict[Any, list[torch.Tensor]] = {}
    for parameter in group["params"]:
        members.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return [group | {"params": parameters} for parameters in members.values()]
