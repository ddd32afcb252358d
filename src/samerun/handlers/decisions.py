"""Handlers that decide something from how a metric goes on."""

import logging
from collections.abc import Mapping
from typing import Any

from samerun.base.errors import ConfigError, require_choice, require_count
from samerun.engine.engine import Engine
from samerun.engine.events import Events, Phase
from samerun.handlers.learning_rate import LearningRate
from samerun.training.handler import Handler
from samerun.training.trainer import Trainer
from samerun.training.watch import Mode, Watch, Watched, label

logger = logging.getLogger(__name__)


class Patient(Handler):
    """Counts the evaluations since `metric` last improved."""

    _watch: Watch
    _reads_by_itself = False  # from an engine's metrics, rather than in a Trainer's phase

    def __init__(self, metric: Watched, mode: Mode | None, options: dict[str, Any]) -> None:
        if not (isinstance(metric, str) or callable(metric)):
            raise ConfigError(f"metric must be a name or a function of the metrics, not {metric!r}.")
        require_choice("mode", mode, (None, "min", "max"))
        self._metric = metric
        self._mode = mode
        self._options = options
        self.best: float | None = None
        self.misses = 0

    def attach(self, engine: Engine, evaluator: Engine | None = None) -> None:
        """On a plain engine it reads `evaluator`'s metrics after each of its runs, or else its own at each epoch."""
        # Another metric or direction is another handler, whose count starts anew.
        self.key = label(self._metric).removeprefix("valid/") + (f", {self._mode}" if self._mode else "")
        engine.parts.add_handler(self, self.key)
        if engine.keeps_history and evaluator is None:
            return
        source = evaluator or engine

        def decide() -> None:
            if engine.state.is_starting_again or engine.state.status != "running":
                return  # an evaluation at the start counts only once, and one at the end not at all
            self._watch = Watch.of(self._metric, self._mode, source.attached_metrics)
            self._count(engine, self._watch.read(source.state.metrics))

        self._reads_by_itself = True
        source.add_phase(Events.COMPLETED if evaluator else Events.EPOCH_COMPLETED, Phase.DECIDE, decide)

    def before_fit(self, trainer: Trainer) -> None:
        if not self._reads_by_itself:
            self._watch = trainer.watch(self._metric, self._mode, type(self).__name__)

    def decide(self, engine: Engine, metrics: Mapping[str, Any]) -> None:
        if not self._reads_by_itself:
            self._count(engine, self._watch.read(metrics))

    def resume_settings(self) -> dict[str, Any]:
        return {f"{type(self).__name__}.{name} ({self.key})": value for name, value in self._options.items()}

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "misses": self.misses, "rate_factor": self.lr_factor}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.best, self.misses, self.lr_factor = saved["best"], saved["misses"], saved["rate_factor"]

    def _count(self, engine: Engine, value: float) -> None:
        if self._watch.improves(value, self.best, self._margin()):
            self.best, self.misses = value, 0
        else:
            self.misses += 1
        self._act(engine)

    def _margin(self) -> float:
        raise NotImplementedError

    def _act(self, engine: Engine) -> None:
        raise NotImplementedError


class EarlyStopping(Patient):
    """Finishes the run after `patience` evaluations in a row that do not beat the best by more than `min_delta`.

    `metric` is a name, where a bare one means `valid/NAME`, or a function of the metrics. By default `mode` comes from
    the metric. The evaluation that closes a run feeds no decision.
    """

    def __init__(
        self, metric: Watched = "loss", *, mode: Mode | None = None, patience: int = 5, min_delta: float = 0.0
    ) -> None:
        require_count("patience", patience)
        if not min_delta >= 0:
            raise ConfigError(f"min_delta must be 0 or more, whichever way is better, not {min_delta!r}.")
        super().__init__(metric, mode, {"patience": patience, "min_delta": min_delta})

    def _margin(self) -> float:
        return float(self._options["min_delta"])

    def _act(self, engine: Engine) -> None:
        if self.misses >= self._options["patience"]:
            reason = f"{self._watch.name} has not improved in {self.misses} evaluations."
            logger.info("Stopping early: %s", reason)
            engine.terminate(reason=reason)


class ReduceOnPlateau(Patient):
    """Multiplies the learning rate by `factor` after more than `patience` evaluations without improvement.

    An improvement beats the best by the fraction `threshold`. The product of all reductions stays above `min_factor`.
    """

    def __init__(
        self,
        metric: Watched = "loss",
        *,
        mode: Mode | None = None,
        factor: float = 0.1,
        patience: int = 10,
        threshold: float = 1e-4,
        cooldown: int = 0,
        min_factor: float = 1e-8,
    ) -> None:
        require_count("patience", patience, least=0)
        require_count("cooldown", cooldown, least=0)
        for name, share in (("factor", factor), ("min_factor", min_factor)):
            if not 0 < share < 1:
                raise ConfigError(f"{name} must be above 0 and below 1, not {share!r}.")
        options = {"factor": factor, "patience": patience, "threshold": threshold, "cooldown": cooldown}
        super().__init__(metric, mode, options | {"min_factor": min_factor})
        self.cooling = 0

    def attach(self, engine: Engine, evaluator: Engine | None = None) -> None:
        super().attach(engine, evaluator)
        if not engine.keeps_history:
            engine.add_phase(Events.STARTED, Phase.PREPARE, _require_learning_rate)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"cooling": self.cooling}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self.cooling = saved["cooling"]

    def _margin(self) -> float:
        return abs(self.best or 0.0) * float(self._options["threshold"])

    def _act(self, engine: Engine) -> None:
        options = self._options
        if self.cooling:
            self.cooling, self.misses = self.cooling - 1, 0
        if self.misses > options["patience"]:
            self.lr_factor = max(self.lr_factor * options["factor"], options["min_factor"])
            self.cooling, self.misses = options["cooldown"], 0
            logger.info(
                "%s is on a plateau. The learning rate is now %.3g times its schedule.",
                self._watch.name,
                self.lr_factor,
            )


def _require_learning_rate(engine: Engine) -> None:
    if not engine.parts.of_kind(LearningRate):
        raise ConfigError("On a plain Engine, ReduceOnPlateau works through LearningRate(optimizer). Attach one too.")
