"""Preparing data on several processes, in order and with little of it in memory."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from samerun.base.errors import SamerunError
from samerun.base.iterables import chunks

T = TypeVar("T")
R = TypeVar("R")


def map_in_order(function: Callable[[T], R], items: Iterable[T], workers: int, at_once: int) -> Iterator[R]:
    """On a DataLoader, whose workers read only a little ahead and end when their parent is killed."""
    applier: Any = _Applier(function)
    with warnings.catch_warnings(action="ignore"):  # that there are more workers than cores: training will say so
        loader = iter(
            DataLoader(
                applier,
                batch_sampler=chunks(items, at_once),
                collate_fn=list,
                num_workers=workers,
                generator=torch.Generator(),  # or it would draw from the global one
            )
        )
    for results in loader:
        for result in results:
            if isinstance(result, SamerunError):
                raise result
            yield result


class _Applier:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, item: Any) -> Any:
        try:
            return self._function(item)
        except SamerunError as error:  # torch would put a traceback into its message
            return error
