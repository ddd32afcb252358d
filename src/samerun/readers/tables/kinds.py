"""Detecting a column's kind: numeric, categorical, or not useful as a feature."""

import re
from collections import Counter
from typing import Literal

from samerun.readers.tables import numbers
from samerun.readers.tables.table import Table

Kind = Literal["numeric", "categorical", "id-like", "free text", "dates", "constant", "empty"]

_NAMED_AS_ID = re.compile(r"(?i:(^|[\W_])(id|uuid|guid|no\.?|nr\.?)$|^index$|^unnamed: )|[a-z](Id|ID)$")
_DATE = re.compile(r"\d{1,4}[-./]\d{1,2}[-./]\d{1,4}\b.*")
_FEW = 20  # a column with at most this many distinct values can be categorical in a table of any size
_MOSTLY_NUMBERS = 0.9  # the fraction needed for integers, which may be codes; with decimals, half is enough


def kind_of(table: Table, column: str) -> Kind:
    counts = Counter(table.columns[column])
    present = Counter({cell: count for cell, count in counts.items() if not numbers.is_absent(cell)})
    if len(counts) == 1 or not present:
        return "constant" if present else "empty"
    are_distinct = len(present) == present.total() and len(present) > 2
    values = numbers.read_numbers(table, column, unit_of(table, column))[0]
    has_fractions = any(value is not None and value % 1 > 0 for value in values.values())
    if are_distinct and not has_fractions and _NAMED_AS_ID.search(column):
        return "id-like"
    if _is_numeric(values, present, 0.5 if has_fractions else _MOSTLY_NUMBERS):
        return "id-like" if are_distinct and _are_row_numbers(list(values.values())) else "numeric"
    if (len(present) <= _FEW and not are_distinct) or len(present) <= present.total() / 2:
        return "categorical"
    if all(_DATE.fullmatch(cell) for cell in present):
        return "dates"
    return "free text" if sum(len(cell.split()) for cell in present) >= 2 * len(present) else "id-like"


def unit_of(table: Table, column: str) -> str:
    return numbers.common_unit(cell for cell in table.columns[column][:1000] if not numbers.is_no_number(cell))


def _is_numeric(values: dict[str, float | None], counts: Counter[str], fraction: float) -> bool:
    """A stray word leaves a column numeric, so that encoding it reports the word as an error."""
    words = [counts[cell] for cell, value in values.items() if value is None]
    if len(values) <= _FEW and sum(words) > 1 and max(words) > 1:
        return False  # such as 0, 1, 2, 3+
    total = sum(counts[cell] for cell in values)
    return total > 0 and sum(words) <= (1 - fraction) * total


def _are_row_numbers(values: list[float | None]) -> bool:
    """Whether the values are nearly consecutive integers, as row numbers are after a split."""
    whole = [value for value in values if value is not None and value.is_integer()]
    return len(whole) == len(values) > _FEW and max(whole) - min(whole) < 2.5 * len(whole)
