"""What a plain engine's data draws and counts by itself, which a resume needs in order to read the same batches."""

import functools
import logging
import random
from collections import deque
from collections.abc import Iterator, Mapping
from types import BuiltinMethodType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from samerun.base import torch_compat
from samerun.base.hidden import state_of_generator

# Bounds on the search for generators, which must not walk through the samples.
_MOST_OBJECTS, _MOST_ITEMS = 500, 32
_OPAQUE = (type, ModuleType, FunctionType, torch.Tensor, logging.Logger, random.SystemRandom)


class LoaderState:
    """The generators of a loader, its samplers, dataset and transforms, and the counters of its samplers."""

    def __init__(self, data: Any) -> None:
        self.data = data
        self._initial = self._counts()

    @property
    def has_persistent_workers(self) -> bool:
        return isinstance(self.data, DataLoader) and self.data.persistent_workers

    @property
    def depends_on_earlier_passes(self) -> bool:
        has_own_sampler = any(
            not type(each).__module__.startswith("torch.") for _, each in _samplers(self.data, "data")
        )
        return has_own_sampler or self.has_persistent_workers or bool(self.generators())

    def generators(self) -> dict[str, Any]:
        """By their path from the data. The search is breadth first, so each has its shortest."""
        found, seen, queue = {}, {id(self.data)}, deque([("data", self.data)])
        for _ in range(_MOST_OBJECTS):
            if not queue:
                break
            path, each = queue.popleft()
            if isinstance(each, torch.Generator | np.random.Generator | np.random.RandomState | random.Random):
                found[path] = each
                continue
            for name, part in _parts(each).items():
                if id(part) not in seen and not isinstance(part, (*_OPAQUE, str, int, float, type(None))):
                    seen.add(id(part))
                    queue.append((f"{path}.{name}", part))
        return found

    def capture(self) -> dict[str, Any]:
        """A counter that has not moved is left out, since it is a setting that the user may change."""
        return {
            "generators": {path: state_of_generator(each) for path, each in self.generators().items()},
            "counters": {
                path: value
                for path, value in self._counts().items()
                if path.endswith(".epoch") or value != self._initial.get(path)
            },
            "has_workers": self.has_persistent_workers and torch_compat.persistent_iterator(self.data) is not None,
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        """It may draw from the global generators, so restore those afterwards."""
        if self.has_persistent_workers:  # only the pass that starts them draws their seed
            if not saved["has_workers"]:
                torch_compat.drop_persistent_iterator(self.data)
            elif torch_compat.persistent_iterator(self.data) is None:
                iter(self.data)
        for path, each in self.generators().items():
            if path in saved["generators"]:
                set_generator_state(each, saved["generators"][path])
        values = self._initial | saved["counters"]
        for path, (owner, name) in self._counters().items():
            if path in values:
                vars(owner)[name] = values[path]

    def _counts(self) -> dict[str, Any]:
        return {path: vars(owner)[name] for path, (owner, name) in self._counters().items()}

    def _counters(self) -> dict[str, tuple[Any, str]]:
        """Any number of a sampler, and what `set_epoch` usually sets on a dataset."""
        slots = {
            f"{path}.{name}": (sampler, name)
            for path, sampler in _samplers(self.data, "data")
            for name, value in getattr(sampler, "__dict__", {}).items()
            if type(value) in (int, float)
        }
        for path, owner in (("data", self.data), ("data.dataset", getattr(self.data, "dataset", None))):
            if type(getattr(owner, "__dict__", {}).get("epoch")) is int:
                slots[f"{path}.epoch"] = (owner, "epoch")
        return slots


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _samplers(owner: Any, path: str) -> Iterator[tuple[str, Any]]:
    for name in ("batch_sampler", "sampler"):
        if hasattr(sampler := getattr(owner, "__dict__", {}).get(name), "__dict__"):
            yield f"{path}.{name}", sampler
            yield from _samplers(sampler, f"{path}.{name}")


def _parts(owner: Any) -> Mapping[Any, Any]:
    if isinstance(owner, MethodType | BuiltinMethodType):
        return {"self": owner.__self__}
    if isinstance(owner, functools.partial):
        return {"function": owner.func, **dict(enumerate(owner.args)), **owner.keywords}
    if isinstance(owner, list | tuple | dict):
        is_short = len(owner) <= _MOST_ITEMS
        return {} if not is_short else owner if isinstance(owner, dict) else dict(enumerate(owner))
    running = torch_compat.persistent_iterator(owner) if isinstance(owner, DataLoader) else None
    return {name: part for name, part in getattr(owner, "__dict__", {}).items() if part is not running}
