"""Sweeping the learning rate upward to see where the loss falls fastest."""

import copy
import logging
import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn
from torch.optim import Optimizer

from samerun.base import seeds
from samerun.base.errors import ConfigError, DataError, require_count
from samerun.base.log_buffer import LogBuffer, Timers
from samerun.checkpoint import weights
from samerun.checkpoint.codec import Snapshot
from samerun.data.batches import Position
from samerun.data.spec import for_training, is_plain_iterator
from samerun.data.streams import why_replayed
from samerun.parallel import shards
from samerun.training import modes
from samerun.training.gradients import LossScale
from samerun.training.setup import Setup, checked_optimizer
from samerun.training.stepper import Stepper, Wish
from samerun.training.update import Updater

logger = logging.getLogger(__name__)

_SMOOTHING = 0.8
_FEWEST_STEPS = 10


@dataclass(frozen=True)
class RateSweep:
    rates: list[float]
    losses: list[float]  # smoothed
    suggestion: float


def find_rate(setup: Setup, data: Any, start: float, end: float, steps: int) -> RateSweep:
    require_count("steps", steps, least=_FEWEST_STEPS)
    if not 0 < start < end:
        raise ConfigError(f"The sweep must go up from above 0, and cannot go from {start} to {end}.")
    optimizer, executor, source = checked_optimizer(setup), setup.executor, for_training(data, setup.plan.batch_size)
    if is_plain_iterator(source.dataset):
        raise ConfigError("The sweep would use up this iterator. Pass something that can be iterated again.")
    updater = Updater(executor, optimizer, setup.step, setup.plan.max_grad_norm, LossScale(setup.scale.is_enabled))
    stepper = Stepper(executor, updater, source, setup.plan.seed, {})
    own_rates, notes = (
        [float(group["lr"]) for group in optimizer.param_groups],
        LogBuffer(Timers(executor.layout.device)),
    )
    rates: list[float] = []
    losses: list[float] = []
    average = 0.0
    with _undone(setup, optimizer, source.dataset), notes.listening(), stepper.reading_from(Position(), 1):
        for step, rate in enumerate(np.geomspace(start, end, steps).tolist(), 1):
            for group, own in zip(optimizer.param_groups, own_rates, strict=True):
                group["lr"] = rate * (own / own_rates[0] if own_rates[0] else 1)  # groups keep their proportions
            stepper.read_batch(Wish())
            update = stepper.update(step, notes, keep_outputs=False)
            if update.verdict == "non-finite":
                break
            if update.verdict == "applied":
                average = _SMOOTHING * average + (1 - _SMOOTHING) * update.losses["loss"]
                rates.append(rate)
                losses.append(average / (1 - _SMOOTHING ** len(rates)))
                if losses[-1] > losses[0] + 3 * abs(losses[0]):
                    break
    sweep = RateSweep(rates, losses, _steepest(rates, losses))
    if executor.layout.is_first:
        logger.info("The loss falls fastest at a learning rate of about %.2g.", sweep.suggestion)
    return sweep


def _steepest(rates: list[float], losses: list[float]) -> float:
    """The middle of the stretch, before the lowest loss, over which the loss drops most."""
    reach = max(len(rates) // 20, 1)
    first, lowest = reach + _FEWEST_STEPS // 2, int(np.argmin(losses)) if losses else 0  # the average needs a few steps
    drops = {at: losses[at - reach] - losses[min(at + reach, lowest)] for at in range(first, lowest)}
    if not drops or not 0 < max(drops.values()) < math.inf:
        raise DataError(
            f"The loss did not fall in the {len(rates)} updates of the sweep, so no rate can be suggested. "
            "Widen the sweep with start and end, or check that the model can learn from this data."
        )
    return rates[max(drops, key=drops.__getitem__)]


@contextmanager
def _undone(setup: Setup, optimizer: Optimizer, dataset: Any) -> Iterator[None]:
    """Put back all that training changes."""
    modules = setup.executor.modules
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    values = {parameter: shards.local(parameter).detach().to("cpu", copy=True) for parameter in parameters}
    rest = {name: each for name, each in weights.model_state(modules).items() if not isinstance(each, nn.Parameter)}
    saved = Snapshot.of({"rest": rest})
    gradients = {parameter: parameter.grad for parameter in (*modules.parameters(), *parameters)}
    were_training = {module: module.training for module in modules.modules()}
    state, options = optimizer.state, [dict(group) for group in optimizer.param_groups]
    stream_state = copy.deepcopy(dataset.state_dict()) if why_replayed(dataset) is None else None
    optimizer.state = defaultdict(dict, {parameter: copy.deepcopy(each) for parameter, each in state.items()})
    modes.enter_training(setup.executor.model)
    try:
        with setup.executor.activated(), seeds.preserved():
            yield
    finally:
        weights.load_model_state(modules, saved.section("rest"))
        for parameter, value in values.items():
            shards.local(parameter).detach().copy_(value)
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for module, training in were_training.items():
            module.training = training
        optimizer.state = state
        for group, before in zip(optimizer.param_groups, options, strict=True):
            group.clear()
            group.update(before)
        if stream_state is not None:
            dataset.load_state_dict(stream_state)
