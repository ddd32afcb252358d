"""Following a metric: its name or a function of the metrics, and which way is better."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, Literal

from torch.optim.lr_scheduler import ReduceLROnPlateau

from samerun.base.errors import ConfigError, require_choice, suggestion
from samerun.base.scalars import is_scalar
from samerun.training.schedule import Schedule
from samerun.training.state import Results

Mode = Literal["min", "max"]
Watched = str | Callable[[Mapping[str, Any]], float]


@dataclass(frozen=True)
class Watch:
    metric: Watched
    mode: Mode

    @classmethod
    def of(cls, metric: Watched, mode: Mode | None, metrics: Mapping[str, Any]) -> "Watch":
        """Without `mode`, the metric of that name in `metrics` says which way is better."""
        require_choice("mode", mode, (None, "min", "max"))
        if mode is not None:
            return cls(metric, mode)
        known = {"loss": False, "epoch_loss": False} | {key: each.higher_is_better for key, each in metrics.items()}
        higher = next((value for key, value in known.items() if f"/{key}/" in f"/{metric}/"), None)
        if higher is None:
            is_unknown = isinstance(metric, str) and metric not in known
            hint = f"No metric is called {metric!r}. {suggestion(str(metric), known)} " if is_unknown else ""
            advice = 'with mode="min" or mode="max" (in a config, a key such as checkpoints.mode)'
            raise ConfigError(
                f"{hint}Say which way {label(metric)!r} is better{', if you log it yourself' * is_unknown}, {advice}."
            )
        return cls(metric, "max" if higher else "min")

    @classmethod
    def checked(
        cls,
        metric: Watched,
        mode: Mode | None,
        watcher: str,
        prefixes: Collection[str],
        of_evaluation: Mapping[str, Any],
        of_training: Mapping[str, Any],
        could_be_added: bool,
    ) -> "Watch":
        """For a trainer whose validation sets have `prefixes`. If a metric `could_be_added`, any name passes."""
        if not prefixes:
            raise ConfigError(
                f"{watcher} needs evaluations, and this run has none. "
                'Give it validation data and an evaluate_every other than "never", or leave it out.'
            )
        known = [prefix + name for prefix in prefixes for name in ("loss", *of_evaluation)]
        known += [f"train/{name}" for name in ("loss", "epoch_loss", *of_training)]
        watch = cls.of(metric, mode, {**of_training, **of_evaluation})
        is_possible = any(f"{watch.name}/".startswith(f"{name}/") for name in known)
        if isinstance(metric, str) and not is_possible and not could_be_added:
            raise watch.unknown(known)
        return watch

    @property
    def name(self) -> str:
        """A bare name means the validation metric."""
        name = label(self.metric)
        return name if name.startswith(("train/", "valid/")) or callable(self.metric) else f"valid/{name}"

    def read(self, metrics: Mapping[str, Any]) -> float:
        numbers = [name for name, value in metrics.items() if isinstance(value, Real)]
        if callable(self.metric):
            try:
                return float(self.metric(metrics))
            except KeyError as error:
                raise Watch(str(error.args[0]), self.mode).unknown(numbers) from error
        # A plain engine's metrics have no prefix. On a Trainer, a bare name could only be a training value.
        spellings = [self.name] if isinstance(metrics, Results) else [self.name, self.name.partition("/")[2]]
        name = next((name for name in spellings if name in set(metrics)), None)
        if name is None or not is_scalar(metrics[name]):
            raise self.unknown([name for name in numbers if "/" in name or not isinstance(metrics, Results)])
        return float(metrics[name])

    def improves(self, value: float, best: float | None, margin: float = 0.0) -> bool:
        """NaN is never best, and a tie keeps the earlier."""
        if best is None:
            return not math.isnan(value)
        return value < best - margin if self.mode == "min" else value > best + margin

    def unknown(self, names: list[str]) -> ConfigError:
        bare = [name.removeprefix("valid/") for name in names]
        wanted = self.name.removeprefix("valid/")
        return ConfigError(f"There is no metric {wanted!r} that is a single number. {suggestion(wanted, bare)}")

    def __str__(self) -> str:
        return f"{'lowest' if self.mode == 'min' else 'highest'} {self.name}"


def plateau_watches(schedules: Iterable[Schedule], best: Watch | None, has_loss: bool) -> list[tuple[Any, Watch]]:
    """Each of torch's `ReduceLROnPlateau`, with what it follows: the metric of the best model, or else the loss."""
    candidates, found = [best, Watch("valid/loss", "min") if has_loss else None], []
    for scheduler in (each.scheduler for each in schedules if isinstance(each.scheduler, ReduceLROnPlateau)):
        watch = next((each for each in candidates if each and each.mode == scheduler.mode), None)
        if watch is None:
            raise ConfigError(
                f"ReduceLROnPlateau(mode={scheduler.mode!r}) has no metric to follow. Give fit() validation data, "
                f"and name the metric in Checkpoints(best=..., mode={scheduler.mode!r})."
            )
        found.append((scheduler, watch))
    return found


def label(metric: Watched) -> str:
    return metric if isinstance(metric, str) else getattr(metric, "__name__", type(metric).__name__)
