"""State as JSON plus named tensors, and back. Nothing is pickled, so reading never runs code.

A value that JSON cannot represent is written as an object with a single key that starts with `$`.
"""

import base64
import math
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from samerun.base import nested, torch_compat
from samerun.base.errors import ConfigError
from samerun.checkpoint.pieces import Piece
from samerun.parallel import shards
from samerun.parallel.peers import ALONE, Peers

_COLLECTIONS: dict[str, type[Any]] = {"$tuple": tuple, "$set": set, "$frozenset": frozenset}


@dataclass(frozen=True)
class Snapshot:
    """This rank's share of some state, in a copy that later training cannot change."""

    tree: Any
    pieces: dict[str, Piece]
    sizes: dict[str, int]  # the number of elements of each unsharded tensor

    @classmethod
    def of(
        cls,
        state: Any,
        peers: Peers = ALONE,
        same_on_all_ranks: Iterable[torch.Tensor] = (),
        spare: dict[str, Piece] | None = None,
    ) -> "Snapshot":
        """Copy this rank's shards and its share of `same_on_all_ranks` to the CPU. Rank 0 copies all the rest.

        The memory of `spare`, an earlier snapshot's pieces, is reused, since allocating is slower than copying.
        """
        encoder = _Encoder()
        tree = encoder.encode(state, "")
        shared = {identity_of(each) for each in same_on_all_ranks if peers.size > 1 and not each.is_sparse}
        loads, pieces = [0] * peers.size, {}
        for name, tensor in encoder.tensors.items():
            if shards.is_sharded(tensor) and tensor.numel():
                tensor = shards.summed(tensor)
                is_own = shards.speaks_for(tensor, peers.rank) and shards.local(tensor).numel() > 0
            elif identity_of(tensor) in shared:
                writer = loads.index(min(loads))
                loads[writer] += tensor.nbytes
                is_own = writer == peers.rank
            else:
                is_own = peers.rank == 0
            if is_own:
                copy = _copied(shards.local(tensor), spare.pop(name, None) if spare else None)
                pieces[name] = Piece(copy, tuple(span.start for span in shards.box(tensor)))
        return cls(tree, pieces, {name: tensor.numel() for name, tensor in encoder.tensors.items()})

    def section(self, name: str) -> Any:
        """Decode one top-level entry. Only for a snapshot taken by a single process."""
        return decode(self.tree[name], lambda key, like: self.pieces[key].values)


def _copied(tensor: torch.Tensor, spare: Piece | None) -> torch.Tensor:
    if spare is not None and (spare.values.shape, spare.values.dtype) == (tensor.shape, tensor.dtype):
        return spare.values.copy_(tensor)
    return tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)


def require_saveable(state: Any, path: str) -> None:
    _Encoder().encode(state, path)


def is_saveable(value: Any) -> bool:
    try:
        require_saveable(value, "")
    except ConfigError:
        return False
    return True


class _Encoder:
    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self._names: dict[tuple[Any, ...], str] = {}

    def encode(self, value: Any, path: str) -> Any:
        if isinstance(value, torch.Tensor):
            return self._tensor(value.detach(), path)
        if isinstance(value, np.generic):
            return {"$scalar": [value.dtype.str, self.encode(value.item(), path)]}
        if isinstance(value, np.ndarray):
            if value.dtype.kind in "biufc" and value.dtype.isnative:
                return {"$array": self._tensor(torch.from_numpy(value.copy()), path)}
            return {"$listed_array": [value.dtype.str, self.encode(value.tolist(), path)]}
        if isinstance(value, float) and not math.isfinite(value):
            return {"$float": repr(value)}
        if value is None or type(value) in (bool, int, float, str):
            return value
        if isinstance(value, bytes):
            return {"$bytes": base64.b64encode(value).decode()}
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if isinstance(value, list | tuple | set | frozenset | deque):
            items = [self.encode(item, f"{path}/{index}") for index, item in enumerate(value)]
            if isinstance(value, deque):
                return {"$deque": [items, value.maxlen]}
            return next(({tag: items} for tag, kind in _COLLECTIONS.items() if isinstance(value, kind)), items)
        raise ConfigError(
            f"Cannot save {path.lstrip('/')}, which is a {type(value).__name__}. A checkpoint holds tensors, "
            "arrays, numbers, strings, and lists, tuples, sets and dicts of those: convert it in state_dict()."
        )

    def _mapping(self, mapping: Mapping[Any, Any], path: str) -> Any:
        values = [self.encode(value, f"{path}/{key}") for key, value in mapping.items()]
        is_counter = isinstance(mapping, Counter)
        if not is_counter and all(type(key) is str and not key.startswith("$") for key in mapping):
            return dict(zip(mapping, values, strict=True))
        pairs = [[self.encode(key, path), value] for key, value in zip(mapping, values, strict=True)]
        return {"$counter" if is_counter else "$dict": pairs}

    def _tensor(self, tensor: torch.Tensor, path: str) -> Any:
        if tensor.is_sparse:
            parts = self.encode(torch_compat.uncoalesced_parts(tensor), path)
            return {"$sparse": [*parts, list(tensor.shape), tensor.is_coalesced()]}
        if tensor.layout == torch.sparse_csr:
            return {"$sparse_csr": self._tensor(tensor.to_sparse_coo(), path)}
        if tensor.is_complex():
            return {"$complex": self._tensor(torch.view_as_real(tensor.resolve_conj()), path)}
        identity = identity_of(tensor)
        if identity not in self._names or tensor.numel() == 0:  # tied weights are stored once
            name = path.lstrip("/")
            while name in self.tensors:
                name += "'"
            self._names[identity], self.tensors[name] = name, tensor
        return {"$tensor": self._names[identity]}


def identity_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    """Equal for tied tensors. `data_ptr` would not do, since all empty shards have the same one."""
    part = shards.local(tensor)
    return part.untyped_storage(), part.storage_offset(), part.dtype, part.shape, part.stride()


def decode(tree: Any, tensor: Callable[[str, torch.Tensor | None], torch.Tensor], like: Any = None) -> Any:
    """The state that `tree` describes. `tensor(name, template)` loads a tensor, sharded as its match in `like` is.

    A tensor in `like` is the template for everything under its key, as a parameter is for its optimizer state.
    """

    def child(key: Any, item: Any) -> Any:
        is_whole = isinstance(like, torch.Tensor) or key == "$tuple"
        return decode(item, tensor, like if is_whole else (nested.children(like) or {}).get(key))

    if isinstance(tree, list):
        return [child(index, item) for index, item in enumerate(tree)]
    if not isinstance(tree, dict):
        return tree
    tag = next(iter(tree), "")
    if tag == "$tensor":
        return tensor(tree[tag], like if isinstance(like, torch.Tensor) else None)
    if tag == "$dict":
        return {(key := decode(name, tensor)): child(key, item) for name, item in tree[tag]}
    items = {key: child(key, item) for key, item in tree.items()}
    return _DECODERS[tag](items[tag]) if tag.startswith("$") else items


def _sparse(indices: torch.Tensor, values: torch.Tensor, shape: list[int], coalesced: bool) -> torch.Tensor:
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True, is_coalesced=coalesced)


_DECODERS: dict[str, Callable[[Any], Any]] = {
    **_COLLECTIONS,
    "$float": float,
    "$bytes": base64.b64decode,
    "$counter": lambda pairs: Counter(dict(pairs)),
    "$deque": lambda parts: deque(*parts),
    "$array": torch.Tensor.numpy,
    "$listed_array": lambda parts: np.array(parts[1], dtype=parts[0]),
    "$scalar": lambda parts: np.dtype(parts[0]).type(parts[1]),
    "$complex": torch.view_as_complex,
    "$sparse_csr": torch.Tensor.to_sparse_csr,
    "$sparse": lambda parts: _sparse(*parts),
}
