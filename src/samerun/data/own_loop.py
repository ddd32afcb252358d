"""Data with a loop of its own, such as a sampler or a loader with its own `__iter__`: starting a pass of it."""

import logging
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from samerun.base import seeds, torch_compat

logger = logging.getLogger(__name__)

_told: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()


class OwnLoop:
    """A `DataLoader` whose `__iter__` may do anything to its batches. So it is run, as a stream of ready batches."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader
        self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler

    @classmethod
    def of(cls, loader: DataLoader[Any], batch_size: int | None) -> "OwnLoop | None":
        """`None` for a loader that has no loop of its own, or whose loop cannot make the run's batches."""
        if not torch_compat.has_own_iterator(loader):
            return None
        own_size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
        layers = layers_of(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
        if share := [each for each in layers if getattr(each, "num_replicas", getattr(each, "num_processes", 1)) > 1]:
            problem = f"its {type(share[0]).__name__} gives each rank other samples. Use shuffle=True instead"
        elif batch_size not in (None, own_size):
            problem = f"it does not make the trainer's batches of {batch_size}. Give the size to the loader alone"
        else:
            return cls(loader)
        if loader not in _told:
            _told.add(loader)
            name = type(loader).__name__
            logger.warning("%s.__iter__ is not called, and its dataset is read directly, since %s.", name, problem)
        return None

    def __iter__(self) -> Iterator[Any]:
        try:
            yield from self.loader
        finally:
            if self.loader.persistent_workers:  # their generators would carry on into the next pass
                torch_compat.drop_persistent_iterator(self.loader)

    def __len__(self) -> int:
        return len(self.loader)

    def set_epoch(self, pass_number: int) -> None:
        key = ("own loop", torch.initial_seed())  # which the caller has set from the run's seed and the pass
        for holder in (self.loader, self._sampler, self.loader.dataset):
            start_pass(holder, key, pass_number)


def start_pass(sampler: Any, key: seeds.Key, pass_number: int) -> None:
    for layer in layers_of(sampler):
        announce_epoch(layer, pass_number)
        if isinstance(getattr(layer, "generator", None), torch.Generator):
            layer.generator.manual_seed(seeds.derive((*key, "generator"))[0])


def announce_epoch(holder: Any, pass_number: int) -> None:
    """Samplers and datasets that reshuffle themselves expect to be told the epoch, counted from 0."""
    if callable(getattr(holder, "set_epoch", None)):
        holder.set_epoch(pass_number)


def layers_of(sampler: Any) -> Iterator[Any]:
    """A batch sampler usually wraps the sampler that does the drawing."""
    while sampler is not None:
        yield sampler
        sampler = getattr(sampler, "sampler", None)
