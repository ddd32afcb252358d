"""Evaluating and predicting: every sample once, in order, and no trace on training."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
from torch import nn

from samerun.base import nested, seeds
from samerun.base.errors import ConfigError, DataError
from samerun.base.log_buffer import LogBuffer, LoggedSums, current_timers
from samerun.base.scalars import to_floats
from samerun.data import rows
from samerun.data.batches import GlobalBatch, MicroBatch, Position
from samerun.data.loader import BatchLoader
from samerun.data.spec import DataSpec, for_evaluation, is_plain_iterator
from samerun.engine.metric_collection import MetricCollection, StepOutput, is_measured_in_turns
from samerun.parallel.peers import on_every_rank
from samerun.parallel.runner import NeedsAllWeights
from samerun.training import batch_loss, losses, memory, modes
from samerun.training.batch_loss import BatchLoss
from samerun.training.executor import Executor
from samerun.training.steps import Step, StepFn

T = TypeVar("T")
Batches = Iterator[GlobalBatch]


class _Loss(NamedTuple):
    """Of one micro-batch."""

    position: int
    terms: dict[str, Any]
    counts: losses.Counts


class _Measured(NamedTuple):
    """By one rank."""

    losses: list[_Loss]
    logged: LoggedSums


class Evaluator:
    def __init__(
        self,
        executor: Executor,
        step: Step,
        metrics: MetricCollection,
        fitted_sizes: dict[str, int],
        weights: Callable[[], Mapping[nn.Parameter, torch.Tensor]],
    ) -> None:
        """`weights()` gives the values to evaluate in the place of the model's own, such as a moving average."""
        self._executor, self._step, self._metrics = executor, step, metrics
        self._fitted_sizes, self._weights = fitted_sizes, weights
        self._counter = losses.Counter()

    def spec(self, data: Any, batch_size: int | None, *, for_loss: bool = True) -> DataSpec:
        runtime = self._executor.runtime
        if for_loss and not self._step.can_evaluate:
            raise ConfigError(
                "There is nothing to evaluate with: the model has no forward, and update_fn only trains. Give the "
                "Trainer a step_fn that returns the loss or what the metrics need, or {} if only handlers evaluate."
            )
        with seeds.preserved():
            seeds.reseed((self._executor.seed, "evaluation order"))
            if for_loss and isinstance(self._step.evaluate, BatchLoss):  # whose value depends on the batch size
                return for_evaluation(data, batch_size, None, None)
            return for_evaluation(data, runtime.eval_batch_size, runtime.fixed_micro_batch_size, batch_size)

    def evaluate(self, spec: DataSpec) -> dict[str, Any]:
        layout, log = self._executor.layout, LogBuffer(current_timers())
        with self._executor.watched():
            keeps_whole = isinstance(self._step.evaluate, BatchLoss)
            shares = layout.gather("the end of evaluate", self._over(spec, self._measure, keeps_whole))
            self._metrics.synchronize(layout)
        means, totals = self._sum_in_order(shares)
        if totals and not means:
            error = DataError(
                "The evaluation data has no targets: the count of every batch is 0. "
                "Check that its labels are not all ignored, and what count_fn returns."
            )
            raise on_every_rank(error)
        if not self._step.is_sum:
            means = {name: total / totals.get(name, totals[losses.UNNAMED]) for name, total in means.items()}
        log.take_over(*(share.logged for share in shares))
        logged = {name.removeprefix("train/").removeprefix("valid/"): value for name, value in log.take().items()}
        results = losses.summarise(means) | self._metrics.report()
        return results | {name: value for name, value in logged.items() if name not in results}

    def predict(self, data: Any, batch_size: int | None, step_fn: StepFn | None, limit: int | None) -> Any:
        step_fn, executor = step_fn or self._step.predict, self._executor
        spec = self.spec(data, batch_size if isinstance(data, DataSpec) else limit or batch_size, for_loss=False)
        if limit is not None:  # or every rank would run a batch of its own, and start workers for it
            size = spec.batch_size and min(spec.batch_size, limit)
            spec = dataclasses.replace(spec, batch_size=size, loader_options={}, max_batches=-(-limit // (size or 1)))

        def outputs_of(batches: Batches, most: int | None) -> rows.Parts:
            own = []
            for micro in (micro for batch in batches for micro in batch.micro_batches):
                own.append((micro.position, micro.size, rows.kept(executor.run(step_fn, micro), to_cpu=True)))
                if limit is not None and sum(size for _, size, _ in own) >= limit:
                    break
            return own

        with executor.watched():
            shares = executor.layout.gather("the end of predict", self._over(spec, outputs_of, keeps_whole=False))
        parts = [part for share in shares for part in share]
        outputs, count = rows.join(parts), sum(size for _, size, _ in parts)
        return outputs if limit is None else nested.select(outputs, count, slice(limit))

    def _measure(self, batches: Batches, most: int | None) -> _Measured:
        layout, log = self._executor.layout, LogBuffer(current_timers())
        self._metrics.reset()
        takes_turns = any(is_measured_in_turns(source, layout) for source in self._metrics.sources())
        found: list[_Loss] = []
        waiting: list[StepOutput] = []  # until every rank has had a batch

        def observe_in_turns() -> None:
            self._metrics.observe(waiting, layout, self._executor.runner.catch_up)
            waiting.clear()

        for number, batch in enumerate(batches, 1):
            for micro in batch.micro_batches:
                output = self._output(micro, most, log)
                if losses.has_loss(output):
                    is_split = batch.parts > 1 or number > 1 or not batch.after.ends_pass
                    found.append(self._loss(output, micro, is_split))
                waiting.append(self._executor.for_metrics(output, micro))
                if not takes_turns:
                    self._metrics.observe([waiting.pop()])
            if takes_turns and number % layout.size == 0:
                observe_in_turns()
        if takes_turns:
            observe_in_turns()
        values = iter(to_floats([term for each in found for term in each.terms.values()]))
        on_host = [each._replace(terms={name: next(values) for name in each.terms}) for each in found]
        return _Measured(on_host, log.hand_over())

    def _loss(self, output: Any, micro: MicroBatch, is_split: bool) -> _Loss:
        """On a GPU the terms stay there, since reading one would wait for the device."""
        counts = self._counter.count(self._step.count_fn, micro, is_split)
        terms = {name: term.detach() for name, (term, _) in losses.counted_terms(output, counts, counts).items()}
        kept = {name: term.item() if term.is_cpu else term.clone() for name, term in terms.items()}
        return _Loss(micro.position, kept, counts)

    def _sum_in_order(self, shares: list[_Measured]) -> tuple[dict[str, float], losses.Counts]:
        """Each term's weighted sum over the data, and the total counts."""
        found = sorted((each for share in shares for each in share.losses), key=lambda each: each.position)
        totals, sums = losses.add_up(each.counts for each in found), dict[str, float]()
        for _, terms, counts in found:
            for name, value in terms.items():
                if count := counts.get(name if name in totals else losses.UNNAMED):
                    sums[name] = sums.get(name, 0.0) + (value if self._step.is_sum else value * count)
        return sums, totals

    def _output(self, micro: MicroBatch, most: int | None, log: LogBuffer) -> Any:
        log.weight, log.position = micro.size, micro.position
        with log:
            if isinstance(self._step.evaluate, BatchLoss):
                return self._batch_loss(self._step.evaluate, micro, most, log)
            return self._executor.run(self._step.evaluate, micro)

    def _batch_loss(self, step: BatchLoss, batch: MicroBatch, most: int | None, log: LogBuffer) -> Any:
        """One rank has the whole batch, and runs the model on at most `most` of its samples at once."""
        parts = []
        for number, part in enumerate(self._executor.layout.split(batch.size, most or batch.size)):
            size = log.weight = part.stop - part.start
            micro = dataclasses.replace(batch, data=nested.select(batch.data, batch.size, part), size=size)
            outputs = batch_loss.checked(self._executor.run(step.forward_fn, micro, 1 + number), size)
            parts.append((number, size, rows.kept(outputs, to_cpu=False)))
        log.weight = batch.size
        return self._executor.run(step.loss_fn, dataclasses.replace(batch, data=batch_loss.joined(parts)))

    def _over(self, spec: DataSpec, consume: Callable[[Batches, int | None], T], keeps_whole: bool) -> T:
        """With `keeps_whole`, `consume` gets whole batches, and splits them itself to the size that it is given."""
        runtime, size = self._executor.runtime, 1
        # One rank of many cannot start over by itself, so they all go by the size that fits in training.
        is_alone = self._executor.layout.peers.size == 1
        phase = "evaluation" if is_alone or runtime.eval_batch_size else "training"
        may_shrink = runtime.micro_batch_size == "auto" and not runtime.eval_batch_size and is_alone

        def noting_sizes(batches: Batches, most: int | None) -> Batches:
            nonlocal size
            for batch in batches:
                size = min(batch.largest_part, most or batch.largest_part)
                yield batch

        def attempt() -> T:
            most = self._fitted_sizes.get(phase)
            if keeps_whole or spec.items_are_batches:
                most = most or runtime.eval_batch_size or runtime.fixed_micro_batch_size
            with self._batches(spec, None if keeps_whole else most) as batches:
                return self._executor.runner.without_gradients(lambda: consume(noting_sizes(batches, most), most))

        while True:
            try:
                return attempt()
            except NeedsAllWeights:
                if is_plain_iterator(spec.dataset):
                    raise ConfigError(
                        "This evaluation has to start over, which an iterator cannot. Pass a list."
                    ) from None
                continue
            except Exception as error:
                if (
                    not may_shrink
                    or is_plain_iterator(spec.dataset)
                    or not memory.can_shrink(error, size, "evaluation")
                ):
                    raise
            # Outside the `except`, whose traceback keeps the failed attempt's tensors alive.
            self._fitted_sizes["evaluation"] = memory.halved(size, "evaluation")

    @contextmanager
    def _batches(self, spec: DataSpec, most: int | None) -> Iterator[Batches]:
        executor = self._executor
        if most is not None and not spec.items_are_batches:
            spec = dataclasses.replace(spec, batch_size=min(most, spec.batch_size or most))
        loader = BatchLoader(spec, executor.layout, executor.seed, training=False, micro_batch_size=most)
        with (
            executor.activated(),
            seeds.preserved(),
            modes.evaluating(executor.modules) as buffers,
            modes.with_weights(self._weights()),
            closing(loader.batches(Position())) as batches,
        ):
            try:
                yield _each_from_the_same(buffers, batches) if executor.runtime.bitwise else batches
            except Exception as error:
                memory.mark_if_repeatable(error)
                raise


def _each_from_the_same(buffers: modes.Buffers, batches: Batches) -> Batches:
    """Some layers, such as FakeQuantize, change their buffers in eval mode too, and each rank has other batches."""
    for batch in batches:
        yield batch
        buffers.restore()
