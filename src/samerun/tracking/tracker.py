"""The interface of a tracker, and the list of them that a run writes to."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from samerun.base.errors import ConfigError
from samerun.engine.engine import Engine
from samerun.tracking.history import Line

logger = logging.getLogger(__name__)


class Tracker:
    """Receives the lines of a run's history, in order. Only `write` has to be written.

    A line is a dict with `step`, `epoch`, and values by name: numbers, texts, or pictures with `png` bytes.
    """

    def open(self, folder: Path | None, lines: int) -> int:
        """The run goes on after its first `lines` lines. Forget any later ones.

        Returns how many lines this tracker has received. It is then sent the ones that it lacks.
        """
        return lines

    def write(self, lines: list[Line]) -> None:
        raise NotImplementedError

    def saved(self, lines: int) -> None:
        """The first `lines` lines are safe in a checkpoint. This may be called from another thread."""

    def close(self) -> None:
        pass

    def attach(self, engine: Engine, evaluator: Engine | None = None, *, name: str = "valid") -> None:
        """On a plain engine it gets each iteration's output, each epoch's metrics, and `evaluator`'s under `name`."""
        from samerun.tracking.engine_log import EngineLog  # which needs this module

        engine.parts.add_handler(self)
        if engine.keeps_history and evaluator is not None:
            raise ConfigError("A Trainer logs its own evaluations. To log others, give them to sr.log in a handler.")
        if not engine.keeps_history:
            history = EngineLog.of(engine)
            if evaluator is not None:
                history.follow(evaluator, name)


class Trackers(list[Tracker]):
    """A tracker that fails is warned about and left out from then on. It never stops the run."""

    def open(self, folder: Path | None, lines: int) -> dict[Tracker, int]:
        held = {}
        for tracker in list(self):
            with self.tolerating(tracker):
                held[tracker] = tracker.open(folder, lines)
        return held

    def write(self, lines: list[Line]) -> None:
        self._tell("write", lines)

    def saved(self, lines: int) -> None:
        self._tell("saved", lines)

    def close(self) -> None:
        self._tell("close")

    @contextmanager
    def tolerating(self, tracker: Tracker) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self[:] = [other for other in self if other is not tracker]
            logger.warning("%s has failed, and the run goes on without it: %s", type(tracker).__name__, error)

    def _tell(self, method: str, *arguments: Any) -> None:
        for tracker in list(self):
            with self.tolerating(tracker):
                getattr(tracker, method)(*arguments)
