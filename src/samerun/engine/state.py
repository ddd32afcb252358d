"""What handlers can see of a run."""

from typing import Any, Literal

Status = Literal["new", "running", "paused", "finished", "failed"]


class State:
    """Where a run stands. Iterations and epochs count from 1, and are 0 before the first."""

    _SAVED = ("iteration", "epoch", "epoch_iteration", "in_epoch", "epoch_length", "max_epochs", "occurrences")

    def __init__(self) -> None:
        self.iteration = 0
        self.epoch = 0
        self.epoch_iteration = 0
        self.in_epoch = False
        self.epoch_length: int | None = None
        self.max_epochs: int | None = None
        self.occurrences: dict[str, int] = {}
        self.status: Status = "new"
        self.is_spoiled = False  # a NaN has reached the model, which must not be saved
        self.is_starting_again = False  # true while STARTED fires for a resumed run
        self.batch: Any = None
        self.output: Any = None
        self.metrics: dict[str, Any] = {}

    def planned_steps(self) -> int | None:
        return None if self.epoch_length is None or self.max_epochs is None else self.epoch_length * self.max_epochs

    def has_done(self, epochs: int | None) -> bool:
        return self.epoch - self.in_epoch >= (epochs or 0)

    def open_epoch(self) -> None:
        self.epoch += 1
        self.epoch_iteration = 0
        self.in_epoch = True

    def count_iteration(self, change: int = 1) -> None:
        self.iteration += change
        self.epoch_iteration += change

    def state_dict(self) -> dict[str, Any]:
        """Includes any number or string that the user has set on the state, such as a custom event's counter."""
        ours = vars(State())
        added = {
            name: each for name, each in vars(self).items() if name not in ours and isinstance(each, int | float | str)
        }
        return {name: getattr(self, name) for name in self._SAVED} | {
            "occurrences": dict(self.occurrences),
            "added": added,
        }

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        for name in self._SAVED:
            setattr(self, name, saved[name])
        vars(self).update(saved["added"], occurrences=dict(self.occurrences))

    def __repr__(self) -> str:
        return f"State({self.status}, iteration={self.iteration}, epoch={self.epoch}, metrics={self.metrics})"
