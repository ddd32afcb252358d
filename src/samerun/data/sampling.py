"""Which indices make each batch of a pass over an indexable dataset. No sample is read here."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from samerun.base import seeds
from samerun.base.iterables import chunks
from samerun.data.batches import Position
from samerun.data.own_loop import layers_of, start_pass
from samerun.data.spec import DataSpec

# A custom sampler may be endless, so it is drawn from lazily, this many items to a seed.
_DRAWS_PER_SEED = 1024


def index_batches(spec: DataSpec, seed: int, pass_number: int, offset: int) -> Iterator[Sequence[Any]]:
    """The batches of a pass from `offset` on, the short last one included."""
    size = spec.batch_size or 1
    key = (seed, "order", pass_number)
    if spec.batch_sampler is not None:
        return itertools.islice(_draw(spec.batch_sampler, key, pass_number), offset, None)
    if spec.sampler is not None:
        return chunks(itertools.islice(_draw(spec.sampler, key, pass_number), offset, None), size)
    length = len(spec.dataset)
    starts = range(offset, length, size)
    if not spec.shuffle:
        return (range(start, min(start + size, length)) for start in starts)
    # RandomState, because NumPy promises that its draws never change from one version to the next.
    order = np.random.RandomState(seeds.derive(key)).permutation(length)
    return (order[start : start + size].tolist() for start in starts)


def indices_read(spec: DataSpec, seed: int, start: Position, steps: int | None) -> list[int]:
    """Those of the next `steps` batches, sorted. It is all indices where that is hard to foresee."""
    if spec.is_stream:
        return []
    length = len(spec.dataset)
    if steps is None or spec.sampler is not None or spec.batch_sampler is not None or spec.drop_last:
        return list(range(length))
    found: set[int] = set()
    pass_number, offset = (start.pass_number + 1, 0) if start.ends_pass else start[:2]
    while steps > 0 and len(found) < length:
        batches = index_batches(spec, seed, pass_number, offset)
        for batch in itertools.islice(itertools.islice(batches, spec.most_batches(offset)), steps):
            found.update(batch)
            steps -= 1
        pass_number, offset = pass_number + 1, 0
    return sorted(found)


def may_have_memory(spec: DataSpec) -> bool:
    """Whether a pass's order may depend on the passes before it. That of torch's own samplers never does."""
    layers = layers_of(spec.sampler if spec.batch_sampler is None else spec.batch_sampler)
    return any(not type(layer).__module__.startswith(("torch.", "builtins")) for layer in layers)


def _draw(sampler: Iterable[Any], key: seeds.Key, pass_number: int) -> Iterator[Any]:
    start_pass(sampler, key, pass_number)
    seeds.reseed(key)
    # Copied, because some batch samplers refill one list.
    items = (list(item) if isinstance(item, list) else item for item in sampler)
    for number, chunk in enumerate(chunks(items, _DRAWS_PER_SEED)):
        yield from chunk
        seeds.reseed((*key, number))
