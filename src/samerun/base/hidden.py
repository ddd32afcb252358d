"""Finding the state that lives in plain attributes, closures and globals, where no `state_dict` need know of it."""

import argparse
import functools
import hashlib
import inspect
import itertools
import random
import sys
import time
import types
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

from samerun.base import nested
from samerun.base.modules import is_users

GENERATOR = "generator "
SCALARS = (int, float, str, bytes, np.generic, type(None))
NAMESPACES = (argparse.Namespace, types.SimpleNamespace)
OF_EVERY_MODULE = frozenset(vars(nn.Module()))

_DEEPEST, _MOST_KEYS, _MOST_ITEMS = 6, 256, 32
_FEW_ITEMS = 8  # of a longer list or dict, which is data and holds no settings


def reachable(roots: Mapping[str, Any], but: Iterable[Any] = (), *, through_code: bool = True) -> dict[str, Any]:
    """By path, each value that can be reached from `roots` without passing one of `but`.

    `through_code` also follows the globals and closures of the user's functions and methods.
    """
    seen = {id(each): each for each in but}

    def walk(path: str, value: Any, depth: int) -> Iterator[tuple[str, Any]]:
        if isinstance(value, SCALARS):
            yield path, value
        elif id(value) not in seen and (through_code or not inspect.isroutine(value)):
            seen[id(value)] = value
            yield path, value
            for name, part in _parts(path, value) if depth else ():
                yield from walk(name, part, depth if isinstance(part, nn.Module) else depth - 1)

    return {path: value for name, root in roots.items() for path, value in walk(name, root, _DEEPEST)}


def digests(values: Mapping[str, Any], most: int = 1 << 16) -> dict[str, str]:
    """Of what `reachable` has found. That of a random generator starts with `GENERATOR`."""
    found = {}
    for path, value in values.items():
        if (state := state_of_generator(value)) is not None:
            found[path] = GENERATOR + digest_of(state)
        elif isinstance(value, (*SCALARS, torch.Tensor, np.ndarray)):
            found[path] = digest_of(value, most)
        elif isinstance(value, list | dict | set):
            found[f"len({path})"] = str(len(value))
        elif callable(value):  # so that swapping a loss or a transform for another shows
            found[path] = (value if inspect.isfunction(value) or inspect.isbuiltin(value) else type(value)).__name__
    return found


def digest_of(tree: Any, most: int = sys.maxsize) -> str:
    """Of the tensors, arrays, numbers and texts in it. Of a larger array than `most`, it reads a spread of values."""
    digest = hashlib.blake2b(digest_size=8)
    for leaf in nested.leaves(tree):
        if (part := _dense(leaf)) is not None:
            flat = part.reshape(-1)
            picked = flat[:: 1 + len(flat) // most].cpu().clone(memory_format=torch.contiguous_format)
            digest.update(picked.view(torch.uint8).numpy().data)
        elif isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != object:
            digest.update(leaf.flat[:: 1 + leaf.size // most].tobytes())
        elif isinstance(leaf, int | float | str | bytes):
            digest.update(repr(leaf).encode())
    return digest.hexdigest()


def fingerprint(tree: Any) -> str:
    """Far quicker than a digest of every value. The sums notice a change that the spread passes over."""
    parts = (part for part in map(_dense, nested.leaves(tree)) if part is not None and part.numel() > 1024)
    sums = [(part.view(torch.uint8) if part.element_size() == 1 else part).sum() for part in parts]
    arrays = (each for each in nested.leaves(tree) if type(each) is np.ndarray and each.dtype.kind in "biufc")
    return digest_of([tree, sums, [each.sum() for each in arrays]], most=1024)


def is_a_time(value: Any) -> bool:
    """Whether it is what one of Python's clocks has shown in the last minute."""
    return isinstance(value, float) and any(
        0 <= clock() - value < 60 < value for clock in (time.time, time.perf_counter)
    )


def state_of_generator(value: Any) -> Any:
    if isinstance(value, torch.Generator | np.random.RandomState):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    return value.getstate() if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom) else None


def variables_of(function: Any) -> dict[str, Any]:
    """The globals that it or a function within it names, and its closure."""
    found = {name: function.__globals__[name] for name in names_in(function) if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # a variable that has no value yet
            found[name] = cell.cell_contents
    return found


def names_in(function: Any) -> list[str]:
    """The globals and attributes that its code mentions."""
    codes = [function.__code__]
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
    return [name for code in codes for name in code.co_names]


def users_methods(kind: type) -> list[Any]:
    members = (getattr(each, "fget", each) for cls in kind.__mro__ if is_users(cls) for each in vars(cls).values())
    return [inspect.unwrap(each) for each in members if inspect.isfunction(each)]


def _dense(leaf: Any) -> torch.Tensor | None:
    """This rank's part of a tensor whose bytes can be read."""
    if not isinstance(leaf, torch.Tensor) or nn.parameter.is_lazy(leaf):
        return None
    part: torch.Tensor = (leaf.to_local() if hasattr(leaf, "to_local") else leaf).detach()
    is_plain = type(part) is torch.Tensor and part.layout == torch.strided and not part.is_nested
    return part.resolve_conj() if is_plain and not (part.is_meta or part.is_quantized) else None


def _parts(path: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple | dict):
        pairs, most = (value.items(), _MOST_KEYS) if isinstance(value, dict) else (enumerate(value), _MOST_ITEMS)
        most = most if len(value) <= most else _FEW_ITEMS
        return [(f"{path}[{key!r}]", item) for key, item in itertools.islice(pairs, most)]
    if isinstance(value, functools.partial):
        given: dict[Any, Any] = {**dict(enumerate(value.args)), **value.keywords}
        return [(path, value.func), *((f"{path}({key})", each) for key, each in given.items())]
    if inspect.ismethod(value):
        return [(type(value.__self__).__name__, value.__self__)]
    if inspect.isfunction(value):
        used = variables_of(value) if is_users(value) else {}
        return [(f"{name} (used by {value.__name__})", each) for name, each in used.items()]
    # Of a library's objects, those that hold or transform data. A logger or a client changes all the time.
    is_data = callable(value) or isinstance(value, (*NAMESPACES, Dataset, Sampler, DataLoader))
    if inspect.isclass(value) or not (is_data or is_users(type(value))) or not hasattr(value, "__dict__"):
        return []
    own = dict(vars(value))
    if isinstance(value, nn.Module):
        own = {name: each for name, each in own.items() if name == "training" or name not in OF_EVERY_MODULE}
        own.update(
            [*value.named_parameters(recurse=False), *value.named_buffers(recurse=False), *value.named_children()]
        )
    methods = [(f"{path}.{each.__name__}", each) for each in users_methods(type(value))]
    return [(f"{path}.{name}", each) for name, each in own.items()] + methods
