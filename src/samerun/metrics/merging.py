"""Joining the states that one metric has on several processes."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch

Rule = Literal["sum", "min", "max", "cat"] | Callable[[Any, Any], Any]

POSITIONS = "positions of the items"


def merge_states(states: Sequence[Mapping[str, Any]], rules: Mapping[str, Rule]) -> dict[str, Any]:
    """Lists under "cat" come out in the order of their batches, whichever process had them."""
    merged: dict[str, Any] = {POSITIONS: {}}
    for name, rule in rules.items():
        if rule == "cat":
            placed = [pair for state in states for pair in _with_positions(state, name)]
            placed.sort(key=lambda pair: pair[0])
            merged[POSITIONS][name], merged[name] = [at for at, _ in placed], [item for _, item in placed]
        else:
            values = [state[name] for state in states if state[name] is not None]
            merged[name] = functools.reduce(rule if callable(rule) else _RULES[rule], values) if values else None
    return merged


def _with_positions(state: Mapping[str, Any], name: str) -> list[tuple[int, Any]]:
    positions = state[POSITIONS].get(name, [])
    return [(positions[index] if index < len(positions) else 0, item) for index, item in enumerate(state[name])]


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
