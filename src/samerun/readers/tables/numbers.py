"""Parsing numbers as people write them: `1,234.5`, `1.234,5`, `(12)`, `12 kg`. Ambiguous ones are an error."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from samerun.base.errors import DataError
from samerun.readers.tables.table import Table, bytes_of

_ABSENT = {"", "na", "n/a", "nan", "null", "?", "<na>"}
_ABSENT |= {"#n/a", "#na", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}  # Excel's error values
_NO_NUMBER = _ABSENT | {"none", "-", "--", "\u2013", "\u2014", ".", "n.a.", "missing", "unknown"}

_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_GROUPED = {
    mark: re.compile(
        rf"[-+]?(([1-9]\d{{0,2}}([{group} '\u2019]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d{{1,3}})?",
        re.ASCII,
    )
    for mark, group in ((".", ","), (",", "."))
}
_WITH_UNIT = re.compile(r"([-+]?)([$€£¥]?) ?(.*?\d) ?([$€£¥%]?|(?:[^\W\d_]|°)[^\d\s]{0,7})")
_NEVER_IN_A_NUMBER = r"[!-&*/:-@A-DGHJ-MO-SU-XZ-`a-dghj-mo-su-xz-~]"
_CELLS_OF_EVIDENCE = 2000


class Numbers(NamedTuple):
    values: np.ndarray  # of the whole table, with NaN for a missing value or a word
    is_word: np.ndarray
    indices: Any  # of each row's value: only a column of plain numbers is parsed row by row
    decimal: str | None  # the decimal mark, if any number has one


def are_absent(cells: Any, spellings: set[str] = _ABSENT) -> np.ndarray:
    """Which cells of an Arrow array are a missing value, in a spelling that is not also used as a label."""
    return np.asarray(pc.is_in(pc.ascii_lower(cells), pa.array(spellings)))


def is_number(cell: str) -> bool:
    return parse(cell, ".") is not None or parse(cell, ",") is not None


def parse(cell: str, decimal: str) -> float | None:
    if decimal == "." and _PLAIN.fullmatch(cell):
        return float(cell)
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    if text.casefold().lstrip("+-") in ("inf", "infinity", "∞"):
        return -math.inf if text.startswith("-") else math.inf
    if negative := re.fullmatch(r"\((.+)\)|(.+)-", text):  # as accountants write it
        text = "-" + (negative[1] or negative[2])
    if not _GROUPED[decimal].fullmatch(text):
        return None
    return float(re.sub(rf"[^-+\deE{decimal}]", "", text).replace(",", "."))


def split_unit(cell: str) -> tuple[str, str]:
    """`("12", "kg")` for `12 kg`, and the cell itself with no unit for anything else."""
    match = None if _PLAIN.fullmatch(cell) else _WITH_UNIT.fullmatch(cell)
    if match is None or not is_number(match[1] + match[3]):
        return cell, ""
    return match[1] + match[3], match[2] + match[4]


def unit_of(table: Table, column: str) -> str:
    """The unit that most of the column's first cells carry, if there is one."""
    units, (table, _) = Counter[str](), table.origin
    for cell, count in Counter(table.cells[column][:1000].to_pylist()).items():
        units[split_unit(cell)[1]] += count * (cell.casefold() not in _NO_NUMBER)
    return units.most_common(1)[0][0] if units else ""


def read_numbers(table: Table, column: str, unit: str, usual: str | None = None) -> Numbers:
    """`usual` is the decimal mark that the column had in training."""
    whole, rows = table.origin
    if (column, unit) not in whole.parsed:
        whole.parsed[column, unit] = _parsed(whole, column, unit, usual)
    values, is_word, indices, decimal = whole.parsed[column, unit]
    return Numbers(values, is_word, rows if indices is None else indices[rows], decimal)


def _parsed(table: Table, column: str, unit: str, usual: str | None) -> Numbers:
    cells = table.cells[column]
    marks = {mark for mark in ".," if any(ord(mark) in bytes_of(chunk) for chunk in cells.chunks)}
    decimal = table.decimal or _decimal_mark(table, column, unit, usual, "," in marks)
    if not unit and marks <= {decimal}:
        with suppress(pa.ArrowInvalid):  # most columns have only plain numbers and gaps
            plain = pc.replace_substring(cells, ",", ".") if "," in marks else cells
            _plain_numbers(plain.chunk(0)[:100])  # Arrow takes long to fail on many cells
            values = np.concatenate(list(map(_plain_numbers, plain.chunks)))
            return Numbers(values, np.zeros(len(values), bool), None, decimal if marks else None)
    distinct, indices = table.distinct(column)
    is_given, values = ~are_absent(distinct, _NO_NUMBER), np.full(len(distinct), np.nan)
    may_parse = is_given & (bool(unit) | ~np.asarray(pc.match_substring_regex(distinct, _NEVER_IN_A_NUMBER)))
    bare = [_strip_unit(unit, cell) for cell in distinct.filter(may_parse).to_pylist()]
    values[may_parse] = [parse(text, decimal) for text in bare]
    has_mark = any("." in text or "," in text for text in bare)
    return Numbers(values, is_given & np.isnan(values), indices, decimal if has_mark else None)


def _plain_numbers(cells: Any) -> np.ndarray:
    has_letters = bytes_of(cells).max(initial=0) > ord("9")
    is_gap = are_absent(cells, _NO_NUMBER) if has_letters else np.asarray(pc.binary_length(cells)) == 0
    return np.asarray((pc.if_else(is_gap, None, cells) if is_gap.any() else cells).cast(pa.float64()))


def _strip_unit(unit: str, cell: str) -> str:
    text, own = split_unit(cell) if unit else (cell, "")
    return text if own == unit else cell


def _decimal_mark(table: Table, column: str, unit: str, usual: str | None, has_comma: bool) -> str:
    """Decided by the column's own numbers, else the whole table's, else training, else the file's separator."""
    if not has_comma and table.separator in (None, ","):
        return "."
    marked = table.cells[column].filter(pc.match_substring_regex(table.cells[column], "[.,]"))
    bare = {cell: _strip_unit(unit, cell) for cell in marked[: 10 * _CELLS_OF_EVIDENCE].to_pylist()}
    if marks := _unambiguous_marks(bare.values()):
        return marks.most_common(1)[0][0]
    ambiguous = next((cell for cell, text in bare.items() if parse(text, ".") != parse(text, ",")), None)
    if ambiguous is None:
        return "."
    marks = _unambiguous_marks(cell for each in table.cells.values() for cell in each[:_CELLS_OF_EVIDENCE].to_pylist())
    if len(marks) == 1:
        return next(iter(marks))
    if usual is not None:
        return usual
    if table.separator == "," or not (has_comma or table.separator == ";"):
        return "."
    as_point, as_comma = (parse(bare[ambiguous], mark) for mark in ".,")
    raise DataError(
        f"{table.location(column, ambiguous)}: {ambiguous!r} can mean {as_point:g} or {as_comma:g}. "
        "Say which decimal mark the file uses: data.decimal=. or data.decimal=,"
    )


def _unambiguous_marks(cells: Iterable[str]) -> Counter[str]:
    """Counts the numbers that can be read with only one of the two decimal marks."""
    marks: Counter[str] = Counter()
    for cell in cells:
        if "." in cell or "," in cell:
            possible = [mark for mark in ".," if parse(cell, mark) is not None]
            marks.update(possible if len(possible) == 1 else ())
            if marks.total() >= _CELLS_OF_EVIDENCE:
                break
    return marks
