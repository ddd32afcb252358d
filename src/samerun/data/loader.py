"""From a position in the data to the global batches that follow it."""

import functools
import itertools
import logging
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any

from torch.utils.data import Dataset, default_convert

from samerun.base import nested, seeds
from samerun.base.errors import DataError
from samerun.base.iterables import flag_last
from samerun.base.log_buffer import Timers
from samerun.data import sampling, streams
from samerun.data.batches import GlobalBatch, MicroBatch, Order, Position
from samerun.data.collate import collate
from samerun.data.columns import Columns
from samerun.data.own_loop import OwnLoop, announce_epoch
from samerun.data.rows import count as count_rows
from samerun.data.spec import DataSpec
from samerun.data.workers import Workers
from samerun.parallel.layout import Layout

logger = logging.getLogger(__name__)

_WAIT_WORTH_A_HINT = 2.0  # seconds


@dataclass
class BatchLoader:
    """For training it passes over the data without end. For evaluation it makes one pass."""

    spec: DataSpec
    layout: Layout
    seed: int
    training: bool
    micro_batch_size: int | None = None
    keeps_orders: bool = False
    _announced: int | None = None
    _needs_earlier_passes: bool = False

    def batches(self, start: Position, first_step: int = 1) -> Generator[GlobalBatch, None, None]:
        spec = self.spec
        if not spec.loader_options.get("num_workers") or isinstance(spec.dataset, Columns):
            batches = self._passes(start, first_step)  # slicing is quicker than hearing from a worker
            is_pinned = spec.loader_options.get("pin_memory") and self.layout.device.type == "cuda"
            yield from (batch.pin_memory() for batch in batches) if is_pinned else batches
            return
        workers = Workers(spec.dataset, spec.loader_options)
        try:
            if spec.is_stream:
                yield from workers.relay(functools.partial(self._passes, start, first_step))
            else:
                yield from self._passes(start, first_step, workers)
        finally:
            workers.close()

    def split_again(self, batch: GlobalBatch) -> GlobalBatch:
        """The same samples, read again if the micro-batch size has changed since they were split."""
        if batch.order is None or batch.order.micro_batch_size == self.micro_batch_size:
            return batch
        return self._read(batch.order._replace(micro_batch_size=self.micro_batch_size))

    def whole(self, batch: GlobalBatch, *, is_untouched: bool) -> Any:
        """All of the batch's samples, collated together. Each rank reads them again, unless it has them already."""
        if is_untouched and batch.parts == 1 and batch.micro_batches:
            return batch.micro_batches[0].data
        assert batch.order is not None
        alone = replace(self, layout=replace(self.layout, rank=0, size=1))
        with seeds.preserved():
            return alone._read(batch.order._replace(micro_batch_size=None)).micro_batches[0].data

    def split_given(self, data: Any, step: int, usual_size: int) -> GlobalBatch:
        """Split and assign samples that are collated already, as the batch of that step would be."""
        size = count_rows(data, usual_size)
        slices, parts = self.layout.split(size, self.micro_batch_size) if size else [], []
        for number in self.layout.assign(len(slices)):
            samples, key = range(size)[slices[number]], (self.seed, "step", step, number)
            part = nested.select(data, size, slices[number])
            imbalance = self.layout.imbalance(number, len(slices), size % slices[0].stop > 0)
            parts.append(MicroBatch(part, len(samples), samples, key, (step << 32) + number, imbalance))
        return GlobalBatch(parts, size, len(slices), Position(), slices[0].stop if slices else 0)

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
            streams.run_out(self.spec.dataset, self._sample_key(end.pass_number), end)
        return Position(end.pass_number + 1)

    def _repeat_passes(self, count: int) -> None:
        """Replay the earlier passes, for data that shuffles a list of its own in place or counts its passes."""
        if self._needs_earlier_passes or sampling.may_have_memory(self.spec):
            for pass_number in range(count):
                self._announce(pass_number)
                for _ in self._orders(Position(pass_number), 0):
                    pass

    def _orders(self, start: Position, first_step: int) -> Iterator[Order]:
        spec, offset = self.spec, start.offset
        batches: Iterator[tuple[Sequence[Any], Any]]
        before = None
        if spec.is_stream:
            with_state = self.training and streams.why_replayed(spec.dataset) is None
            before = None if with_state else streams.outline(spec.dataset)
            key = self._sample_key(start.pass_number)
            batches = streams.sample_batches(spec.dataset, spec.batch_size or 1, key, start, with_state=with_state)
        else:
            batches = zip(sampling.index_batches(spec, self.seed, start.pass_number, offset), itertools.repeat(None))
        least = spec.batch_size if spec.drop_last and spec.batch_size else 1
        kept = itertools.islice((pair for pair in batches if len(pair[0]) >= least), spec.most_batches(offset))
        for step, ((items, bookmark), last) in enumerate(flag_last(kept), first_step):
            end = offset + (1 if spec.makes_own_batches else len(items))
            if last and before is not None:
                self._needs_earlier_passes |= streams.outline(spec.dataset) != before
            after = Position(start.pass_number, end, last, bookmark, self._needs_earlier_passes)
            yield Order(step, items, start.pass_number, offset, after, self.micro_batch_size)
            offset = end

    def _read(self, order: Order) -> GlobalBatch:
        """Split the order into micro-batches, and read and collate those assigned to this rank."""
        self._announce(order.pass_number)  # a persistent worker has its own copy of the dataset
        size, whole = len(order.items), None
        if self.spec.items_are_batches:
            whole = self._collate(self._samples(order, slice(0, 1))[0], self._run_key(order, 0, 0))
            size = nested.count_samples(whole) or 1
        names = range(order.start, order.start + len(order.items)) if self.spec.is_stream else order.items
        # Evaluation assigns whole batches round-robin and splits them only to fit memory, so no layout changes them.
        slices = self.layout.split(size, order.micro_batch_size or (None if self.training else size))
        parts = []
        for number in self.layout.assign(len(slices), first_to=0 if self.training else order.step - 1):
            rows = slices[number]
            key, count = self._run_key(order, number, rows.start), rows.stop - rows.start
            if self.spec.items_are_batches:
                data = whole if count == size else nested.select(whole, size, rows)
            elif isinstance(self.spec.dataset, Columns):
                data = self.spec.dataset.take(order.items[rows])
            else:
                data = self._collate(self._samples(order, rows), key)
            samples = names if self.spec.items_are_batches else names[rows]
            if self.training:
                imbalance = self.layout.imbalance(number, len(slices), size % slices[0].stop > 0)
            else:
                imbalance = self.layout.imbalance(order.step - 1, *self._length)
            parts.append(MicroBatch(data, count, samples, key, (order.step << 32) + number, imbalance))
        return GlobalBatch(parts, size, len(slices), order.after, slices[0].stop, order if self.keeps_orders else None)

    @functools.cached_property
    def _length(self) -> tuple[int | None, bool]:
        return self.spec.batches_per_pass(), self.spec.ends_short

    def _samples(self, order: Order, rows: slice) -> list[Any]:
        dataset, items = self.spec.dataset, order.items[rows]
        if self.spec.is_stream:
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
        if self.spec.collate_fn is None:
            return collate(samples)
        if self.spec.collate_fn is not default_convert:  # which a loader of ready batches has, and draws nothing
            seeds.reseed((*key, "collate"))
        return self.spec.collate_fn(samples)

    def _announce(self, pass_number: int) -> None:
        if self.training and pass_number != self._announced:
            self._announced = pass_number
            seeds.reseed((self.seed, "announce", pass_number))
            announce_epoch(self.spec.dataset, pass_number)

    def _sample_key(self, pass_number: int) -> seeds.Key:
        return (self.seed, "sample" if self.training else "evaluation sample", pass_number)

    def _run_key(self, order: Order, number: int, first_row: int) -> seeds.Key:
        if self.training:
            return (self.seed, "step", order.step, number)
        return (self.seed, "evaluation", *self._place(order, first_row))

    def _place(self, order: Order, row: int) -> seeds.Key:
        """Where in its pass a row of the order is, in terms that do not depend on the layout."""
        return (order.start, row) if self.spec.makes_own_batches else (order.start + row,)

    def _nothing_to_read(self, pass_number: int, step: int) -> DataError:
        if pass_number > 0:
            return DataError(
                f"The training data ran dry after {step - 1} steps. An iterator can be read only once: "
                "pass something that can be iterated again, or shorten the run."
            )
        if self.spec.drop_last:
            return DataError(
                f"The training data has fewer samples than one batch of {self.spec.batch_size}, and "
                "drop_last discards them. Lower batch_size or set drop_last=False."
            )
        return DataError(f"The {'training' if self.training else 'evaluation'} data has no samples.")


class BatchIterator:
    """The training batches from a position on. It reads the next one while the device is busy, if the data allows."""

    def __init__(self, loader: BatchLoader, position: Position, first_step: int) -> None:
        self.loader = loader
        self._batches = loader.batches(position, first_step)
        self._ahead: GlobalBatch | Exception | None = None
        self._first_arrived: float | None = None
        self._waited = 0.0

    def next(self) -> GlobalBatch:
        ahead, self._ahead = self._ahead, None
        if isinstance(ahead, Exception):
            raise ahead
        return self.loader.split_again(ahead or self._fetch())  # workers may have split it to an older size

    def read_ahead(self, timers: Timers) -> None:
        """An error is kept until that batch is asked for."""
        if self.loader.spec.may_read_ahead and self._ahead is None:
            try:
                with timers.on_host("data"):
                    self._ahead = self._fetch()
            except Exception as error:
                self._ahead = error

    def close(self) -> None:
        self._batches.close()

    def hint_if_slow(self) -> None:
        """Only where the advice can help: tensors in memory are sliced, which no worker does faster."""
        spec, workers = self.loader.spec, self.loader.spec.loader_options.get("num_workers")
        if self._first_arrived is None or self._waited < _WAIT_WORTH_A_HINT or isinstance(spec.dataset, Columns):
            return
        if (share := self._waited / (perf_counter() - self._first_arrived)) < 0.5:
            return
        advice = "Prepare the samples once, and keep them as tensors."
        if not (workers and spec.is_stream) and not isinstance(spec.dataset, OwnLoop):  # a stream gets one worker
            advice += f" Or try {'more ' * bool(workers)}workers: DataLoader(num_workers=...), or runtime.workers."
        logger.info("Waiting for data took %.1f s, which is %.0f%% of the time. %s", self._waited, 100 * share, advice)

    def _fetch(self) -> GlobalBatch:
        """The first batch is not timed. It waits for what is done once: shuffling, starting workers, seeking."""
        asked = perf_counter()
        batch = next(self._batches)
        if self._first_arrived is None:
            self._first_arrived = perf_counter()
        else:
            self._waited += perf_counter() - asked
        return batch
