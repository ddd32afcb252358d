"""The trainer's schedules, for a plain engine."""

from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from samerun.base.errors import ConfigError
from samerun.engine.engine import Engine
from samerun.engine.events import Events, Phase
from samerun.training.handler import Handler
from samerun.training.learning_rates import LearningRates
from samerun.training.schedule import Schedule


class LearningRate:
    """Sets `optimizer`'s learning rate by `schedule` and any `ReduceOnPlateau`, and logs it as `lr`."""

    def __init__(self, optimizer: Optimizer, schedule: Schedule | LRScheduler | None = None) -> None:
        self._optimizer = optimizer
        self._schedule = Schedule.of(schedule)
        self._warmup_steps: int | None = None
        self._schedule.require_for(optimizer)
        if isinstance(self._schedule.scheduler, ReduceLROnPlateau):
            raise ConfigError("On a plain Engine, attach sr.handlers.ReduceOnPlateau instead of torch's scheduler.")

    def attach(self, engine: Engine) -> None:
        if engine.keeps_history:
            raise ConfigError("A Trainer takes its schedule as Trainer(schedule=...).")
        others = len(engine.parts.of_kind(LearningRate))
        self._suffix = f"_{others + 1}" if others else ""
        engine.parts.add_handler(self)
        engine.add_phase(Events.STARTED, Phase.PREPARE, self._start)
        engine.add_phase(Events.ITERATION_STARTED, Phase.PREPARE, self._apply)
        engine.add_phase(
            Events.ITERATION_COMPLETED, Phase.SCHEDULE, lambda: self._rates.after_step(engine.state.iteration)
        )
        # Again, so that a handler which prints the learning rate at the end of an epoch sees the one in use.
        engine.add_phase(Events.EPOCH_COMPLETED, Phase.PREPARE, lambda: self._rates.apply(engine.state.iteration))
        engine.add_phase(Events.EPOCH_COMPLETED, Phase.SCHEDULE, lambda: self._rates.after_epoch())

    def state_dict(self) -> dict[str, Any]:
        scheduler = self._schedule.scheduler
        return {"warmup_steps": self._warmup_steps, "scheduler": scheduler and scheduler.state_dict()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._warmup_steps = saved["warmup_steps"]
        if self._schedule.scheduler is not None and saved["scheduler"] is not None:
            self._schedule.scheduler.load_state_dict(saved["scheduler"])

    def _start(self, engine: Engine) -> None:
        state, schedule = engine.state, self._schedule
        if self._warmup_steps is None or state.iteration == 0:
            self._warmup_steps = schedule.warmup.in_steps(state.epoch_length, state.planned_steps())
        length, handlers = (state.epoch_length, state.planned_steps()), engine.parts.of_kind(Handler)
        self._rates = LearningRates({"": self._optimizer}, {"": schedule}, {"": self._warmup_steps}, length, handlers)
        engine.scope.callback(self._rates.release)

    def _apply(self, engine: Engine) -> None:
        self._rates.apply(engine.state.iteration)
        for name, rate in self._rates.current().items():
            engine.log_buffer.add(name.replace("lr", f"lr{self._suffix}"), rate)
