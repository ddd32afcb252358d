"""The target columns: their classes and class weights."""

import logging
import operator
from collections.abc import Callable, Mapping, Sequence
from itertools import filterfalse
from typing import Any

import numpy as np

from samerun import ConfigError, DataError, listing, suggestion
from samerun.readers.tables import categories, numbers
from samerun.readers.tables.table import Table

from .rows import Rows

logger = logging.getLogger(__name__)

_IGNORE_INDEX = -100  # the default of cross_entropy
_MANY_CLASSES = 20


def labelled(rows: Rows, targets: list[str]) -> Rows:
    """The rows that have a label for any target."""
    table = rows.table
    columns = {target: table.columns[table.require(target, "holds the labels")] for target in targets}
    is_absent = _absence_in(table)
    if empty := [target for target, cells in columns.items() if all(map(is_absent, cells))]:
        raise DataError(f"Column {empty[0]!r} of {table.source} has no labels in it. Name a table that has them.")
    kept = [row for row, cells in enumerate(zip(*columns.values(), strict=True)) if not all(map(is_absent, cells))]
    if len(kept) == len(rows):
        return rows
    message = "%d of the %d rows of %s have no %s, and are skipped."
    logger.warning(message, len(rows) - len(kept), len(rows), table.source, " or ".join(targets))
    return rows.take(kept, are_others_skipped=True)


def classes_of(table: Table, target: str) -> list[str]:
    counts = categories.distinct_values(filterfalse(_absence_in(table), table.columns[target]), target)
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
        logger.warning("%s: the class %r has only this row. Is it a typo?", table.location(target, label), label)
    return classes


def encode(table: Table, classes: Mapping[str, Sequence[str]]) -> np.ndarray:
    """Class indices, with a column for each target."""
    columns = [_positions(table, table.require(target, "holds the labels"), own) for target, own in classes.items()]
    return np.array(columns, dtype=np.int64).T.copy()


def weights_of(y: np.ndarray, classes: Mapping[str, list[str]], wanted: Any) -> dict[str, list[float]]:
    """Balanced weights follow scikit-learn: all classes have the same total weight, and the mean row weight is 1."""
    if wanted == "balanced":
        sizes = [
            np.bincount(own[own >= 0], minlength=len(names)) for own, names in zip(y.T, classes.values(), strict=True)
        ]
        return {t: (n.sum() / np.count_nonzero(n) / n.clip(1)).tolist() for t, n in zip(classes, sizes, strict=True)}
    if wanted and len(classes) == 1 and not any(isinstance(each, dict) for each in wanted.values()):
        wanted = dict.fromkeys(classes, wanted)
    for target, by_label in (wanted or {}).items():
        if target not in classes or not isinstance(by_label, dict):
            example = f"model.class_weights.{next(iter(classes))}.LABEL=2"
            raise ConfigError(f"model.class_weights.{target} is no target with labels under it. Write {example}.")
        if unknown := [label for label in by_label if label not in classes[target]]:
            raise ConfigError(f"model.class_weights names {unknown[0]!r}. {suggestion(unknown[0], classes[target])}")
    return {target: [given.get(label, 1.0) for label in classes[target]] for target, given in (wanted or {}).items()}


def _absence_in(table: Table) -> Callable[[str], bool]:
    """A folder is a class even if it is called NA."""
    return operator.not_ if table.lists_files else numbers.is_absent


def _positions(table: Table, column: str, classes: Sequence[str]) -> list[int]:
    cells, is_absent = table.columns[column], _absence_in(table)
    found = categories.positions(cells, classes)
    if unknown := [cell for cell, at in zip(cells, found, strict=True) if at is None and not is_absent(cell)]:
        raise DataError(
            f"{table.location(column, unknown[0])}: {unknown[0]!r} is not among the classes of the training data "
            f"({listing(classes)}). Correct it, or add that class to the training data."
        )
    return [_IGNORE_INDEX if at is None else at for at in found]
