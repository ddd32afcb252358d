"""Calling an optimizer."""

from torch.optim import Optimizer

from samerun.base import seeds, torch_compat


def step(optimizer: Optimizer, key: seeds.Key) -> None:
    """torch's own draw nothing, and the wrapper around their step serves only hooks and the profiler.

    Seeding and that wrapper together would be a tenth of a small model's update.
    """
    if type(optimizer).__module__.startswith("torch.optim.") and (bare := torch_compat.step_without_hooks(optimizer)):
        bare(optimizer)
    else:
        seeds.reseed(key)
        optimizer.step()
