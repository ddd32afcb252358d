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
    values, is_word, _ = numbers.read_numbers(table, column, numbers.unit_of(table, column))
    known = values[~np.isnan(values)]
    has_fractions = bool((known != np.floor(known)).any())
    if has_fractions and not is_word.any() and known.min() < known.max():
        return "numeric"  # the usual case, which needs no counting of different cells
    distinct, indices = table.distinct(column)
    is_present = ~numbers.are_absent(distinct)
    present, total = distinct.filter(is_present), np.count_nonzero(is_present[indices])
    if len(distinct) == 1 or not total:
        return "constant" if total else "empty"
    are_distinct = len(present) == total > 2
    if are_distinct and not has_fractions and NAMED_AS_ID.search(column):
        return "id-like"
    # A stray word leaves a column numeric, so that encoding it reports the word as an error.
    words, different = (
        np.bincount(indices[is_word]),
        np.count_nonzero(np.bincount(indices[is_word | ~np.isnan(values)])),
    )
    are_levels = different <= _FEW and words.max(initial=0) > 1  # such as 0, 1, 2, 3+
    most_words = (1 - (0.5 if has_fractions else _MOSTLY_NUMBERS)) * (len(known) + words.sum())
    if different and not are_levels and words.sum() <= most_words:
        are_whole = are_distinct and not has_fractions and not is_word.any() and np.isfinite(known).all()
        # Row numbers are nearly consecutive after a split.
        return "id-like" if are_whole and len(known) > _FEW and np.ptp(known) < 2.5 * len(known) else "numeric"
    if (len(present) <= _FEW and not are_distinct) or len(present) <= total / 2:
        return "categorical"
    if pc.all(pc.match_substring_regex(present, _DATE)).as_py():
        return "dates"
    return "free text" if len(pc.utf8_split_whitespace(present).flatten()) >= 2 * len(present) else "id-like"
