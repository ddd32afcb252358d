"""Running a user's `update_fn`: checking each of its calls, and keeping the ranks in step between them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from samerun.base import seeds, torch_compat
from samerun.base.errors import ConfigError
from samerun.base.scalars import to_floats
from samerun.data import rows
from samerun.data.batches import GlobalBatch
from samerun.parallel import shards
from samerun.parallel.peers import on_every_rank
from samerun.parallel.user_code import AsOnOneProcess
from samerun.training import gradients, modes
from samerun.training.losses import Counts, Losses
from samerun.training.steps import CountFn, StepFn
from samerun.training.update import Abort, Update


class CustomUpdate(Update):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._is_sum = self._is_step_next = False
        self._may_write_gradients = True
        self._buffers_before_call = modes.Buffers(self._executor.modules)
        self._runner.reuses_gradient_memory = False  # update_fn may keep a gradient across calls
        self._as_on_one_process = AsOnOneProcess(self._runner, self._layout) if self._peers.size > 1 else None

    def count(self, batch: GlobalBatch) -> list[Counts]:
        """Nothing, since each `backward` counts for itself."""
        return []

    def _update(self) -> None:
        outcome, carried, norms = self._outcome, self._optimizers.carried_gradients, self._weight_norms()
        self._set_gradients({parameter: gradient.clone() for parameter, gradient in carried.items()})
        self._has_gradients = bool(carried)
        outcome.is_half_done = True
        try:
            self._call_update_fn()
            # Gradients without a step yet go on into the next iteration, and so into checkpoints.
            left = self._gradients()
            if not (left and self._pending):
                self._record_terms("")
            elif not self._are_gradients_sound(self._optimizers.clipping_groups(()), ()):
                left = {}
        except Abort:  # even with no step, update_fn may have moved weights itself, such as a teacher's
            has_moved = repr(to_floats(norms)) != repr(to_floats(self._weight_norms()))
            outcome.is_half_done = any(self._peers.gather("a NaN", has_moved or bool(outcome.stepped)))
            raise
        carried.clear()
        carried.update(left)

    def _call_update_fn(self) -> None:
        assert self._step.update_fn is not None
        seeds.reseed((self._executor.seed, "update_fn", self.iteration, 0))
        with self._as_on_one_process or nullcontext():
            self._step.update_fn(self)
        self._require_same_call("the end of update_fn")

    def backward(self, step_fn: StepFn, *, count_fn: CountFn | None = None, batch: Any = None) -> Losses:
        with self._call(self._describe("backward", step_fn, batch)):
            earlier = self._gradients()  # set aside, since they are summed over the ranks already
            found = super().backward(step_fn, count_fn=count_fn or self._step.given_count_fn, batch=batch)
            if self._optimizers.loss_scale.can_fall and not math.isnan(found["loss"]):
                norms = self._global_norms(self._optimizers.clipping_groups(()))
                self._has_overflowed |= not math.isfinite(sum(norms.values()))
            gradients.add(earlier)
            self._has_gradients = True
            return found

    def step(self, *names: str) -> None:
        call = f"u.step({', '.join(map(repr, names))})"
        with self._call(call):
            names = self._optimizers.known(names, call)
            if not self._has_gradients:
                raise ConfigError(
                    f"{call} at step {self.iteration} has no u.backward before it. Each step clears every gradient, "
                    "so call u.backward again or, for several optimizers on one loss, name them in one u.step."
                )
            super().step(*names)
            self._set_gradients({})
            self._has_gradients = self._has_overflowed = False
            self._buffers_before_step.remember()

    def map(self, fn: StepFn, *, batch: Any = None) -> Any:
        with self._call(self._describe("map", fn, batch)):
            earlier = self._gradients()
            self._set_gradients({})
            outputs = super().map(fn, batch=batch)
            if self._gradients():  # from a backward() in fn, as for an adversarial input. They are this rank's alone.
                self._runner.forget_outside_backward()
            self._set_gradients(earlier)
            return outputs

    @contextmanager
    def _call(self, call: str) -> Iterator[None]:
        with self._as_on_one_process.suspended() if self._as_on_one_process else nullcontext():
            self._require_same_call(call)
            self._executor.keep_frozen()
            self._buffers_before_call.remember()
            yield
        # What update_fn draws next must not depend on which micro-batches this rank has run.
        self._calls += 1
        seeds.reseed((self._executor.seed, "update_fn", self.iteration, self._calls))

    def _describe(self, method: str, fn: StepFn, batch: Any) -> str:
        if not callable(fn):
            raise ConfigError(f"u.{method} takes a function of (model, batch), not a {type(fn).__name__}.")
        size = "" if batch is None else f" on {rows.count(batch, self._batch.size)} samples"
        return f"u.{method}({_name_of(fn)}){size}"

    def _require_same_call(self, call: str) -> None:
        """It comes before any of torch's collectives, in which ranks that have parted ways would hang."""
        calls = self._peers.gather("a call from update_fn", call)
        if odd := next((rank for rank, each in enumerate(calls) if each != calls[0]), None):
            error = ConfigError(
                f"The ranks take different branches of update_fn at step {self.iteration}: rank 0 is at {calls[0]}, "
                f"and rank {odd} at {calls[odd]}. Branch only on what all ranks share, such as u.iteration, "
                "u.batch and what u.backward and u.map return."
            )
            raise on_every_rank(error)

    def _gradients(self) -> dict[torch.Tensor, torch.Tensor]:
        return {each: each.grad for each in self._parameters if each.grad is not None}

    def _weight_norms(self) -> list[torch.Tensor]:
        """They stay on the device, and are read only after a NaN."""
        parts = (shards.local(each).detach() for each in self._model_parameters + self._parameters if not is_lazy(each))
        measurable = [part for part in parts if part.is_floating_point() and part.element_size() > 1]
        return list(torch_compat.foreach_norm(measurable)) if measurable else []


def _name_of(fn: Any) -> str:
    """The same on every rank, and different for two functions."""
    while (inner := getattr(fn, "func", None) or getattr(fn, "loss_fn", None)) is not None and inner is not fn:
        fn = inner
    name = getattr(fn, "__name__", type(fn).__name__)
    return f"the lambda in line {fn.__code__.co_firstlineno}" if name == "<lambda>" else str(name)
