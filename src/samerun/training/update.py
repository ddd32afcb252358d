"""One update: from a global batch to new weights."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch.optim import Optimizer

from samerun.base import nested, seeds
from samerun.base.errors import NonFiniteError, listing
from samerun.base.notes import Notes
from samerun.base.scalars import to_floats
from samerun.data.batches import GlobalBatch
from samerun.engine.measures import Seen
from samerun.training import losses, memory
from samerun.training.executor import Executor
from samerun.training.modes import Buffers
from samerun.training.steps import Step

Verdict = Literal["applied", "overflow", "no targets", "no gradient", "non-finite"]

# Gradients that still overflow at this loss scale are not overflowing because of it.
_LOWEST_SCALE = 2.0**-8


@dataclass
class Update:
    verdict: Verdict
    losses: dict[str, float]
    terms: dict[str, tuple[float, float]]  # each term's value, and its count
    grad_norm: float | None
    seen: list[Seen]  # each micro-batch's output, if they were asked for
    suspects: list[Any]  # the samples of the micro-batches whose loss was not finite

    def error(self, step: int, batch: GlobalBatch, way_on: str) -> NonFiniteError:
        samples = self.suspects or [sample for micro in batch.micro_batches for sample in micro.samples]
        bad = {name: value for name, value in self.losses.items() if not math.isfinite(value)}
        what = f"{list(bad)[-1]} is {list(bad.values())[-1]}" if bad else f"gradient norm is {self.grad_norm}"
        return NonFiniteError(
            f"The {what} at step {step}, on the training samples {listing(samples, most=64)}. "
            f"The update was not applied. {way_on}",
            step,
            samples,
        )


class Updater:
    def __init__(
        self,
        executor: Executor,
        optimizer: Optimizer,
        step: Step,
        max_grad_norm: float | None,
        scaler: torch.GradScaler,
    ) -> None:
        self._executor = executor
        self._optimizer = optimizer
        self._step_fn = _compiled(step.train) if executor.runtime.compile else step.train
        self._is_sum = step.is_sum
        self._counter = losses.Counter(step)
        self._max_grad_norm = max_grad_norm
        self._model_parameters = list(executor.model.parameters())
        self._buffers = Buffers(executor.modules())
        self._scaler = scaler

    def update(self, batch: GlobalBatch, key: seeds.Key, notes: Notes, *, keep_outputs: bool) -> Update:
        """Unless the verdict is "applied", weights, buffers and optimizer are as they were."""
        layout, parameters = self._executor.layout, self._parameters()
        counts = [self._counter.count(micro, batch.is_split) for micro in batch.micro_batches]
        totals = losses.add_up(layout.gather(counts))
        self._forget_gradients()
        self._buffers.remember()

        # Forward and backward. Each term is weighted by its share of the global count.
        terms, shares, seen, timers = [], [], [], notes.timers
        try:
            for micro, count in zip(batch.micro_batches, counts, strict=True):
                notes.weight = micro.size
                with timers.on_device("forward"):
                    output = self._executor.run(self._step_fn, micro)
                loss = None
                for name, (term, counted) in losses.counted_terms(output, count, totals).items():
                    share = 1.0 if self._is_sum else count[counted] / totals[counted]
                    weighted = term if share == 1 else term * share
                    loss = weighted if loss is None else loss + weighted
                    terms.append(term.detach())
                    shares.append((name, share, micro.samples))
                if loss is not None and loss.requires_grad:
                    with timers.on_device("backward"):
                        self._scaler.scale(loss).backward()
                if keep_outputs:
                    seen.append(Seen(nested.detach(output), micro.data, micro.size, device=layout.device))
                del output, loss  # or they would stay in memory through the next forward
        except BaseException as error:
            self._buffers.restore()
            self._forget_gradients()
            memory.mark_if_repeatable(error)
            raise
        finally:
            notes.weight = 1

        # The one wait for the device: the losses and the gradient norm together.
        reached = [parameter for parameter in parameters if parameter.grad is not None]
        if reached:
            self._scaler.unscale_(self._optimizer)
        norm = torch.nn.utils.get_total_norm([_dense_values(parameter.grad) for parameter in reached])
        *values, grad_norm = to_floats([*terms, norm])
        parts = layout.gather([(*share, value) for share, value in zip(shares, values, strict=True)])
        by_term = losses.add_up({name: share * value} for name, share, _, value in parts)
        means = losses.summarise(by_term)
        suspects = [sample for _, _, samples, value in parts if not math.isfinite(value) for sample in samples]

        verdict = self._judge(means.get("loss"), grad_norm if reached else None)
        if verdict == "applied":
            with timers.on_device("optimizer"):
                if self._max_grad_norm is not None and grad_norm + 1e-6 > self._max_grad_norm:
                    _clip(reached, self._max_grad_norm, norm)
                seeds.reseed(key)  # some optimizers draw noise
                self._optimizer.step()
        else:
            self._buffers.restore()
        if reached:
            self._scaler.update(self._scaler.get_scale() if verdict == "non-finite" else None)
        counted_terms = {name: (value, totals.get(name, totals[losses.UNNAMED])) for name, value in by_term.items()}
        return Update(
            verdict, means, counted_terms, grad_norm if reached else None, seen, list(dict.fromkeys(suspects))
        )

    def _forget_gradients(self) -> None:
        for parameter in (*self._model_parameters, *self._parameters()):
            parameter.grad = None

    def _judge(self, loss: float | None, grad_norm: float | None) -> Verdict:
        if loss is None:
            return "no targets"
        if math.isfinite(loss) and grad_norm is None:
            return "no gradient"
        if math.isfinite(loss) and math.isfinite(grad_norm or 0):
            return "applied"
        may_be_overflow = self._scaler.is_enabled() and not math.isnan(loss) and grad_norm is not None
        return "overflow" if may_be_overflow and self._scaler.get_scale() > _LOWEST_SCALE else "non-finite"

    def _parameters(self) -> list[torch.Tensor]:
        return [parameter for group in self._optimizer.param_groups for parameter in group["params"]]


def _compiled(step_fn: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    # Static shapes, or the kernel for a shape would depend on the shapes seen since the last start.
    # The fallback makes dropout draw what it draws without compiling.
    return torch.compile(step_fn, dynamic=False, options={"fallback_random": True})


def _dense_values(gradient: Any) -> torch.Tensor:
    values: torch.Tensor = gradient.coalesce().values() if gradient.is_sparse else gradient
    return values


def _clip(parameters: list[torch.Tensor], most: float, norm: torch.Tensor) -> None:
    has_sparse = any(parameter.grad is not None and parameter.grad.is_sparse for parameter in parameters)
    torch.nn.utils.clip_grads_with_norm_(parameters, most, norm, foreach=False if has_sparse else None)
