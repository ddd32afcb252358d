"""Putting a schedule's rate into the optimizer for one step, and taking it out again."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from samerun.base import torch_compat
from samerun.engine.engine import Engine
from samerun.training.handler import Handler
from samerun.training.schedule import Schedule
from samerun.training.watch import Watch


class Rates:
    """Between steps the optimizer holds its own rate, which only a torch scheduler or the user changes."""

    def __init__(
        self,
        engine: Engine,
        optimizer: Optimizer,
        schedule: Schedule,
        warmup_steps: int,
        factor: Callable[[int], float],
    ) -> None:
        self._handlers = engine.parts.of_kind(Handler)
        self._optimizer = optimizer
        self._scheduler = schedule.scheduler
        self._per_epoch = schedule.interval == "epoch"
        self._warmup_steps = warmup_steps
        self._factor = factor
        self._held: list[tuple[dict[str, Any], Any, Any, float]] = []

    def apply(self, step: int) -> None:
        self.release()
        factor = self._factor(step)
        if self._handlers:
            factor *= math.prod(sorted([each.rate_factor for each in self._handlers]))
        for group in self._optimizer.param_groups if factor != 1 else ():
            if (own := group.get("lr")) is not None:
                group["lr"] = own * factor
                self._held.append((group, own, group["lr"], factor))

    def release(self) -> None:
        while self._held:
            group, own, scaled, factor = self._held.pop()
            group["lr"] = (
                own if group["lr"] == scaled or not factor else group["lr"] / factor
            )  # a handler's change lasts

    def current(self) -> dict[str, Any]:
        """`lr` of the first group and, if there are several, `lr/N` of each."""
        rates = [None if group.get("lr") is None else float(group["lr"]) for group in self._optimizer.param_groups]
        if len(rates) == 1:
            return {"lr": rates[0]}
        return {"lr": rates[0]} | {f"lr/{number}": rate for number, rate in enumerate(rates)}

    def after_step(self, step: int) -> None:
        """A torch scheduler that goes by steps waits for the warm-up to end."""
        self.release()
        if not self._per_epoch and step > self._warmup_steps:
            self._step_scheduler()

    def after_epoch(self) -> None:
        self.release()
        if self._per_epoch:
            self._step_scheduler()

    def catch_up(self, steps: int, epochs: int) -> None:
        """Bring a new torch scheduler to where it would be had it been there from the start."""
        for _ in range(epochs if self._per_epoch else steps - self._warmup_steps):
            self._step_scheduler()

    def decide(self, metrics: Mapping[str, Any], watch: Watch | None) -> None:
        self.release()
        if isinstance(self._scheduler, ReduceLROnPlateau) and watch is not None:
            self._scheduler.step(watch.read(metrics))

    def _step_scheduler(self) -> None:
        if self._scheduler is not None and not isinstance(self._scheduler, ReduceLROnPlateau):
            # The schedule follows the iteration, also past a skipped update, which torch would warn about.
            torch_compat.mark_as_stepped(self._optimizer)
            self._scheduler.step()
