"""One description for every kind of data. A plain `DataLoader` is read as a description, and never run."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    WeightedRandomSampler,
    default_collate,
)

from samerun.base import nested
from samerun.base.errors import ConfigError, DataError
from samerun.base.iterables import length_of
from samerun.data.columns import Columns
from samerun.data.own_loop import OwnLoop

_LOADER_OPTIONS = (
    "num_workers",
    "worker_init_fn",
    "prefetch_factor",
    "persistent_workers",
    "multiprocessing_context",
    "timeout",
    "pin_memory",
)


@dataclass(frozen=True)
class DataSpec:
    dataset: Any
    is_stream: bool
    shuffle: bool = False
    sampler: Iterable[Any] | None = None  # a custom one, of indices
    batch_sampler: Iterable[list[Any]] | None = None  # a custom one, of lists of indices
    items_are_batches: bool = False
    may_read_ahead: bool = False  # nothing changes the data between two steps
    batch_size: int | None = None
    drop_last: bool = False
    collate_fn: Callable[[Any], Any] | None = None
    loader_options: dict[str, Any] = field(default_factory=dict)
    max_batches: int | None = None  # per pass

    @property
    def length(self) -> int | None:
        """Of the dataset, whatever a sampler takes from it."""
        return length_of(self.dataset.loader.dataset if isinstance(self.dataset, OwnLoop) else self.dataset)

    @property
    def ends_short(self) -> bool:
        """Whether the last batch of a pass has fewer samples than the others."""
        return self.batches_per_pass() != replace(self, drop_last=True).batches_per_pass()

    @property
    def makes_own_batches(self) -> bool:
        return self.items_are_batches or self.batch_sampler is not None

    @property
    def order(self) -> str:
        custom = self.sampler if self.batch_sampler is None else self.batch_sampler
        if isinstance(self.dataset, OwnLoop):
            return f"that of {type(self.dataset.loader).__name__}.__iter__"
        if custom is not None:
            return type(custom).__name__
        return "shuffled" if self.shuffle else "in order"

    def parts(self) -> dict[str, Any]:
        """By name, the user's objects that reading a batch uses."""
        data = self.dataset
        data = data.tree if isinstance(data, Columns) else data.loader if isinstance(data, OwnLoop) else data
        sampler = self.sampler if self.batch_sampler is None else self.batch_sampler
        return {"dataset": data, "sampler": sampler, "collate_fn": self.collate_fn}

    def batches_per_pass(self, skipped: int = 0) -> int | None:
        """How many batches one pass over the data has left after `skipped` samples, if that can be known."""
        drawn_from = next(part for part in (self.batch_sampler, self.sampler, self.dataset) if part is not None)
        items = length_of(drawn_from)
        if items is None:
            return self.most_batches(skipped)
        whole, rest = divmod(max(items - skipped, 0), self.batch_size or 1)
        batches = whole + (rest > 0 and not self.drop_last)
        most = self.most_batches(skipped)
        return batches if most is None else min(batches, most)

    def most_batches(self, skipped: int) -> int | None:
        """What is left of `max_batches` after `skipped` samples."""
        return self.max_batches and max(self.max_batches - skipped // (self.batch_size or 1), 0)


def describe(data: Any, batch_size: int | None = None) -> DataSpec:
    if isinstance(data, DataSpec):
        return data
    if isinstance(data, DataLoader) and (loop := OwnLoop.of(data, batch_size)) is not None:
        return DataSpec(loop, is_stream=True, items_are_batches=True, collate_fn=_unchanged)
    if isinstance(data, DataLoader):
        return describe_loader(data)
    if isinstance(data, str | bytes | os.PathLike) or hasattr(data, "iloc") or not _is_readable(data):
        raise DataError(
            f"Cannot take a {type(data).__name__} as data. Pass a list of samples, a dataset, a DataLoader, "
            "an iterable, or tensors or arrays with one row per sample, such as (x, y)."
        )
    dataset = Columns.of(data)
    if dataset is None and isinstance(data, dict):
        raise DataError("A dict given as data must hold tensors or arrays with one row per sample.")
    is_stream = _is_stream(data)
    return DataSpec(data if dataset is None else dataset, is_stream, shuffle=not is_stream)


def for_training(data: Any, batch_size: int | None) -> DataSpec:
    spec = describe(data, batch_size)
    if spec.makes_own_batches:
        if batch_size is not None and not isinstance(spec.dataset, OwnLoop):
            raise ConfigError(
                f"The trainer has batch_size={batch_size}, but the DataLoader makes its own batches (it has a "
                "batch_sampler, or batch_size=None). Leave the trainer's batch_size out."
            )
        return spec
    if batch_size is None and spec.batch_size is None:
        raise ConfigError(
            "No batch size was given. Pass batch_size to the Trainer or, if the items of your data are "
            "batches already, wrap it as DataLoader(data, batch_size=None)."
        )
    if batch_size is not None and spec.batch_size not in (None, 1, batch_size):
        raise ConfigError(
            f"The trainer has batch_size={batch_size} and the DataLoader has batch_size={spec.batch_size}. "
            "Both mean the samples in one update, so give just one. To save memory, "
            "use Runtime(micro_batch_size=...)."
        )
    return replace(spec, batch_size=int(batch_size or spec.batch_size or 1))


def for_evaluation(data: Any, exactly: int | None, at_most: int | None, otherwise: int | None) -> DataSpec:
    """Every sample once, in dataset order, in batches of `exactly`, or else of the size that fits."""
    spec = replace(describe(data), shuffle=False, drop_last=False)
    if spec.items_are_batches:
        return spec
    own = None if spec.batch_size == 1 else spec.batch_size
    picked = None if isinstance(spec.sampler, WeightedRandomSampler | RandomSampler) else spec.sampler
    if spec.batch_sampler is not None:
        picked = spec.batch_sampler
    if picked is not None and length_of(picked) is None:
        raise DataError(f"Cannot evaluate with a {spec.order}, which has no length and so may never end.")
    if spec.batch_sampler is not None:
        batches = list(spec.batch_sampler)
        own = min(map(len, batches), default=1)  # the smallest is the one known to fit whatever it holds
        picked = [index for batch in batches for index in batch]
    size = own or otherwise or spec.batch_size or at_most or 32
    return replace(
        spec,
        sampler=None if picked is None else sorted(set(picked)),
        batch_sampler=None,
        batch_size=int(exactly or min(size, at_most or size)),
    )


def named_sets(train: Any, valid: Any) -> dict[str, Any]:
    """Each validation set under the prefix of its metrics."""
    if valid is None:
        return {}
    arrays = (torch.Tensor, np.ndarray)
    # A dict of bare tensors is one set's columns, unless the training data is a bare tensor too.
    are_sets = isinstance(valid, Mapping) and (
        isinstance(train, arrays) or not any(isinstance(each, arrays) for each in valid.values())
    )
    return {f"valid/{name}/": data for name, data in valid.items()} if are_sets else {"valid/": valid}


def is_plain_iterator(data: Any) -> bool:
    """A class of the user's own with `__next__` may well start over in `__iter__`. Python's do not."""
    return isinstance(data, Iterator) and type(data).__module__ in ("builtins", "itertools")


def outline_of(dataset: Any) -> str:
    """A digest of what can be seen without running the user's code: the rows that a subset picks, or a few values."""
    digest = hashlib.sha256()
    while isinstance(dataset, Subset):
        digest.update(np.asarray(dataset.indices).tobytes())
        dataset = dataset.dataset
    if isinstance(dataset, Columns):
        for column in nested.leaves(dataset.take(range(min(len(dataset), 8)))):
            digest.update(repr(column.reshape(-1)[:1000].tolist() if hasattr(column, "reshape") else None).encode())
    return digest.hexdigest()[:8]


def describe_loader(loader: DataLoader[Any]) -> DataSpec:
    collate_fn = None if loader.collate_fn is default_collate else loader.collate_fn
    columns = Columns.of(loader.dataset) if collate_fn is None and not isinstance(loader.dataset, tuple) else None
    spec = DataSpec(
        loader.dataset if columns is None else columns,
        is_stream=isinstance(loader.dataset, IterableDataset),
        items_are_batches=loader.batch_sampler is None,
        collate_fn=collate_fn,
        loader_options={name: getattr(loader, name) for name in _LOADER_OPTIONS},
    )
    sampler: Any = loader.sampler
    if type(loader.batch_sampler) is BatchSampler:
        sampler = loader.batch_sampler.sampler
        spec = replace(spec, batch_size=loader.batch_sampler.batch_size, drop_last=loader.batch_sampler.drop_last)
    elif loader.batch_sampler is not None:
        return replace(spec, batch_sampler=loader.batch_sampler)
    if spec.is_stream:
        return spec
    if type(sampler) is DistributedSampler and length_of(sampler.dataset) == spec.length:
        return replace(spec, shuffle=sampler.shuffle)
    covers_dataset = length_of(sampler) == spec.length
    if type(sampler) is RandomSampler and covers_dataset and not sampler.replacement:
        return replace(spec, shuffle=True)
    if type(sampler) is SequentialSampler and covers_dataset:
        return spec
    return replace(spec, sampler=sampler)


def _unchanged(batch: Any) -> Any:
    return batch


def _is_stream(data: Any) -> bool:
    return isinstance(data, IterableDataset) or not (hasattr(data, "__getitem__") and isinstance(data, Sized))


def _is_readable(data: Any) -> bool:
    return not _is_stream(data) or isinstance(data, Iterable)
