"""Learning from the columns of a table."""

import logging
from typing import Any

import torch
from torch import nn

from samerun import ConfigError, DataError, listing
from samerun.readers.tables import kinds
from samerun.readers.tables.features import Features, encode, fit_features, width_of

from . import networks
from .config import ClassifyConfig
from .kind import InputKind
from .rows import Rows

logger = logging.getLogger(__name__)


class Tabular(InputKind):
    @staticmethod
    def fit(rows: Rows, targets: list[str], config: ClassifyConfig) -> Features:
        table, named = rows.table, dict.fromkeys(targets, "target")
        for key in ("ignore", "numeric", "categorical"):
            for column in (table.require(name, f"data.{key} names") for name in config.data[key]):
                if named.setdefault(column, key) != key:
                    raise ConfigError(f"Column {column!r} is in both data.{named[column]} and data.{key}. Keep one.")
        known: dict[str, kinds.Kind] = {"numeric": "numeric", "categorical": "categorical"}
        stated = {column: known[key] for column, key in named.items() if key in known}
        features = fit_features(table, [each for each in table.columns if each in stated or each not in named], stated)
        detected = [f"{column} ({reason})" for column, reason in features["left_out"].items()]
        if width_of(features) == 0:
            raise DataError(
                f"{table.source} has no column to learn from. Left out: {listing(detected) or 'none'}. "
                "To use one all the same, name it in data.text, data.image, data.numeric or data.categorical."
            )
        if detected:
            logger.info("Columns left out: %s.", listing(detected, most=30))
        features["left_out"] |= {column: "ignored" for column, key in named.items() if key == "ignore"}
        return features

    @staticmethod
    def columns(features: Features) -> list[str]:
        return [*features["numeric"], *features["categorical"]]

    def model(self, outputs: list[str]) -> nn.Module:
        return networks.mlp(self.config.model, width_of(self.features), len(outputs))

    def dataset(self, rows: Rows, y: torch.Tensor, *, is_training: bool) -> Any:
        return torch.from_numpy(encode(rows.table, self.features)), y

    def logits(self, model: Any, x: Any) -> torch.Tensor:
        return torch.as_tensor(model(x))

    def summary(self) -> dict[str, Any]:
        return {**self.features, **{kind: list(self.features[kind]) for kind in ("numeric", "categorical")}}
