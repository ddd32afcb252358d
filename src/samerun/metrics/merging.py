"""Joining the states that one metric has on several processes."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal

import torch

Rule = Literal["sum", "min", "max", "cat"] | Callable[[Any, Any], Any]

POSITIONS = "positions of the items"


def merge_states(states: Sequence[Mapping[str, Any]], rules: Mapping[str, Rule]) -> dict[str, Any]:
    """Lists under "cat" come out in the order of their batches, whichever process had them."""
    merged: dict[str, Any] = {POSITIONS: {}}
    for name, rule in rules.items():
        if name not in states[0]:  # saved before the metric had this attribute
            continue
        if rule == "cat":
            merged[POSITIONS][name], merged[name] = in_order(
                (each[POSITIONS].get(name, []), each[name]) for each in states
            )
        else:
            values = [state[name] for state in states if state[name] is not None]
            merged[name] = functools.reduce(rule if callable(rule) else _RULES[rule], values) if values else None
    return merged


def in_order(lists: Iterable[tuple[list[int], list[Any]]]) -> tuple[list[int], list[Any]]:
    """Merge pairs of (positions, items) into one such pair, sorted by position."""
    placed = [
        (positions[index] if index < len(positions) else 0, item)
        for positions, items in lists
        for index, item in enumerate(items)
    ]
    placed.sort(key=lambda pair: pair[0])
    return [at for at, _ in placed], [item for _, item in placed]


def _elementwise(of_tensors: Callable[..., Any], of_numbers: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    def pick(one: Any, other: Any) -> Any:
        if isinstance(one, torch.Tensor) or isinstance(other, torch.Tensor):
            return of_tensors(torch.as_tensor(one), torch.as_tensor(other))
        return of_numbers(one, other)

    return pick


_RULES: dict[str, Callable[[Any, Any], Any]] = {
    "sum": lambda one, other: one + other,
    "min": _elementwise(torch.minimum, min),
    "max": _elementwise(torch.maximum, max),
}
