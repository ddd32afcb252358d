"""Finding a model's blocks, such as transformer blocks: the units of sharding, recomputing and initialising."""

from collections import Counter
from collections.abc import Iterator
from inspect import getattr_static

from torch import nn

from samerun.base import torch_compat

_STACKS = (nn.Sequential, nn.ModuleList)


def find_blocks(model: nn.Module) -> dict[str, nn.Module]:
    """The modules of the classes that `_no_split_modules` names, or else the outermost layers of any stack."""
    first_names: dict[nn.Module, str] = {}
    for name, block in _blocks_in(model, "", None):
        # A hook such as weight_norm's reads the parameters before `forward`, where they are gathered.
        if next(block.parameters(), None) is not None and not torch_compat.has_forward_pre_hooks(block):
            first_names.setdefault(block, name)
    return {name: block for block, name in first_names.items()}


def own_parameters_by_block(model: nn.Module, blocks: list[nn.Module]) -> dict[nn.Module, list[nn.Parameter]]:
    """Each block's parameters, without those tied to another block or to the rest of the model."""
    holders = Counter(parameter for block in blocks for parameter in block.parameters())
    holders.update(parameter for module in outside(model, blocks) for parameter in module.parameters(recurse=False))
    return {block: [parameter for parameter in block.parameters() if holders[parameter] == 1] for block in blocks}


def outside(module: nn.Module, blocks: list[nn.Module]) -> Iterator[nn.Module]:
    """The modules that are not within a block, children before their parents."""
    if module not in blocks:
        for child in module.children():
            yield from outside(child, blocks)
        yield module


def _blocks_in(module: nn.Module, path: str, classes: set[str] | None) -> Iterator[tuple[str, nn.Module]]:
    if (named := getattr(module, "_no_split_modules", None)) is not None:
        classes = {*(classes or ()), *named}
    kinds = Counter(type(child) for child in module.children())
    for name, child in module.named_children():
        if classes is not None:
            is_block = type(child).__name__ in classes
        else:
            is_layer = isinstance(module, _STACKS) and getattr_static(type(child), "forward") is not nn.Module.forward
            is_block = is_layer and (kinds[type(child)] > 1 or not any(map(_is_deep_stack, child.modules())))
        yield from [(path + name, child)] if is_block else _blocks_in(child, f"{path}{name}.", classes)


def _is_deep_stack(module: nn.Module) -> bool:
    """Whether it is a Sequential or ModuleList that repeats a module which has children."""
    kinds = [type(child) for child in module.children() if list(child.children())]
    return isinstance(module, _STACKS) and len(set(kinds)) < len(kinds)
