"""Choosing and pruning trials with Optuna.

The study is rebuilt from the record for each decision, and seeded by the trial's number. So a decision depends on the
trials before it and on nothing else, such as where the sweep was killed.
"""

import itertools
import random
from collections.abc import Mapping, Sequence
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState, create_trial

from samerun.engine.engine import Engine
from samerun.sweeps.space import Axis, Range, Settings, Space
from samerun.sweeps.trials import Curve, Record, Trial
from samerun.training.handler import Handler
from samerun.training.trainer import Trainer
from samerun.training.watch import Mode

_TRIALS_OF_A_RANGE = 20
_RANDOM_TRIALS = 5  # before TPE has enough to go by
_ATTEMPTS_AT_NEW_SETTINGS = 200
_TRIALS_BEFORE_PRUNING = 4
_PERCENT_BEFORE_PRUNING = 30


def grid(space: Space) -> list[Settings] | None:
    """`None` if the space has a range."""
    lists = [axis for axis in space.axes.values() if isinstance(axis, dict)]
    if len(lists) < len(space.axes):
        return None
    return [dict(zip(space.axes, texts, strict=True)) for texts in itertools.product(*lists)]


def planned_trials(space: Space, asked: int | None) -> int:
    cells = grid(space)
    return asked or _TRIALS_OF_A_RANGE if cells is None else min(asked or len(cells), len(cells))


def next_settings(space: Space, record: Record, planned: int) -> Settings | None:
    """Settings that no trial has had, if there are any."""
    tried, number = [trial.settings for trial in record.trials], len(record.trials)
    if (cells := grid(space)) is not None:
        if planned < len(cells):  # the first cells in order would all share the first key's value
            random.Random(0).shuffle(cells)
        return next((cell for cell in cells if cell not in tried), None)
    distributions = {key: _distribution(axis) for key, axis in space.axes.items()}
    study = _study(record.mode, [_for_sampling(trial, space, distributions) for trial in record.trials])
    study.sampler = optuna.samplers.TPESampler(n_startup_trials=_RANDOM_TRIALS, seed=number)
    for attempt in range(_ATTEMPTS_AT_NEW_SETTINGS):
        drawn = study.ask(distributions).params
        settings = {key: x.spell(drawn[key]) if isinstance(x, Range) else drawn[key] for key, x in space.axes.items()}
        if settings not in tried:
            return settings
        study.sampler = optuna.samplers.RandomSampler(seed=number * _ATTEMPTS_AT_NEW_SETTINGS + attempt)
    return None


class Pruner(Handler):
    """Follows the best value of a run, and ends the run if that is far behind the `rivals` at the same point."""

    def __init__(self, space: Space, rivals: Sequence[Curve]) -> None:
        self._metric, self._mode, self._rivals = space.metric, space.mode, rivals
        # Whoever lists the settings wants to compare them, so a grid loses only a trial that is behind all others.
        self._percentile, self._rival = (100.0, "every") if grid(space) else (50.0, "the median")
        self.curve: Curve = {}
        self.has_pruned = False

    def before_fit(self, trainer: Trainer) -> None:
        self.watch = trainer.watch(self._metric, self._mode, "A sweep")

    def decide(self, trainer: Engine, metrics: Mapping[str, Any]) -> None:
        total, value = trainer.state.planned_steps(), self.watch.read(metrics)
        percent = 100 * trainer.state.iteration // total if total else 0  # a stream may have no known length
        if self.watch.improves(value, _best_at(self.curve, percent)):
            self.curve[percent] = value
        if (best := _best_at(self.curve, percent)) is not None and percent < 100 and self._is_hopeless(best, percent):
            self.has_pruned = True
            reason = f"Pruned: after {percent}% of the run, its {self._metric} is behind {self._rival} finished trial."
            trainer.terminate(reason=reason)

    def _is_hopeless(self, best: float, percent: int) -> bool:
        others = [value for curve in self._rivals if (value := _best_at(curve, percent)) is not None]
        study = _study(self.watch.mode, [create_trial(value=x, intermediate_values={percent: x}) for x in others])
        pruner = optuna.pruners.PercentilePruner(
            self._percentile, n_startup_trials=_TRIALS_BEFORE_PRUNING, n_warmup_steps=_PERCENT_BEFORE_PRUNING
        )
        return bool(pruner.prune(study, create_trial(state=TrialState.RUNNING, intermediate_values={percent: best})))

    def state_dict(self) -> dict[str, Any]:
        return {"curve": [list(point) for point in self.curve.items()], "has_pruned": self.has_pruned}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.curve, self.has_pruned = dict(saved["curve"]), saved["has_pruned"]


def _best_at(curve: Curve, percent: int) -> float | None:
    return curve.get(max((point for point in curve if point <= percent), default=-1))


def _study(mode: Mode, trials: Sequence[Any]) -> Any:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="minimize" if mode == "min" else "maximize")
    study.add_trials(trials)
    return study


def _distribution(axis: Axis) -> Any:
    if isinstance(axis, dict):
        return CategoricalDistribution(list(axis))
    if axis.is_whole:
        return IntDistribution(int(axis.low), int(axis.high), log=axis.is_log)
    return FloatDistribution(axis.low, axis.high, log=axis.is_log)


def _for_sampling(trial: Trial, space: Space, distributions: dict[str, Any]) -> Any:
    """A failed trial goes in as a pruned one, which TPE keeps away from. It would take no notice of a failure."""
    numbers = {key: x for key, x in space.values(trial.settings).items() if isinstance(space.axes[key], Range)}
    common = {"params": trial.settings | numbers, "distributions": distributions}
    if trial.status == "finished":
        return create_trial(value=trial.value, **common)
    return create_trial(
        state=TrialState.PRUNED, intermediate_values={} if trial.value is None else {0: trial.value}, **common
    )
