"""The target column: its classes, and a split that keeps their proportions."""

import logging
from collections.abc import Sequence

import numpy as np

from samerun.base.errors import DataError, listing
from samerun.recipes.tables import categories, numbers
from samerun.recipes.tables.table import Table

logger = logging.getLogger(__name__)

_MANY_CLASSES = 20


def labelled_rows(table: Table, target: str) -> Table:
    rows = [row for row, cell in enumerate(table.columns[target]) if not numbers.is_absent(cell)]
    if not rows:
        raise DataError(f"Column {target!r} of {table.source} has no labels in it. Name a table that has them.")
    return table if len(rows) == len(table) else table.take(rows)


def classes_of(table: Table, target: str) -> list[str]:
    counts = categories.distinct_values(table.columns[target], target)
    classes = categories.in_order(counts)
    if len(classes) == 1:
        raise DataError(
            f"Every label in column {target!r} of {table.source} is {classes[0]!r}, so there is nothing to tell "
            "apart. Set data.target to a column with two classes or more."
        )
    values = [numbers.parse(label, ".") or numbers.parse(label, ",") or 0.0 for label in classes]
    is_measurement = sum(not value.is_integer() for value in values) > len(classes) / 2
    if len(classes) > _MANY_CLASSES and (is_measurement or len(classes) > len(table) / 2):
        raise DataError(
            f"Column {target!r} of {table.source} has {len(classes)} different values in {len(table)} rows "
            f"({listing(classes, most=3)}), so it holds measurements or ids rather than classes. "
            "Set data.target to another column, or group the values into classes."
        )
    for label in [label for label in classes if counts[label] == 1][:3]:
        logger.warning("%s: the class %r has only this row. Is it a typo?", table.place(target, label), label)
    return classes


def encode_labels(table: Table, target: str, classes: Sequence[str]) -> np.ndarray:
    cells = table.columns[target]
    found = categories.positions(cells, classes)
    if None in found:
        cell = cells[found.index(None)]
        raise DataError(
            f"{table.place(target, cell)}: {cell!r} is not among the classes of the training data "
            f"({listing(classes)}). Correct it, or add that class to the training data."
        )
    return np.array(found, dtype=np.int64)


def stratified_split(labels: np.ndarray, fraction: float, seed: int) -> tuple[list[int], list[int]]:
    """The rows to train on and the rows to hold out. Every class keeps a row to train on, however rare."""
    sizes = np.bincount(labels)
    exact = sizes * fraction
    held = np.minimum(exact.astype(int), sizes - 1).clip(0)
    owed = max(round(len(labels) * fraction), 1) - held.sum()
    by_remainder = [label for label in np.argsort(held - exact, kind="stable") if held[label] < sizes[label] - 1]
    held[by_remainder[:owed]] += 1
    shuffled = np.random.RandomState(seed % 2**32).permutation(len(labels))
    is_held = np.zeros(len(labels), dtype=bool)
    for label, count in enumerate(held):
        is_held[shuffled[labels[shuffled] == label][:count]] = True
    return np.flatnonzero(~is_held).tolist(), np.flatnonzero(is_held).tolist()
