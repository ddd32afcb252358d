"""Turning a table's columns into a matrix. What is fitted is plain data, and is saved with the model."""

from collections.abc import Collection
from typing import TypedDict

import numpy as np

from samerun.base.errors import DataError
from samerun.readers.tables import categories, numbers
from samerun.readers.tables.kinds import Kind, kind_of
from samerun.readers.tables.table import Table, name_key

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
            unit = numbers.unit_of(table, column)
            values, decimal = _numbers(table, column, unit, None)
            known = values[~np.isnan(values)]
            mean, scale = (float(known.mean()), float(known.std())) if known.size else (0.0, 1.0)
            features["numeric"][column] = Numeric(
                unit=unit, decimal=decimal, mean=mean, scale=scale or 1.0, flags_missing=known.size < values.size
            )
        elif kind == "categorical":
            counts = categories.distinct_values(table, column)
            features["categorical"][column] = categories.in_order(dict(counts.most_common(_MAX_CATEGORIES)))
        else:
            features["left_out"][column] = kind
    return features


def widths_of(features: Features) -> tuple[int, int]:
    """How many inputs of the model are numbers, and how many are one-hot."""
    numeric = sum(1 + column["flags_missing"] for column in features["numeric"].values())
    return numeric, sum(map(len, features["categorical"].values()))


def encode(table: Table, features: Features) -> np.ndarray:
    """Standardised numbers, then for each category the index of its one-hot input: one past the last if it has none."""
    (numeric, none), at, offset = widths_of(features), 0, 0
    matrix = np.zeros((numeric + len(features["categorical"]), len(table)), dtype=np.float32)
    for name, fitted in features["numeric"].items():
        column = table.require(name, "the model needs")
        scaled = _numbers(table, column, fitted["unit"], fitted["decimal"])[0] - fitted["mean"]
        scaled /= fitted["scale"]
        table.note("missing numbers filled in with their column's mean", column, is_missing := np.isnan(scaled))
        table.note(f"numbers clipped to {_CLIP:g} standard deviations", column, (scaled < -_CLIP) | (scaled > _CLIP))
        scaled[is_missing] = 0
        np.clip(scaled, -_CLIP, _CLIP, out=matrix[at])
        matrix[at + 1 : at + 1 + fitted["flags_missing"]] = is_missing
        at += 1 + fitted["flags_missing"]
    for row, (name, known) in enumerate(features["categorical"].items(), at):
        found = categories.positions(table, column := table.require(name, "the model needs"), known)
        why = "training did not see them" if len(known) < _MAX_CATEGORIES else f"only {len(known)} a column are kept"
        table.note(f"categories encoded as none, since {why}", column, found < 0)
        matrix[row], offset = np.where(found < 0, none, offset + found), offset + len(known)
    return matrix.T


def _numbers(table: Table, column: str, unit: str, usual: str | None) -> tuple[np.ndarray, str | None]:
    found = numbers.read_numbers(table, column, unit, usual)
    values, is_bad = found.values[found.indices], found.is_word | (found.values <= -1e100) | (found.values >= 1e100)
    for row in np.flatnonzero(is_bad[found.indices])[:1].tolist() if is_bad.any() else ():
        what = "is not a number, in a column of numbers" if np.isnan(values[row]) else "is too large to learn from"
        raise DataError(
            f"{table.location(column, row)}: {table.cell(column, row)!r} {what}. Correct or empty the cell, "
            f"or remove the line if it holds units or totals. For categories, train with data.categorical={column}."
        )
    return values, found.decimal
