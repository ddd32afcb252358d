"""The history of a plain `Engine`. Each line is built once, and sent to all of the engine's trackers."""

from collections.abc import Callable
from typing import Any

from samerun.base import nested
from samerun.base.errors import ConfigError
from samerun.base.scalars import is_scalar
from samerun.engine.engine import Engine
from samerun.engine.events import Events, Phase
from samerun.tracking.folder import RunFolder
from samerun.tracking.history import loggable
from samerun.tracking.journal import Journal, Sink


class EngineLog:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._lines = 0
        self._journal: Journal | None = None
        self._trackers: list[Sink] = []
        self._evaluators: dict[str, Engine] = {}
        engine.add_phase(Events.STARTED, Phase.PREPARE, self._open)
        engine.add_phase(Events.ITERATION_COMPLETED, Phase.LOG, self._log_iteration)
        engine.add_phase(Events.EPOCH_COMPLETED, Phase.LOG, self._log_epoch)
        engine.add_phase(Events.STARTED | Events.COMPLETED, Phase.LOG, lambda: self._write(engine.take_logged()))

    @classmethod
    def of(cls, engine: Engine) -> "EngineLog":
        if not engine.parts.of_kind(cls):
            engine.parts.add("history", cls(engine))
        return engine.parts.of_kind(cls)[0]

    def add(self, tracker: Sink, evaluator: Engine | None, name: str) -> None:
        if not any(each is tracker for each in self._trackers):
            self._trackers.append(tracker)
        if evaluator is not None:
            self._follow(evaluator, name)

    def _follow(self, evaluator: Engine, name: str) -> None:
        def log_evaluation() -> None:
            self._write({f"{name}/{key}": value for key, value in evaluator.state.metrics.items()})

        if name not in self._evaluators:
            self._evaluators[name] = evaluator
            evaluator.add_phase(Events.COMPLETED, Phase.LOG, log_evaluation)
        elif self._evaluators[name] is not evaluator:
            raise ConfigError(f'Another evaluator is logged as {name!r}. Give this one its own, as in name="test".')

    def settle(self) -> Callable[[], None]:
        """Write out every line so far, and return what to call once a checkpoint has made them final."""
        journal, lines = self._journal, self._lines
        if journal is not None:
            journal.flush()
        return lambda: None if journal is None else journal.trackers.saved(lines)

    def state_dict(self) -> dict[str, Any]:
        return {"lines": self._lines}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._lines = saved["lines"]

    def _open(self) -> None:
        engine, state = self._engine, self._engine.state
        folder = None if engine.run_dir is None else RunFolder(engine.run_dir)
        has_work = not (engine.should_terminate or state.is_over())
        journal = self._journal = Journal(folder, self._trackers, self._lines, state.iteration, has_work)
        self._lines = journal.length

        @engine.scope.push
        def close(kind: Any, error: Any, traceback: Any) -> None:
            self._journal = None
            journal.close("failed" if error is not None or state.is_spoiled else state.status)

    def _log_iteration(self) -> None:
        self._write(output_values(self._engine) | self._engine.take_logged() | self._engine.log_buffer.timers.take())

    def _log_epoch(self) -> None:
        engine, metrics = self._engine, self._engine.attached_metrics
        by_epoch = tuple(f"{name}/" for name in metrics if not metrics.is_running(name))
        values = {
            f"train/{name}": value for name, value in engine.state.metrics.items() if f"{name}/".startswith(by_epoch)
        }
        self._write(values | engine.take_logged())

    def _write(self, values: dict[str, Any]) -> None:
        state = self._engine.state
        if self._journal is not None and not state.is_starting_again and (values := loggable(values)):
            self._journal.write({"step": state.iteration, "epoch": state.epoch, **values})
            self._lines = self._journal.length


def output_values(engine: Engine) -> dict[str, Any]:
    """The numbers in a plain engine's output, and its running metrics."""
    output = engine.state.output
    first = output[0] if isinstance(output, tuple | list) and output else output
    values = {"loss": first} | (output if isinstance(output, dict) else {})
    values |= engine.attached_metrics.report(only_running=True, if_computable=True)
    return {f"train/{name}": float(value) for name, value in nested.detach(values).items() if is_scalar(value)}
