"""`torch.compile`, such that the kernel for a shape does not depend on the shapes seen since the last start."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from samerun.base import torch_compat

logger = logging.getLogger(__name__)

# Maps the arguments of a call to each tensor that varies in length, and the axis along which it does.
VaryingAxes = Callable[..., list[tuple[torch.Tensor, int]]]

_VARYING_AXES = "_samerun_varying_axes"
# Size hints. Kernels are tuned for the first, so that they do not depend on which length comes first after a resume.
# If the compiler's guards then exclude some lengths (at 4,096 on a CPU), those get a graph for the second hint.
_TYPICAL_LENGTHS = {"cpu": (512, 8192), "gpu": (8192, 512)}
_SHORTEST = 2  # torch gives 0 and 1 graphs of their own
_MOST_GRAPHS = 256  # layers that differ in a constant need one each, and torch stops at 8
_OPTIONS = {"fallback_random": True}  # dropout then draws the same numbers as in eager mode
# Inductor guards that fusion on the length, which would give short inputs a second graph.
_OPTIONS_FOR_ANY_LENGTH = _OPTIONS | {"triton.mix_order_reduction": False}

_reported: set[tuple[str, str]] = set()


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile with static shapes, so once for each shape."""
    return torch.compile(function, dynamic=False, options=dict(_OPTIONS))


def compiled_for_any_length(function: Callable[..., Any], varying_axes: VaryingAxes, name: str) -> Callable[..., Any]:
    """Compile one graph for all lengths. If it has a graph break, run eagerly: torch would recompile per shape."""
    graph = torch.compile(function, fullgraph=True, dynamic=False, options=dict(_OPTIONS_FOR_ANY_LENGTH))
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, _MOST_GRAPHS)
    can_trace, has_run = True, False

    def call_graph(axes: list[tuple[torch.Tensor, int]], lengths: Sequence[int], args: Any, kwargs: Any) -> Any:
        for tensor, axis in axes:
            torch_compat.mark_dynamic(tensor, axis, lengths[0])
        try:
            return graph(*args, **kwargs)
        except AssertionError as error:
            if not (lengths[1:] and torch_compat.misses_the_typical_size(error)):
                raise
        return call_graph(axes, lengths[1:], args, kwargs)

    def run(*args: Any, **kwargs: Any) -> Any:
        nonlocal can_trace, has_run
        axes = varying_axes(*args, **kwargs) if can_trace else []
        if min((tensor.shape[axis] for tensor, axis in axes), default=0) < _SHORTEST:
            return function(*args, **kwargs)
        try:
            lengths = _TYPICAL_LENGTHS["cpu" if all(tensor.is_cpu for tensor, _ in axes) else "gpu"]
            output, has_run = call_graph(axes, lengths, args, kwargs), True
            return output
        except Exception as error:
            if not torch_compat.is_tracing_error(error):
                raise
            can_trace, reason = False, str(error).strip().partition("\n")[0]
        if (name, reason) not in _reported:
            _reported.add((name, reason))
            change = " from here on, so a resumed run will match only to rounding" * has_run
            logger.warning(
                "%s runs uncompiled%s. torch cannot make one graph for every length: %s", name, change, reason
            )
        return function(*args, **kwargs)

    return run


def declare_varying_axes(model: nn.Module, varying_axes: VaryingAxes) -> None:
    """`Runtime(compile=True)` then compiles each of the model's blocks for any length, and not the step."""
    vars(model)[_VARYING_AXES] = varying_axes


def declared_varying_axes(model: nn.Module) -> VaryingAxes | None:
    return vars(model).get(_VARYING_AXES)
