"""Data that lies in tensors or arrays, and so can be sliced a whole batch at a time."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from samerun.base import nested
from samerun.base.errors import DataError


class Columns:
    """A tree of tensors and arrays with one row per sample. `rows` picks a subset of them."""

    def __init__(self, tree: Any, rows: np.ndarray | None = None) -> None:
        lengths = [len(column) for column in nested.leaves(tree)]
        if len(set(lengths)) > 1:
            raise DataError(
                f"The tensors given as data have {lengths} rows, and must all have one row per sample. "
                "If each of them is a sample, pass them in a list."
            )
        self.tree = tree
        self._rows = rows
        self._length = lengths[0] if rows is None else len(rows)

    @classmethod
    def of(cls, data: Any) -> "Columns | None":
        """`data` as columns, if slicing it gives what reading its samples one by one would."""
        if _behaves_as(data, TensorDataset):
            return cls(list(data.tensors))
        if _behaves_as(data, Subset):
            whole = cls.of(data.dataset)
            if whole is None:
                return None
            rows = np.asarray(data.indices, dtype=np.int64)
            return cls(whole.tree, rows if whole._rows is None else whole._rows[rows])
        if isinstance(data, tuple | dict) and any(map(_is_column, _members(data))):
            members = nested.children(data) or {}
            members = {key: _listed(each) if isinstance(each, list) else each for key, each in members.items()}
            if all(map(_is_column, members.values())):
                return cls(list(members.values()) if type(data) is tuple else nested.rebuild(data, members))
        return cls(data) if _is_column(data) else None

    def __len__(self) -> int:
        return self._length

    def take(self, indices: Sequence[int]) -> Any:
        """A collated batch. It is a copy, so a step that changes it in place does not change the data."""
        rows = np.asarray(indices, dtype=np.int64)
        if self._rows is not None:
            rows = self._rows[rows]
        index = torch.from_numpy(rows)

        def pick(column: torch.Tensor | np.ndarray) -> Any:
            if isinstance(column, torch.Tensor):
                return _rows_of(column, index)
            picked = column[rows]
            return torch.from_numpy(picked) if picked.dtype.kind in "biufc" else picked.tolist()

        return nested.map_leaves(pick, self.tree)


def _rows_of(column: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    """`index_select` takes half the time, but keeps no channels-last format and counts no row from the end."""
    if type(column) is torch.Tensor and column.is_cpu and column.ndim < 4:
        with suppress(IndexError, RuntimeError):
            return column.index_select(0, index)
    return column[index]


def _is_column(value: Any) -> bool:
    if isinstance(value, np.ndarray):  # an array of objects is a list of samples, unless they are strings
        return value.ndim > 0 and (value.dtype != object or all(isinstance(v, str) for v in value.flat[:1]))
    return isinstance(value, torch.Tensor) and value.ndim > 0


def _listed(values: list[Any]) -> Any:
    """A list of labels beside a tensor is a column too."""
    return np.array(values) if all(isinstance(value, int | float | str) for value in values) else values


def _behaves_as(data: Any, kind: type[TensorDataset | Subset[Any]]) -> bool:
    return isinstance(data, kind) and all(
        getattr(type(data), method) is getattr(kind, method) for method in ("__getitem__", "__len__")
    )


def _members(data: tuple[Any, ...] | dict[Any, Any]) -> Iterable[Any]:
    return data.values() if isinstance(data, dict) else data
