"""Learning from the columns of a table."""

from typing import Any

import torch
from torch import nn

from samerun import ConfigError, DataError, listing
from samerun.readers import changes, progress
from samerun.readers.tables import kinds
from samerun.readers.tables.features import Features, encode, fit_features, widths_of

from . import networks
from .config import ClassifyConfig
from .kind import InputKind
from .rows import Rows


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
        features = fit_features(table, [each for each in table.cells if each in stated or each not in named], stated)
        detected = [f"{column} ({reason})" for column, reason in features["left_out"].items()]
        if not any(widths_of(features)):
            raise DataError(
                f"{table.source} has no column to learn from. Left out: {listing(detected) or 'none'}. "
                "To use one all the same, name it in data.text, data.image, data.numeric or data.categorical."
            )
        changes.note(f"columns left out, namely {listing(detected, most=30)}", table.source, len(detected))
        features["left_out"] |= {column: "ignored" for column, key in named.items() if key == "ignore"}
        return features

    @staticmethod
    def columns(features: Features) -> list[str]:
        return [*features["numeric"], *features["categorical"]]

    def model(self, outputs: list[str]) -> nn.Module:
        options, (numeric, categorical) = self.config.model, widths_of(self.features)
        if self.config.is_regression and options.name is None and options.hidden:
            return networks.MlpPair(options, numeric, numeric + categorical, len(outputs))
        return networks.mlp(options, numeric + categorical, len(outputs))

    def dataset(self, rows: Rows, y: torch.Tensor, *, is_training: bool) -> Any:
        with progress.doing("Encoding the table"):
            return torch.from_numpy(encode(rows.table, self.features)), y

    def logits(self, model: Any, x: Any) -> torch.Tensor:
        return torch.as_tensor(model(one_hot(x, self.features)))

    def summary(self) -> dict[str, Any]:
        return {**self.features, **{kind: list(self.features[kind]) for kind in ("numeric", "categorical")}}


def one_hot(x: torch.Tensor, features: Features) -> torch.Tensor:
    """The model's input. It is widened a batch at a time, since a whole table of it could take gigabytes."""
    if not features["categorical"]:
        return x
    numeric, categorical = widths_of(features)
    hot = x.new_zeros(len(x), categorical + 1).scatter_(1, x[:, numeric:].long(), 1.0)
    return torch.cat([x[:, :numeric], hot[:, :-1]], dim=1)
