"""The base class of TensorBoard, WandB, MLflow and a user's own trackers."""

from pathlib import Path

from samerun.base.errors import ConfigError
from samerun.engine.engine import Engine
from samerun.engine.state import Status
from samerun.tracking.engine_log import EngineLog
from samerun.tracking.history import Line


class Tracker:
    """Receives the lines of a run's history, in order. A subclass must implement `write`.

    A line is a dict with `step`, `epoch`, and values by name: numbers, texts, or pictures with `png` bytes.
    """

    def open(self, folder: Path | None, lines: int) -> int:
        """The run goes on after its first `lines` lines. Forget any later ones.

        Returns how many lines this tracker has received. It is then sent the ones that it lacks.
        """
        return lines

    def write(self, lines: list[Line]) -> None:
        """The next lines. Until `saved` covers them, a resume may send them again."""
        raise NotImplementedError

    def saved(self, lines: int) -> None:
        """The first `lines` lines are safe in a checkpoint. This may be called from another thread."""

    def ended(self, status: Status) -> None:
        """Just before `close`: "finished", "paused" or "failed", or "running" if a rollback will open it again."""

    def close(self) -> None:
        """Release what `open` took."""

    def attach(self, engine: Engine, evaluator: Engine | None = None, *, name: str = "valid") -> None:
        """On a plain engine it gets each iteration's output, each epoch's metrics, and `evaluator`'s under `name`."""
        engine.parts.add_handler(self)
        if engine.keeps_history and evaluator is not None:
            raise ConfigError("A Trainer logs its own evaluations. To log others, give them to sr.log in a handler.")
        if not engine.keeps_history:
            EngineLog.of(engine).add(self, evaluator, name)
