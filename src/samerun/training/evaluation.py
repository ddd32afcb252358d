"""Evaluating and predicting: every sample once, in order, and no trace on training."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch

from samerun.base import nested, seeds
from samerun.base.errors import DataError
from samerun.base.log_buffer import LogBuffer, LoggedSums, current_timers
from samerun.base.scalars import to_floats, widest
from samerun.data.batches import MicroBatch, Position
from samerun.data.loader import BatchLoader
from samerun.data.spec import DataSpec, for_evaluation, is_plain_iterator
from samerun.engine.engine import Engine
from samerun.engine.metric_collection import MetricCollection, StepOutput
from samerun.parallel.peers import on_every_rank
from samerun.training import losses, memory, modes
from samerun.training.executor import Executor
from samerun.training.handler import evaluation_weights
from samerun.training.state import Standing
from samerun.training.steps import Step

T = TypeVar("T")
MicroBatches = Iterator[tuple[MicroBatch, bool]]  # each with whether there are others


class _Measured(NamedTuple):
    """By one rank."""

    sums: dict[str, float]
    totals: losses.Counts
    notes: LoggedSums


class Evaluator:
    def __init__(
        self, engine: Engine, executor: Executor, step: Step, metrics: MetricCollection, seed: int, standing: Standing
    ) -> None:
        self._engine = engine
        self._executor = executor
        self._step = step
        self._counter = losses.Counter(step)
        self._metrics = metrics
        self._seed = seed
        self._standing = standing

    def source(self, data: Any, batch_size: int | None) -> DataSpec:
        runtime = self._executor.runtime
        with seeds.preserved():
            seeds.reseed((self._seed, "evaluation order"))
            return for_evaluation(data, runtime.eval_batch_size, runtime.fixed_micro_batch_size, batch_size)

    def evaluate(self, source: DataSpec) -> dict[str, Any]:
        layout, notes = self._executor.layout, LogBuffer(current_timers())
        with self._executor.watched():
            shares = layout.gather("the end of evaluate", self._over(source, self._measure))
            self._metrics.synchronize(layout)
        means, totals = losses.add_up(each.sums for each in shares), losses.add_up(each.totals for each in shares)
        if totals and not means:
            error = DataError(
                "The evaluation data has no targets: the count of every batch is 0. "
                "Check that its labels are not all ignored, and what count_fn returns."
            )
            raise on_every_rank(error)
        if not self._step.is_sum:
            means = {name: total / totals.get(name, totals[losses.UNNAMED]) for name, total in means.items()}
        for share in shares:
            notes.take_over(share.notes)
        logged = {name.removeprefix("train/").removeprefix("valid/"): value for name, value in notes.take().items()}
        results = losses.summarise(means) | self._metrics.report()
        return results | {name: value for name, value in logged.items() if name not in results}

    def predict(self, source: DataSpec, step_fn: Callable[[Any, Any], Any] | None, first: int | None = None) -> Any:
        """The outputs for all samples, or for as many batches as it takes to have the `first`."""
        step_fn, layout = step_fn or self._step.predict, self._executor.layout

        def outputs_of(micro_batches: MicroBatches) -> Any:
            own = []
            for micro, _ in micro_batches:
                own.append((micro.position, micro.size, nested.map_leaves(_kept, self._executor.run(step_fn, micro))))
                if first is not None and sum(size for _, size, _ in own) >= first:
                    break
            return own

        with self._executor.watched():
            shares = layout.gather("the end of predict", self._over(source, outputs_of))
        _, sizes, outputs = zip(*sorted(itertools.chain(*shares), key=lambda each: each[0]), strict=True)
        return nested.concatenate(outputs, sizes)

    def _measure(self, micro_batches: MicroBatches) -> _Measured:
        layout, notes = self._executor.layout, LogBuffer(current_timers())
        self._metrics.reset()
        sums: dict[str, torch.Tensor] = {}
        totals: losses.Counts = {}
        for micro, is_split in micro_batches:
            notes.weight = micro.size
            with notes.listening():
                output = self._executor.run(self._step.evaluate, micro)
            if losses.has_loss(output):
                counts = self._counter.count(micro, is_split)
                for name, (term, counted) in losses.counted_terms(output, counts, counts | totals).items():
                    term = term.to(widest(term.device))
                    sums[name] = sums.get(name, 0) + (term if self._step.is_sum else term * counts[counted])
                totals = losses.add_up([totals, counts])
            self._metrics.observe([StepOutput(output, micro.data, micro.size, micro.position, layout.device)])
        return _Measured(dict(zip(sums, to_floats(list(sums.values())), strict=True)), totals, notes.hand_over())

    def _over(self, source: DataSpec, consume: Callable[[MicroBatches], T]) -> T:
        runtime, fitted, sizes = self._executor.runtime, self._standing.fitted_sizes, [1]

        def noting_sizes(micro_batches: MicroBatches) -> MicroBatches:
            for micro, is_split in micro_batches:
                sizes[0] = micro.size
                yield micro, is_split

        def attempt() -> T:
            with self._micro_batches(source, fitted.get(phase)) as micro_batches:
                return self._executor.runner.without_gradients(lambda: consume(noting_sizes(micro_batches)))

        # One rank of many cannot start over by itself, so they all go by the size that fits in training.
        is_alone = self._executor.layout.peers.size == 1
        phase = "evaluation" if is_alone or runtime.eval_batch_size else "training"
        may_retry = runtime.micro_batch_size == "auto" and not runtime.eval_batch_size and is_alone
        if not may_retry or is_plain_iterator(source.dataset):
            return attempt()
        return memory.until_it_fits(
            attempt, lambda: sizes[0], lambda size: fitted.update(evaluation=size), "evaluation"
        )

    @contextmanager
    def _micro_batches(self, source: DataSpec, most: int | None) -> Iterator[MicroBatches]:
        layout, runtime = self._executor.layout, self._executor.runtime
        if source.items_are_batches:
            most = most or runtime.eval_batch_size or runtime.fixed_micro_batch_size
        elif most is not None:
            source = dataclasses.replace(source, batch_size=min(most, source.batch_size or most))
        feed = BatchLoader(source, layout, self._seed, training=False, micro_batch_size=most)
        with (
            self._executor.activated(),
            seeds.preserved(),
            modes.evaluating(self._executor.modules),
            modes.with_weights(evaluation_weights(self._engine)),
            closing(feed.batches(Position())) as batches,
        ):
            try:
                yield (
                    (micro, batch.parts > 1 or number > 0 or not batch.after.ends_pass)
                    for number, batch in enumerate(batches)
                    for micro in batch.micro_batches
                )
            except Exception as error:
                memory.mark_if_repeatable(error)
                raise


def _kept(leaf: Any) -> Any:
    """On the CPU, and a copy: a view would keep its whole base alive, or change with the next batch."""
    return leaf.detach().to("cpu", copy=True) if isinstance(leaf, torch.Tensor) else leaf
