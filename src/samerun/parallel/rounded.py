"""Which float32 weights may be gathered in bf16, and keeping the results in float32 that were so without that."""

import types
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from samerun.base import torch_compat

_MULTIPLYING = (
    *(nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear, nn.MultiheadAttention),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_WRITTEN_FOR_BF16 = ("transformers.", "diffusers.", "peft.")


def may_be_rounded(unit: nn.Module, weights: Collection[nn.Parameter]) -> bool:
    """Any other layer may use its weights where autocast does not reach, as an LSTM or a float32 router does."""
    holders = {type(layer) for layer in unit.modules() if any(p in weights for p in layer.parameters(recurse=False))}
    are_known = all(
        kind in (*_MULTIPLYING, nn.Embedding) or kind.__module__.startswith(_WRITTEN_FOR_BF16) for kind in holders
    )
    return are_known and {each.dtype for each in weights} == {torch.float32}


def keep_float32_results(model: nn.Module) -> None:
    """Call it before the model is sharded."""
    for layer in model.modules():
        forward = _look_up if isinstance(layer, nn.Embedding) else _multiply if type(layer) in _MULTIPLYING else None
        if forward and "forward" not in vars(layer) and {each.dtype for each in layer.parameters()} == {torch.float32}:
            vars(layer)["forward"] = types.MethodType(forward, layer)


def _look_up(table: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Or the residual stream that starts here would be summed in bf16."""
    output = type(table).forward(table, *args, **kwargs)
    return output.float() if isinstance(output, torch.Tensor) else output


def _multiply(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """A step may switch autocast off around a layer."""
    if torch.is_autocast_enabled(next(layer.parameters()).device.type):
        return type(layer).forward(layer, *args, **kwargs)
    tables = [(table, dict(table)) for table in map(torch_compat.parameter_table, layer.modules())]
    for table, gathered in tables:
        table.update({name: each.float() for name, each in gathered.items() if each is not None})
    try:
        return type(layer).forward(layer, *args, **kwargs)
    finally:
        for table, gathered in tables:
            table.update(gathered)
