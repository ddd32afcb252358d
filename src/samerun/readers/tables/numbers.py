"""Parsing numbers as people write them: `1,234.5`, `1.234,5`, `(12)`, `12 kg`. Ambiguous ones are an error."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable

from samerun.base.errors import DataError
from samerun.readers.tables.table import Table

_ABSENT = {"", "na", "n/a", "nan", "null", "?", "<na>"}
_ABSENT |= {"#n/a", "#na", "#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}  # Excel's error values
_ALSO_NO_NUMBER = {"none", "-", "--", "\u2013", "\u2014", ".", "n.a.", "missing", "unknown"}

_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)
_GROUPED = {
    mark: re.compile(
        rf"[-+]?(([1-9]\d{{0,2}}([{group} '\u2019]\d{{3}})+|\d+)([{mark}]\d*)?|[{mark}]\d+)([eE][-+]?\d{{1,3}})?",
        re.ASCII,
    )
    for mark, group in ((".", ","), (",", "."))
}
_WITH_UNIT = re.compile(r"([-+]?)([$€£¥]?) ?(.*?\d) ?([$€£¥%]?|(?:[^\W\d_]|°)[^\d\s]{0,7})")
_CELLS_OF_EVIDENCE = 2000


def is_absent(cell: str) -> bool:
    """Whether the cell is a missing value, in a spelling that is not also used as a label."""
    return cell.casefold() in _ABSENT


def is_no_number(cell: str) -> bool:
    return is_absent(cell) or cell.casefold() in _ALSO_NO_NUMBER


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


def common_unit(cells: Iterable[str]) -> str:
    """The unit that most of the cells carry, if there is one."""
    units = Counter(split_unit(cell)[1] for cell in cells)
    return units.most_common(1)[0][0] if units else ""


def read_numbers(
    table: Table, column: str, unit: str, usual: str | None = None
) -> tuple[dict[str, float | None], str | None]:
    """The value of each distinct non-blank cell (`None` if it is not a number), and the decimal mark if any has one.

    `usual` is the decimal mark that the column had in training.
    """
    cells = [cell for cell in dict.fromkeys(table.columns[column]) if not is_no_number(cell)]
    bare = {cell: _strip_unit(unit, cell) if unit else cell for cell in cells}
    decimal = table.decimal or _decimal_mark(table, column, bare, usual)
    has_mark = any("." in text or "," in text for text in bare.values())
    return {cell: parse(text, decimal) for cell, text in bare.items()}, decimal if has_mark else None


def _strip_unit(unit: str, cell: str) -> str:
    text, own = split_unit(cell)
    return text if own == unit else cell


def _decimal_mark(table: Table, column: str, bare: dict[str, str], usual: str | None) -> str:
    """Decided by the column's own numbers, else the whole table's, else training, else the file's separator."""
    has_comma = any("," in text for text in bare.values())
    if not has_comma and table.separator in (None, ","):
        return "."
    if marks := _unambiguous_marks(bare.values()):
        return marks.most_common(1)[0][0]
    ambiguous = next((cell for cell, text in bare.items() if parse(text, ".") != parse(text, ",")), None)
    if ambiguous is None:
        return "."
    marks = _unambiguous_marks(cell for cells in table.columns.values() for cell in cells[:_CELLS_OF_EVIDENCE])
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
