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


def count(batch: Any, usual_size: int) -> int:
    """The number of samples in a batch that the user has put together. `usual_size` settles a list's two readings."""
    parts = _sizes(batch)
    sizes = set.intersection(*parts) if parts else set()
    if len(sizes) > 1 and usual_size not in sizes:
        raise ConfigError(
            f"batch= has a list that could hold {' or '.join(map(str, sorted(sizes)))} samples. "
            "If its items are samples, stack them into a tensor. If they are columns, such as x and y, use a tuple."
        )
    if not sizes:
        found = f"parts with {sorted(set().union(*parts))} rows" if parts else f"a {type(batch).__name__} with no rows"
        raise ConfigError(
            f"batch= is {found}. Give tensors or lists with one row for each sample, alone or in a tuple or a dict."
        )
    return usual_size if usual_size in sizes else sizes.pop()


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
    if isinstance(node, list | tuple) and len(node) == size and (isinstance(node, list) or _sizes(node) == [{size}]):
        return True
    children = nested.children(node)
    return children is not None and all(each is None or _has_rows(each, size) for each in children.values())


def _sizes(node: Any) -> list[set[int]]:
    """For each part, the numbers of samples that it could have."""
    if isinstance(node, torch.Tensor | np.ndarray):
        return [set(node.shape[:1])] * (node.ndim > 0)
    if isinstance(node, list):
        # A collated batch is a list of columns, such as [x, y]. But samples, too, may all have one length.
        lengths = {None if isinstance(each, Number | str) else nested.count_samples(each) for each in node}
        if len(lengths) != 1 or not (rows := lengths.pop()):
            return [{len(node)}]
        kinds = {(type(each), getattr(each, "dtype", None), getattr(each, "ndim", None)) for each in node}
        return [{rows, len(node)} if len(kinds) == 1 else {rows}]
    if isinstance(node, tuple) and node and all(isinstance(each, str) for each in node):
        return [{len(node)}]
    return [part for each in (nested.children(node) or {}).values() for part in _sizes(each)]
