"""Numeric targets: their scale, loss and metrics. The model learns standard scores, and users see their own units."""

import functools
from typing import Any, TypedDict

import numpy as np
import torch

from samerun import DataError
from samerun.metrics import Average, MeanAbsoluteError, MeanSquaredError, Metric, MetricsLambda
from samerun.readers.tables import numbers
from samerun.readers.tables.table import Table

_STRATA = 10
_LARGEST = 1e100


class Scale(TypedDict):
    unit: str
    decimal: str | None
    mean: float
    std: float


def values_of(table: Table, target: str, scale: Scale | None = None) -> np.ndarray:
    """With NaN where a row has none."""
    column = table.require(target, "holds the targets")
    found = _read(table, column, scale)
    values, is_word = found.values[found.indices], found.is_word[found.indices]
    for row in np.flatnonzero(is_word | (np.abs(values) >= _LARGEST))[:1].tolist():
        raise DataError(
            f"{table.location(column, row)}: {table.cell(column, row)!r} is not a finite number, and data.task is "
            "regression. Correct or empty the cell, or leave data.task out to predict classes."
        )
    return np.asarray(values)


def scale_of(table: Table, target: str) -> Scale:
    known = (values := values_of(table, target))[~np.isnan(values)]
    if not known.size or known.min() == known.max():
        raise DataError(
            f"Column {target!r} of {table.source} has no two different numbers among its training rows, so there is "
            "nothing to predict. Set data.target to another column."
        )
    unit, decimal = numbers.unit_of(table, target), _read(table, target, None).decimal
    return Scale(unit=unit, decimal=decimal, mean=float(known.mean()), std=float(known.std()))


def strata(table: Table, target: str) -> np.ndarray:
    """Rows of similar value, so that the held-out rows span the target's range."""
    ranks = np.argsort(np.argsort(values_of(table, target), kind="stable"))
    return np.asarray(ranks * np.clip(len(ranks) // _STRATA, 1, _STRATA) // len(ranks))


def _read(table: Table, column: str, scale: Scale | None) -> numbers.Numbers:
    if scale is None:
        return numbers.read_numbers(table, column, numbers.unit_of(table, column))
    return numbers.read_numbers(table, column, scale["unit"], scale["decimal"])


class RegressionHeads:
    """`y` has a column of standard scores for each target, with NaN where a row has none."""

    def __init__(self, scales: dict[str, Scale]) -> None:
        self.scales, self.outputs = scales, list(scales)
        self.classes: dict[str, list[str]] = {target: [] for target in scales}

    def encode(self, table: Table) -> np.ndarray:
        columns = [(values_of(table, t, own) - own["mean"]) / own["std"] for t, own in self.scales.items()]
        return np.array(columns, np.float32).T.copy()

    def compute_loss(self, logits: torch.Tensor, y: torch.Tensor) -> dict[str, Any]:
        """`logits` may have a middle axis for the members of an ensemble."""
        members = logits.float().view(len(y), -1, len(self.scales))
        scores, labels = (dict(zip(self.scales, each.T, strict=True)) for each in (members.mean(1), y))
        errors = (members - y.nan_to_num()[:, None]).square().mean(1).where(~y.isnan(), 0)
        return {"loss": self._by_target(errors.sum(0) / _known(y).clamp(min=1)), "scores": scores, "labels": labels}

    def scored(self, fold: Any, logits: torch.Tensor, table: Table) -> dict[str, Any]:
        """What these heads' metrics take, from the logits of a fold with the heads `fold`, whose scales differ."""
        scores = [
            (each - self.scales[t]["mean"]) / self.scales[t]["std"] for t, each in fold.predictions(logits).items()
        ]
        return self.compute_loss(torch.from_numpy(np.hstack(scores)), torch.from_numpy(self.encode(table)))

    def count(self, batch: Any) -> Any:
        return self._by_target(_known(batch[1]).tolist())

    def predictions(self, logits: torch.Tensor) -> dict[str, np.ndarray]:
        """A column for each target, in its own units."""
        columns = zip(self.scales.items(), logits.double().numpy(force=True).T, strict=True)
        return {target: (own["mean"] + own["std"] * scores)[:, None] for (target, own), scores in columns}

    def described(self, logits: torch.Tensor, y: torch.Tensor) -> list[list[str]]:
        true, predicted = self.predictions(y.cpu()), self.predictions(logits.cpu())
        return [[f"{a:.6g}: predicted {b:.6g}" for (a,), (b,) in zip(true[t], predicted[t], strict=True)] for t in true]

    def metrics(self) -> dict[str, Metric]:
        """With several targets, the plain names are means over them, as in scikit-learn."""
        own = {target: _metrics_of(target, scale["std"]) for target, scale in self.scales.items()}
        if len(own) == 1:
            return own.popitem()[1]
        means = {name: _derived(_mean, name == "r2", *(each[name] for each in own.values())) for name in _NAMES}
        return means | {f"{target}/{name}": each[name] for target, each in own.items() for name in _NAMES}

    def summary(self) -> dict[str, Any]:
        shown = {t: f"mean {own['mean']:.6g}, standard deviation {own['std']:.6g}" for t, own in self.scales.items()}
        return {"targets": shown}

    def _by_target(self, values: Any) -> Any:
        return dict(zip(self.scales, values, strict=True)) if len(self.scales) > 1 else values[0]


_NAMES = ("rmse", "mae", "r2")


def _known(y: torch.Tensor) -> torch.Tensor:
    return (~y.isnan()).sum(0)


def _metrics_of(target: str, std: float) -> dict[str, Metric]:
    pair = functools.partial(_pair, target)
    squared, moments = MeanSquaredError(pair), Average(functools.partial(_powers, target))
    return {
        "rmse": _derived(lambda error: std * error**0.5, False, squared),
        "mae": _derived(lambda error: std * error, False, MeanAbsoluteError(pair)),
        "r2": _derived(_r2, True, squared, moments),
    }


def _pair(target: str, output: Any) -> tuple[torch.Tensor, torch.Tensor]:
    is_known = ~output["labels"][target].isnan()
    return output["scores"][target][is_known], output["labels"][target][is_known]


def _powers(target: str, output: Any) -> torch.Tensor:
    y = _pair(target, output)[1].cpu().double()
    return torch.stack([y, y.square()], dim=1)


def _r2(error: float, moments: torch.Tensor) -> float:
    """0 if the targets do not vary, as in scikit-learn."""
    mean, mean_square = moments.tolist()
    return 1 - error / variance if (variance := mean_square - mean**2) > 1e-14 * mean_square else 0.0


def _mean(*values: float) -> float:
    return sum(values) / len(values)


def _derived(function: Any, higher_is_better: bool, *sources: Metric) -> Metric:
    metric = MetricsLambda(function, *sources)
    metric.higher_is_better = higher_is_better
    return metric
