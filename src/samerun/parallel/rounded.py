"""Layers whose float32 weights are gathered in bf16, and whose results must stay in float32."""

import types
from typing import Any

import torch
from torch import nn

from samerun.base import torch_compat


def keep_float32_results(model: nn.Module) -> None:
    """Call it before the model is sharded."""
    for layer in model.modules():
        has_matrix = any(each.ndim > 1 and each.dtype == torch.float32 for each in layer.parameters(recurse=False))
        if not has_matrix or "forward" in vars(layer):
            continue
        if isinstance(layer, nn.Embedding):
            vars(layer)["forward"] = types.MethodType(_look_up, layer)
        elif type(layer).__module__.startswith("torch.nn."):
            vars(layer)["forward"] = types.MethodType(_multiply, layer)


def _look_up(table: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Or the residual stream that starts here would be summed in bf16."""
    return type(table).forward(table, *args, **kwargs).float()


def _multiply(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A step may switch autocast off around a layer, and a handler may call the model without it."""
    weights = torch_compat.parameter_table(layer)
    rounded = {
        name: each
        for name, each in weights.items()
        if each is not None and each.dtype == torch.bfloat16 and not torch.is_autocast_enabled(each.device.type)
    }
    if not rounded:
        return type(layer).forward(layer, *args, **kwargs)
    weights.update({name: each.float() for name, each in rounded.items()})
    try:
        return type(layer).forward(layer, *args, **kwargs)
    finally:
        weights.update(rounded)
