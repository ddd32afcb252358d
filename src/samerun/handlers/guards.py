"""Handlers that step in when numbers stop being finite, or when time is up."""

import logging
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from samerun.base import nested
from samerun.base.durations import seconds_in
from samerun.base.errors import ConfigError, require_count
from samerun.engine.engine import Engine
from samerun.engine.events import Events, Phase
from samerun.training.handler import Handler
from samerun.training.trainer import Trainer

logger = logging.getLogger(__name__)


class SkipNonFinite(Handler):
    """Skips up to `limit` updates in a row whose loss or gradient is not finite. One more is an error."""

    def __init__(self, limit: int = 3) -> None:
        require_count("limit", limit)
        self._limit = limit
        self._skipped_at: int | None = None
        self._in_a_row = 0
        self._stalled: set[str] = set()  # the optimizers that have not stepped since they were skipped

    def skips_non_finite(self, trainer: Trainer, names: list[str]) -> bool:
        if self._in_a_row >= self._limit:
            logger.warning("SkipNonFinite has skipped %d updates in a row, which is its limit.", self._in_a_row)
            return False
        self._in_a_row += 1
        self._skipped_at = trainer.state.iteration
        self._stalled.update(names)
        return True

    def after_update(self, trainer: Trainer) -> None:
        if self._skipped_at != trainer.state.iteration:
            self._stalled.difference_update(trainer.state.stepped)
        if not self._stalled:
            self._in_a_row = 0

    def state_dict(self) -> dict[str, Any]:
        return {"in_a_row": self._in_a_row, "stalled": sorted(self._stalled)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._in_a_row, self._stalled, self._skipped_at = saved["in_a_row"], set(saved.get("stalled", ())), None


class TerminateOnNan:
    """Terminates a plain engine whose output holds a NaN or an infinity. `Checkpoint` then saves nothing more."""

    def __init__(self, output_transform: Callable[[Any], Any] | None = None) -> None:
        self._output_transform = output_transform

    def attach(self, engine: Engine) -> None:
        if engine.keeps_history:
            raise ConfigError("A Trainer stops on a NaN by itself. To go on instead, use SkipNonFinite.")
        engine.add_phase(Events.ITERATION_COMPLETED, Phase.DECIDE, self)

    def __call__(self, engine: Engine) -> None:
        output = engine.state.output
        for leaf in nested.leaves(output if self._output_transform is None else self._output_transform(output)):
            if not _is_finite(leaf):
                logger.warning("The output of iteration %d is not finite, so the run ends.", engine.state.iteration)
                engine.state.is_spoiled = True
                engine.terminate(reason="Its output was not finite.")
                return


class TimeLimit:
    """Pauses the run, ready to resume, at the first step that ends after `limit`, such as `"4 hours"`.

    Each start has the whole limit. A number is seconds.
    """

    def __init__(self, limit: str | float) -> None:
        self._seconds = seconds_in(limit, "TimeLimit")

    def attach(self, engine: Engine) -> None:
        engine.add_phase(Events.STARTED, Phase.PREPARE, self._start)
        engine.add_phase(Events.ITERATION_COMPLETED, Phase.DECIDE, self._check)

    def _start(self) -> None:
        self._deadline = time.monotonic() + self._seconds

    def _check(self, engine: Engine) -> None:
        if time.monotonic() >= self._deadline:
            logger.info("The time limit is reached.")
            engine.interrupt(reason="It reached its time limit.")


def _is_finite(value: Any) -> bool:
    if isinstance(value, torch.Tensor):
        return bool(value.isfinite().all())
    is_float = isinstance(value, float | np.floating) or (isinstance(value, np.ndarray) and value.dtype.kind == "f")
    return not is_float or bool(np.isfinite(value).all())
