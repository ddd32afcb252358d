"""Layers whose float32 weights are gathered in bf16. Where autocast would not round their results, nor does that."""

from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from samerun.base import torch_compat

_GATHERED = "_samerun_gathered"


def keep_float32_results(unit: nn.Module, rounded: Collection[nn.Parameter]) -> None:
    for layer in unit.modules():
        if not any(parameter in rounded for parameter in layer.parameters(recurse=False)):
            continue
        if isinstance(layer, nn.Embedding):  # or the residual stream that starts here would be summed in bf16
            layer.register_forward_hook(_widen_output)
        elif type(layer).__module__.startswith("torch.nn."):
            layer.register_forward_pre_hook(_widen_weights_without_autocast)
            layer.register_forward_hook(_put_weights_back, always_call=True)


def _widen_output(layer: nn.Module, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    return output.float()


def _widen_weights_without_autocast(layer: nn.Module, inputs: Any) -> None:
    """A step may switch autocast off around a layer, and a handler may call the model without it."""
    table = torch_compat.parameter_table(layer)
    for name, weight in table.items():
        if weight is not None and weight.dtype == torch.bfloat16 and not torch.is_autocast_enabled(weight.device.type):
            vars(layer).setdefault(_GATHERED, {})[name], table[name] = weight, weight.float()


def _put_weights_back(layer: nn.Module, inputs: Any, output: Any) -> None:
    if hasattr(layer, _GATHERED):
        torch_compat.parameter_table(layer).update(vars(layer).pop(_GATHERED))
