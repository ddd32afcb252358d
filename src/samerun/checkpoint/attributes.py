"""What a run changes in a module outside its `state_dict`: plain attributes, and non-persistent buffers.

Only what has changed since `fit` began is saved, so the constructor still decides the rest.
"""

import copy
import dataclasses
import itertools
import logging
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from samerun.base import hidden, nested, torch_compat
from samerun.base.errors import listing
from samerun.base.modules import can_change, is_users, numbers_of, own_name
from samerun.engine.state import State
from samerun.parallel.layout import Layout

logger = logging.getLogger(__name__)

Saved = dict[str, dict[str, Any]]  # by path: the value, and how to put it back

_CONTAINERS = (list, tuple, set, deque, dict)
_DEEPEST, _DEEPEST_HOLDER = 6, 3
_MOST_ITEMS, _MOST_TENSORS, _LARGEST_ACTIVATION = 10_000, 1000, 1 << 20


class _Seen(NamedTuple):
    owner: Any
    value: Any
    fingerprint: Any
    is_saveable: bool


class Attributes:
    def __init__(self, roots: Mapping[str, Any], layout: Layout, keeps_copies: bool) -> None:
        """`roots` are modules and the engine's state. `keeps_copies` is for a rollback to before a change."""
        self._roots, self._layout = roots, layout
        self._baseline = self._read()
        saveable = {path: seen.value for path, seen in self._baseline.items() if keeps_copies and seen.is_saveable}
        self._copies = {path: copy.deepcopy(nested.detach(value)) for path, value in saveable.items()}
        self._loaded: Saved = {}
        self._ignored: set[str] = set()

    @contextmanager
    def repeated_on_resume(self, *, keeps_numbers: bool = False) -> Iterator[None]:
        """For code that every start runs, such as the first step. What it sets and cannot be saved, it sets again.

        With `keeps_numbers`, the same goes for numbers, such as the time of the start.
        """
        before = self._read()
        yield
        changed = {path: seen for path, seen in self._read().items() if _differs(seen, before.get(path))}
        made = {path: seen for path, seen in changed.items() if not seen.is_saveable}
        for path, seen in changed.items():
            is_used_generator = path in before and hidden.state_of_generator(before[path].value) is not None
            # A flag that says "the helper is built" must not be restored without the helper.
            is_flag = isinstance(seen.value, bool) and any(each.owner is seen.owner for each in made.values())
            if is_flag or (path in made and not is_used_generator):
                self._ignored.add(path)
            elif keeps_numbers and isinstance(seen.value, hidden.SCALARS):
                self._baseline[path] = seen

    def by_rank(self) -> list[Saved]:
        """All ranks call this together. It has a single entry if they agree."""
        changed = self._changed()
        if lost := [path for path, seen in changed.items() if not seen.is_saveable]:
            self._ignored.update(lost)
            logger.warning(
                "The run has changed %s, which a checkpoint cannot hold, so a resumed run may differ. Keep a number "
                "or a text there instead, set it in a handler of STARTED too or, for a generator, use sr.rng().",
                listing((f"{path} (a {type(changed[path].value).__name__})" for path in lost), most=4),
            )
        changed = {path: seen for path, seen in changed.items() if seen.is_saveable}
        own, peers = {path: self._entry(path, seen) for path, seen in changed.items()}, self._layout.peers
        fingerprints = peers.gather("the attributes", {path: seen.fingerprint for path, seen in changed.items()})
        if all(each == fingerprints[0] for each in fingerprints):
            return [own]
        return peers.gather("the attributes' values", nested.to_device(own, torch.device("cpu")))

    def load(self, by_rank: list[Saved]) -> None:
        """With another number of processes, all get rank 0's."""
        peers, owners = self._layout.peers, dict(self._owners())
        self._loaded = by_rank[peers.rank if len(by_rank) == peers.size else 0]
        for path, entry in self._loaded.items():
            where, _, name = path.rpartition(".")
            if where in owners:
                value = nested.to_device(entry["value"], self._layout.device) if entry["on_device"] else entry["value"]
                _put(owners[where], name, value, entry["in_place"], entry["is_buffer"])

    def undo(self) -> None:
        """Put back the values that `fit` began with."""
        self._loaded = {}
        for path, seen in self._changed().items():
            name, first = path.rpartition(".")[2], self._baseline.get(path)
            if first is None:
                delattr(seen.owner, name)
            else:
                setattr(seen.owner, name, first.value)
                if path in self._copies and not isinstance(first.value, hidden.SCALARS):
                    _put(seen.owner, name, copy.deepcopy(self._copies[path]), in_place=True, is_buffer=False)

    def _changed(self) -> dict[str, _Seen]:
        found = self._read().items()
        return {
            path: seen
            for path, seen in found
            if path not in self._ignored and path.rpartition(".")[0] not in self._ignored
            if path in self._loaded or _differs(seen, self._baseline.get(path))
        }

    def _entry(self, path: str, seen: _Seen) -> dict[str, Any]:
        first, name = self._baseline.get(path), path.rpartition(".")[2]
        tensors = (leaf for leaf in nested.leaves(seen.value) if isinstance(leaf, torch.Tensor))
        return {
            "value": nested.detach(seen.value),
            # Something else may share the object, as an optimizer shares a tensor.
            "in_place": first is not None and first.value is seen.value,
            "is_buffer": isinstance(seen.owner, nn.Module) and name in torch_compat.buffer_table(seen.owner),
            "on_device": any(not each.is_cpu for each in tensors),
        }

    def _owners(self) -> Iterator[tuple[str, Any]]:
        """The roots, the modules within them, and the objects that hold their settings, such as `hparams`."""
        for root, value in self._roots.items():
            if not isinstance(value, nn.Module):
                yield root, value
                continue
            for name, module in value.named_modules():
                yield from _with_holders(f"{root}.{own_name(name)}".rstrip("."), module, _DEEPEST_HOLDER)

    def _read(self) -> dict[str, _Seen]:
        modules = [each for each in self._roots.values() if isinstance(each, nn.Module)]
        weights = {_memory_of(each) for module in modules for each in module.parameters()}
        found = {}
        for path, owner in self._owners():
            for name, value in _attributes_of(owner).items():
                leaves = list(_leaves(value, _DEEPEST))
                tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
                # The state_dict has the weights. torch's pruning reads the masked ones of the last forward pass.
                is_weight = any(isinstance(each, nn.Parameter) or _memory_of(each) in weights for each in tensors)
                is_activation = any(each.grad_fn and each.numel() > _LARGEST_ACTIVATION for each in tensors)
                if not is_weight and not (is_activation and not hasattr(owner, f"{name}_mask")):
                    is_saveable = all(map(_is_data, leaves)) and len(tensors) <= _MOST_TENSORS
                    found[f"{path}.{name}"] = _Seen(owner, value, list(map(_fingerprint, leaves)), is_saveable)
        return found


def _with_holders(path: str, owner: Any, depth: int) -> Iterator[tuple[str, Any]]:
    yield path, owner
    for name, each in _attributes_of(owner).items() if depth else ():
        is_holder = isinstance(each, hidden.NAMESPACES) or is_users(type(each)) or dataclasses.is_dataclass(each)
        if is_holder and hasattr(each, "__dict__") and not (callable(each) or isinstance(each, Dataset)):
            yield from _with_holders(f"{path}.{name}", each, depth - 1)


def _attributes_of(owner: Any) -> dict[str, Any]:
    """A library's private attributes are its own bookkeeping, such as a note that it has added a hook."""
    own = vars(owner)
    if dataclasses.is_dataclass(owner) and not (is_users(type(owner)) or isinstance(owner, nn.Module)):
        return numbers_of(owner)  # of a library's config, whose other fields an export may change
    if not isinstance(owner, nn.Module):
        ours = owner.own_names() if isinstance(owner, State) else ()
        return {name: each for name, each in own.items() if name not in ours}
    buffers = torch_compat.buffer_table(owner)
    found = {name: each for name, each in buffers.items() if not torch_compat.is_persistent(owner, name)}
    names = own.keys() - hidden.OF_EVERY_MODULE
    private = {name for name in names if name.startswith("_")}
    private -= {name for each in hidden.users_methods(type(owner)) if private for name in hidden.names_in(each)}
    return found | {name: own[name] for name in sorted(names - private)}


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    """With the length of each container. A subclass counts as one only at the top, where it is filled in place."""
    if depth and (type(value) in _CONTAINERS or (depth == _DEEPEST and isinstance(value, dict))):
        yield len(value)
        for item in itertools.islice(value.items() if isinstance(value, dict) else value, _MOST_ITEMS):
            yield from _leaves(item, depth - 1)
    else:
        yield value


def _is_data(leaf: Any) -> bool:
    if type(leaf) is torch.Tensor:
        return leaf.layout == torch.strided and not (leaf.is_meta or leaf.is_quantized or leaf.is_nested)
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype.kind in "biufcU"
    return leaf is None or type(leaf) in (bool, int, float, str, bytes, torch.Size)


def _fingerprint(leaf: Any) -> Any:
    if not _is_data(leaf):
        state = hidden.state_of_generator(leaf)
        return id(leaf) if state is None else hidden.digest_of(state)
    return f"{leaf.shape} {hidden.fingerprint(leaf)}" if hasattr(leaf, "shape") else repr(leaf)


def _differs(now: _Seen, before: _Seen | None) -> bool:
    return before is None or now.fingerprint != before.fingerprint


def _memory_of(tensor: torch.Tensor) -> int:
    is_plain = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
    return (is_plain and tensor.untyped_storage().data_ptr()) or id(tensor)


def _put(owner: Any, name: str, value: Any, in_place: bool, is_buffer: bool) -> None:
    held = getattr(owner, name, None)
    fits = type(held) is type(value) and getattr(held, "shape", None) == getattr(value, "shape", None)
    if isinstance(held, dict) and isinstance(value, dict) and (in_place or type(held) is not dict):
        held.clear()
        held.update(value)
    elif in_place and fits and isinstance(held, torch.Tensor) and can_change(held):
        held.detach().copy_(value)
    elif in_place and fits and isinstance(held, list | np.ndarray):
        held[... if isinstance(held, np.ndarray) else slice(None)] = value  # type: ignore[index]
    elif is_buffer:
        owner.register_buffer(name, value, persistent=False)
    else:
        vars(owner)[name] = value
