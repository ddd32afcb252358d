"""Data with a loop of its own, such as a sampler or a loader with its own `__iter__`: starting a pass of it."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from samerun.base import seeds
from samerun.base.errors import ConfigError


class OwnLoop:
    """A `DataLoader` whose `__iter__` may do anything to its batches. So it is run, as a stream of ready batches."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.loader = loader
        self._sampler = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
        for layer in layers_of(self._sampler):
            if getattr(layer, "num_replicas", getattr(layer, "num_processes", 1)) > 1:
                raise ConfigError(
                    f"{type(loader).__name__} has its own __iter__, and its {type(layer).__name__} gives each rank "
                    "other samples. The Trainer splits each batch itself, so use shuffle=True in the sampler's place."
                )

    def __iter__(self) -> Iterator[Any]:
        return iter(self.loader)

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
