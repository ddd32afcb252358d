"""Tensor parallelism: which layers are split, and how."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from samerun.base.errors import ConfigError, suggestion
from samerun.base.modules import is_pretrained, own_name, tied_names
from samerun.parallel.layout import Layout

# The names are those of transformers.
_STYLES: dict[str, Callable[[], ParallelStyle]] = {
    "colwise": ColwiseParallel,
    "rowwise": RowwiseParallel,
    "colwise_gather_output": lambda: ColwiseParallel(output_layouts=Replicate()),
    "rowwise_split_input": lambda: RowwiseParallel(input_layouts=Replicate()),
    "embedding_rowwise": lambda: RowwiseParallel(input_layouts=Replicate()),
    "replicated_with_grad_allreduce": lambda: SequenceParallel(sequence_dim=0, use_local_output=True),
}
# These take and give whole activations, so the rest of a plan works without them.
_SELF_CONTAINED = ("colwise_gather_output", "rowwise_split_input", "embedding_rowwise")

Plan = dict[str, tuple[nn.Module, ParallelStyle]]


def resolve(model: nn.Module, wanted: Mapping[str, Any] | None, size: int) -> Plan:
    """The module and style of each layer to split, by name. Raises if one cannot be split."""
    modules = {own_name(name): module for name, module in model.named_modules()}
    tied = {name.rpartition(".")[0]: names for names in tied_names(model) for name in names}
    plan: Plan = {}
    for pattern, named in (_transformers_plan(modules, size) if wanted is None else wanted).items():
        style = _style(pattern, named)
        matches = [name for name in modules if _matches(name, pattern)]
        if not matches and wanted is not None:
            layers = [name for name, module in modules.items() if isinstance(module, nn.Linear | nn.Embedding)]
            raise ConfigError(
                f"tensor_plan names {pattern!r}, which is not in the model. {suggestion(pattern, layers)}"
            )
        for name in (layer for match in matches for layer in _layers_to_split(match, modules, style)):
            problem = _why_not(modules[name], style, size, tied.get(name))
            if problem is None:
                plan[name] = (modules[name], style)
            elif wanted is not None or named not in _SELF_CONTAINED:
                raise ConfigError(f"Cannot split {name} over {size} tensor-parallel ranks: {problem}.")
    return plan


def split(plan: Plan, layout: Layout) -> None:
    for module, style in plan.values():
        trainable = {name: parameter.requires_grad for name, parameter in module.named_parameters()}
        parallelize_module(module, layout.mesh["tensor"], style, src_data_rank=None)
        for name, parameter in module.named_parameters():
            parameter.requires_grad = trainable[name]


def _layers_to_split(name: str, modules: Mapping[str, Any], style: ParallelStyle) -> list[str]:
    """The layer itself or, under peft's LoRA, its base layer and the factor that has the split dimension."""
    if f"{name}.lora_A" not in modules:
        return [name]
    factor = f"{name}.lora_A" if isinstance(style, RowwiseParallel) else f"{name}.lora_B"
    return [f"{name}.base_layer", *(f"{factor}.{adapter}" for adapter in modules[factor])]


def _transformers_plan(modules: Mapping[str, Any], size: int) -> dict[str, str]:
    """The `_tp_plan` of every transformers model among `modules`."""
    plan: dict[str, str] = {}
    for path, module in modules.items():
        if is_pretrained(module) and module._tp_plan:
            for kind in ("num_attention_heads", "num_key_value_heads"):
                if (heads := getattr(module.config, kind, None) or 0) % size:
                    raise ConfigError(
                        f"{type(module).__name__} has {kind}={heads}, which {size} tensor-parallel ranks cannot "
                        "share evenly. Set tensor_parallel to a divisor of it, or use shard=True instead."
                    )
            plan |= {f"{path}.{pattern}".lstrip("."): style for pattern, style in module._tp_plan.items()}
    if not plan:
        raise ConfigError(
            "tensor_parallel needs to know which layers to split, and the model brings no plan. Give one, as in "
            'tensor_plan={"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}, or use shard=True instead.'
        )
    return plan


def _style(pattern: str, style: Any) -> ParallelStyle:
    if isinstance(style, ParallelStyle):
        return style
    if not isinstance(style, str) or style not in _STYLES:
        raise ConfigError(
            f"The tensor plan splits {pattern} as {style!r}, which samerun cannot do. Give a tensor_plan with "
            f"torch's ParallelStyle objects, or with names. {suggestion(str(style), _STYLES)}"
        )
    return _STYLES[style]()


def _matches(name: str, pattern: str) -> bool:
    parts, wanted = name.split("."), pattern.split(".")
    return len(parts) == len(wanted) and all(map(fnmatchcase, parts, wanted))


def _why_not(module: nn.Module, style: ParallelStyle, size: int, tied_to: list[str] | None) -> str | None:
    if tied_to:
        return f"that would untie {' and '.join(tied_to)}. Leave it out of tensor_plan"
    if not isinstance(style, ColwiseParallel | RowwiseParallel):
        return None
    if not isinstance(module, nn.Linear | nn.Embedding):
        kind = f"{type(module).__module__}.{type(module).__name__}"
        return f"it is a {kind}, not an nn.Linear or nn.Embedding. Name such layers, or use shard=True"
    width = module.weight.shape[int(isinstance(style, RowwiseParallel) == isinstance(module, nn.Linear))]
    return f"its {width} features do not divide evenly. Set tensor_parallel to a divisor" if width % size else None
