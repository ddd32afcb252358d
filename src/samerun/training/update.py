"""One update: from a global batch to new weights."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch.optim import Optimizer

from samerun.base import nested, seeds
from samerun.base.errors import NonFiniteError, listing
from samerun.base.log_buffer import LogBuffer, LoggedSums
from samerun.data.batches import GlobalBatch, MicroBatch
from samerun.engine.metric_collection import StepOutput
from samerun.parallel.checks import explain
from samerun.parallel.compiling import compiled
from samerun.training import gradients, losses, memory, optimizing
from samerun.training.executor import Executor
from samerun.training.losses import Counts
from samerun.training.modes import Buffers
from samerun.training.steps import Step

Verdict = Literal["applied", "overflow", "no targets", "no gradient", "non-finite", "to blame for a spike"]
_Term = tuple[int, str, float]  # a micro-batch's position, a term's name, and its weighted value


@dataclass
class Update:
    verdict: Verdict
    losses: dict[str, float]
    terms: dict[str, float]
    counts: Counts  # what each term is a mean over
    grad_norm: float | None
    seen: list[StepOutput]  # the output of each of this rank's micro-batches, if they were asked for
    suspects: list[Any]  # if it is not finite: the samples that may be the cause

    def error(self, step: int, way_on: str) -> NonFiniteError:
        bad = {name: value for name, value in self.losses.items() if not math.isfinite(value)}
        what = f"{list(bad)[-1]} is {list(bad.values())[-1]}" if bad else f"gradient norm is {self.grad_norm}"
        return NonFiniteError(
            f"The {what} at step {step}, on the training samples {listing(self.suspects, most=64)}. "
            f"The update was not applied. {way_on}",
            step,
            self.suspects,
        )


class _Report(NamedTuple):
    """What a rank tells the others after its backward passes."""

    terms: list[_Term]
    norm: float
    unreached: set[int]
    buffer_shapes: int
    notes: LoggedSums


@dataclass
class _Kept:
    """What the forward passes leave behind."""

    terms: list[torch.Tensor] = field(default_factory=list)
    shares: list[tuple[int, str, float]] = field(default_factory=list)
    seen: list[StepOutput] = field(default_factory=list)


class Updater:
    def __init__(
        self,
        executor: Executor,
        optimizer: Optimizer,
        step: Step,
        max_grad_norm: float | None,
        scale: gradients.LossScale,
    ) -> None:
        self.counter = losses.Counter(step)
        self._executor = executor
        self._optimizer = optimizer
        is_compiled_by_block = bool(executor.runner.forwards)
        self._step_fn = compiled(step.train) if executor.runtime.compile and not is_compiled_by_block else step.train
        self._is_sum = step.is_sum
        self._max_grad_norm = max_grad_norm
        self._model_parameters: list[torch.Tensor] = list(executor.model.parameters())
        self._buffers = Buffers(executor.modules)
        self._scale = scale

    def update(
        self,
        batch: GlobalBatch,
        counts: list[Counts],
        totals: Counts,
        key: seeds.Key,
        notes: LogBuffer,
        keep_outputs: bool,
        meanwhile: Callable[[], None],
    ) -> Update:
        """Unless the verdict is "applied", weights, buffers and optimizer are as they were.

        `meanwhile` is called when the device has all of its work, just before the host waits for it.
        """
        layout, runner, timers = self._executor.layout, self._executor.runner, notes.timers
        parameters, kept = self._begin(), _Kept()

        def loss_of(micro: MicroBatch, count: Counts) -> torch.Tensor | None:
            """Each term is weighted by its share of the global count."""
            notes.weight, loss = micro.size, None
            output = self._executor.run(self._step_fn, micro)
            for name, (term, counted) in losses.counted_terms(output, count, totals).items():
                share = 1.0 if self._is_sum else count[counted] / totals[counted]
                weighted = term if share == 1 else term * share
                loss = weighted if loss is None else loss + weighted
                kept.terms.append(term.detach())
                kept.shares.append((micro.position, name, share))
            if keep_outputs:
                kept.seen.append(
                    StepOutput(nested.detach(output), micro.data, micro.size, micro.position, layout.device)
                )
            return None if loss is None else self._scale.scaled(loss)

        # Forward and backward. A rank that was dealt fewer micro-batches takes its last turn with no loss.
        dealt, turns = zip(batch.micro_batches, counts, strict=True), -(-batch.parts // layout.size)
        try:
            for turn in range(1, turns + 1):
                with timers.on_device("forward"):
                    loss = runner.forward(lambda: (own := next(dealt, None)) and loss_of(*own), is_last=turn == turns)
                with timers.on_device("backward"):
                    runner.backward(loss)
                gradients.keep_apart(parameters)
        except BaseException as error:
            self._undo()
            memory.mark_if_repeatable(error)
            explain(error)
            raise
        finally:
            notes.weight = 1
        unreached = runner.end_update(parameters)
        self._scale.unscale(parameters)

        # The one wait for the device, and then for the other ranks: the losses and the gradient norm together.
        own_norm = gradients.own_norm(parameters, layout.peers.rank, as_torch_rounds=bool(self._max_grad_norm))
        meanwhile()
        *values, norm = notes.fetch([*kept.terms, own_norm])
        own_terms = [(at, name, share * value) for (at, name, share), value in zip(kept.shares, values, strict=True)]
        terms, norm = self._with_other_ranks(own_terms, norm, unreached, parameters, notes)
        by_term: dict[str, float] = {}
        counted: Counts = {}
        for _, name, value in terms:
            by_term[name], counted[name] = by_term.get(name, 0.0) + value, totals.get(name, totals[losses.UNNAMED])
        means = losses.summarise(by_term)
        grad_norm = norm if norm or any(parameter.grad is not None for parameter in parameters) else None

        verdict = self._judge(means.get("loss"), grad_norm)
        if verdict == "applied":
            with timers.on_device("optimizer"):
                if self._max_grad_norm:
                    gradients.clip(parameters, self._max_grad_norm, grad_norm or 0.0)
                runner.step(self._optimizer, lambda: optimizing.step(self._optimizer, key))
        else:
            self._buffers.restore()
        if verdict in ("applied", "overflow"):
            self._scale.adapt(overflowed=verdict == "overflow")
        suspects = self._suspects(batch, terms) if verdict == "non-finite" else []
        return Update(verdict, means, by_term, counted, grad_norm, kept.seen, suspects)

    def fits_in_memory(self, micro: MicroBatch) -> bool:
        """Try it on every rank, twice as in accumulating, beside room for an optimizer's state. Nothing is kept."""
        runner, parameters = self._executor.runner, self._begin()
        trial = memory.Trial()

        def loss() -> torch.Tensor | None:
            with trial:  # within the forward pass, which the other ranks still need this one to finish
                return torch.stack(list(losses.terms_of(self._executor.run(self._step_fn, micro)).values())).sum()
            return None

        with trial, trial.room_for([] if self._optimizer.state else parameters):
            for _ in range(2):
                runner.backward(runner.forward(loss, is_last=False))
        self._undo()
        return all(self._executor.layout.peers.gather("the trial of a micro-batch size", trial.has_fitted))

    def _with_other_ranks(
        self, terms: list[_Term], norm: float, unreached: set[int], parameters: list[torch.Tensor], notes: LogBuffer
    ) -> tuple[list[_Term], float]:
        """The terms of all micro-batches in order, and the norm of the whole gradient."""
        layout, runner = self._executor.layout, self._executor.runner
        if layout.peers.size == 1:
            return sorted(terms), norm
        own = _Report(terms, norm, unreached, runner.buffer_shapes(), notes.hand_over())
        reports = layout.peers.gather("the end of an update", own)
        runner.share_buffers([report.buffer_shapes for report in reports])
        for position in set.intersection(*(report.unreached for report in reports)):
            parameters[position].grad = None
        terms = []
        for report in layout.data_parallel(reports):
            terms += report.terms
            notes.take_over(report.notes)
        return sorted(terms), math.hypot(*(report.norm for report in reports))

    def _begin(self) -> list[torch.Tensor]:
        parameters = self._parameters()
        self._forget_gradients(parameters)
        self._buffers.remember()
        self._executor.runner.begin_update(parameters)
        return parameters

    def _undo(self) -> None:
        self._executor.runner.reset()
        self._buffers.restore()
        self._forget_gradients(self._parameters())

    def _forget_gradients(self, optimized: list[torch.Tensor]) -> None:
        for parameter in self._model_parameters + optimized:
            parameter.grad = None

    def _judge(self, loss: float | None, grad_norm: float | None) -> Verdict:
        if loss is None:
            return "no targets"
        if math.isfinite(loss) and grad_norm is None:
            return "no gradient"
        if math.isfinite(loss) and math.isfinite(grad_norm or 0):
            return "applied"
        may_be_overflow = self._scale.can_fall and not math.isnan(loss) and grad_norm is not None
        return "overflow" if may_be_overflow else "non-finite"

    def _suspects(self, batch: GlobalBatch, terms: Sequence[_Term]) -> list[Any]:
        """The samples of the micro-batches whose loss is not finite or, if it is the gradient, of all."""
        spoiled = {position for position, _, value in terms if not math.isfinite(value)}
        own = {each.position: each.samples for each in batch.micro_batches if each.position in spoiled or not spoiled}
        found = {at: samples for share in self._executor.layout.gather("a NaN", own) for at, samples in share.items()}
        return list(dict.fromkeys(sample for at in sorted(found) for sample in found[at]))

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]
