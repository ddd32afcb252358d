"""The trainer's progress bar, for a plain engine."""

import logging
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

from samerun.base import nested
from samerun.base.errors import ConfigError, suggestion
from samerun.base.scalars import is_scalar
from samerun.engine.engine import Engine
from samerun.engine.events import Events, Phase
from samerun.tracking import logs
from samerun.tracking.engine_log import output_values
from samerun.tracking.history import Line
from samerun.tracking.progress import ProgressDisplay

logger = logging.getLogger(__name__)

# Ignite passes these on to tqdm. They say how its bar looks, and ours has one look.
_TQDM_LOOKS = ("bar_format", "ascii", "colour", "dynamic_ncols", "ncols", "position", "unit", "file", "mininterval")


class ProgressBar:
    """Shows the numbers in the engine's output and its running metrics, and lets handlers' messages through.

    With `persist`, each epoch leaves a line behind. `desc` goes before the numbers.
    """

    def __init__(self, persist: bool = False, *, desc: str = "", disable: bool = False, **looks: Any) -> None:
        if unknown := [name for name in looks if name not in _TQDM_LOOKS]:
            choices = suggestion(unknown[0], ("persist", "desc", "disable", *_TQDM_LOOKS))
            raise ConfigError(f"ProgressBar has no option {unknown[0]!r}. {choices}")
        self._persist, self._desc, self._is_disabled = persist, desc, disable

    def attach(
        self,
        engine: Engine,
        metric_names: Sequence[str] | str | None = None,
        output_transform: Callable[[Any], Any] | None = None,
        event_name: Hashable = Events.ITERATION_COMPLETED,
        closing_event_name: Hashable = Events.EPOCH_COMPLETED,
        state_attributes: Sequence[str] = (),
    ) -> None:
        """`metric_names`, which may be "all", and `output_transform` choose other numbers than the usual ones."""
        if engine.keeps_history:
            raise ConfigError("A Trainer has a progress bar already. Runtime(progress=False) turns it off.")
        if isinstance(metric_names, str) and metric_names != "all":
            raise ConfigError(f'metric_names takes "all" or a list of names: [{metric_names!r}].')
        state = engine.state

        def line() -> Line:
            values = {name: getattr(state, name) for name in state_attributes or ()}
            names = state.metrics if metric_names == "all" else metric_names or ()
            values |= {name: state.metrics.get(name) for name in names}
            if output_transform is not None:
                output = output_transform(state.output)
                values |= output if isinstance(output, Mapping) else {"output": output}
            chosen = {f"train/{name}": float(each) for name, each in nested.detach(values).items() if is_scalar(each)}
            usual = output_values(engine) if metric_names is None and output_transform is None else {}
            return {"step": state.iteration, "epoch": state.epoch, "lr": state.metrics.get("lr"), **usual, **chosen}

        if not self._is_disabled:
            engine.add_phase(
                Events.STARTED, Phase.PREPARE, lambda: self._start(engine, line, event_name, closing_event_name)
            )

    def log_message(self, message: str) -> None:
        """Print above the bar."""
        print(message)

    def _start(self, engine: Engine, line: Callable[[], Line], event: Hashable, closing_event: Hashable) -> None:
        state, scope = engine.state, engine.scope
        display, shown_at = _Display(state.iteration, state.planned_steps(), self._desc), state.iteration

        def advance() -> None:
            nonlocal shown_at
            steps, shown_at = state.iteration - shown_at, state.iteration
            display.advance(state.iteration, steps * (nested.count_samples(state.batch) or 1), line)

        scope.enter_context(logs.to_terminal("info"))
        scope.enter_context(display.shown())
        scope.enter_context(engine.add_phase(event, Phase.LOG, advance))
        if self._persist:
            scope.enter_context(engine.add_phase(closing_event, Phase.LOG, lambda: display.leave(line())))


class _Display(ProgressDisplay):
    def __init__(self, first_step: int, total_steps: int | None, title: str) -> None:
        super().__init__(first_step, total_steps, enabled=True)
        self._title = title

    def leave(self, line: Line) -> None:
        logger.info("%s", self._describe(line, time.monotonic() - self._started))

    def _describe(self, line: Line, seconds: float) -> str:
        return f"{self._title}  {super()._describe(line, seconds)}".lstrip()
