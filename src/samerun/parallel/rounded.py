"""FSDP under bf16: which float32 weights may be gathered in bf16, and which outputs must stay float32."""

import types
from collections.abc import Collection
from typing import Any

import torch
from torch import nn

from samerun.base import torch_compat

_MATMUL_LAYERS = (
    *(nn.Linear, nn.modules.linear.NonDynamicallyQuantizableLinear, nn.MultiheadAttention),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_WRITTEN_FOR_BF16 = ("transformers.", "diffusers.", "peft.")


def may_be_rounded(unit: nn.Module, weights: Collection[nn.Parameter]) -> bool:
    """Whether all of `weights` are in known layers. Others, such as an LSTM, may use them outside autocast."""
    holders = {type(layer) for layer in unit.modules() if any(p in weights for p in layer.parameters(recurse=False))}
    are_known = all(
        kind in (*_MATMUL_LAYERS, nn.Embedding) or kind.__module__.startswith(_WRITTEN_FOR_BF16) for kind in holders
    )
    return are_known and {each.dtype for each in weights} == {torch.float32}


def keep_float32_results(model: nn.Module) -> None:
    """Patch layers to return the dtype that they would with float32 weights. Call it before sharding."""
    for layer in model.modules():
        is_embedding = isinstance(layer, nn.Embedding)
        forward = _embedding_forward if is_embedding else _matmul_forward if type(layer) in _MATMUL_LAYERS else None
        if forward and "forward" not in vars(layer) and {each.dtype for each in layer.parameters()} == {torch.float32}:
            vars(layer)["forward"] = types.MethodType(forward, layer)


def _embedding_forward(table: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Cast to float32, or the residual stream that starts here would be summed in bf16."""
    output = type(table).forward(table, *args, **kwargs)
    return output.float() if isinstance(output, torch.Tensor) else output


def _matmul_forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Where the step has switched autocast off, cast the gathered weights back to float32."""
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
