"""Turning a table's columns into a matrix. What is fitted is plain data, and is saved with the model."""

import logging
import math
from collections.abc import Collection
from typing import TypedDict

import numpy as np

from samerun.base.errors import DataError, listing
from samerun.readers.tables import categories, numbers
from samerun.readers.tables.kinds import Kind, kind_of, unit_of
from samerun.readers.tables.table import Table, name_key

logger = logging.getLogger(__name__)

# The rarest values of a column with more than this many are all encoded as "none of these".
_MAX_CATEGORIES = 200
# Standardised values are clipped to this, or one outlier would dominate its row.
_CLIP = 5.0


class Numeric(TypedDict):
    unit: str
    decimal: str | None
    mean: float
    scale: float
    flags_missing: bool


class Features(TypedDict):
    numeric: dict[str, Numeric]
    categorical: dict[str, list[str]]
    left_out: dict[str, str]  # with the reason


def fit_features(table: Table, columns: Collection[str], stated: dict[str, Kind]) -> Features:
    """`stated` has the column kinds that the user gave. The result does not depend on the order of the columns."""
    features = Features(numeric={}, categorical={}, left_out={})
    for column in sorted(columns, key=lambda name: (name_key(name), name)):
        kind = stated.get(column) or kind_of(table, column)
        if kind == "numeric":
            unit = unit_of(table, column)
            values, decimal = _numbers(table, column, unit, None)
            known = values[~np.isnan(values)]
            mean, scale = (float(known.mean()), float(known.std())) if known.size else (0.0, 1.0)
            features["numeric"][column] = Numeric(
                unit=unit, decimal=decimal, mean=mean, scale=scale or 1.0, flags_missing=known.size < values.size
            )
        elif kind == "categorical":
            counts = categories.distinct_values(_blanked(table.columns[column]), column)
            features["categorical"][column] = categories.in_order(dict(counts.most_common(_MAX_CATEGORIES)))
        else:
            features["left_out"][column] = kind
    return features


def width_of(features: Features) -> int:
    numeric = sum(1 + column["flags_missing"] for column in features["numeric"].values())
    return numeric + sum(map(len, features["categorical"].values()))


def encode(table: Table, features: Features) -> np.ndarray:
    """Numbers are standardised, and a missing one becomes the mean. Categories are one-hot."""
    matrix, at = np.zeros((len(table), width_of(features)), dtype=np.float32), 0
    for name, fitted in features["numeric"].items():
        values, _ = _numbers(table, table.require(name, "the model needs"), fitted["unit"], fitted["decimal"])
        matrix[:, at] = np.nan_to_num((values - fitted["mean"]) / fitted["scale"]).clip(-_CLIP, _CLIP)
        if fitted["flags_missing"]:
            matrix[:, at + 1] = np.isnan(values)
        at += 1 + fitted["flags_missing"]
    for name, known in features["categorical"].items():
        cells = _blanked(table.columns[table.require(name, "the model needs")])
        found = categories.positions(cells, known)
        rows = [row for row, position in enumerate(found) if position is not None]
        matrix[rows, [at + (found[row] or 0) for row in rows]] = 1
        unknown = dict.fromkeys(cell for cell, position in zip(cells, found, strict=True) if cell and position is None)
        if unknown and len(known) < _MAX_CATEGORIES:
            logger.info(
                "Column %r has values that training did not see: %s.", name, listing(map(repr, unknown), most=5)
            )
        at += len(known)
    return matrix


def _blanked(cells: list[str]) -> list[str]:
    """Maps every spelling of a missing value to one category."""
    absent = set(filter(numbers.is_absent, set(cells)))
    return ["" if cell in absent else cell for cell in cells]


def _numbers(table: Table, column: str, unit: str, usual: str | None) -> tuple[np.ndarray, str | None]:
    values, decimal = numbers.read_numbers(table, column, unit, usual)
    for cell, value in values.items():
        if value is None or not abs(value) < 1e100:
            what = "is not a number, in a column of numbers" if value is None else "is too large to learn from"
            raise DataError(
                f"{table.location(column, cell)}: {cell!r} {what}. Correct or empty the cell, or remove the line if "
                f"it is not data. If the column holds categories, train with data.categorical={column}."
            )
    return np.array([values.get(cell, math.nan) for cell in table.columns[column]], dtype=np.float64), decimal
