"""The trainer's progress bar, for a plain engine."""

from samerun.base import nested
from samerun.base.errors import ConfigError
from samerun.engine.engine import Engine
from samerun.engine.events import Events, Phase
from samerun.tracking import logs
from samerun.tracking.engine_log import output_values
from samerun.tracking.progress import ProgressDisplay


class ProgressBar:
    """Shows the numbers in the engine's output and its running metrics, and lets handlers' messages through."""

    def attach(self, engine: Engine) -> None:
        if engine.keeps_history:
            raise ConfigError("A Trainer has a progress bar already. Runtime(progress=False) turns it off.")
        engine.add_phase(Events.STARTED, Phase.PREPARE, self._start)

    def _start(self, engine: Engine) -> None:
        state = engine.state
        progress = ProgressDisplay(state.iteration, state.planned_steps(), enabled=True)

        def advance() -> None:
            def line() -> dict[str, object]:
                return {
                    "step": state.iteration,
                    "epoch": state.epoch,
                    "lr": state.metrics.get("lr"),
                    **output_values(engine),
                }

            progress.advance(state.iteration, nested.count_samples(state.batch) or 1, line)

        engine.scope.enter_context(logs.to_terminal("info"))
        engine.scope.enter_context(progress.shown())
        engine.scope.enter_context(engine.add_phase(Events.ITERATION_COMPLETED, Phase.LOG, advance))
