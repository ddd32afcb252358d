"""What handlers can see of a run."""

import time
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from samerun.base.errors import ConfigError
from samerun.engine.events import COUNTED_IN, Events

Status = Literal["new", "running", "paused", "finished", "failed"]


class Times(dict[Any, float | None]):
    """The seconds that the last epoch and the run took, by the event that ends each, or by that event's name."""

    def __missing__(self, event: Any) -> float | None:
        if not isinstance(event, Events):
            raise KeyError(event)
        return self[event.name]


class State:
    """Where a run stands. Iterations and epochs count from 1, and are 0 before the first.

    It has `iteration`, `epoch`, `epoch_length`, `max_epochs`, `max_iters`, `dataloader`, `batch`, `output`, `metrics`,
    `status` and `times`: the seconds of the last epoch under "EPOCH_COMPLETED", and of the run under "COMPLETED".
    """

    _SAVED = ("iteration", "epoch", "epoch_iteration", "in_epoch", "epoch_length", "max_epochs", "occurrences")

    def __init__(self, **attributes: Any) -> None:
        self.iteration = 0
        self.epoch = 0
        self.epoch_iteration = 0
        self.in_epoch = False
        self.epoch_length: int | None = None
        self.max_epochs: int | None = None
        self.max_iters: int | None = None
        self.occurrences: dict[str, int] = {}
        self.status: Status = "new"
        self.is_spoiled = False  # a NaN has reached the model, which must not be saved
        self.is_starting_again = False  # true while STARTED fires for a resumed run
        self.batch: Any = None
        self.output: Any = None
        self.metrics: dict[str, Any] = {}
        self.dataloader: Iterable[Any] | None = None
        self.times = Times(EPOCH_COMPLETED=None, COMPLETED=None)
        self.state_dict_user_keys: list[str] = []
        self._run_began = self._epoch_began = time.perf_counter()
        vars(self).update(attributes)

    def own_names(self) -> set[str]:
        """Any other attribute is the user's."""
        return set(vars(State()))

    def planned_steps(self) -> int | None:
        if self.max_iters is not None:
            return self.max_iters
        return None if self.epoch_length is None or self.max_epochs is None else self.epoch_length * self.max_epochs

    def get_event_attrib_value(self, event: Events) -> int:
        """The epoch or the iteration, whichever `event` is counted in."""
        if event not in COUNTED_IN:
            raise ConfigError(f"{event} is counted in neither epochs nor iterations. Read its own counter instead.")
        return int(getattr(self, COUNTED_IN[event]))

    def has_done(self, epochs: int | None) -> bool:
        return self.epoch - self.in_epoch >= (epochs or 0)

    def is_over(self) -> bool:
        """Whether the run has reached `max_epochs` or `max_iters`. An epoch with no batch left must close first."""
        if self.max_iters is None:
            return self.has_done(self.max_epochs)
        return self.iteration >= self.max_iters and not (self.in_epoch and self.epoch_iteration == self.epoch_length)

    def open_run(self) -> None:
        self._run_began = self._epoch_began = time.perf_counter()
        self.times = Times(EPOCH_COMPLETED=0.0, COMPLETED=0.0)

    def open_epoch(self) -> None:
        self.epoch += 1
        self.epoch_iteration = 0
        self.in_epoch = True
        self._epoch_began = time.perf_counter()

    def close_epoch(self) -> None:
        """Called again after the handlers of `EPOCH_COMPLETED`, it adds their time. So does `close_run`."""
        self.in_epoch = False
        self.times["EPOCH_COMPLETED"] = time.perf_counter() - self._epoch_began

    def close_run(self) -> None:
        self.times["COMPLETED"] = time.perf_counter() - self._run_began

    def count_iteration(self, change: int = 1) -> None:
        self.iteration += change
        self.epoch_iteration += change

    def state_dict(self) -> dict[str, Any]:
        """Includes any number or string that the user has set on the state, such as a custom event's counter."""
        ours = self.own_names()
        added = {
            name: each for name, each in vars(self).items() if name not in ours and isinstance(each, int | float | str)
        }
        if missing := [name for name in self.state_dict_user_keys if not hasattr(self, name)]:
            raise ConfigError(f"state_dict_user_keys has {missing[0]!r}. Set engine.state.{missing[0]} before the run.")
        added |= {name: getattr(self, name) for name in self.state_dict_user_keys}
        return {name: getattr(self, name) for name in self._SAVED} | {
            "occurrences": dict(self.occurrences),
            "added": added,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for name in self._SAVED:
            setattr(self, name, saved[name])
        vars(self).update(saved["added"], occurrences=dict(self.occurrences))

    def __repr__(self) -> str:
        return f"State({self.status}, iteration={self.iteration}, epoch={self.epoch}, metrics={self.metrics})"
