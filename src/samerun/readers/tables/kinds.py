"""Detecting a column's kind: numeric, categorical, or not useful as a feature."""

import re
from typing import Literal

import numpy as np
import pyarrow.compute as pc

from samerun.readers.tables import numbers
from samerun.readers.tables.table import Table

Kind = Literal["numeric", "categorical", "id-like", "free text", "dates", "constant", "empty"]

NAMED_AS_ID = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|no\.?|nr\.?)$|^index$|^unnamed: )|[a-z](Id|ID)$")
_DATE = r"^\d{1,4}[-./]\d{1,2}[-./]\d{1,4}\b.*$"
_FEW = 20  # a column with at most this many distinct values can be categorical in a table of any size
_MOSTLY_NUMBERS = 0.9  # the fraction needed for integers, which may be codes; with decimals, half is enough


def kind_of(table: Table, column: str) -> Kind:
    values, is_word, at, _ = numbers.read_numbers(table, column, numbers.unit_of(table, column))
    if is_plain := len(values) == len(table.origin[0]) and not is_word.any():
        values, is_word = values[at], is_word[:0]
    else:
        counts = np.bincount(at, minlength=len(values))
        values, is_word = np.where(counts > 0, values, np.nan), is_word & (counts > 0)
    known = values[~is_missing] if (is_missing := np.isnan(values)).any() else values
    has_fractions = bool((known != np.floor(known)).any())
    # The usual columns of numbers are told without counting their different cells, which is slow.
    if is_plain and known.size and (low := known.min()) < (high := known.max()):
        if has_fractions or high < low + len(known) - 1:  # in which case some repeat
            return "numeric"
        if len(known) == len(table) and _are_row_numbers(known):
            return "id-like"
    distinct, indices = table.distinct(column)
    counts = np.bincount(indices, minlength=len(distinct))
    is_present = (counts > 0) & ~numbers.are_absent(distinct)
    present, total = distinct.filter(is_present), counts[is_present].sum()
    if np.count_nonzero(counts) == 1 or not total:
        return "constant" if total else "empty"
    are_distinct = len(present) == total > 2
    if are_distinct and not has_fractions and NAMED_AS_ID.search(column):
        return "id-like"
    if known.size and not is_word.any():
        return "id-like" if are_distinct and _are_row_numbers(known) else "numeric"
    # A stray word leaves a column numeric, so that encoding it reports the word as an error.
    if known.size and not (len(known) + is_word.sum() <= _FEW and counts[is_word].max() > 1):  # as in 0, 1, 2, 3+
        fraction = 0.5 if has_fractions else _MOSTLY_NUMBERS
        if counts[is_word].sum() <= (1 - fraction) * counts[is_word | ~is_missing].sum():
            return "numeric"
    if (len(present) <= _FEW and not are_distinct) or len(present) <= total / 2:
        return "categorical"
    if pc.all(pc.match_substring_regex(present, _DATE)).as_py():
        return "dates"
    return "free text" if len(pc.utf8_split_whitespace(present).flatten()) >= 2 * len(present) else "id-like"


def _are_row_numbers(values: np.ndarray) -> bool:
    """Whether whole numbers all differ and are nearly consecutive, as row numbers are after a split."""
    are_close = len(values) > _FEW and values.max() < values.min() + 2.5 * len(values)
    return bool(are_close and np.diff(np.sort(values)).all())
