"""Finding the state that lives in plain attributes, closures and globals, where no `state_dict` need know of it."""

import functools
import hashlib
import inspect
import random
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from samerun.base import nested, torch_compat

GENERATOR = "generator "

_DEEPEST, _MOST_ITEMS, _MOST_VALUES = 6, 32, 1 << 16
_OF_EVERY_MODULE = set(vars(nn.Module())) - {"training"}


def digests(roots: Mapping[str, Any], but: Iterable[Any]) -> dict[str, str]:
    """By path, a digest of each value that can be reached. That of a random generator starts with `GENERATOR`."""
    seen = set(map(id, but))
    return {path: digest for name, root in roots.items() for path, digest in _walk(name, root, _DEEPEST, seen)}


def digest_of(tree: Any, most: int | None = None) -> str:
    """Of the tensors, arrays, numbers and texts in it. With `most`, of a spread of that many values of each."""
    digest = hashlib.blake2b(digest_size=8)
    for leaf in nested.leaves(tree):
        if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not nn.parameter.is_lazy(leaf):
            flat = leaf.detach().reshape(-1)
            digest.update(
                flat[:: 1 + len(flat) // (most or len(flat) + 1)].cpu().clone().view(torch.uint8).numpy().data
            )
        elif isinstance(leaf, np.ndarray | np.generic) and leaf.dtype != object:
            digest.update(leaf.flat[:: 1 + leaf.size // (most or leaf.size + 1)].tobytes())
        elif isinstance(leaf, int | float | str | bytes):
            digest.update(repr(leaf).encode())
    return digest.hexdigest()


def _walk(path: str, value: Any, depth: int, seen: set[int]) -> Iterator[tuple[str, str]]:
    if isinstance(value, int | float | str | np.generic | None):
        yield path, digest_of(value)
    elif id(value) not in seen:
        seen.add(id(value))
        if (state := _state_of_generator(value)) is not None:
            yield path, GENERATOR + digest_of(state)
        elif isinstance(value, torch.Tensor | np.ndarray):
            yield path, digest_of(value, _MOST_VALUES)
        elif depth:
            if isinstance(value, list | dict | set):
                yield f"len({path})", str(len(value))
            for name, part in _parts(path, value):
                yield from _walk(name, part, depth if isinstance(part, nn.Module) else depth - 1, seen)


def _parts(path: str, value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, list | tuple | dict):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return [(f"{path}[{key!r}]", item) for _, (key, item) in zip(range(_MOST_ITEMS), pairs, strict=False)]
    if isinstance(value, functools.partial):
        return [(path, part) for part in (value.func, value.args, value.keywords)]
    if inspect.ismethod(value):
        return [(path, value.__self__)]
    if inspect.isfunction(value):
        used = inspect.getclosurevars(value)
        return [
            (f"{name} (used by {value.__name__})", each) for name, each in {**used.globals, **used.nonlocals}.items()
        ]
    is_ours = type(value).__module__.startswith(("samerun.training", "samerun.engine", "torch.optim", "logging"))
    if inspect.ismodule(value) or inspect.isclass(value) or is_ours or not hasattr(value, "__dict__"):
        return []
    own = dict(vars(value))
    if isinstance(value, nn.Module):
        own = {name: each for name, each in own.items() if name not in _OF_EVERY_MODULE}
        own |= torch_compat.parameter_table(value) | torch_compat.buffer_table(value) | dict(value.named_children())
    methods = [each for each in vars(type(value)).values() if inspect.isfunction(each) and _is_users(each)]
    return [(f"{path}.{name}", each) for name, each in own.items()] + [(path, each) for each in methods]


def _is_users(function: Any) -> bool:
    return "site-packages" not in function.__code__.co_filename and not function.__module__.startswith("samerun.")


def _state_of_generator(value: Any) -> Any:
    if isinstance(value, torch.Generator):
        return value.get_state()
    if isinstance(value, np.random.Generator):
        return value.bit_generator.state
    if isinstance(value, np.random.RandomState):
        return value.get_state()
    return value.getstate() if type(value) is random.Random else None
