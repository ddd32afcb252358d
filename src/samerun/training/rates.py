"""Putting a schedule's rate into the optimizer for one step, and taking it out again."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from samerun.training.schedule import Schedule
from samerun.training.watch import Watch


class Rates:
    """Between steps the optimizer holds its own rate, which only a torch scheduler or a handler changes."""

    def __init__(
        self, optimizer: Optimizer, schedule: Schedule, warmup_steps: int, factor: Callable[[int], float]
    ) -> None:
        self._optimizer = optimizer
        self._scheduler = schedule.scheduler
        self._per_epoch = schedule.interval == "epoch"
        self._warmup_steps = warmup_steps
        self.factor = factor

    @contextmanager
    def applied(self, step: int) -> Iterator[None]:
        factor = self.factor(step)
        groups = [group for group in self._optimizer.param_groups if factor != 1 and group.get("lr") is not None]
        held = [(group, group["lr"], group["lr"] * factor) for group in groups]
        for group, _, scaled in held:
            group["lr"] = scaled
        try:
            yield
        finally:
            for group, own, scaled in held:
                group["lr"] = own if group["lr"] == scaled else group["lr"] / factor  # a handler's change lasts

    def current(self) -> float | None:
        rate = self._optimizer.param_groups[0].get("lr")
        return None if rate is None else float(rate)

    def advance(self, step: int, epoch_ended: bool) -> None:
        """Step a torch scheduler if it is due. One that goes by steps waits for the warm-up to end."""
        if epoch_ended if self._per_epoch else step > self._warmup_steps:
            self._step_scheduler()

    def catch_up(self, steps: int, epochs: int) -> None:
        """Bring a new torch scheduler to where it would be had it been there from the start."""
        for _ in range(epochs if self._per_epoch else steps - self._warmup_steps):
            self._step_scheduler()

    def decide(self, metrics: Mapping[str, Any], watch: Watch | None) -> None:
        if isinstance(self._scheduler, ReduceLROnPlateau) and watch is not None:
            self._scheduler.step(watch.read(metrics))

    def _step_scheduler(self) -> None:
        if self._scheduler is not None and not isinstance(self._scheduler, ReduceLROnPlateau):
            # The schedule follows the iteration, also past a skipped update, which torch would warn about.
            vars(self._optimizer)["_opt_called"] = True
            self._scheduler.step()
