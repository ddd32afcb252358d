"""Randomness as a function of position: nothing here needs saving in a checkpoint."""

import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import Any

import numpy as np
import torch

from samerun.base import torch_compat
from samerun.base.errors import require_count

Key = tuple[int | str, ...]

_HAS_MPS = torch.backends.mps.is_available()

# The seed of what `rng()` returns, replaced by the generator itself on first use.
_positional: int | np.random.Generator | None = None


def derive(key: Key) -> tuple[int, ...]:
    """Four independent 32-bit seeds, since two libraries with the same seed can draw the same numbers."""
    return struct.unpack("<4I", blake2b(repr(key).encode(), digest_size=16).digest())


def reseed(key: Key) -> None:
    """Put every global generator in the state that belongs to `key`."""
    global _positional
    for_python, for_numpy, for_torch, _positional = derive(key)
    random.seed(for_python)
    np.random.seed(for_numpy)
    torch.default_generator.manual_seed(for_torch)  # torch.manual_seed is 250 times slower
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(for_torch)
    if _HAS_MPS and torch_compat.can_use_mps():
        torch.mps.manual_seed(for_torch)


def seed(n: int) -> None:
    """Seed Python, NumPy and torch. Call it before building the model, which the trainer cannot seed."""
    require_count("seed", n, least=0)
    reseed((int(n), "setup"))
    torch.cuda.manual_seed_all(torch.initial_seed())  # torch defers this until CUDA is initialised


def rng() -> np.random.Generator:
    """A NumPy generator that belongs to the sample being read, or the micro-batch being run.

    Ask for it each time rather than keeping it: a kept generator has a history that a resume loses.
    """
    global _positional
    if not isinstance(_positional, np.random.Generator):
        _positional = np.random.default_rng(_positional)
    return _positional


def has_rng() -> bool:
    """Whether `rng()` has a seed or a history. Until then each loader worker would seed its own at random."""
    return _positional is not None


def capture() -> dict[str, Any]:
    """The state of the global generators, for a loop that is not seeded by position."""
    return {
        "python": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state(),
        "cuda": torch.cuda.get_rng_state() if torch.cuda.is_initialized() else None,
        "mps": torch.mps.get_rng_state() if _HAS_MPS else None,
    }


def restore(state: dict[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if state["cuda"] is not None and torch.cuda.is_available():
        torch.cuda.set_rng_state(state["cuda"])
    if state["mps"] is not None and _HAS_MPS:
        torch.mps.set_rng_state(state["mps"])


@contextmanager
def preserved() -> Iterator[None]:
    """Leave the global generators as they were found."""
    global _positional
    state, positional = capture(), _positional
    try:
        yield
    finally:
        restore(state)
        _positional = positional
