"""Activation checkpointing that changes no bit of the result, also with dropout and BatchNorm."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from samerun.base import seeds
from samerun.base.modules import buffer_slots, can_change, is_pretrained


def leave_to_transformers(model: nn.Module) -> set[nn.Module]:
    """Enable transformers' own checkpointing, which also drops the KV cache. Returns the modules that it covers."""
    covered: set[nn.Module] = set()
    module: Any
    for module in model.modules():
        if module not in covered and is_pretrained(module) and module.supports_gradient_checkpointing:
            enable = getattr(module, "activation_checkpointing_enable", None) or module.gradient_checkpointing_enable
            enable({"use_reentrant": False})
            covered.update(module.modules())
    return covered


def recomputing(block: nn.Module, forward: Callable[..., Any]) -> Callable[..., Any]:
    """Checkpoint `forward`. Its second run, in the backward pass, sees the same RNG state and buffers."""
    slots = buffer_slots(block)

    def run(*args: Any, **kwargs: Any) -> Any:
        live = ((buffers, name, buffers[name]) for buffers, name in slots)
        before = [(buffers, name, b.clone()) for buffers, name, b in live if b is not None and can_change(b)]
        generators, runs = seeds.capture(), 0

        def once(*args: Any) -> Any:
            nonlocal runs
            runs += 1
            if runs == 1:
                return forward(*args, **kwargs)
            after = [(buffers, name, buffers[name]) for buffers, name, _ in before]
            try:
                for buffers, name, buffer in before:
                    buffers[name] = buffer.clone()  # or BatchNorm would count this batch twice
                with seeds.preserved():
                    seeds.restore(generators)
                    return forward(*args, **kwargs)
            finally:
                for buffers, name, kept in after:
                    buffers[name] = kept

        return checkpoint(once, *args, use_reentrant=False, preserve_rng_state=False)

    return run
