"""Batches and outputs as trees: tensors and strings inside tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import PackedSequence

_ARRAYS = (torch.Tensor, np.ndarray)


def children(node: Any) -> dict[Any, Any] | None:
    """What a container holds, by key, index or field name. `None` for a leaf."""
    if isinstance(node, torch.Tensor | PackedSequence):
        return None
    if isinstance(node, list | tuple):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return dict(node)
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def rebuild(like: Any, items: dict[Any, Any]) -> Any:
    """A container of the same kind as `like` that holds `items`."""
    if isinstance(like, list):
        return list(items.values())
    if isinstance(like, tuple):
        return like._make(items.values()) if hasattr(like, "_make") else tuple(items.values())
    if type(like) is dict or (isinstance(like, Mapping) and not isinstance(like, MutableMapping | dict)):
        return items
    clone = copy.copy(like)  # skips the constructor, which may validate a single sample
    for key, value in items.items():
        if isinstance(clone, Mapping):
            clone[key] = value  # type: ignore[index]
        else:
            object.__setattr__(clone, key, value)
    return clone


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) is torch.Tensor:
        return function(tree)
    if type(tree) is list:
        return [map_leaves(function, item) for item in tree]
    items = children(tree)
    if items is None:
        return function(tree)
    return rebuild(tree, {key: map_leaves(function, item) for key, item in items.items()})


def leaves(tree: Any) -> Iterator[Any]:
    items = children(tree)
    if items is None:
        yield tree
    else:
        for item in items.values():
            yield from leaves(item)


def to_device(tree: Any, device: torch.device) -> Any:
    kind = device.type
    to_cpu, overlap = kind == "cpu", kind == "cuda"  # non_blocking is safe only on CUDA

    def move(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf if to_cpu and leaf.is_cpu else leaf.to(device, non_blocking=overlap)
        return leaf.to(device) if callable(getattr(leaf, "to", None)) else leaf

    return map_leaves(move, tree)


def detach(tree: Any) -> Any:
    return map_leaves(lambda leaf: leaf.detach() if isinstance(leaf, torch.Tensor) else leaf, tree)


def copied(tree: Any) -> Any:
    return map_leaves(lambda leaf: leaf.clone() if isinstance(leaf, torch.Tensor) else leaf, tree)


def count_samples(batch: Any) -> int | None:
    """The length of the first tensor, array or list of strings in a collated batch."""
    if type(batch) is list and batch and _is_array(batch[0]):  # the usual case
        return batch[0].shape[0]  # type: ignore[no-any-return]
    if _is_array(batch) or _is_text_column(batch):
        return len(batch)
    sizes = map(count_samples, (children(batch) or {}).values())
    return next((size for size in sizes if size is not None), None)


def select(batch: Any, size: int, rows: slice) -> Any:
    """Some rows of a collated batch of `size` samples."""
    if _has_rows(batch, size):
        return batch[rows]
    items = children(batch)
    if items is None:
        return batch
    return rebuild(batch, {key: select(item, size, rows) for key, item in items.items()})


def concatenate(batches: Sequence[Any], sizes: Sequence[int]) -> Any:
    """Join batches of `sizes` samples. Tensors that differ in shape become a list with one per sample."""
    first = batches[0]
    if _is_array(first) and all(batch.shape[1:] == first.shape[1:] for batch in batches):
        return torch.cat(list(batches)) if isinstance(first, torch.Tensor) else np.concatenate(batches)
    if all(map(_has_rows, batches, sizes)):
        return [row for batch in batches for row in batch]
    items = [children(batch) or {} for batch in batches]
    if not items[0]:
        return None if first is None else list(batches)
    return rebuild(first, {key: concatenate([item[key] for item in items], sizes) for key in items[0]})


def _is_array(node: Any) -> bool:
    return isinstance(node, _ARRAYS) and node.ndim > 0


def _is_text_column(node: Any) -> bool:
    return isinstance(node, list | tuple) and len(node) > 0 and all(isinstance(item, str) for item in node)


def _has_rows(node: Any, size: int) -> bool:
    """Whether `node` holds one entry per sample, unlike `[x, y]` for a batch that happens to have two."""
    if _is_array(node) or _is_text_column(node):
        return len(node) == size
    return isinstance(node, list) and len(node) == size and any(count_samples(item) != size for item in node)
