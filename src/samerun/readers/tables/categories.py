"""The distinct values of a column, with rare misspellings merged into the usual spelling."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from samerun.readers.tables.numbers import are_absent, parse
from samerun.readers.tables.table import Table

# A spelling is a typo if the usual one is this many times as common. So "a" and "A" can both be labels.
_TYPO_RATIO = 10


def spellings(table: Table, column: str) -> tuple[list[str], np.ndarray]:
    """`Table.distinct`, with "" for every missing value. A folder is a class even if it is called NA."""
    distinct, indices = table.distinct(column)
    is_absent = are_absent(distinct) & (not table.lists_files)
    return ["" if absent else cell for cell, absent in zip(distinct.to_pylist(), is_absent, strict=True)], indices


def distinct_values(table: Table, column: str) -> Counter[str]:
    """How often each value occurs, under its usual spelling, the most common first."""
    (cells, indices), usual, given, counts = spellings(table, column), dict[str, str](), Counter[str](), Counter[str]()
    for cell, count in zip(cells, np.bincount(indices, minlength=len(cells)).tolist(), strict=True):
        given[cell] += count
    for cell, count in sorted((+given).items(), key=lambda pair: (-pair[1], pair[0])):
        spelling = usual.setdefault(_normalised(cell), cell)
        counts[spelling if counts[spelling] >= _TYPO_RATIO * count else cell] += count
    return counts


def in_order(values: Iterable[str]) -> list[str]:
    """Numbers in numeric order, then text."""
    return sorted(values, key=lambda value: ((number := parse(value, ".")) is None, number or 0.0, value))


def positions(table: Table, column: str, values: Sequence[str]) -> np.ndarray:
    """Each row's index in `values`, matched exactly or else by its normalised spelling. -1 is none of them."""
    exact, alike = {value: position for position, value in enumerate(values)}, dict[str, int]()
    for value, position in exact.items():
        alike[_normalised(value)] = -1 if _normalised(value) in alike else position
    cells, indices = spellings(table, column)
    found = np.array([exact.get(cell, alike.get(_normalised(cell), -1)) for cell in cells], np.int32)
    is_respelled = (found >= 0) & np.array([cell not in exact for cell in cells], bool)
    table.note("labels or categories merged with a more usual spelling", column, is_respelled[indices])
    return np.asarray(found[indices])


def _normalised(cell: str) -> str:
    number = parse(cell, ".")
    if number is not None and abs(number) < 2**53:
        return repr(number)
    text = unicodedata.normalize("NFKC", cell).casefold().translate({0x2019: "'", 0x2013: "-", 0x2014: "-"})
    return re.sub(r"\s+", " ", text).removesuffix(".")
