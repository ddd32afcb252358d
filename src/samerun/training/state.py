"""A trainer's state: what handlers see, and what the trainer itself has to remember."""

from dataclasses import dataclass, field
from typing import Any

from samerun.base.errors import ConfigError
from samerun.data.batches import GlobalBatch, Position
from samerun.engine.state import State

# The names of `Position`'s fields in a checkpoint.
_SAVED_POSITION = ("sweep", "offset", "ends_sweep", "bookmark", "needs_earlier_sweeps")


class Results(dict[str, Any]):
    """Keys are `train/NAME` and `valid/NAME`. A bare name finds the validation value, else the training one."""

    def _key(self, name: Any) -> Any:
        spellings = (name, f"valid/{name}", f"train/{name}")
        return next((key for key in spellings if dict.__contains__(self, key)), name)

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(self._key(name))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(self._key(name))

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(self._key(name), default)


class TrainerState(State):
    def __init__(self, progress: "Progress") -> None:
        self._progress = progress
        self.global_batch: GlobalBatch | None = None
        self.counts: dict[str, float] = {}  # what each term of the last update's loss was a mean over
        self.stepped: list[str] = []  # the names of the optimizers that stepped in it
        self.fingerprint: str | None = None  # of the final weights, once the run has finished
        super().__init__()
        self.metrics = Results()

    def own_names(self) -> set[str]:
        return super().own_names() | {"_progress", "global_batch", "counts", "stepped", "fingerprint"}

    def planned_steps(self) -> int | None:
        return self._progress.total_steps

    def open_fit(self, data: Any, steps: int | None) -> None:
        vars(self).update(dataloader=data, max_iters=steps, fingerprint=None)
        self.open_run()

    @property
    def dataloader(self) -> Any:
        return vars(self).get("dataloader")

    @dataloader.setter
    def dataloader(self, data: Any) -> None:
        if vars(self).get("status") == "running" and data is not self.dataloader:
            raise ConfigError(
                "A Trainer's data is fixed while it runs, so that a resume can find its place. To go on with other "
                "data, call fit() again with it, more epochs or steps, and accept_changes=True."
            )
        vars(self)["dataloader"] = data

    @property
    def batch_size(self) -> int:
        """The number of samples in this iteration, on all ranks together."""
        return 0 if self.global_batch is None else self.global_batch.size

    @property
    def samples(self) -> list[Any]:
        """The indices of this rank's samples in the dataset, or their positions in the stream."""
        micro_batches = [] if self.global_batch is None else self.global_batch.micro_batches
        return [sample for micro in micro_batches for sample in micro.samples]

    @property
    def batch(self) -> Any:
        """Joined from its micro-batches only when a handler asks."""
        return None if self.global_batch is None else self.global_batch.joined()

    @batch.setter
    def batch(self, value: Any) -> None:
        if value is not None:
            raise ConfigError(
                "A Trainer's batch is split into micro-batches before handlers see it. Change it in the step instead."
            )


@dataclass
class Progress:
    """How far the run has come, beyond the counters of its state. All of it is in each checkpoint."""

    position: Position = field(default_factory=Position)
    settings: dict[str, Any] = field(default_factory=dict)  # what the result depends on
    conditions: dict[str, Any] = field(default_factory=dict)  # what only its last bits depend on
    length: str = ""
    total_steps: int | None = None
    warmup_steps: dict[str, int] = field(default_factory=dict)  # by optimizer
    evaluated_at: int | None = None
    best_step: int | None = None
    best_value: float | None = None
    skipped_updates: int = 0
    has_learned: bool = False
    epoch_losses: dict[str, tuple[float, float]] = field(default_factory=dict)  # by term: weighted sum, weight
    fitted_sizes: dict[str, int] = field(default_factory=dict)  # what micro_batch_size="auto" has come down to
    history_lines: int = 0
    terminated: bool = False
    finished: bool = False
    mid_step: bool = False  # an exception has left an iteration half done, which must not be saved

    def state_dict(self) -> dict[str, Any]:
        position = dict(zip(_SAVED_POSITION, self.position, strict=True))
        return {**vars(self), "position": position, "warmup_steps": self.warmup_steps.get("", self.warmup_steps)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.fitted_sizes.clear()  # in place, since the evaluator holds it too
        self.fitted_sizes |= saved["fitted_sizes"]
        vars(self).update(
            saved,
            fitted_sizes=self.fitted_sizes,
            position=Position(*(saved["position"][name] for name in _SAVED_POSITION)),
        )
        if isinstance(saved["warmup_steps"], int):  # that of a lone optimizer
            self.warmup_steps = {"": saved["warmup_steps"]}
