"""The interface of a tracker, and the list of them that a run writes to."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from samerun.base import nested
from samerun.base.scalars import is_scalar
from samerun.engine.engine import Engine
from samerun.engine.events import Events, Phase
from samerun.tracking.history import Line, loggable

logger = logging.getLogger(__name__)


class Tracker:
    """Receives the lines of a run's history, in order. Only `write` has to be written.

    A line is a dict with `step`, `epoch`, and values by name: numbers, texts, or pictures with `png` bytes.
    """

    _lines: int | None = None  # counted here only on a plain engine; a Trainer counts them itself
    _guard: "Trackers | None" = None

    def open(self, folder: Path | None, lines: int | None) -> int:
        """The run goes on after its first `lines` lines; `None` if that is unknown. Forget any later ones.

        Returns how many lines this tracker has received. A Trainer sends it the ones that it lacks.
        """
        return lines or 0

    def write(self, lines: list[Line]) -> None:
        raise NotImplementedError

    def saved(self, lines: int) -> None:
        """The first `lines` lines are safe in a checkpoint. This may be called from another thread."""

    def close(self) -> None:
        pass

    def attach(self, engine: Engine, evaluator: Engine | None = None) -> None:
        """On a plain engine it gets each iteration's output and each epoch's metrics, and `evaluator`'s too."""
        engine.parts.add_handler(self)
        if engine.keeps_history:
            return
        engine.add_phase(Events.STARTED, Phase.PREPARE, self._start)
        engine.add_phase(Events.ITERATION_COMPLETED, Phase.LOG, lambda: self._send(engine, iteration_values(engine)))
        engine.add_phase(Events.EPOCH_COMPLETED, Phase.LOG, lambda: self._send(engine, _epoch_values(engine)))
        engine.add_phase(Events.COMPLETED, Phase.LOG, lambda: self._send(engine, engine.take_notes()))
        if evaluator is not None:

            def send_evaluation() -> None:
                evaluator.take_notes()
                self._send(engine, {f"valid/{name}": value for name, value in evaluator.state.metrics.items()})

            evaluator.add_phase(Events.COMPLETED, Phase.LOG, send_evaluation)

    def state_dict(self) -> dict[str, Any]:
        return {"lines": self._lines}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._lines = saved["lines"]

    def confirmation(self) -> Callable[[], None]:
        """On a plain engine: what to call once the lines that were sent up to now are final."""
        guard, lines = self._guard, self._lines or 0
        return lambda: None if guard is None else guard.saved(lines)

    def _start(self, engine: Engine) -> None:
        guard = self._guard = Trackers([self])
        held = guard.open(None, self._lines)
        self._lines = held.get(self, 0) if self._lines is None else self._lines

        def stop(kind: type[BaseException] | None, *_: object) -> None:
            if kind is None and engine.state.status == "finished":
                self.confirmation()()
            guard.close()
            self._guard = None

        engine.scope.push(stop)

    def _send(self, engine: Engine, values: dict[str, Any]) -> None:
        if self._guard is not None and (values := loggable(values)):
            self._lines = (self._lines or 0) + 1
            self._guard.write([{"step": engine.state.iteration, "epoch": engine.state.epoch, **values}])
            if not any(getattr(part, "saves_checkpoints", False) for part in engine.parts.values()):
                self.confirmation()()  # nothing will ever be repeated


class Trackers(list[Tracker]):
    """A tracker that fails is warned about and left out from then on. It never stops the run."""

    def open(self, folder: Path | None, lines: int | None) -> dict[Tracker, int]:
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


def iteration_values(engine: Engine) -> dict[str, Any]:
    """Of a plain engine: the numbers in its output, its running metrics, and what was logged."""
    return output_values(engine) | engine.take_notes() | engine.notes.timers.take()


def output_values(engine: Engine) -> dict[str, Any]:
    output = engine.state.output
    first = output[0] if isinstance(output, tuple | list) and output else output
    values = {"loss": first} | (output if isinstance(output, dict) else {})
    values |= engine.attached_metrics.report(only_running=True, if_computable=True)
    return {f"train/{name}": float(value) for name, value in nested.detach(values).items() if is_scalar(value)}


def _epoch_values(engine: Engine) -> dict[str, Any]:
    by_epoch = tuple(f"{name}/" for name, metric in engine.attached_metrics.items() if not metric.is_running)
    values = {f"train/{name}": value for name, value in engine.state.metrics.items() if f"{name}/".startswith(by_epoch)}
    return values | engine.take_notes()
