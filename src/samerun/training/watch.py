"""Naming a metric, and saying which way is better."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from samerun.base.errors import ConfigError, suggestion
from samerun.metrics.metric import Metric


def full_name(name: str) -> str:
    """A bare name means the validation metric."""
    return name if name.startswith(("train/", "valid/")) else f"valid/{name}"


@dataclass(frozen=True)
class Watch:
    name: str
    mode: Literal["min", "max"]

    @classmethod
    def of(cls, name: str, mode: Literal["min", "max"] | None, metrics: Mapping[str, Metric]) -> "Watch":
        if mode is not None:
            return cls(full_name(name), mode)
        known = {"loss": False} | {key: metric.higher_is_better for key, metric in metrics.items()}
        higher = next((value for key, value in known.items() if f"/{key}/" in f"/{name}/"), None)
        if higher is None:
            hint = "" if name in known else f" If the name is wrong: {suggestion(name, known)}"
            raise ConfigError(f'Say which way {name!r} is better, with mode="min" or mode="max".{hint}')
        return cls(full_name(name), "max" if higher else "min")

    def read(self, metrics: Mapping[str, Any]) -> float:
        if self.name not in metrics:
            raise self.unknown(list(metrics))
        return float(metrics[self.name])

    def improves(self, value: float, best: float | None) -> bool:
        """NaN is never best, and a tie keeps the earlier."""
        if best is None:
            return not math.isnan(value)
        return value < best if self.mode == "min" else value > best

    def unknown(self, names: list[str]) -> ConfigError:
        bare = [name.removeprefix("valid/") for name in names]
        wanted = self.name.removeprefix("valid/")
        return ConfigError(f"There is no metric {wanted!r} to watch. {suggestion(wanted, bare)}")

    def __str__(self) -> str:
        return f"{'lowest' if self.mode == 'min' else 'highest'} {self.name}"
