"""The target columns: their classes and class weights."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from samerun import ConfigError, DataError, listing, suggestion
from samerun.readers import changes
from samerun.readers.tables import categories, numbers
from samerun.readers.tables.table import Table

from .regression import values_of
from .rows import Rows

logger = logging.getLogger(__name__)

_IGNORE_INDEX = -100  # the default of cross_entropy
_MANY_CLASSES, _FEW_ROWS = 20, 10


def labelled(rows: Rows, targets: list[str], are_numeric: bool) -> Rows:
    """The rows that have a label for any target."""
    table = rows.table
    columns = [table.require(target, "holds the labels") for target in targets]
    are_absent = np.array([np.isnan(values_of(table, c)) if are_numeric else _are_absent(table, c) for c in columns])
    if empty := [target for target, own in zip(targets, are_absent, strict=True) if own.all()]:
        raise DataError(f"Column {empty[0]!r} of {table.source} has no labels in it. Name a table that has them.")
    is_skipped = np.asarray(are_absent.all(0))
    table.note("rows skipped, since they have no label", columns[0], is_skipped)
    if not is_skipped.any():
        return rows
    kept = rows.take(np.flatnonzero(~is_skipped), are_others_skipped=True)
    return replace(kept, table=Table.joined([kept.table]))  # a copy, so that they have no say in how a column is parsed


def classes_of(table: Table, target: str, task: str | None) -> list[str]:
    counts = categories.distinct_values(table, target)
    del counts[""]
    classes = categories.in_order(counts)
    if len(classes) == 1:
        raise DataError(
            f"Every label in column {target!r} of {table.source} is {classes[0]!r}, so there is nothing to tell "
            "apart. Set data.target to a column with two classes or more."
        )
    values = [numbers.parse(label, ".") or numbers.parse(label, ",") or 0.0 for label in classes]
    if len(classes) > _MANY_CLASSES:
        _require_classes(table, target, classes, task)
    for label in (label for label in classes if label[0] + label[-1] in ("[]", "{}")):
        changes.note("labels that hold a list, each taken as one class", table.location(target, label), counts[label])
    total = sum(value * counts[label] for label, value in zip(classes, values, strict=True))
    for label, value in ((label, value) for label, value in zip(classes, values, strict=True) if counts[label] == 1):
        where = f"{table.location(target, label)}: {label!r}"
        if 2 * value == total and value > 2 * _MANY_CLASSES:
            raise DataError(f"{where} is the sum of the other labels, so its row holds totals. Remove that row.")
        changes.note("classes with only one row, which may be a typo, a unit or a total", where)
    return classes


def _require_classes(table: Table, target: str, classes: list[str], task: str | None) -> None:
    """For a target with many different values."""
    found = f"Column {target!r} of {table.source} has {len(classes)} different values in {len(table)} rows"
    found += f" ({listing(classes, most=3)})"
    bare = (numbers.split_unit(label)[0] for label in classes)
    values = [each for text in bare if (each := numbers.parse(text, ".") or numbers.parse(text, ",")) is not None]
    if len(values) <= len(classes) / 2 or table.lists_files:
        if len(classes) > len(table) / 2:
            raise DataError(f"{found}, so it holds ids rather than classes. Set data.target to another column.")
        return
    has_fractions = sum(not value.is_integer() for value in values) > len(values) / 2
    are_numbered = not has_fractions and min(values) >= 0 and max(values) <= 1.1 * len(values) <= len(table) / 2
    advice = "To predict numbers, add data.task=regression. If they are classes, add data.task=classification."
    if task is None and not are_numbered and (has_fractions or len(table) < _FEW_ROWS * len(classes)):
        raise DataError(f"{found}, so it holds measurements or ids rather than classes. {advice}")
    if task is None:
        logger.warning("%s, and each is taken as a class. %s", found, advice)


def encode(table: Table, classes: Mapping[str, Sequence[str]]) -> np.ndarray:
    """Class indices, with a column for each target."""
    columns = [_positions(table, table.require(target, "holds the labels"), own) for target, own in classes.items()]
    return np.array(columns, dtype=np.int64).T.copy()


def weights_of(table: Table, classes: Mapping[str, list[str]], wanted: Any) -> dict[str, list[float]]:
    """Balanced weights follow scikit-learn: all classes have the same total weight, and the mean row weight is 1."""
    if wanted == "balanced":
        with changes.recording():  # they are noted when the dataset is made
            y = encode(table, classes)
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


def _are_absent(table: Table, column: str) -> np.ndarray:
    cells, indices = categories.spellings(table, column)
    return np.asarray(np.array([not cell for cell in cells], bool)[indices])


def _positions(table: Table, column: str, classes: Sequence[str]) -> np.ndarray:
    found, is_absent = categories.positions(table, column, classes), _are_absent(table, column)
    for row in np.flatnonzero((found < 0) & ~is_absent)[:1].tolist():
        raise DataError(
            f"{table.location(column, row)}: {table.cell(column, row)!r} is not among the classes of the "
            f"training data ({listing(classes)}). Correct it, or add that class to the training data."
        )
    return np.where(is_absent, _IGNORE_INDEX, found)
