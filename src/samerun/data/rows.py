"""Trees of tensors and lists that have a row for each sample: a model's outputs, or a batch made from them."""

from numbers import Number
from typing import Any

import numpy as np
import torch

from samerun.base import nested
from samerun.base.errors import ConfigError

Parts = list[tuple[int, int, Any]]  # the position, the size and the outputs of each micro-batch, in any order


def join(parts: Parts) -> Any:
    """In sample order. Tensors that differ in shape become a list with one for each sample."""
    if not parts:
        return None
    _, sizes, outputs = zip(*sorted(parts, key=lambda part: part[0]), strict=True)
    return nested.concatenate(outputs, sizes)


def kept(outputs: Any, to_cpu: bool) -> Any:
    """A copy, since a view would keep all of its base alive, or change with the next batch."""

    def copy(leaf: Any) -> Any:
        return leaf.detach().to("cpu" if to_cpu else None, copy=True) if isinstance(leaf, torch.Tensor) else leaf

    return nested.map_leaves(copy, outputs)


def count(batch: Any) -> int:
    """The number of samples in a batch that the user has put together."""
    sizes = _sizes(batch)
    if len(sizes) != 1:
        found = f"parts with {sorted(sizes)} rows" if sizes else f"a {type(batch).__name__} with no rows"
        raise ConfigError(
            f"batch= is {found}. Give tensors or lists with one row for each sample, alone or in a tuple or a dict."
        )
    return sizes.pop()


def checked(outputs: Any, size: int) -> Any:
    """Anything but a row for each sample would depend on how the batch was split."""
    if outputs is not None and not _has_rows(outputs, size):
        shapes = [
            tuple(leaf.shape) if hasattr(leaf, "shape") else type(leaf).__name__ for leaf in nested.leaves(outputs)
        ]
        raise ConfigError(
            f"The function given to u.map returned {shapes[:6]} for {size} samples. It must return tensors or lists "
            "with one row for each sample, alone or in a tuple or a dict. Take a mean or a sum from what u.map returns."
        )
    return outputs


def _has_rows(node: Any, size: int) -> bool:
    if isinstance(node, torch.Tensor | np.ndarray):
        return node.shape[:1] == (size,)
    if isinstance(node, list | tuple) and len(node) == size and (isinstance(node, list) or _sizes(node) == {size}):
        return True
    children = nested.children(node)
    return children is not None and all(each is None or _has_rows(each, size) for each in children.values())


def _sizes(node: Any) -> set[int]:
    if isinstance(node, torch.Tensor | np.ndarray):
        return set(node.shape[:1])
    if isinstance(node, list):
        # A collated batch is a list of columns, such as [x, y]. Any other list has an item for each sample.
        columns = {nested.count_samples(each) for each in node}
        is_collated = len(columns) == 1 and not any(isinstance(each, Number | str) for each in node)
        return {(columns.pop() if is_collated else None) or len(node)}
    if isinstance(node, tuple) and node and all(isinstance(each, str) for each in node):
        return {len(node)}
    return set().union(*map(_sizes, (nested.children(node) or {}).values()))
