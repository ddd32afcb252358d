"""Evaluating and predicting: every sample once, in order, and no trace on training."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from typing import Any

import torch

from samerun.base import nested, seeds
from samerun.base.errors import DataError
from samerun.data.batches import MicroBatch, Position
from samerun.data.feed import Feed
from samerun.data.source import Source, for_evaluation
from samerun.metrics.metric import Metric
from samerun.training import losses, modes
from samerun.training.executor import Executor
from samerun.training.steps import Step


class Evaluator:
    def __init__(self, executor: Executor, step: Step, metrics: Mapping[str, Metric], seed: int) -> None:
        self._executor = executor
        self._step = step
        self._counter = losses.Counter(step)
        self._metrics = metrics
        self._seed = seed

    def source(self, data: Any, batch_size: int | None) -> Source:
        runtime = self._executor.runtime
        with seeds.preserved(self._executor.layout.device):
            seeds.reseed((self._seed, "evaluation order"))
            return for_evaluation(data, runtime.eval_batch_size, runtime.micro_batch_size, batch_size)

    def evaluate(self, source: Source) -> dict[str, Any]:
        for metric in self._metrics.values():
            metric.reset()
        sums: dict[str, torch.Tensor] = {}
        totals: losses.Counts = {}
        saw_loss = False
        with self._micro_batches(source) as micro_batches:
            for micro, is_split in micro_batches:
                output = self._executor.run(self._step.evaluate, micro)
                if losses.has_loss(output):
                    saw_loss, counts = True, self._counter.count(micro, is_split)
                    for name, (term, counted) in losses.counted_terms(output, counts, counts | totals).items():
                        term = term if term.is_mps else term.double()
                        sums[name] = sums.get(name, 0) + (term if self._step.is_sum else term * counts[counted])
                    totals = losses.add_up([totals, counts])
                for metric in self._metrics.values():
                    metric.observe(output)
            if saw_loss and not sums:
                raise DataError(
                    "The evaluation data has no targets: the count of every batch is 0. "
                    "Check that its labels are not all ignored, and what count_fn returns."
                )
            means = dict(zip(sums, losses.to_floats(list(sums.values())), strict=True))
            if not self._step.is_sum:
                means = {name: total / totals.get(name, totals[losses.UNNAMED]) for name, total in means.items()}
            results: dict[str, Any] = losses.summarise(means)
            for name, metric in self._metrics.items():
                results.update(metric.report(name))
        return results

    def predict(self, source: Source, step_fn: Callable[[Any, Any], Any] | None) -> Any:
        outputs, sizes = [], []
        with self._micro_batches(source) as micro_batches:
            for micro, _ in micro_batches:
                output = self._executor.run(step_fn or self._step.predict, micro)
                outputs.append(nested.map_leaves(_kept, output))
                sizes.append(micro.size)
        return nested.concatenate(outputs, sizes)

    @contextmanager
    def _micro_batches(self, source: Source) -> Iterator[Iterator[tuple[MicroBatch, bool]]]:
        """Each micro-batch, and whether there are others."""
        layout, runtime = self._executor.layout, self._executor.runtime
        width = (runtime.eval_batch_size or runtime.micro_batch_size) if source.items_are_batches else None
        feed = Feed(source, layout, self._seed, training=False, micro_batch_size=width)
        with (
            layout.activated(runtime.deterministic),
            seeds.preserved(layout.device),
            modes.evaluating(self._executor.model),
            closing(feed.batches(Position())) as batches,
        ):
            yield (
                (micro, batch.is_split or number > 0 or not batch.after.ends_sweep)
                for number, batch in enumerate(batches)
                for micro in batch.micro_batches
            )


def _kept(leaf: Any) -> Any:
    """On the CPU, and a copy: a view would keep its whole base alive, or change with the next batch."""
    return leaf.detach().to("cpu", copy=True) if isinstance(leaf, torch.Tensor) else leaf
