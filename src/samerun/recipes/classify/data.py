"""From the config to labelled rows as tensors."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

import torch

from samerun.base.errors import ConfigError, DataError, listing
from samerun.recipes.classify import labels
from samerun.recipes.classify.config import ClassifyConfig, Data
from samerun.recipes.tables.features import Features, encode, fit_features, width_of
from samerun.recipes.tables.kinds import Kind
from samerun.recipes.tables.reading import read_table
from samerun.recipes.tables.table import Table

logger = logging.getLogger(__name__)

_DIGITS_TARGET = "digit"


class Preprocessing(TypedDict):
    target: str
    classes: list[str]
    features: Features
    training_table: str  # its fingerprint
    valid_fraction: float


@dataclass(frozen=True)
class Labelled:
    table: Table
    skipped: int = 0  # rows of the file that had no label

    def tensors(self, fitted: Preprocessing) -> tuple[torch.Tensor, torch.Tensor]:
        target = self.table.require(fitted["target"], "holds the labels")
        y = labels.encode_labels(self.table, target, fitted["classes"])
        return torch.from_numpy(encode(self.table, fitted["features"])), torch.from_numpy(y)

    def summary(self, fitted: Preprocessing) -> dict[str, Any]:
        features = fitted["features"]
        return {
            "examples": len(self.table),
            "skipped": self.skipped,
            "classes": {fitted["target"]: fitted["classes"]},
            "numeric": list(features["numeric"]),
            "categorical": list(features["categorical"]),
            "left_out": features["left_out"],
        }


def prepare(config: ClassifyConfig) -> tuple[Labelled, Labelled, Preprocessing]:
    """The training and validation rows, and what was fitted on the training rows alone."""
    data = config.data
    whole, target = _training_table(data)
    classes = labels.classes_of(whole.table, target)
    if data.valid is None:
        train, valid = _split(whole, target, classes, config)
    else:
        train, valid = whole, _labelled(read(data.valid, data, [target, *whole.table.columns]), target)
    features = _fit(train.table, target, data)
    fraction = data.valid_fraction if data.valid is None else 0.0
    fitted = Preprocessing(
        target=target,
        classes=classes,
        features=features,
        training_table=whole.table.fingerprint(),
        valid_fraction=fraction,
    )
    return train, valid, fitted


def validation_rows(config: ClassifyConfig, fitted: Preprocessing) -> Labelled:
    """For a trained model: `data.valid`, or else the very rows that its training held out."""
    data = config.data
    if data.valid is not None:
        return _labelled(read(data.valid, data, [fitted["target"], *columns_needed(fitted)]), fitted["target"])
    whole, target = _training_table(data)
    if (whole.table.fingerprint(), data.valid_fraction) != (fitted["training_table"], fitted["valid_fraction"]):
        raise DataError(
            f"{whole.table.source} or data.valid_fraction is not what the model was trained with, so the rows "
            "that it never saw cannot be found. To evaluate on a table of your choice, add data.valid=FILE."
        )
    return _split(whole, target, fitted["classes"], config)[1]


def read(path: Path, data: Data, expected: list[str]) -> Table:
    return read_table(path, expected, encoding=data.encoding, decimal=data.decimal)


def columns_needed(fitted: Preprocessing) -> list[str]:
    return [*fitted["features"]["numeric"], *fitted["features"]["categorical"]]


def _training_table(data: Data) -> tuple[Labelled, str]:
    if data.train is None:
        if data.target not in (None, _DIGITS_TARGET):
            raise ConfigError(f"data.target is {data.target!r}, but no table was given. Add data.train=FILE.")
        return Labelled(_digits()), _DIGITS_TARGET
    table = read(data.train, data, [data.target] if data.target else [])
    if data.target is None:
        raise ConfigError(
            f"Say which column to predict, with data.target=COLUMN. The columns are: {listing(table.columns, most=30)}."
        )
    target = table.require(data.target, "data.target names")
    return _labelled(table, target), target


def _labelled(table: Table, target: str) -> Labelled:
    kept = labels.labelled_rows(table, table.require(target, "holds the labels"))
    if skipped := len(table) - len(kept):
        logger.warning(
            "%d of the %d rows of %s have no %s, and are skipped.", skipped, len(table), table.source, target
        )
    return Labelled(kept, skipped)


def _split(whole: Labelled, target: str, classes: list[str], config: ClassifyConfig) -> tuple[Labelled, Labelled]:
    table, fraction = whole.table, config.data.valid_fraction
    if fraction == 0:
        return whole, Labelled(table.take([]))
    train, valid = labels.stratified_split(labels.encode_labels(table, target, classes), fraction, config.train.seed)
    if not valid:
        raise DataError(f"{table.source} has one row per class, so none can be held out. Set data.valid_fraction=0.")
    return Labelled(table.take(train), whole.skipped), Labelled(table.take(valid))


def _fit(table: Table, target: str, data: Data) -> Features:
    named: dict[str, str] = {target: "target"}
    for key in ("ignore", "numeric", "categorical"):
        for column in (table.require(name, f"data.{key} names") for name in data[key]):
            if named.setdefault(column, key) != key:
                raise ConfigError(f"Column {column!r} is in both data.{named[column]} and data.{key}. Keep one.")
    kinds: dict[str, Kind] = {"numeric": "numeric", "categorical": "categorical"}
    stated = {column: kinds[key] for column, key in named.items() if key in kinds}
    features = fit_features(
        table, [column for column in table.columns if column in stated or column not in named], stated
    )
    detected = [f"{column} ({reason})" for column, reason in features["left_out"].items()]
    if width_of(features) == 0:
        raise DataError(
            f"{table.source} has no column to learn from. Left out: {listing(detected) or 'none'}. "
            "To use one all the same, name it in data.numeric or data.categorical."
        )
    if detected:
        logger.info("Columns left out: %s.", listing(detected, most=30))
    features["left_out"] |= {column: "ignored" for column, key in named.items() if key == "ignore"}
    return features


def _digits() -> Table:
    """1,797 digits of 8 by 8 pixels, by E. Alpaydin and C. Kaynak, as scikit-learn ships them."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    columns = {
        name: [str(int(value)) for value in pixels]
        for name, pixels in zip(digits.feature_names, digits.data.T, strict=True)
    }
    columns[_DIGITS_TARGET] = [str(label) for label in digits.target]
    return Table("scikit-learn's digits", columns, list(range(1, len(digits.target) + 1)))
