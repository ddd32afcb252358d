"""Randomness as a function of position: nothing here needs saving in a checkpoint."""

import random
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b

import numpy as np
import torch

from samerun.base.errors import require_count

Key = tuple[int | str, ...]

_HAS_MPS = torch.backends.mps.is_available()

# The seed of what `rng()` returns, replaced by the generator itself on first use.
_positional: int | np.random.Generator | None = None


def derive(key: Key) -> tuple[int, ...]:
    """Four unrelated 32-bit seeds. Libraries that share one seed can draw the same numbers."""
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
    if _HAS_MPS and not torch.mps._is_in_bad_fork():
        torch.mps.manual_seed(for_torch)


def seed(n: int) -> None:
    """Seed Python, NumPy and torch. Call it before building the model, which the trainer cannot seed."""
    require_count("seed", n, least=0)
    reseed((int(n), "setup"))
    torch.cuda.manual_seed_all(torch.initial_seed())  # remembered until CUDA starts


def rng() -> np.random.Generator:
    """A NumPy generator that belongs to the sample being read, or the micro-batch being run.

    Ask for it each time rather than keeping it: a kept generator has a history that a resume loses.
    """
    global _positional
    if not isinstance(_positional, np.random.Generator):
        _positional = np.random.default_rng(_positional)
    return _positional


@contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Leave the global generators as they were found."""
    global _positional
    for_python, for_numpy, positional = random.getstate(), np.random.get_state(), _positional
    on_cpu = device.type == "cpu"
    with torch.random.fork_rng([] if on_cpu else [device], device_type=device.type):
        try:
            yield
        finally:
            random.setstate(for_python)
            np.random.set_state(for_numpy)
            _positional = positional
