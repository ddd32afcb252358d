"""The layout of a packed row: for each example, the length of its context and of each candidate reply."""

import functools
import itertools
from collections.abc import Callable
from typing import TypeVar

import torch

T = TypeVar("T")


def parts_tensor(parts: list[list[int]]) -> torch.Tensor:
    """`parts` as (example, length) pairs in a tensor, which a compiled graph can take without specialising on it."""
    return torch.tensor([(number, length) for number, own in enumerate(parts) for length in own], device="cpu")


def cached_per_row(build: Callable[[list[list[int]], torch.device], T]) -> Callable[[torch.Tensor, torch.device], T]:
    """Lets `build` take a `parts_tensor`, and caches the last result so that all layers share it."""

    @functools.lru_cache(maxsize=1)
    def cached(pairs: tuple[tuple[int, int], ...], device: torch.device) -> T:
        by_example = itertools.groupby(pairs, lambda pair: pair[0])
        return build([[length for _, length in own] for _, own in by_example], device)

    return lambda parts, device: cached(tuple(map(tuple, parts.tolist())), device)
