"""The losses on preferences. Each gives a margin for every sample, which is positive if the model gets it right."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from samerun import BatchLoss, Update, log
from samerun.metrics import Average, Metric
from samerun.recipes.language import groups
from samerun.recipes.language.experts import Router
from samerun.recipes.language.groups import Group
from samerun.recipes.language.packing import Route

from .config import Method
from .reference import Reference, summed_log_probabilities

Batch = Sequence[Group]

_OWN, _MISMATCHED = slice(0, 1), slice(1, 2)  # of the replies in a group for KTO
_TIE = 1e-4  # until the first update all margins are 0, but for rounding


@dataclass(frozen=True)
class Objective:
    method: Method
    route: Route
    reference: Reference
    router: Router | None

    def step_fn(self) -> Any:
        """KTO's loss depends on the whole batch. In training, `update` spares the mismatched replies their gradient."""
        return BatchLoss(self._both_ratios, self._kto_of_batch) if self.method.loss == "kto" else self.on_pairs

    def update(self, u: Update) -> None:
        step: Any = self.on_pairs
        if is_kto := self.method.loss == "kto":
            step = functools.partial(self._on_labels, u.map(self._mismatched_ratios).mean().item())

        def forward(model: Any, batch: Batch) -> Any:
            return groups.hidden_states(model, _only(batch, _OWN) if is_kto else batch, self.route)

        if self.router is None:
            u.backward(step)
        else:
            self.router.backward(u, step, len, "preference", forward)
        u.step()

    def on_pairs(self, model: Any, batch: Batch) -> dict[str, Any]:
        method = self.method
        lengths = torch.tensor([list(map(len, each.replies)) for each in batch], device=model.device)
        if method.loss == "reward":
            margins = _lead(groups.scores(model, batch, self.route))
            return _output(model, -F.logsigmoid(margins), margins)
        if method.loss == "simpo":
            margins = method.beta * _lead(summed_log_probabilities(model, batch, self.route) / lengths)
            return _output(model, -F.logsigmoid(margins - method.gamma), margins)
        ratios = self._ratios(model, batch)
        margins = method.beta * _lead(ratios)
        if method.loss == "ipo":
            return _output(model, (_lead(ratios / lengths) - 1 / (2 * method.beta)) ** 2, margins)
        return _output(model, -F.logsigmoid(margins), margins)

    def _ratios(self, model: Any, batch: Batch, replies: slice = slice(None)) -> Tensor:
        """The logarithm of how much likelier each reply has become than it was under the reference."""
        own = summed_log_probabilities(model, _only(batch, replies), self.route)
        return own - self.reference.of(batch)[:, replies].to(own.device)

    def _mismatched_ratios(self, model: Any, batch: Batch) -> Tensor:
        return self._ratios(model, batch, _MISMATCHED)

    def _on_labels(self, drift: float, model: Any, batch: Batch) -> dict[str, Any]:
        return self._kto(model, self._ratios(model, batch, _OWN)[:, 0], _labels(batch, model), drift)

    def _both_ratios(self, model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._ratios(model, batch), _labels(batch, model)

    def _kto_of_batch(self, model: Any, outputs: tuple[Tensor, Tensor]) -> dict[str, Any]:
        ratios, is_good = outputs
        return self._kto(model, ratios[:, 0], is_good, ratios[:, 1].mean().item())

    def _kto(self, model: Any, ratios: Tensor, is_good: Tensor, drift: float) -> dict[str, Any]:
        """`drift` estimates the KL divergence from the reference, and so is not taken below 0."""
        margins = self.method.beta * (ratios - max(drift, 0)) * torch.where(is_good, 1, -1)
        return _output(model, torch.where(is_good, 1, self.method.undesirable_weight) * (-margins).sigmoid(), margins)


def metrics() -> dict[str, Metric]:
    found: dict[str, Metric] = {
        "accuracy": Average(lambda output: output["hits"]),
        "margin": Average(lambda output: output["margins"]),
    }
    for metric in found.values():
        metric.higher_is_better = True
    return found


def _output(model: Any, losses: Tensor, margins: Tensor) -> dict[str, Any]:
    hits = torch.where(margins.abs() < _TIE, 0.5, (margins > 0).float())
    if model.training:
        log("train/accuracy", hits.mean())
        log("train/margin", margins.mean())
    return {"loss": losses.mean(), "hits": hits, "margins": margins.detach()}


def _lead(pairs: Tensor) -> Tensor:
    return pairs[:, 0] - pairs[:, 1]


def _only(batch: Batch, replies: slice) -> Batch:
    return [each.with_replies(each.replies[replies]) for each in batch]


def _labels(batch: Batch, model: Any) -> Tensor:
    return torch.tensor([each.more["label"] for each in batch], device=model.device)
