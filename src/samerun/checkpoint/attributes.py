"""What a run changes in a module outside its `state_dict`: plain attributes, and non-persistent buffers.

Only what has changed since `fit` began is saved, so the constructor still decides the rest.

A forward pass sets its helpers and caches up again after a resume, so these are left out without a warning: an object
that it makes in the first steps, a new tensor of more than a million values, a list or dict of more than 1 MB or 256
tensors, and a library's private attributes.
"""

import copy
import dataclasses
import functools
import logging
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset

from samerun.base import hidden, nested, torch_compat
from samerun.base.contents import Kind, contents_of
from samerun.base.errors import listing
from samerun.base.modules import can_change, is_users, own_name
from samerun.checkpoint.codec import is_saveable
from samerun.engine.engine import Engine
from samerun.engine.state import State
from samerun.parallel.layout import Layout

logger = logging.getLogger(__name__)

Saved = dict[str, dict[str, Any]]  # by path: the value, and how to put it back

WATCHED_STEPS = 3  # at each start: enough to tell what a step sets once from what it sets every time

_HOOKS = "hooks()"  # stands for a module's hooks among its attributes
_DEEPEST_HOLDER = 3
_MOST_NEW_VALUES = 1 << 20  # a larger tensor that the constructor has not made is a cache or an activation
_DICTS: dict[str, Any] = {"OrderedDict": OrderedDict, "Counter": Counter}  # how to make each again
_DICTS |= {
    f"defaultdict({each.__name__})": functools.partial(defaultdict, each) for each in (int, float, list, set, dict)
}


class _Seen(NamedTuple):
    owner: Any
    value: Any
    kind: Kind
    fingerprint: str
    is_private: bool  # a library's own bookkeeping


class Attributes:
    def __init__(self, roots: Mapping[str, Any], layout: Layout, keeps_copies: bool) -> None:
        """`roots` are modules, the engine and its state. `keeps_copies` is for a rollback to before a change."""
        self._roots, self._layout = roots, layout
        self._baseline = self._read(since=None)
        data = {path: seen.value for path, seen in self._baseline.items() if keeps_copies and seen.kind == "data"}
        self._copies = {path: copy.deepcopy(nested.detach(value)) for path, value in data.items()}
        self._tracked: set[str] = set()
        self._set_at_start: set[str] = set()
        self._by_steps: Counter[str] = Counter()  # in how many of the watched steps each has changed
        self._told: set[str] = set()

    @contextmanager
    def watching_a_start(self) -> Iterator[None]:
        """Around code that every start runs. So what it sets need not be saved, unless the weights could affect it."""
        before = self._now()
        yield
        for path, seen in _differing(self._now(), before).items():
            if seen.kind in ("object", "large"):
                self._set_at_start.add(path)
            elif isinstance(seen.value, int | str) or hidden.is_a_time(seen.value):
                self._baseline[path] = seen
            else:  # it is saved even if the run brings it back to the constructor's value
                self._tracked.add(path)

    @contextmanager
    def watching_a_step(self) -> Iterator[None]:
        """Around the first steps of a start, which show what the forward pass sets by itself."""
        before = self._now()
        yield
        self._by_steps.update(list(_differing(self._now(), before)))

    def by_rank(self) -> list[Saved]:
        """All ranks call this together. It has a single entry if they agree."""
        chosen, peers = self._restorable(self._changed()), self._layout.peers
        own = {path: self._entry(path, seen) for path, seen in chosen.items()}
        fingerprints = peers.gather("the attributes", {path: seen.fingerprint for path, seen in chosen.items()})
        if all(each == fingerprints[0] for each in fingerprints):
            return [own]
        return peers.gather("the attributes' values", nested.to_device(own, torch.device("cpu")))

    def load(self, by_rank: list[Saved]) -> None:
        """With another number of processes, all get rank 0's."""
        peers, owners = self._layout.peers, dict(self._owners())
        own = by_rank[peers.rank if len(by_rank) == peers.size else 0]
        self._tracked.update(own)
        for path, entry in own.items():
            where, _, name = path.rpartition(".")
            value = nested.to_device(entry["value"], self._layout.device) if entry["on_device"] else entry["value"]
            value = _DICTS[entry["dict"]](value) if entry["dict"] else value
            if where in owners:
                _put(owners[where], name, value, entry["in_place"], entry["is_buffer"])

    def undo(self) -> None:
        """Put back the values that `fit` began with."""
        for path, seen in self._restorable(self._changed()).items():
            name, first = path.rpartition(".")[2], self._baseline.get(path)
            if first is None:
                delattr(seen.owner, name)
                continue
            setattr(seen.owner, name, first.value)
            if path in self._copies and not isinstance(first.value, hidden.SCALARS):
                _put(seen.owner, name, copy.deepcopy(self._copies[path]), in_place=True, is_buffer=False)

    def _changed(self) -> dict[str, _Seen]:
        now = self._now()
        found = _differing(now, self._baseline) | {path: now[path] for path in sorted(self._tracked) if path in now}
        found |= {
            path: s._replace(kind="object")
            for path, s in found.items()
            if s.kind == "data" and not is_saveable(s.value)
        }
        made_anew = tuple(f"{path}." for path, seen in found.items() if seen.kind == "object")
        return {
            path: found[path] for path in found if path not in self._set_at_start and not path.startswith(made_anew)
        }

    def _restorable(self, changed: dict[str, _Seen]) -> dict[str, _Seen]:
        """Half a change is worse than none: a flag that says "the helper is built" must not come back without it."""
        kept = {path: seen for path, seen in changed.items() if seen.kind == "data"}
        for path, seen in changed.items():
            if seen.kind == "data":
                continue
            guards = [other for other in kept if self._may_guard(other, kept[other], path, seen)]
            # What a step makes, it makes again after a resume. But it does not count up to where it was.
            counts = [other for other in guards if self._by_steps[other] >= WATCHED_STEPS]
            if seen.kind == "generator" or (seen.kind == "object" and not self._by_steps[path]):
                self._tell(path, seen, guards, is_warning=bool(guards) or not seen.is_private)
            elif counts or seen.kind == "large":
                self._tell(path, seen, counts, is_warning=bool(counts))
            kept = {other: each for other, each in kept.items() if other not in guards}
        return {path: seen for path, seen in kept.items() if not seen.is_private}

    def _may_guard(self, path: str, seen: _Seen, lost_path: str, lost: _Seen) -> bool:
        is_above_hook = lost_path.endswith(_HOOKS) and lost_path.startswith(f"{path.rpartition('.')[0]}.")
        if lost.kind == "generator" or seen.is_private or isinstance(seen.owner, State | Engine):
            return False
        if lost.kind == "object" and not self._by_steps[lost_path]:  # a handler has set it, and perhaps the others
            return seen.owner is lost.owner
        if not (self._by_steps[path] and (seen.owner is lost.owner or is_above_hook)):
            return False
        if self._by_steps[lost_path] > 1:  # the steps keep making it anew, so only a length can stand for it
            return type(seen.value) in (int, tuple, torch.Size)
        is_from_constructor = path in self._baseline and hasattr(self._baseline[path].value, "shape")
        return not (is_from_constructor and self._by_steps[path] > 1)

    def _tell(self, path: str, seen: _Seen, others: list[str], is_warning: bool) -> None:
        if (name := path.rpartition(".")[2]) in self._told:  # or every layer would get a warning of its own
            return
        self._told.add(name)
        what = (
            f"the hooks of {path.removesuffix(f'.{_HOOKS}')}"
            if path.endswith(_HOOKS)
            else f"{path} (a {type(seen.value).__name__})"
        )
        if is_warning:
            logger.warning(
                "The run has changed %s, which a checkpoint cannot hold%s, so a resumed run may differ. Keep a number "
                "or a text there instead, set it in a handler of STARTED too or, for a generator, use sr.rng().",
                what,
                f", and so it leaves out {listing(others, most=3)} too" * bool(others),
            )
        elif seen.kind == "large":
            logger.info("%s is too large to be saved as an attribute. If training reads it, make it a buffer.", what)

    def _entry(self, path: str, seen: _Seen) -> dict[str, Any]:
        first, name = self._baseline.get(path), path.rpartition(".")[2]
        tensors = (leaf for leaf in nested.leaves(seen.value) if isinstance(leaf, torch.Tensor))
        return {
            "value": nested.detach(seen.value),
            # Something else may share the object, as an optimizer shares a tensor.
            "in_place": first is not None and first.value is seen.value,
            "is_buffer": isinstance(seen.owner, nn.Module) and name in torch_compat.buffer_table(seen.owner),
            "on_device": any(not each.is_cpu for each in tensors),
            "dict": _kind_of_dict(seen.value),
        }

    def _owners(self) -> Iterator[tuple[str, Any]]:
        """The roots, the modules within them, and the objects that hold their settings, such as `hparams`."""
        for root, value in self._roots.items():
            if not isinstance(value, nn.Module):
                yield root, value
                continue
            for name, module in value.named_modules():
                yield from _with_holders(f"{root}.{own_name(name)}".rstrip("."), module, _DEEPEST_HOLDER)

    def _now(self) -> dict[str, _Seen]:
        return self._read(since=self._baseline)

    def _read(self, since: dict[str, _Seen] | None) -> dict[str, _Seen]:
        modules = [each for each in self._roots.values() if isinstance(each, nn.Module)]
        weights = {_memory_of(each) for module in modules for each in module.parameters()}
        found = {}
        for where, owner in self._owners():
            attributes = _attributes_of(owner)
            private = _private_names(owner, attributes)
            for name, value in attributes.items():
                first = (since or {}).get(path := f"{where}.{name}")
                is_same_kind = since is None or (first is not None and type(first.value) is type(value))
                # A subclass of dict can be filled in place, and not made anew.
                is_dict = isinstance(value, dict) and (is_same_kind or _kind_of_dict(value))
                kind, fingerprint, tensors = contents_of(dict(value) if is_dict else value)
                if any(isinstance(each, nn.Parameter) or _memory_of(each) in weights for each in tensors):
                    continue  # the state_dict has those
                if kind == "data" and tensors and since is not None and not (first and first.value is value):
                    kind = _kind_of_new(tensors, first and first.value, is_masked=hasattr(owner, f"{name}_mask"))
                found[path] = _Seen(owner, value, kind, fingerprint, name in private)
        return found


def _with_holders(path: str, owner: Any, depth: int) -> Iterator[tuple[str, Any]]:
    yield path, owner
    for name, each in _attributes_of(owner).items() if depth else ():
        is_holder = isinstance(each, hidden.NAMESPACES) or is_users(type(each)) or dataclasses.is_dataclass(each)
        if is_holder and hasattr(each, "__dict__") and not (callable(each) or isinstance(each, Dataset | dict)):
            yield from _with_holders(f"{path}.{name}", each, depth - 1)


def _attributes_of(owner: Any) -> dict[str, Any]:
    own = vars(owner)
    if isinstance(owner, nn.Module):
        buffers = torch_compat.buffer_table(owner)
        found = {name: each for name, each in buffers.items() if not torch_compat.is_persistent(owner, name)}
        found |= {name: own[name] for name in sorted(own.keys() - hidden.OF_EVERY_MODULE)}
        hooks = [each for each in torch_compat.hooks_of(owner) if _is_users_hook(each)]
        return found | ({_HOOKS: hooks} if hooks else {})
    if dataclasses.is_dataclass(owner) and not is_users(type(owner)):  # an export may change a config's other fields
        return {name: each for name, each in own.items() if type(each) in (int, float)}
    ours = owner.own_names() if isinstance(owner, State | Engine) else ()
    return {name: each for name, each in own.items() if name not in ours}


def _private_names(owner: Any, attributes: Mapping[str, Any]) -> set[str]:
    """Those with an underscore, on a module from a library, unless the user's subclass mentions them."""
    private = {name for name in attributes if name.startswith("_")}
    if not private or all(is_users(kind) or kind in (nn.Module, nn.Sequential, object) for kind in type(owner).__mro__):
        return set()
    return private - {name for each in hidden.users_methods(type(owner)) for name in hidden.names_in(each)}


def _is_users_hook(hook: Any) -> bool:
    code = getattr(hook, "func", hook)
    return is_users(code if hasattr(code, "__code__") else type(code))


def _kind_of_new(tensors: list[torch.Tensor], first: Any, is_masked: bool) -> Kind:
    """Of tensors that have taken the place of `first`. torch's pruning reads the masked weights of the last pass."""
    if any(each.requires_grad and each.is_leaf for each in tensors):
        return "object"
    is_like_first = [each.shape for each in tensors] == [getattr(first, "shape", None)]
    return (
        "data" if is_masked or is_like_first or sum(each.numel() for each in tensors) <= _MOST_NEW_VALUES else "large"
    )


def _differing(now: dict[str, _Seen], before: dict[str, _Seen]) -> dict[str, _Seen]:
    return {path: now[path] for path in now if path not in before or now[path].fingerprint != before[path].fingerprint}


def _kind_of_dict(value: Any) -> str | None:
    """Its name in `_DICTS`."""
    factory = f"({getattr(value.default_factory, '__name__', '')})" if type(value) is defaultdict else ""
    return name if (name := type(value).__name__ + factory) in _DICTS else None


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
