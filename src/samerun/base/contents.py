"""Looking into any Python value at the speed of pickle, to tell whether it has changed and whether it can be saved."""

import hashlib
import pickle
from collections import deque
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from samerun.base import hidden
from samerun.base.modules import is_users

# "large" has been read only in part, a "generator" is a random one, and an "object" is anything else that is no data.
Kind = Literal["data", "large", "generator", "object"]

_MOST_BYTES, _MOST_ARRAYS = 1 << 20, 256


class Contents(NamedTuple):
    kind: Kind
    fingerprint: str
    tensors: list[torch.Tensor]


def contents_of(value: Any) -> Contents:
    """Data is numbers, texts, tensors and arrays in Python's own containers. An object counts by its identity."""
    if value is None or type(value) in (bool, int, float):
        return Contents("data", repr(value), [])
    reader = _Reader()
    try:
        reader.dump(value)
    except _TooLarge:
        reader.kind = "large"
        reader.digest.update(str(len(value) if isinstance(value, list | dict | set | deque) else 0).encode())
    except Exception:  # it holds itself, or is a config that cannot be read
        return Contents("object", str(id(value)), [])
    return Contents(reader.kind, reader.digest.hexdigest(), reader.tensors)


class _TooLarge(Exception):
    pass


class _Digest:
    def __init__(self) -> None:
        self._hash, self._size = hashlib.blake2b(digest_size=8), 0
        self.update, self.hexdigest = self._hash.update, self._hash.hexdigest

    def write(self, data: bytes) -> None:
        self.update(data)
        self._size += len(data)
        if self._size > _MOST_BYTES:
            raise _TooLarge


class _Reader(pickle.Pickler):
    """The pickle is only hashed, so each thing that is no built-in container or scalar can stand in as a text."""

    def __init__(self) -> None:
        self.digest, self.tensors, self._arrays = _Digest(), list[torch.Tensor](), 0
        self.kind: Kind = "data"
        super().__init__(self.digest)
        self.fast = True  # so that equal strings give equal bytes, whether or not they are one object

    def reducer_override(self, value: Any) -> Any:
        if value is _stand_in:
            return NotImplemented
        if type(value) in (deque, torch.Size):
            return _stand_in, (list(value),)
        if isinstance(value, np.generic) and value.dtype.kind in "biufcU":
            return _stand_in, (repr(value),)
        if isinstance(value, torch.Tensor):
            self.tensors.append(value)
        if _is_plain_array(value):
            self._arrays += 1
            if self._arrays > _MOST_ARRAYS:
                raise _TooLarge
            return _stand_in, (tuple(value.shape), hidden.fingerprint(value))
        if (state := hidden.state_of_generator(value)) is not None:
            self.kind = "generator"
            return _stand_in, (hidden.digest_of(state),)
        self.kind = "object"
        if isinstance(value, Mapping):
            return _stand_in, (id(value), dict(value))
        slots = getattr(type(value), "__slots__", ()) if is_users(type(value)) else ()
        return _stand_in, (id(value), *(getattr(value, name, None) for name in slots))


def _stand_in(*values: Any) -> None:
    pass


def _is_plain_array(value: Any) -> bool:
    if type(value) is torch.Tensor:
        return value.layout == torch.strided and not (value.is_meta or value.is_quantized or value.is_nested)
    return type(value) is np.ndarray and value.dtype.kind in "biufcU"
