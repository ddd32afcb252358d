"""Which indices make each batch of a sweep over an indexable dataset. No sample is read here."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from samerun.base import seeds
from samerun.base.iterables import chunks
from samerun.data.source import Source

# A custom sampler may be endless, so it is drawn from lazily, this many items to a seed.
_DRAWS_PER_SEED = 1024


def index_batches(source: Source, seed: int, sweep: int, offset: int) -> Iterator[Sequence[Any]]:
    """The batches of a sweep from `offset` on, the short last one included."""
    size = source.batch_size or 1
    key = (seed, "order", sweep)
    if source.batch_sampler is not None:
        return itertools.islice(_draw(source.batch_sampler, key, sweep), offset, None)
    if source.sampler is not None:
        return chunks(itertools.islice(_draw(source.sampler, key, sweep), offset, None), size)
    length = len(source.dataset)
    starts = range(offset, length, size)
    if not source.shuffle:
        return (range(start, min(start + size, length)) for start in starts)
    # RandomState, because NumPy promises that its draws never change from one version to the next.
    order = np.random.RandomState(seeds.derive(key)).permutation(length)
    return (order[start : start + size].tolist() for start in starts)


def may_have_memory(source: Source) -> bool:
    """Whether a sweep's order may depend on the sweeps before it. That of torch's own samplers never does."""
    layers = _layers(source.sampler if source.batch_sampler is None else source.batch_sampler)
    return any(not type(layer).__module__.startswith(("torch.", "builtins")) for layer in layers)


def announce_sweep(holder: Any, sweep: int) -> None:
    """Samplers and datasets that reshuffle themselves expect to be told the epoch, counted from 0."""
    if callable(getattr(holder, "set_epoch", None)):
        holder.set_epoch(sweep)


def _layers(sampler: Any) -> Iterator[Any]:
    """A batch sampler usually wraps the sampler that does the drawing."""
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)


def _draw(sampler: Iterable[Any], key: seeds.Key, sweep: int) -> Iterator[Any]:
    for layer in _layers(sampler):
        announce_sweep(layer, sweep)
        if isinstance(getattr(layer, "generator", None), torch.Generator):
            layer.generator.manual_seed(seeds.derive((*key, "generator"))[0])
    seeds.reseed(key)
    # Copied, because some batch samplers refill one list.
    items = (list(item) if isinstance(item, list) else item for item in sampler)
    for number, chunk in enumerate(chunks(items, _DRAWS_PER_SEED)):
        yield from chunk
        seeds.reseed((*key, number))
