"""Perplexity from a step's mean cross-entropy, since the full logits never exist."""

from collections.abc import Mapping
from typing import Any, ClassVar

import torch

from samerun.metrics import Metric, NotComputableError


class Perplexity(Metric):
    merge: ClassVar[Mapping[str, Any]] = {"_total": "sum", "_count": "sum"}
    higher_is_better = False

    def reset(self) -> None:
        self._total, self._count = 0.0, 0

    def update(self, output: Any) -> None:
        self._total += output["cross_entropy"].item() * output["targets"]
        self._count += output["targets"]

    def compute(self) -> float:
        if not self._count:
            raise NotComputableError("Perplexity needs at least one target token.")
        return torch.tensor(self._total / self._count, dtype=torch.float64).exp().item()  # math.exp raises on overflow
