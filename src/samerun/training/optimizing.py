"""Calling an optimizer."""

import torch
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from samerun.base import seeds

_HOOK_WRAPPER = Optimizer.profile_hook_step(len).__code__


def step(optimizer: Optimizer, key: seeds.Key) -> None:
    """torch's own draw nothing, and the wrapper around their step serves only hooks and the profiler.

    Seeding and that wrapper together would be a tenth of a small model's update.
    """
    wrapper = type(optimizer).step
    if (
        type(optimizer).__module__.startswith("torch.optim.")
        and getattr(wrapper, "__code__", None) is _HOOK_WRAPPER
        and not _is_observed(optimizer)
    ):
        wrapper.__wrapped__(optimizer)  # type: ignore[attr-defined]
    else:
        seeds.reseed(key)
        optimizer.step()


def _is_observed(optimizer: Optimizer) -> bool:
    return bool(
        "step" in vars(optimizer)  # a scheduler puts its own there
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch._C._autograd._profiler_enabled()
    )
