"""The default way to make a batch of samples: torch's, extended to dataclasses, `None` and other objects."""

from collections.abc import Sequence
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch.utils.data import default_collate

from samerun.base import nested
from samerun.base.errors import DataError


def collate(samples: Sequence[Any], place: str = "sample") -> Any:
    first = samples[0]
    if nested.children(first) is None:
        return _collate_leaves(samples, place)
    items = [nested.children(sample) or {} for sample in samples]
    odd = next((item for item in items if item.keys() != items[0].keys()), None)
    if odd is not None:
        if isinstance(first, list | tuple):
            raise _uneven(place, f"length {len(items[0])}", f"length {len(odd)}")
        raise _uneven(place, f"the keys {list(items[0])}", f"the keys {list(odd)}")
    columns = {key: collate([item[key] for item in items], f"{place}[{key!r}]") for key in items[0]}
    return list(columns.values()) if type(first) is tuple else nested.rebuild(first, columns)


def _collate_leaves(values: Sequence[Any], place: str) -> Any:
    first = values[0]
    if all(value is None for value in values):
        return None
    is_numpy = isinstance(first, np.ndarray | np.generic) and first.dtype.kind in "biufc"
    if not (is_numpy or isinstance(first, torch.Tensor | Number)):
        return list(values)
    try:
        return default_collate(list(values))
    except (RuntimeError, TypeError, ValueError):
        odd = next((value for value in values if _describe(value) != _describe(first)), first)
        if odd is first:
            raise
        raise _uneven(place, _describe(first), _describe(odd)) from None


def _describe(value: Any) -> str:
    return f"shape {tuple(value.shape)}" if hasattr(value, "shape") else f"type {type(value).__name__}"


def _uneven(place: str, one: str, other: str) -> DataError:
    return DataError(
        f"Cannot make a batch: {place} has {one} in one sample and {other} in another. "
        "Make the samples alike, or pad them in a function of your own: DataLoader(dataset, collate_fn=...). "
        "To evaluate them one by one, use Runtime(eval_batch_size=1)."
    )
