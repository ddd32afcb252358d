"""Small helpers for iterables that may or may not have an end."""

import itertools
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

T = TypeVar("T")


def length_of(data: object) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except (TypeError, NotImplementedError):  # a wrapper around something that has no length
        return None


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


def flag_last(items: Iterable[T]) -> Iterator[tuple[T, bool]]:
    """Each item, and whether it is the last. Reads one item ahead."""
    held: list[T] = []
    for item in items:
        if held:
            yield held.pop(), False
        held.append(item)
    if held:
        yield held.pop(), True
