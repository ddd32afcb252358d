"""A feed and an updater together: the next batch, and its update in micro-batches that fit."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Self

from samerun.base.notes import Notes
from samerun.data.batches import GlobalBatch, Position
from samerun.data.feed import Feed
from samerun.data.source import Source
from samerun.training import memory
from samerun.training.executor import Executor
from samerun.training.update import Update, Updater


class Stepper:
    def __init__(self, executor: Executor, updater: Updater, source: Source, seed: int, fitted: dict[str, int]) -> None:
        self._is_auto = executor.runtime.micro_batch_size == "auto"
        size = fitted.get("training") if self._is_auto else executor.runtime.fixed_micro_batch_size
        self._feed = Feed(source, executor.layout, seed, True, size, keeps_orders=self._is_auto)
        self._updater = updater
        self._seed = seed
        self._fitted = fitted

    @contextmanager
    def reading_from(self, position: Position, first_step: int) -> Iterator[Self]:
        with closing(self._feed.batches(position, first_step)) as self._batches:
            yield self

    def next_batch(self) -> GlobalBatch:
        self._batch = self._feed.recut(next(self._batches))  # workers may have read ahead with an older size
        return self._batch

    def update(self, step: int, notes: Notes, *, keep_outputs: bool) -> Update:
        """With the batch that `next_batch` gave."""

        def attempt() -> Update:
            return self._updater.update(self._batch, (self._seed, "update", step), notes, keep_outputs=keep_outputs)

        def shrink(size: int) -> None:
            self._feed.micro_batch_size = self._fitted["training"] = size
            self._batch = self._feed.recut(self._batch)
            notes.take()  # what the failed attempt logged

        if not self._is_auto:
            return attempt()
        return memory.until_it_fits(attempt, lambda: self._batch.micro_batches[0].size, shrink, "training")
