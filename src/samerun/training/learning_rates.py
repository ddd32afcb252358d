"""Putting the scheduled learning rates into the optimizers for one step, and taking them out again."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from samerun.base import torch_compat
from samerun.training.handler import Handler
from samerun.training.schedule import Schedule


class LearningRates:
    """Between steps an optimizer holds its own learning rate, which only a torch scheduler or the user changes."""

    def __init__(
        self,
        optimizers: Mapping[str, Optimizer],
        schedules: Mapping[str, Schedule],
        warmup_steps: Mapping[str, int],
        length: tuple[int | None, int | None],
        handlers: Sequence[Handler],
    ) -> None:
        """The mappings are by the optimizer's name. `length` is the number of steps in an epoch, and in the run."""
        self._optimizers, self._warmup_steps, self._handlers = optimizers, warmup_steps, handlers
        self.factors = {name: schedules[name].factors(warmup_steps[name], *length) for name in optimizers}
        self._with_scheduler = {name: schedules[name] for name in optimizers if schedules[name].scheduler is not None}
        self._scaled: list[tuple[dict[str, Any], Any, Any, float]] = []

    def apply(self, step: int) -> None:
        if self._scaled:
            self.release()
        for name, optimizer in self._optimizers.items():
            factor = self.factors[name](step)
            if self._handlers:
                factor *= math.prod(sorted([each.lr_factor for each in self._handlers]))
            for group in optimizer.param_groups if factor != 1 else ():
                if (own := group.get("lr")) is not None:
                    group["lr"] = own * factor
                    self._scaled.append((group, own, group["lr"], factor))

    def release(self) -> None:
        """A learning rate that a handler has set in between is kept."""
        while self._scaled:
            group, own, scaled, factor = self._scaled.pop()
            group["lr"] = own if group["lr"] == scaled or not factor else group["lr"] / factor

    def current(self) -> dict[str, Any]:
        """`lr` of the first group, `lr/NAME` of each named optimizer, and `/N` after those if it has several groups."""
        rates: dict[str, Any] = {}
        for name, optimizer in self._optimizers.items():
            key = f"lr/{name}" if name else "lr"
            own = [None if group.get("lr") is None else float(group["lr"]) for group in optimizer.param_groups]
            rates.setdefault("lr", own[0])
            rates[key] = own[0]
            if len(own) > 1:
                rates |= {f"{key}/{number}": rate for number, rate in enumerate(own)}
        return rates

    def after_step(self, step: int) -> None:
        """A torch scheduler that goes by steps waits for the warm-up to end."""
        self.release()
        for name, schedule in self._with_scheduler.items():
            if schedule.interval == "step" and step > self._warmup_steps[name]:
                self._step_scheduler(name)

    def after_epoch(self) -> None:
        self.release()
        for name, schedule in self._with_scheduler.items():
            if schedule.interval == "epoch":
                self._step_scheduler(name)

    def catch_up(self, name: str, steps: int, epochs: int) -> None:
        """Bring a new torch scheduler to where it would be had it been there from the start."""
        if (schedule := self._with_scheduler.get(name)) is not None:
            for _ in range(epochs if schedule.interval == "epoch" else steps - self._warmup_steps[name]):
                self._step_scheduler(name)

    def _step_scheduler(self, name: str) -> None:
        scheduler: Any = self._with_scheduler[name].scheduler
        if not isinstance(scheduler, ReduceLROnPlateau):
            # The schedule follows the iteration, also past a skipped update, which torch would warn about.
            torch_compat.mark_as_stepped(self._optimizers[name])
            scheduler.step()
