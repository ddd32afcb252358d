"""The shape of the learning rate over a run, as factors on the optimizer's own learning rate."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, Literal

import numpy as np
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from samerun.base import torch_compat
from samerun.base.durations import Duration
from samerun.base.errors import ConfigError, require_choice

_CURVES: dict[str, Callable[[float], float]] = {
    "constant": lambda progress: 1.0,
    "linear": lambda progress: 1.0 - progress,
    "cosine": lambda progress: (1.0 + math.cos(math.pi * progress)) / 2,
    "wsd": lambda progress: 1.0 - progress,  # of the cooldown alone
}
# What a torch scheduler changes as it goes, and so says nothing about how it was set up.
_SCHEDULER_PROGRESS = {"last_epoch", "base_lrs", "T_cur", "T_i", "best", "num_bad_epochs", "cooldown_counter"}


class Schedule:
    """Warm-up into a decay: a name, points `[(duration, factor), ...]`, or a torch scheduler.

    The names are "constant", "linear", "cosine" and "wsd" (warm-up, stable, decay), which stays at the peak and falls
    linearly in the last `cooldown` of the run, by default 20% and at most all that follows the warm-up.
    `interval` says when a torch scheduler steps.

    Update k of a W-step warm-up uses k/W of the way from `warmup_from` to 1. A named decay starts
    from 1 at update W + 1, and would reach `final` at the update after the last.

    Points count from the start of the run, and the factor is linear between them. Each update uses the larger end of
    its interval, so none has a learning rate of 0. A torch scheduler starts to step when the warm-up is over.
    `ReduceLROnPlateau` follows the metric of `Checkpoints(best=...)` if their modes agree, else the validation loss.
    """

    def __init__(
        self,
        decay: str | Sequence[tuple[str | int, float]] | LRScheduler = "constant",
        *,
        warmup: str | int = 0,
        warmup_from: float = 0.0,
        final: float = 0.0,
        interval: Literal["step", "epoch"] = "step",
        cooldown: str | int | None = None,
    ) -> None:
        require_choice("The schedule's interval", interval, ("step", "epoch"))
        self.warmup = Duration.parse(warmup, "warmup", zero=True)
        self.warmup_from = _fraction("warmup_from", warmup_from)
        self.final = _fraction("final", final)
        self.interval = interval
        self.scheduler = decay if isinstance(decay, LRScheduler) else None
        self._curve = decay if isinstance(decay, str) else "constant"
        self._points = [] if isinstance(decay, str | LRScheduler) else _read_points(decay)
        require_choice("The schedule", self._curve, _CURVES)
        self.cooldown = Duration.parse("20%" if cooldown is None else cooldown, "cooldown")
        if cooldown is not None and self._curve != "wsd":
            raise ConfigError('cooldown is the last part of the schedule "wsd". Choose that, or leave cooldown out.')
        if final and self._curve == "constant":
            raise ConfigError('final is where a "linear", "cosine" or "wsd" decay ends, and this schedule is none.')
        if interval == "epoch" and self.scheduler is None:
            raise ConfigError('interval="epoch" says when to step a torch scheduler, and this schedule has none.')

    @classmethod
    def of(cls, schedule: "Schedule | LRScheduler | None") -> "Schedule":
        return schedule if isinstance(schedule, Schedule) else cls(schedule or "constant")

    def require_for(self, optimizer: Optimizer) -> None:
        if self.scheduler is not None and self.scheduler.optimizer is not optimizer:
            raise ConfigError(
                "The scheduler belongs to another optimizer. Build it on the one that trains. "
                "With several optimizers, give schedule as a dict by their names."
            )

    def factors(self, warmup_steps: int, epoch_length: int | None, total_steps: int | None) -> Callable[[int], float]:
        """From the number of an update, counted from 1, to its factor. A torch scheduler is not part of it."""
        if self._points:
            decay = self._through_points(epoch_length, total_steps)
        else:
            decay = self._along_curve(warmup_steps, epoch_length, total_steps)

        def factor(step: int) -> float:
            if step >= warmup_steps:
                return decay(step)
            return decay(step) * (self.warmup_from + (1 - self.warmup_from) * step / warmup_steps)

        return factor

    def describe(self) -> str:
        if self.scheduler is not None:
            decay = f"{_describe_scheduler(self.scheduler)} each {self.interval}"
        elif self._points:
            decay = ", ".join(f"{factor} at {when}" for when, factor in self._points)
        else:
            decay = self._curve + (f" to {self.final}" if self.final else "")
            decay += f" in the last {self.cooldown}" if self._curve == "wsd" else ""
        start = f" from {self.warmup_from}" if self.warmup_from else ""
        return decay + (f" after a warm-up of {self.warmup}{start}" if self.warmup.amount else "")

    def _along_curve(self, start: int, epoch_length: int | None, total_steps: int | None) -> Callable[[int], float]:
        if self._curve == "constant":
            return lambda step: 1.0
        if total_steps is None:
            raise ConfigError(
                f"A {self._curve} decay needs the run's length in steps, and the data has no length. "
                "Give steps instead of epochs, or set epoch_length."
            )
        if self._curve == "wsd":
            start = max(start, total_steps - self.cooldown.in_steps(epoch_length, total_steps))
        span, curve = max(total_steps - start, 1), _CURVES[self._curve]

        def decay(step: int) -> float:
            done = min(max(step - 1 - start, 0), span - 1)  # a stream may outlast its stated length
            return self.final + (1 - self.final) * curve(done / span)

        return decay

    def _through_points(self, epoch_length: int | None, total_steps: int | None) -> Callable[[int], float]:
        steps = [when.in_steps(epoch_length, total_steps) for when, _ in self._points]
        factors = [factor for _, factor in self._points]
        if any(later < earlier for earlier, later in itertools.pairwise(steps)):
            raise ConfigError(f"The schedule's points fall at steps {steps}. Put them in order.")

        def decay(step: int) -> float:
            # Each update uses the larger end of its interval, so a line from or to 0 gives none a learning rate of 0.
            return float(np.interp([step - 1, step], steps, factors).max())

        for step in (1, *(at + 1 for at in steps)):
            if decay(step) == 0 and (total_steps is None or step <= total_steps):
                raise ConfigError(
                    f"The schedule's points make the learning rate 0 at step {step}, where nothing would be learned. "
                    'Raise that factor, or let it reach 0 only at "100%".'
                )
        return decay


def _fraction(name: str, value: float) -> float:
    if not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ConfigError(f"{name} is a share of the optimizer's learning rate, from 0 to 1, and cannot be {value!r}.")
    return float(value)


def _read_points(points: Any) -> list[tuple[Duration, float]]:
    try:
        pairs = [(when, float(factor)) for when, factor in points]
    except (TypeError, ValueError):
        pairs = []
    if not pairs or not all(0 <= factor < math.inf for _, factor in pairs):
        raise ConfigError(
            f'The schedule cannot be {points!r}. Give "constant", "linear", "cosine", "wsd", a torch scheduler, '
            'or points with factors of 0 and up, such as [(0, 1.0), ("80%", 1.0), ("100%", 0.1)].'
        )
    return [(Duration.parse(when, "A point of the schedule", zero=True), factor) for when, factor in pairs]


def _describe_scheduler(scheduler: LRScheduler) -> str:
    options = [_describe_scheduler(inner) for inner in torch_compat.inner_schedulers(scheduler)]
    for name, value in sorted(vars(scheduler).items()):
        is_setting = name in torch_compat.SCHEDULER_SETTINGS or not name.startswith("_")
        if name == "lr_lambdas":
            options.append(f"factors={[_probed(function) for function in value]}")
        elif is_setting and name not in _SCHEDULER_PROGRESS and " at 0x" not in repr(value) and name != "optimizer":
            options.append(f"{name.lstrip('_')}={dict(value) if isinstance(value, dict) else value}")
    return f"{type(scheduler).__name__}({', '.join(options)})"


def _probed(function: Callable[[int], float]) -> dict[int, float]:
    """A function cannot be compared with an earlier one, but some of its values can."""
    values = {}
    for step in (0, 1, 3, 10, 30, 100, 1000, 10_000, 100_000):
        with suppress(ArithmeticError, LookupError, ValueError):  # it need not be defined past the run's end
            values[step] = float(f"{function(step):.6g}")
    return values
