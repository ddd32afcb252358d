"""A feed and an updater together: the next batch, and its update in micro-batches that fit."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple, Self

from samerun.base.log_buffer import LogBuffer, Timers, current_timers
from samerun.data.batches import GlobalBatch, Position
from samerun.data.loader import BatchLoader
from samerun.data.spec import DataSpec
from samerun.training import losses, memory
from samerun.training.executor import Executor
from samerun.training.update import Update, Updater

logger = logging.getLogger(__name__)


class Wish(NamedTuple):
    """What one rank may want, and all must then do."""

    saves: bool = False
    pauses: bool = False
    terminates: bool = False

    @classmethod
    def of_any(cls, wishes: Sequence["Wish"]) -> "Wish":
        return wishes[0] if len(set(wishes)) == 1 else cls(*map(any, zip(*wishes, strict=True)))

    @property
    def stops(self) -> bool:
        return self.pauses or self.terminates


class Stepper:
    batch: GlobalBatch

    def __init__(
        self, executor: Executor, updater: Updater, source: DataSpec, seed: int, fitted: dict[str, int]
    ) -> None:
        self._is_auto = executor.runtime.micro_batch_size == "auto"
        size = fitted.get("training") if self._is_auto else executor.runtime.fixed_micro_batch_size
        self._feed = BatchLoader(source, executor.layout, seed, True, size, keeps_orders=self._is_auto)
        self._layout = executor.layout
        self._updater = updater
        self._seed = seed
        self._fitted = fitted
        self._may_read_ahead = source.may_read_ahead
        self._ahead: GlobalBatch | Exception | None = None

    @contextmanager
    def reading_from(self, position: Position, first_step: int) -> Iterator[Self]:
        with closing(self._feed.batches(position, first_step)) as self._batches:
            yield self

    def read_batch(self, wish: Wish) -> Wish:
        """Read and count the next batch. Every rank's wish travels with its counts, and all are returned."""

        def read() -> tuple[Wish, list[losses.Counts]]:
            if wish.stops:
                return wish, []
            with current_timers().on_host("data"):
                self._take(self._next_batch())
            return wish, self._counts

        reports = self._layout.peers.gather_results("the start of an update", read)
        self._totals = losses.add_up([each for _, counts in self._layout.data_parallel(reports) for each in counts])
        return Wish.of_any([wish for wish, _ in reports])

    def update(self, step: int, notes: LogBuffer, *, keep_outputs: bool) -> Update:
        """With the batch that was read last."""

        def attempt() -> Update:
            key = (self._seed, "update", step)
            return self._updater.update(
                self.batch, self._counts, self._totals, key, notes, keep_outputs, self._read_ahead
            )

        def shrink(size: int) -> None:
            self._cut_to(size)
            notes.take()  # what the failed attempt logged

        if self._is_auto and self._layout.peers.size == 1:
            return memory.until_it_fits(attempt, lambda: self.batch.micro_batches[0].size, shrink, "training")
        if self._is_auto and "training" not in self._fitted:
            self._probe()
        return attempt()

    def _read_ahead(self) -> None:
        """While the device is busy with this batch. An error waits until the next one is asked for."""
        if self._may_read_ahead and self._ahead is None:
            try:
                with current_timers().on_host("data"):
                    self._ahead = next(self._batches)
            except Exception as error:
                self._ahead = error

    def _next_batch(self) -> GlobalBatch:
        ahead, self._ahead = self._ahead, None
        if isinstance(ahead, Exception):
            raise ahead
        return ahead or next(self._batches)

    def _probe(self) -> None:
        """An update cannot be repeated on one rank while the others wait in it. So the size is settled first."""
        with LogBuffer(Timers()).listening():
            while not self._updater.fits_in_memory(micro := self._feed.first_part(self.batch)):
                self._feed.micro_batch_size = memory.halved(micro.size, "training")
        logger.info("Micro-batches of %d fit on every rank.", micro.size)
        self._cut_to(micro.size)

    def _cut_to(self, size: int) -> None:
        self._feed.micro_batch_size = self._fitted["training"] = size
        self._take(self.batch)

    def _take(self, batch: GlobalBatch) -> None:
        batch = self.batch = self._feed.split_again(batch)  # workers may have read ahead with an older size
        self._counts = [self._updater.counter.count(micro, batch.parts > 1) for micro in batch.micro_batches]
