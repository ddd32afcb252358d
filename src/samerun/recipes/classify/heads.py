"""The loss and the metrics of targets that are classes."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from samerun import ConfigError, suggestion
from samerun.metrics import F1, Accuracy, ConfusionMatrix, Metric, MetricsLambda, Recall, RocAuc
from samerun.readers.tables.table import Table

from . import labels
from .config import Model
from .data import Preprocessing


class Heads:
    """`y` has a column for each target, with -100 where a row has no such label."""

    def __init__(self, fitted: Preprocessing, options: Model) -> None:
        self.classes = fitted["classes"]
        self._weights = {target: torch.tensor(each) for target, each in fitted["class_weights"].items()}
        self._options = options
        if unknown := [target for target in options.score_weights if target not in self.classes]:
            raise ConfigError(f"model.score_weights names {unknown[0]!r}. {suggestion(unknown[0], self.classes)}")

    @property
    def outputs(self) -> list[str]:
        is_alone = len(self.classes) == 1
        return [label if is_alone else f"{target}={label}" for target, own in self.classes.items() for label in own]

    def encode(self, table: Table) -> np.ndarray:
        return labels.encode(table, self.classes)

    def predictions(self, logits: torch.Tensor) -> dict[str, np.ndarray]:
        """For each target, the probability of each of its classes."""
        return {target: each.softmax(1).numpy(force=True) for target, each in self._split(logits).items()}

    def described(self, logits: torch.Tensor, y: torch.Tensor) -> list[list[str]]:
        found = zip(self.classes.values(), y.T.tolist(), self.predictions(logits.float()).values(), strict=True)
        return [
            [
                f"{names[at] if at >= 0 else '?'}: predicted {names[p.argmax()]} at {p.max():.0%}"
                for at, p in zip(*own, strict=True)
            ]
            for names, *own in found
        ]

    def summary(self) -> dict[str, Any]:
        return {"classes": self.classes}

    def _split(self, logits: torch.Tensor) -> dict[str, torch.Tensor]:
        return dict(zip(self.classes, logits.split(list(map(len, self.classes.values())), dim=1), strict=True))

    def compute_loss(self, logits: torch.Tensor, y: torch.Tensor) -> dict[str, Any]:
        scores, true, terms = self._split(logits), dict(zip(self.classes, y.T, strict=True)), {}
        for target, own in scores.items():
            weights = self._weights[target].to(own.device) if target in self._weights else None
            terms[target] = F.cross_entropy(own, true[target], weights, label_smoothing=self._options.label_smoothing)
        return {"loss": self._by_target(terms), "scores": scores, "labels": true}

    def scored(self, fold: Any, logits: torch.Tensor, table: Table) -> dict[str, Any]:
        """What these heads' metrics take, from the logits of a fold with the heads `fold`."""
        return dict(fold.compute_loss(logits.float(), torch.from_numpy(fold.encode(table))))

    def count(self, batch: Any) -> Any:
        """With class weights, the loss is divided by the summed weights of the labels."""
        known = {target: y[y >= 0].cpu() for target, y in zip(self.classes, batch[1].T, strict=True)}
        weights = self._weights
        return self._by_target({t: weights[t][y].double().sum() if t in weights else len(y) for t, y in known.items()})

    def metrics(self) -> dict[str, Metric]:
        if len(self.classes) == 1:
            return _metrics_of(*self.classes)
        own = {f"{target}/{name}": each for target in self.classes for name, each in _metrics_of(target).items()}
        weights = [self._options.score_weights.get(target, 1.0) for target in self.classes]
        combined = {
            "score": _mean([own[f"{target}/recall"] for target in self.classes], weights),
            "accuracy": _mean([own[f"{target}/accuracy"] for target in self.classes], [1.0] * len(weights)),
        }
        return combined | own

    def _by_target(self, values: Mapping[str, Any]) -> Any:
        return values if len(values) > 1 else next(iter(values.values()))


def _metrics_of(target: str) -> dict[str, Metric]:
    pair = functools.partial(_pair, target)
    return {
        "accuracy": Accuracy(pair),
        "recall": Recall(pair, average="macro"),
        "f1": F1(pair, average="macro"),
        "roc_auc": RocAuc(pair, softmax=True),
        "confusion": ConfusionMatrix(output_transform=pair),
    }


def _pair(target: str, output: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return output["scores"][target], output["labels"][target]


def _mean(metrics: list[Metric], weights: list[float]) -> Metric:
    if not sum(weights):
        raise ConfigError("model.score_weights are all 0. Give one of the targets a weight.")
    mean = MetricsLambda(
        lambda *values: sum(w * v for w, v in zip(weights, values, strict=True)) / sum(weights), *metrics
    )
    mean.higher_is_better = True
    return mean
