"""From a position in the data to the global batches that follow it."""

import functools
import itertools
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch.utils.data import Dataset, default_convert

from samerun.base import nested, seeds
from samerun.base.errors import DataError
from samerun.base.iterables import flag_last
from samerun.data import sampling, streams
from samerun.data.batches import GlobalBatch, MicroBatch, Order, Position
from samerun.data.collate import collate
from samerun.data.columns import Columns
from samerun.data.spec import DataSpec
from samerun.data.workers import Workers
from samerun.parallel.layout import Layout


@dataclass
class BatchLoader:
    """For training it passes over the data without end. For evaluation it makes one pass."""

    source: DataSpec
    layout: Layout
    seed: int
    training: bool
    micro_batch_size: int | None = None
    keeps_orders: bool = False
    _announced: int | None = None
    _needs_earlier_passes: bool = False

    def batches(self, start: Position, first_step: int = 1) -> Generator[GlobalBatch, None, None]:
        source = self.source
        if not source.loader_options.get("num_workers") or isinstance(source.dataset, Columns):
            batches = self._passes(start, first_step)  # slicing is quicker than hearing from a worker
            is_pinned = source.loader_options.get("pin_memory") and self.layout.device.type == "cuda"
            yield from (batch.pin_memory() for batch in batches) if is_pinned else batches
            return
        workers = Workers(source.dataset, source.loader_options)
        try:
            if source.is_stream:
                yield from workers.relay(functools.partial(self._passes, start, first_step))
            else:
                yield from self._passes(start, first_step, workers)
        finally:
            workers.close()

    def split_again(self, batch: GlobalBatch) -> GlobalBatch:
        """The same samples, read again in micro-batches of the present size if they were cut to another."""
        if batch.order is None or batch.order.micro_batch_size == self.micro_batch_size:
            return batch
        return self._read(batch.order._replace(micro_batch_size=self.micro_batch_size))

    def first_part(self, batch: GlobalBatch) -> MicroBatch:
        """The batch's first micro-batch of the present size, whichever rank it falls to."""
        assert batch.order is not None
        as_rank_zero = replace(self, layout=replace(self.layout, rank=0))
        return as_rank_zero._read(batch.order._replace(micro_batch_size=self.micro_batch_size)).micro_batches[0]

    def _passes(self, start: Position, step: int, workers: Workers | None = None) -> Iterator[GlobalBatch]:
        self._needs_earlier_passes = start.needs_earlier_passes
        if start.ends_pass:
            start = self._leave_pass(start)
        self._repeat_passes(start.pass_number)
        while True:
            self._announce(start.pass_number)
            orders = self._orders(start, step)
            first_step = step
            for batch in workers.map(self._read, orders) if workers else map(self._read, orders):
                step += 1
                yield batch
            if step == first_step and start.offset == 0:
                raise self._nothing_to_read(start.pass_number, step)
            if not self.training:
                return
            start = Position(start.pass_number + 1)

    def _leave_pass(self, end: Position) -> Position:
        """Bring a stream with state to where an unbroken run left it at the end of a pass."""
        if end.bookmark is not None:
            self._announce(end.pass_number)
            streams.run_out(self.source.dataset, self._sample_key(end.pass_number), end)
        return Position(end.pass_number + 1)

    def _repeat_passes(self, count: int) -> None:
        """What shuffles a list of its own in place, or counts its passes, needs the earlier ones to get here."""
        if self._needs_earlier_passes or sampling.may_have_memory(self.source):
            for pass_number in range(count):
                self._announce(pass_number)
                for _ in self._orders(Position(pass_number), 0):
                    pass

    def _orders(self, start: Position, first_step: int) -> Iterator[Order]:
        source, offset = self.source, start.offset
        cut: Iterator[tuple[Sequence[Any], Any]]
        before = None
        if source.is_stream:
            with_state = self.training and streams.why_replayed(source.dataset) is None
            before = None if with_state else streams.outline(source.dataset)
            key = self._sample_key(start.pass_number)
            cut = streams.sample_batches(source.dataset, source.batch_size or 1, key, start, with_state=with_state)
        else:
            cut = zip(sampling.index_batches(source, self.seed, start.pass_number, offset), itertools.repeat(None))
        least = source.batch_size if source.drop_last and source.batch_size else 1
        kept = itertools.islice((pair for pair in cut if len(pair[0]) >= least), source.max_batches)
        for step, ((items, bookmark), last) in enumerate(flag_last(kept), first_step):
            end = offset + (1 if source.makes_own_batches else len(items))
            if last and before is not None:
                self._needs_earlier_passes |= streams.outline(source.dataset) != before
            after = Position(start.pass_number, end, last, bookmark, self._needs_earlier_passes)
            yield Order(step, items, start.pass_number, offset, after, self.micro_batch_size)
            offset = end

    def _read(self, order: Order) -> GlobalBatch:
        """Cut the order into micro-batches, and read and collate those dealt to this rank."""
        self._announce(order.pass_number)  # a persistent worker has its own copy of the dataset
        size, whole = len(order.items), None
        if self.source.items_are_batches:
            whole = self._collate(self._samples(order, slice(0, 1))[0], self._run_key(order, 0, 0))
            size = nested.count_samples(whole) or 1
        names = range(order.start, order.start + len(order.items)) if self.source.is_stream else order.items
        # Evaluation deals its batches in turn, and cuts them only to fit memory: they are the same on any layout.
        cuts = self.layout.split(size, order.micro_batch_size or (None if self.training else size))
        parts = []
        for number in self.layout.assign(len(cuts), first_to=0 if self.training else order.step - 1):
            rows = cuts[number]
            key, count = self._run_key(order, number, rows.start), rows.stop - rows.start
            if self.source.items_are_batches:
                data = whole if count == size else nested.select(whole, size, rows)
            elif isinstance(self.source.dataset, Columns):
                data = self.source.dataset.take(order.items[rows])
            else:
                data = self._collate(self._samples(order, rows), key)
            samples = names if self.source.items_are_batches else names[rows]
            parts.append(MicroBatch(data, count, samples, key, (order.step << 32) + number))
        return GlobalBatch(parts, size, len(cuts), order.after, order if self.keeps_orders else None)

    def _samples(self, order: Order, rows: slice) -> list[Any]:
        dataset, items = self.source.dataset, order.items[rows]
        if self.source.is_stream:
            return list(items)
        if type(dataset) in (list, tuple, range):  # these draw nothing, so there is nothing to seed
            return [dataset[index] for index in items]
        key, samples = self._sample_key(order.pass_number), []
        by_list = type(dataset).__getitem__ is Dataset.__getitem__ and hasattr(dataset, "__getitems__")
        for row, index in enumerate(items, rows.start):
            seeds.reseed(key + self._place(order, row))
            samples.append(dataset.__getitems__([index])[0] if by_list else dataset[index])
        return samples

    def _collate(self, samples: Any, key: seeds.Key) -> Any:
        if self.source.collate_fn is None:
            return collate(samples)
        if self.source.collate_fn is not default_convert:  # which a loader of ready batches has, and draws nothing
            seeds.reseed((*key, "collate"))
        return self.source.collate_fn(samples)

    def _announce(self, pass_number: int) -> None:
        if self.training and pass_number != self._announced:
            self._announced = pass_number
            seeds.reseed((self.seed, "announce", pass_number))
            sampling.announce_epoch(self.source.dataset, pass_number)

    def _sample_key(self, pass_number: int) -> seeds.Key:
        return (self.seed, "sample" if self.training else "evaluation sample", pass_number)

    def _run_key(self, order: Order, number: int, first_row: int) -> seeds.Key:
        if self.training:
            return (self.seed, "step", order.step, number)
        return (self.seed, "evaluation", *self._place(order, first_row))

    def _place(self, order: Order, row: int) -> seeds.Key:
        """Where in its pass a row of the order is, in terms that do not depend on the layout."""
        return (order.start, row) if self.source.makes_own_batches else (order.start + row,)

    def _nothing_to_read(self, pass_number: int, step: int) -> DataError:
        if pass_number > 0:
            return DataError(
                f"The training data ran dry after {step - 1} steps. An iterator can be read only once: "
                "pass something that can be iterated again, or shorten the run."
            )
        if self.source.drop_last:
            return DataError(
                f"The training data has fewer samples than one batch of {self.source.batch_size}, and "
                "drop_last discards them. Lower batch_size or set drop_last=False."
            )
        return DataError(f"The {'training' if self.training else 'evaluation'} data has no samples.")
