"""Doing one update of a run again, and looking inside it."""

import math
from collections.abc import Collection
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from samerun.base import nested
from samerun.base.errors import ConfigError
from samerun.base.modules import own_name, own_parameters
from samerun.data.loader import BatchLoader
from samerun.engine.events import Events
from samerun.training import losses, modes
from samerun.training.batch_loss import BatchLoss
from samerun.training.handler import Handler
from samerun.training.trainer import Trainer


@dataclass
class Replayed:
    loss: float | None = None
    grad_norm: float | None = None
    samples: list[tuple[Any, float | None]] = field(default_factory=list)  # each with its own loss
    norms: dict[str, float] = field(default_factory=dict)  # of the gradient before clipping, by layer
    non_finite: str | None = None  # where such a value first appears


def replay(
    trainer: Trainer,
    train: Any,
    valid: Any,
    step: int,
    skipped: Collection[int],
    *,
    accept_changes: bool,
    **start: Path | None,
) -> Replayed:
    """`trainer` has no run folder. It trains from `start` up to `step`, without the `skipped` updates before that."""
    witness = _Witness(step, skipped)
    witness.attach(trainer)
    try:
        trainer.fit(train, valid, accept_changes=accept_changes or ["best"], **start)
    except _Witnessed:
        return witness.found
    raise ConfigError(f"The run ends at step {trainer.state.iteration}, before step {step}.")


class _Witnessed(BaseException):
    pass


class _Witness(Handler):
    def __init__(self, step: int, skipped: Collection[int]) -> None:
        self.found = Replayed()
        self._step = step
        self._skipped = skipped
        self._hooks = ExitStack()
        self._is_now = False
        self._first_gradient: str | None = None

    def attach(self, trainer: Trainer) -> None:
        super().attach(trainer)
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=self._step), self._report)

    def skips_batch(self, trainer: Trainer) -> bool:
        return trainer.state.iteration in self._skipped and not self._is_now

    def skips_non_finite(self, trainer: Trainer, names: list[str]) -> bool:
        return self._is_now

    def before_step(self, trainer: Trainer, names: list[str]) -> None:
        if self._is_now:
            self.found.norms |= _norms_by_layer(trainer.model, set(trainer.optimizers.parameters(names)))

    def before_update(self, trainer: Trainer) -> None:
        self._is_now = trainer.state.iteration == self._step
        if self._is_now:
            self._position, self._backward = trainer._progress.position, trainer._update.backward
            self._first_step: tuple[Any, Any] | None = None
            vars(trainer._update)["backward"] = self._watched_backward
            self._weights = {each: each.detach().clone() for each in trainer.model.parameters() if each.requires_grad}
            self._buffers = modes.Buffers(trainer.model)
            self._buffers.remember()
            for name, module in trainer.model.named_modules():
                self._watch(f"{own_name(name) or 'the model'} ({type(module).__name__})", module)

    def _watched_backward(self, step_fn: Any, *, count_fn: Any = None, batch: Any = None) -> Any:
        if self._first_step is None and batch is None:
            self._first_step = step_fn, count_fn
        return self._backward(step_fn, count_fn=count_fn, batch=batch)

    def _watch(self, name: str, module: torch.nn.Module) -> None:
        def on_gradient(gradient: torch.Tensor) -> None:
            if self._first_gradient is None and not _is_finite(gradient):
                self._first_gradient = name

        def on_output(_: Any, inputs: Any, output: Any) -> None:
            if self.found.non_finite is None and not _is_finite(output):
                self.found.non_finite = f"the {'output' if _is_finite(inputs) else 'input'} of {name}"
            for each in _tensors(output):
                if each.requires_grad:
                    each.register_hook(on_gradient)

        self._hooks.enter_context(module.register_forward_hook(on_output))

    def _report(self, trainer: Trainer) -> None:
        found, state = self.found, trainer.state
        self._hooks.close()
        found.loss, found.grad_norm = state.output.get("loss"), state.metrics.get("train/grad_norm")
        if found.non_finite is None and not math.isfinite(found.loss or 0):
            found.non_finite = "the loss, although the output of every module is finite"
        elif found.non_finite is None and not math.isfinite(found.grad_norm or 0):
            found.non_finite = f"the gradient that reaches {self._first_gradient or 'a parameter'} from what follows it"
        if math.isfinite((found.loss or 0) + (found.grad_norm or 0)):
            found.non_finite = None  # such as the infinities in a mask
        self._buffers.restore()
        with modes.with_weights(self._weights), modes.evaluating(trainer.model):
            found.samples = self._each_sample(trainer)
        raise _Witnessed

    def _each_sample(self, trainer: Trainer) -> list[tuple[Any, float | None]]:
        """The loss of the update's first step function on each sample alone, without dropout, before the update."""
        executor, step = trainer._executor, trainer._step
        loader = BatchLoader(trainer._train_data, executor.layout, executor.seed, training=True, micro_batch_size=1)
        with closing(loader.batches(self._position, self._step)) as batches:
            singles = next(batches).micro_batches
        step_fn, count_fn = self._first_step or (None if step.update_fn else step.train, None)
        if step_fn is None or isinstance(step_fn, BatchLoss):  # no sample has a loss of its own
            return [(micro.samples[0], None) for micro in singles]
        count_fn, found = count_fn or (step.given_count_fn if step.update_fn else step.count_fn), []
        for micro in singles:
            counts = losses.Counter().count(count_fn, micro, is_split=False)
            with torch.enable_grad():  # for a gradient penalty
                terms = losses.counted_terms(executor.run(step_fn, micro), counts, counts).values()
            found.append((micro.samples[0], sum(float(term.detach()) for term, _ in terms) if terms else None))
        return found


def _norms_by_layer(model: torch.nn.Module, stepping: Collection[torch.Tensor]) -> dict[str, float]:
    norms: dict[str, float] = {}
    for name, parameter in own_parameters(model).items():
        if parameter.grad is not None and parameter in stepping:
            layer = name.rpartition(".")[0] or name
            norms[layer] = math.hypot(norms.get(layer, 0), float(parameter.grad.to_dense().norm()))
    return norms


def _tensors(tree: Any) -> list[torch.Tensor]:
    return [each for each in nested.leaves(tree) if torch.is_tensor(each) and each.is_floating_point()]


def _is_finite(tree: Any) -> bool:
    return all(bool(each.to_dense().isfinite().all()) for each in _tensors(tree))
