"""The maths of one iteration: from a global batch to new weights, the same on any layout."""

import dataclasses
import functools
import logging
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

import torch

from samerun.base import nested, seeds, torch_compat
from samerun.base.errors import NonFiniteError, listing
from samerun.base.log_buffer import LogBuffer, LoggedSums, Timers
from samerun.data import rows
from samerun.data.batches import GlobalBatch, MicroBatch
from samerun.data.loader import BatchIterator
from samerun.engine.metric_collection import StepOutput
from samerun.parallel.checks import explain
from samerun.parallel.runner import NeedsAllWeights
from samerun.training import batch_loss, gradients, losses, memory, modes
from samerun.training.batch_loss import BatchLoss
from samerun.training.executor import Executor
from samerun.training.losses import Counts, Losses
from samerun.training.optimizers import ClippingGroups, Optimizers
from samerun.training.side_effects import SideEffects
from samerun.training.split_checks import SplitChecks
from samerun.training.steps import CountFn, Step, StepFn

logger = logging.getLogger(__name__)

T = TypeVar("T")
Skip = Literal["overflow", "no targets", "no gradient", "non-finite", "to blame for a spike"]
_Term = tuple[int, str, float]  # a micro-batch's position, a term's name, and its weight or its weighted value


@dataclass(slots=True)
class Outcome:
    """What one iteration did, as far as it came."""

    stepped: list[str] = field(default_factory=list)  # the optimizers, once for each of their steps
    is_half_done: bool = False  # something may have changed that an exception would not undo
    skips: list[tuple[Skip, str]] = field(default_factory=list)  # why a step was left out, and of which optimizers
    terms: dict[str, float] = field(default_factory=dict)  # each loss term's mean over the steps that had it
    counts: Counts = field(default_factory=dict)  # what each term is a mean over
    grad_norms: dict[str, float | None] = field(default_factory=dict)  # by clipping group
    outputs: list[StepOutput] | None = None  # of the first backward on this rank, for the training metrics
    error: NonFiniteError | None = None  # which ends the run

    def summary(self) -> tuple[dict[str, float], dict[str, Any]]:
        """The losses, and those with the gradient norms under the names that they are logged by."""
        found, norms = dict(losses.summarise(self.terms)), self.grad_norms
        logged: dict[str, Any] = {"train/loss": None}
        for name, value in found.items():
            logged["train/" + name] = value
        logged["train/grad_norm"] = norms.get("")
        if len(norms) > ("" in norms):
            logged["train/grad_norm"] = math.hypot(*(norm or 0.0 for norm in norms.values()))
            logged |= {f"train/grad_norm/{name}": norms[name] for name in norms if name}
        return found, logged


@dataclass(slots=True)
class _Forwards:
    """What this rank's forward passes have produced in one call of `backward`. The terms are still on the device."""

    log: LogBuffer
    totals: Counts
    terms: list[torch.Tensor] = field(default_factory=list)
    weights: list[_Term] = field(default_factory=list)
    outputs: list[StepOutput] = field(default_factory=list)


class _Report(NamedTuple):
    """What a rank tells the others after its backward passes."""

    terms: list[_Term]
    norms: list[float]
    unreached: set[int]
    buffer_shapes: list[int]
    logged: LoggedSums


class Hooks(NamedTuple):
    """Where handlers take part in an update. `Handler` documents each."""

    before_backward: Sequence[Callable[[], None]] = ()
    before_step: Sequence[Callable[[list[str]], None]] = ()
    skips_non_finite: Sequence[Callable[[list[str]], bool]] = ()


class Abort(BaseException):
    """Leaves `update_fn` at a step that is not finite. It is no `Exception`, so that the function cannot swallow it."""


class Update:
    """One global batch, and the calls that train on it. `update_fn` is called with one.

    Every rank must make the same calls in the same order. Whatever they return is the same on all ranks.

    - `iteration` is the number of this batch, from 1. Branch only on it, on `batch`, on what the calls return, and on
      random numbers drawn in `update_fn` itself. Each call has its own random stream.
    - `batch=` gives other samples, of any number, which are split and assigned like any batch. Put columns in a tuple
      or a dict, and stack samples into a tensor: a list could be either.
    - A loss without a name is logged under that of the optimizer that steps on it. Calls before one step add up, and
      several steps are averaged. `train/loss` is the sum of the terms.
    - Schedules and `Ema` move once per iteration. Training metrics see the outputs of the first `backward`.
    """

    iteration: int

    def __init__(
        self,
        executor: Executor,
        optimizers: Optimizers,
        step: Step,
        batches: BatchIterator,
        log_buffer: LogBuffer,
        fitted_sizes: dict[str, int],
        hooks: Hooks,
    ) -> None:
        self._executor, self._runner = executor, executor.runner
        self._layout, self._peers = executor.layout, executor.layout.peers
        self._optimizers, self._step, self._hooks, self.batches = optimizers, step, hooks, batches
        self._log_buffer, self._timers = log_buffer, log_buffer.timers
        self._spans = {name: self._timers.on_device(name) for name in ("forward", "backward", "optimizer")}
        self._fitted_sizes, self._is_size_auto = fitted_sizes, executor.runtime.micro_batch_size == "auto"
        self._is_sum = step.is_sum
        # The norms can be taken with the losses if no code of the user's runs between backward and step. On many
        # ranks they then include zeros for unused parameters, which changes their last bits.
        self._is_step_next = not (hooks.before_step or (self._layout.is_bitwise and self._peers.size > 1))
        self._may_write_gradients = self._peers.size > 1 or not (self._is_step_next and optimizers.only_read_gradients)
        self._counter = losses.Counter()
        self._model_parameters: list[torch.Tensor] = list(executor.model.parameters())
        # A step that is skipped restores the first, and a call that is repeated the second.
        self._buffers_before_step = self._buffers_before_call = modes.Buffers(executor.modules)
        self._power_iterations = modes.Buffers(executor.modules, only=torch_compat.is_power_iteration)
        self._side_effects = SideEffects(executor) if self._layout.is_bitwise else None
        self._split_checks = SplitChecks(executor.model, self._layout, batches.loader.spec.items_are_batches)
        self._counted: GlobalBatch | None = None
        self._pending_counts: Counts = {}
        self._has_compared_passes = False

    # For the trainer

    def count(self, batch: GlobalBatch) -> list[Counts]:
        """This rank's counts, which the trainer sums over the ranks and gives to `run`."""
        self._counted, self._counts = batch, self._counter.count_each(self._step.count_fn, batch)
        return self._counts

    def run(self, iteration: int, batch: GlobalBatch, totals: Counts, outcome: Outcome, *, keeps_outputs: bool) -> None:
        """Fills in `outcome`. Unless that `is_half_done`, an exception leaves the model and optimizers as they were."""
        self.iteration, self._batch, self._totals, self._keeps_outputs = iteration, batch, totals, keeps_outputs
        self._outcome = outcome
        self._calls = 0  # of backward, step and map. Each has its own random stream.
        self._whole_batch: Any = None
        self._parameters = self._optimizers.parameters()
        self._values_of_terms: dict[str, list[float]] = {}  # at each step so far
        self._pending: dict[str, float] = {}  # the loss terms since the last step
        self._suspects: set[int] = set()  # the micro-batches among them whose loss is not finite
        self._has_overflowed = False  # in one of their backward passes, under fp16
        self._buffers_before_step.remember()
        try:
            self._update()
        except Abort:
            pass
        except BaseException:
            self._buffers_before_step.restore()
            self._set_gradients({})
            raise

    def _update(self) -> None:
        """The default update. It leaves its gradients for handlers to look at, and the next one clears them."""
        self.backward(self._step.train, count_fn=self._step.count_fn)
        self.step()

    # For update_fn

    @property
    def batch(self) -> Any:
        """The whole global batch, collated, on the CPU."""
        if self._whole_batch is None:  # an earlier call may have changed its micro-batch in place
            self._whole_batch = nested.copied(self.batches.loader.whole(self._batch, is_untouched=not self._calls))
        return self._whole_batch

    def backward(self, step_fn: StepFn, *, count_fn: CountFn | None = None, batch: Any = None) -> Losses:
        """Add the gradient of `step_fn`'s loss over the whole batch. Returns `loss` and each `loss/NAME`.

        Gradients add up until a step, also across iterations and checkpoints. `model.zero_grad()` drops them.
        """
        for hook in self._hooks.before_backward:
            hook()
        if self._is_size_auto and self._peers.size > 1:
            self._find_size_that_fits(step_fn, batch)
        terms = self._with_retries(self._backward, batch, step_fn, count_fn)
        for name, value in terms.items():
            self._pending[name] = self._pending.get(name, 0.0) + value
        return losses.summarise(terms) or Losses(loss=0.0)

    def step(self, *names: str) -> None:
        """Check, clip and apply the named optimizers, or else all of them. Then clear every gradient."""
        outcome, chosen = self._outcome, names or self._optimizers
        for hook in self._hooks.before_step:
            with self._runner.on_shards():
                hook(list(chosen))
        groups = self._groups if self._is_step_next else self._optimizers.clipping_groups(names)
        if not self._are_gradients_sound(groups, names):
            return
        outcome.is_half_done = True
        with self._spans["optimizer"]:
            for label, (parameters, max_norm) in groups.items():
                if max_norm:
                    gradients.clip(parameters, max_norm, outcome.grad_norms[label] or 0.0)
            for name in chosen:
                key = _numbered((self._executor.seed, "update", self.iteration), len(outcome.stepped))
                outcome.stepped.append(name)
                self._optimizers.step(name, self._runner, key)
        self._optimizers.loss_scale.adapt(overflowed=False)

    def map(self, fn: StepFn, *, batch: Any = None) -> Any:
        """`fn(model, micro_batch)` without gradients, for the whole batch in sample order, on the CPU.

        Each output needs a row per sample, and is a list if the rows differ in shape. The model is in training mode.
        `fn` may call `model.eval()` or switch gradients on, and neither has an effect afterwards.
        """

        def forward(split: GlobalBatch) -> Any:
            log = LogBuffer(self._timers)

            def output_of(micro: MicroBatch) -> Any:
                log.weight, log.position = micro.size, micro.position
                return rows.checked(self._executor.run(fn, micro, self._calls), micro.size)

            with log, modes.preserved(self._executor.modules), self._watched(split, fn):
                outputs = self._forward_without_gradients(output_of, split, to_cpu=True)
            self._share_with_other_ranks(split, _Report([], [], set(), self._runner.buffer_shapes(), log.hand_over()))
            return rows.join(outputs)

        return self._with_retries(forward, batch)

    # The forward and backward passes

    def _backward(self, batch: GlobalBatch, step_fn: StepFn, count_fn: CountFn | None) -> dict[str, float]:
        """Leaves the gradient of the whole batch in each parameter, and returns the loss terms."""
        if batch is not self._counted:
            counts, totals = self._count_on_all_ranks(count_fn, batch)
        else:
            counts, totals = self._counts, self._totals
        forwards = _Forwards(LogBuffer(self._timers), totals)
        self._set_gradients({})
        self._runner.begin_backward(self._parameters)
        with forwards.log, self._watched(batch, step_fn):
            if isinstance(step_fn, BatchLoss):
                self._accumulate_batch_loss(step_fn, batch, forwards)
            else:
                step_fn = self._executor.for_training(step_fn)
                pairs = zip(batch.micro_batches, counts, strict=True)
                self._accumulate(batch, [functools.partial(self._loss, step_fn, *pair, forwards) for pair in pairs])
        unreached = self._runner.end_backward(self._parameters)
        self._optimizers.loss_scale.unscale(self._parameters)

        # The default update waits once for the device and once for the other ranks, for losses and norms together.
        self._groups = self._optimizers.clipping_groups(()) if self._is_step_next else {}
        own_norms = self._own_norms(self._groups)
        self.batches.read_ahead(self._timers)
        values = forwards.log.fetch([*forwards.terms, *own_norms])
        terms = [
            (at, name, weight * value) for (at, name, weight), value in zip(forwards.weights, values, strict=False)
        ]
        own = _Report(terms, values[len(terms) :], unreached, self._runner.buffer_shapes(), forwards.log.hand_over())
        terms, norms = self._share_with_other_ranks(batch, own)
        self._norms = dict(zip(self._groups, norms, strict=True))

        sums: dict[str, float] = {}
        for position, name, value in terms:
            sums[name] = sums.get(name, 0.0) + value
            self._pending_counts[name] = totals.get(name, totals[losses.UNNAMED])
            if not math.isfinite(value) and batch is self._batch and not isinstance(step_fn, BatchLoss):
                self._suspects.add(position)
        if self._outcome.outputs is None:
            self._outcome.outputs = forwards.outputs
        return sums

    def _loss(self, step_fn: StepFn, micro: MicroBatch, counts: Counts, forwards: _Forwards) -> torch.Tensor | None:
        """One forward pass. Each term is weighted by this micro-batch's share of the term's global count."""
        forwards.log.weight, forwards.log.position, loss = micro.size, micro.position, None
        output = self._executor.run(step_fn, micro, self._calls)
        for name, (term, counted) in losses.counted_terms(output, counts, forwards.totals).items():
            weight = 1.0 if self._is_sum else counts[counted] / forwards.totals[counted]
            weighted = term if weight == 1 else term * weight
            loss = weighted if loss is None else loss + weighted
            forwards.terms.append(term.detach())
            forwards.weights.append((micro.position, name, weight))
        if self._keeps_outputs and self._outcome.outputs is None:
            forwards.outputs.append(self._executor.for_metrics(nested.detach(output), micro))
        return None if loss is None else self._optimizers.loss_scale.scaled(loss)

    def _accumulate(self, batch: GlobalBatch, own: list[Callable[[], Any]], *, reduces: bool = True) -> None:
        """Ranks with fewer micro-batches run an empty step, so that all join the gradient reduction."""
        accumulation_steps = -(-batch.parts // self._layout.size)
        for number in range(accumulation_steps):
            work = own[number] if number < len(own) else lambda: None
            if len(own) > max(number, 1):
                self._rewind_power_iterations(number)
            with self._spans["forward"]:
                loss = self._runner.forward(work, is_last=reduces and number + 1 == accumulation_steps)
            with self._spans["backward"]:
                self._executor.backward(loss, batch.micro_batches[number] if number < len(own) else None)
            if accumulation_steps > 1 or self._may_write_gradients:
                gradients.keep_apart(self._parameters)

    def _accumulate_batch_loss(self, step: BatchLoss, batch: GlobalBatch, forwards: _Forwards) -> None:
        """Gradient caching: the loss gives the gradient of every sample's outputs, which a second pass carries on."""

        def loss_of(outputs: Any) -> torch.Tensor | None:
            key = (self._executor.seed, "batch loss", self.iteration)
            whole = MicroBatch(outputs, batch.size, (), key, self.iteration << 32)
            return self._loss(step.loss_fn, whole, forwards.totals, forwards)

        def outputs_of(micro: MicroBatch) -> Any:
            forwards.log.weight, forwards.log.position = micro.size, micro.position
            forward_fn = self._executor.for_training(step.forward_fn) if torch.is_grad_enabled() else step.forward_fn
            return batch_loss.checked(self._executor.run(forward_fn, micro, self._calls), micro.size)

        if batch.parts <= 1:  # nothing is split, so one pass will do
            self._accumulate(batch, [lambda each=each: loss_of(outputs_of(each)) for each in batch.micro_batches])  # type: ignore[misc]
            return

        def first_pass(micro: MicroBatch) -> Any:
            return outputs_of(dataclasses.replace(micro, data=nested.copied(micro.data)))

        # The first pass leaves no trace in the batch, the logs or the buffers, since the second repeats it.
        with LogBuffer(self._timers):
            parts = self._forward_without_gradients(first_pass, batch, to_cpu=self._peers.size > 1)
        self._buffers_before_call.restore()
        if self._side_effects is not None:
            self._side_effects.statistics.forget()
        cache = batch_loss.GradientCache(parts)
        # The loss runs on rank 0 alone, so that a parameter in it, such as a temperature, gets its gradient once.
        on_first_rank: list[Callable[[], Any]] = [lambda: loss_of(cache.outputs())] * (self._layout.rank == 0)
        self._accumulate(dataclasses.replace(batch, parts=1), on_first_rank, reduces=False)
        cache.gradients = self._peers.from_first("the gradient of a BatchLoss", cache.take_gradients)

        def second_pass(micro: MicroBatch) -> torch.Tensor | None:
            outputs = outputs_of(micro)
            if not self._has_compared_passes:
                cache.warn_if_different(micro.position, outputs)
            return cache.surrogate_loss(micro.position, outputs)

        self._accumulate(batch, [functools.partial(second_pass, micro) for micro in batch.micro_batches])
        self._has_compared_passes = True

    def _forward_without_gradients(
        self, run: Callable[[MicroBatch], Any], batch: GlobalBatch, to_cpu: bool
    ) -> rows.Parts:
        """The outputs of every rank's micro-batches."""

        def own_outputs() -> rows.Parts:
            parts = []
            for number, micro in enumerate(batch.micro_batches):
                self._rewind_power_iterations(number)
                parts.append((micro.position, micro.size, rows.kept(run(micro), to_cpu)))
            return parts

        with self._spans["forward"], torch.no_grad():
            own = self._runner.without_gradients(own_outputs)
        return [part for parts in self._layout.gather("the outputs of a forward pass", own) for part in parts]

    def _watched(self, batch: GlobalBatch, step_fn: StepFn) -> AbstractContextManager[None]:
        return nullcontext() if self._side_effects is None else self._side_effects.watched(batch, step_fn)

    def _rewind_power_iterations(self, number: int) -> None:
        """Spectral norm refines its estimate at each forward pass. Every micro-batch must start from the same one."""
        (self._power_iterations.restore if number else self._power_iterations.remember)()

    def _count_on_all_ranks(self, count_fn: CountFn | None, batch: GlobalBatch) -> tuple[list[Counts], Counts]:
        by_rank = self._peers.gather_results("the counts", lambda: self._counter.count_each(count_fn, batch))
        totals = losses.add_up(self._layout.in_order(self._layout.data_parallel(by_rank)))
        return by_rank[self._peers.rank], totals

    def _share_with_other_ranks(self, batch: GlobalBatch, own: _Report) -> tuple[list[_Term], list[float]]:
        """Returns the terms of all micro-batches in order, and the norms of the whole gradient."""
        if self._peers.size == 1:
            self._log_buffer.take_over(own.logged)
            return sorted(own.terms), own.norms
        reports = self._peers.gather("the end of an update", own)
        last = max(batch.parts - 1, 0) % self._layout.size  # whose buffers are those that one process would have
        self._runner.share_buffers([each.buffer_shapes for each in reports], last if self._layout.is_bitwise else 0)
        # The reduction gave these zeros, on which weight decay would act. One process would have no gradient.
        for position in set.intersection(*(report.unreached for report in reports)):
            self._parameters[position].grad = None
        terms = [term for report in self._layout.data_parallel(reports) for term in report.terms]
        self._log_buffer.take_over(*(report.logged for report in self._layout.data_parallel(reports)))
        return sorted(terms), [math.hypot(*each) for each in zip(*(report.norms for report in reports), strict=True)]

    # The optimizer's step

    def _own_norms(self, groups: ClippingGroups) -> list[torch.Tensor | float]:
        layout = self._layout
        return [gradients.own_norm(each, layout, as_torch_rounds=bool(max_norm)) for each, max_norm in groups.values()]

    def _global_norms(self, groups: ClippingGroups) -> dict[str, float]:
        by_rank = self._peers.gather("the gradient norm", self._log_buffer.fetch(self._own_norms(groups)))
        return {label: math.hypot(*each) for label, *each in zip(groups, *by_rank, strict=True)}

    def _are_gradients_sound(self, groups: ClippingGroups, optimizers: Sequence[str]) -> bool:
        """Record the losses and norms since the last step. If the step cannot be taken, skip it or end the run."""
        outcome, names = self._outcome, "+".join(optimizers)
        norms = self._norms if self._is_step_next else self._global_norms(groups)
        found = []
        for label, norm in norms.items():
            has_gradient = norm or any(parameter.grad is not None for parameter in groups[label][0])
            outcome.grad_norms[label] = norm if has_gradient else None
            found += [norm] if has_gradient else []
        terms = self._record_terms(names)
        loss, norm = sum(terms.values()), math.hypot(*found)
        if math.isfinite(loss) and math.isfinite(norm) and found:
            return True

        skip: Skip = "non-finite"
        if math.isfinite(loss) and not found:
            skip = "no gradient" if terms else "no targets"
        elif found and self._optimizers.loss_scale.can_fall and (self._has_overflowed or not math.isnan(loss)):
            skip = "overflow"
            self._optimizers.loss_scale.adapt(overflowed=True)
        self._buffers_before_step.restore()
        was_allowed = any(earlier == "non-finite" for earlier, _ in outcome.skips)
        outcome.skips.append((skip, names))
        answers = (skips(list(optimizers or self._optimizers)) for skips in self._hooks.skips_non_finite)
        if skip == "non-finite" and not (was_allowed or any(answers)):
            outcome.error = self._non_finite_error(terms, norm)
            raise Abort
        self._suspects.clear()
        return False

    def _record_terms(self, names: str) -> dict[str, float]:
        """A loss without a name of its own is logged under that of the optimizers that step on it."""
        terms, self._pending = self._pending, {}
        for name, value in terms.items():
            values = self._values_of_terms.setdefault(name or names, [])
            values.append(value)
            self._outcome.terms[name or names] = sum(values) / len(values)
            self._outcome.counts[name or names] = self._pending_counts[name]
        return terms

    def _non_finite_error(self, terms: dict[str, float], norm: float) -> NonFiniteError:
        """It names the samples of the micro-batches whose loss is not finite or, if none is, of the whole batch."""
        suspects = self._suspects
        own = {
            each.position: each.samples
            for each in self._batch.micro_batches
            if each.position in suspects or not suspects
        }
        found = {at: samples for share in self._layout.gather("a NaN", own) for at, samples in share.items()}
        samples = list(dict.fromkeys(sample for at in sorted(found) for sample in found[at]))
        bad = [f"{name} is {value}" for name, value in losses.summarise(terms).items() if not math.isfinite(value)]
        what = bad[-1] if bad else f"gradient norm is {norm}"
        message = f"The {what} at step {self.iteration}, on the training samples {listing(samples, most=64)}."
        return NonFiniteError(message, self.iteration, samples)

    def _set_gradients(self, gradients: dict[torch.Tensor, torch.Tensor]) -> None:
        for parameter in self._model_parameters + self._parameters:
            parameter.grad = None
        for parameter, gradient in gradients.items():
            parameter.grad = gradient

    # Splitting the batch so that it fits

    def _split(self, batch: Any) -> GlobalBatch:
        if batch is not None:
            return self.batches.loader.split_given(batch, self.iteration, self._batch.size)
        self._batch = self.batches.loader.split_again(self._batch)
        return self._batch

    def _with_retries(self, work: Callable[..., T], batch: Any, *args: Any) -> T:
        """Repeats `work` from its start if it ran out of memory, or found that it needs all sharded weights at once."""
        while True:
            split = self._split(batch)
            self._split_checks.check_batch_norms(split)
            try:
                if self._split_checks.has_unseen_batches and split.parts > 1 and batch is None:
                    with self._split_checks.watching(
                        split, args[0] if args else None, may_hook=not self._executor.runtime.compile
                    ):
                        return work(split, *args)
                return work(split, *args)
            except BaseException as error:
                self._runner.reset()
                self._buffers_before_call.restore()
                explain(error)
                if isinstance(error, NeedsAllWeights):
                    continue
                memory.mark_if_repeatable(error)
                may_shrink = self._is_size_auto and self._peers.size == 1
                if not (may_shrink and memory.can_shrink(error, split.largest_part, "training")):
                    raise
            # Outside the `except`, whose traceback keeps the failed attempt's tensors alive.
            self._set_micro_batch_size(memory.halved(split.largest_part, "training"))

    def _find_size_that_fits(self, step_fn: StepFn, batch: Any) -> None:
        """One rank of many cannot repeat its passes while the others wait, so the size is settled by trial first."""
        if "training" in self._fitted_sizes:
            return
        with LogBuffer(Timers()):
            while not self._with_retries(self._fits, batch, step_fn):
                self.batches.loader.micro_batch_size = memory.halved(self._split(batch).largest_part, "training")
        self._set_micro_batch_size(self._split(batch).largest_part)
        logger.info("Micro-batches of %d fit on every rank.", self._fitted_sizes["training"])

    def _fits(self, batch: GlobalBatch, step_fn: StepFn) -> bool:
        """Every rank tries the first micro-batch twice, as in accumulating, beside room for the optimizers' state."""
        first = self._peers.from_first("the first micro-batch", lambda: batch.micro_batches[0])
        trial = memory.Trial()

        def loss() -> torch.Tensor | None:
            with trial:  # inside the forward pass, which this rank must finish for the others' sake
                output = self._executor.run(self._executor.for_training(step_fn), first)
                return torch.stack(list(losses.terms_of(output).values())).sum()
            return None

        self._set_gradients({})
        self._runner.begin_backward(self._parameters)
        has_state = all(optimizer.state for optimizer in self._optimizers.values())
        with trial, trial.room_for([] if has_state else self._parameters):
            for _ in range(2):
                self._runner.backward(self._runner.forward(loss, is_last=False))
        self._runner.reset()
        self._buffers_before_call.restore()
        return all(self._peers.gather("the trial of a micro-batch size", trial.has_fitted))

    def _set_micro_batch_size(self, size: int) -> None:
        self.batches.loader.micro_batch_size = self._fitted_sizes["training"] = size


def _numbered(key: seeds.Key, number: int) -> seeds.Key:
    return (*key, number) if number else key
