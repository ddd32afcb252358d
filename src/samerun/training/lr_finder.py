"""Sweeping the learning rate upward to see where the loss falls fastest."""

import copy
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from samerun.base import seeds
from samerun.base.errors import ConfigError, DataError, require_count
from samerun.base.log_buffer import LogBuffer, Timers
from samerun.checkpoint import weights
from samerun.checkpoint.codec import Snapshot
from samerun.data.batches import Position
from samerun.data.loader import BatchIterator
from samerun.data.spec import DataSpec, is_plain_iterator
from samerun.data.streams import why_replayed
from samerun.parallel import shards
from samerun.training import modes
from samerun.training.custom_update import CustomUpdate
from samerun.training.executor import Executor
from samerun.training.gradients import LossScale
from samerun.training.optimizers import Optimizers
from samerun.training.steps import Step
from samerun.training.update import Hooks, Outcome, Update

logger = logging.getLogger(__name__)

_SMOOTHING = 0.8
_FEWEST_STEPS = 10


@dataclass(frozen=True)
class LearningRateSweep:
    rates: list[float]
    losses: list[float]  # smoothed
    suggestion: float


def find_lr(
    executor: Executor, optimizers: Optimizers, step: Step, spec: DataSpec, start: float, end: float, steps: int
) -> LearningRateSweep:
    """The learning rates are those of the first group. All other groups and optimizers keep their proportion to it."""
    require_count("steps", steps, least=_FEWEST_STEPS)
    if not 0 < start < end:
        raise ConfigError(f"The sweep must go up from above 0, and cannot go from {start} to {end}.")
    optimizers.require_trainable(executor.model, may_share=step.update_fn is not None)
    if is_plain_iterator(spec.dataset):
        raise ConfigError("The sweep would use up this iterator. Pass something that can be iterated again.")
    groups = [group for optimizer in optimizers.values() for group in optimizer.param_groups]
    own_rates, log = [float(group["lr"]) for group in groups], LogBuffer(Timers(executor.layout.device))
    batches = BatchIterator(executor.training_loader(spec, {}, step.update_fn is not None), Position(), 1)
    update = (CustomUpdate if step.update_fn else Update)(executor, optimizers, step, batches, log, {}, Hooks())
    rates: list[float] = []
    losses: list[float] = []
    average = 0.0
    with _undone(executor, optimizers, spec.dataset), log, closing(batches):
        for iteration, rate in enumerate(np.geomspace(start, end, steps).tolist(), 1):
            for group, own in zip(groups, own_rates, strict=True):
                group["lr"] = rate * (own / own_rates[0] if own_rates[0] else 1)
            update.run(iteration, batches.next(), {}, outcome := Outcome(), keeps_outputs=False)
            if outcome.error is not None:
                break
            if outcome.terms and not outcome.skips:
                average = _SMOOTHING * average + (1 - _SMOOTHING) * sum(outcome.terms.values())
                rates.append(rate)
                losses.append(average / (1 - _SMOOTHING ** len(rates)))
                if losses[-1] > losses[0] + 3 * abs(losses[0]):
                    break
    sweep = LearningRateSweep(rates, losses, _steepest(rates, losses))
    if executor.layout.is_first:
        logger.info("The loss falls fastest at a learning rate of about %.2g.", sweep.suggestion)
    return sweep


def _steepest(rates: list[float], losses: list[float]) -> float:
    """The middle of the window over which the loss drops most, before its lowest point."""
    reach = max(len(rates) // 20, 1)
    first, lowest = reach + _FEWEST_STEPS // 2, int(np.argmin(losses)) if losses else 0  # the average needs a few steps
    drops = {at: losses[at - reach] - losses[min(at + reach, lowest)] for at in range(first, lowest)}
    if not drops or not 0 < max(drops.values()) < math.inf:
        raise DataError(
            f"The loss did not fall in the {len(rates)} updates of the sweep, so no learning rate can be suggested. "
            "Widen the sweep with start and end, or check that the model can learn from this data."
        )
    return rates[max(drops, key=drops.__getitem__)]


@contextmanager
def _undone(executor: Executor, optimizers: Optimizers, dataset: Any) -> Iterator[None]:
    """Put back all that training changes."""
    modules, parameters = executor.modules, optimizers.parameters()
    values = {parameter: shards.local(parameter).detach().to("cpu", copy=True) for parameter in parameters}
    rest = {name: each for name, each in weights.model_state(modules).items() if not isinstance(each, nn.Parameter)}
    saved = Snapshot.of({"rest": rest})
    gradients = {parameter: parameter.grad for parameter in (*modules.parameters(), *parameters)}
    options = [(group, copy.copy(group)) for optimizer in optimizers.values() for group in optimizer.param_groups]
    states, attributes = {optimizer: optimizer.state for optimizer in optimizers.values()}, dict(vars(optimizers))
    stream_state = copy.deepcopy(dataset.state_dict()) if why_replayed(dataset) is None else None
    for optimizer, state in states.items():
        optimizer.state = defaultdict(dict, {parameter: copy.deepcopy(each) for parameter, each in state.items()})
    optimizers.loss_scale, optimizers.carried_gradients = LossScale(optimizers.loss_scale.is_enabled), {}
    try:
        with modes.preserved(modules), executor.activated(), seeds.preserved():
            modes.enter_training(executor.model)
            optimizers.enter_training()
            yield
    finally:
        vars(optimizers).update(attributes)
        weights.load_model_state(modules, saved.section("rest"))
        for parameter, value in values.items():
            shards.local(parameter).detach().copy_(value)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for optimizer, state in states.items():
            optimizer.state = state
        for group, before in options:
            group.clear()
            group.update(before)
        if stream_state is not None:
            dataset.load_state_dict(stream_state)
