"""Preparing data on several processes, in order and with little of it in memory."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader

from samerun.base.errors import SamerunError
from samerun.base.iterables import chunks
from samerun.readers import changes

T = TypeVar("T")
R = TypeVar("R")


def map_in_order(function: Callable[[T], R], items: Iterable[T], workers: int, at_once: int) -> Iterator[R]:
    """Uses a DataLoader, whose workers prefetch only a little and exit when their parent is killed."""
    applier: Any = _Applier(function)
    with warnings.catch_warnings(action="ignore"):  # about more workers than cores, which training reports
        loader = iter(
            DataLoader(
                applier,
                batch_sampler=chunks(items, at_once),
                collate_fn=list,
                num_workers=workers,
                generator=torch.Generator(),  # leaves the global generator untouched
            )
        )
    for results in loader:
        for result, noted in results:
            if isinstance(result, SamerunError):
                raise result
            changes.note_again(noted)
            yield result


class _Applier:
    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __getitem__(self, item: Any) -> Any:
        with changes.recording() as noted:
            try:
                result = self._function(item)
            except SamerunError as error:  # raised in a worker, it would get a traceback added to its message
                result = error
        return result, noted
