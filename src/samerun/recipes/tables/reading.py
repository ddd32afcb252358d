"""From a file as people save it to a `Table`: the header is found, and what is not data is dropped."""

import functools
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from samerun.base.errors import DataError, listing
from samerun.recipes import text
from samerun.recipes.tables import formats
from samerun.recipes.tables.formats import ROWS_TO_JUDGE_BY, Row
from samerun.recipes.tables.numbers import is_absent, is_number, split_unit
from samerun.recipes.tables.table import Table, name_key

logger = logging.getLogger(__name__)

_EDGES = re.compile(r"^[\s\x00\ufeff\u200b]+|[\s\x00\ufeff\u200b]+$")
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|totale?):?", re.IGNORECASE)
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"


def read_table(
    path: Path, expected: Collection[str], *, encoding: str | None = None, decimal: str | None = None
) -> Table:
    """`expected` are names that the header should have. They tell it from a title, and one sheet from another."""
    content, wanted = text.read_bytes(path), set(map(name_key, expected))
    separator = None
    if content.startswith(_OLD_OFFICE):
        raise DataError(f"{path} is an old or password-protected Excel file. Save it as plain xlsx or CSV.")
    if content.startswith(b"PAR1"):
        rows = _cleaned(formats.parquet(content, path))
    elif content.startswith(b"PK\x03\x04"):
        rows = _from_header_on(_choose_sheet(formats.sheets(content, path), wanted, path), wanted, path)
    else:
        decoded = text.decode(content, path, encoding)
        rows, separator = formats.delimited(decoded, path, lambda head: _most_matches(head, wanted) > 0)
        empty = [line for line, cells in rows if len(cells) > 1 and not "".join(cells).strip()]
        rows = _from_header_on(_cleaned(rows), wanted, path)
        if within := [line for line in empty if rows and rows[0][0] < line < rows[-1][0]]:
            logger.warning("%s has only empty cells in line %s, which is left out.", path.name, listing(within))
    if len(rows) < 2:
        raise DataError(f"{path} has {'a header but no rows' if rows else 'nothing in it'}. Export the table again.")
    (_, header), *body = rows
    body = _without_totals([row for row in body if row[1] != header], path)  # joined files repeat their header
    if separator is not None:
        _require_even(header, body, separator, path)
    _refuse_units_row(body, path)
    return Table(str(path), _columns(header, body, path), [line for line, _ in body], separator, decimal)


def _cleaned(rows: list[Row]) -> list[Row]:
    """Without stray spaces, blank rows, or the fence around a table that was copied from Markdown."""

    @functools.cache  # which also makes equal cells share their memory
    def clean(cell: str) -> str:
        return cell if cell.isascii() and cell.isalnum() else unicodedata.normalize("NFC", _EDGES.sub("", cell))

    tidy = ((line, list(map(clean, cells))) for line, cells in rows)
    return [
        (line, cells) for line, cells in tidy if any(cells) and not (len(cells) == 1 and cells[0].startswith("```"))
    ]


def _matches(cells: list[str], wanted: set[str]) -> int:
    return len(wanted.intersection(map(name_key, cells)))


def _most_matches(rows: list[Row], wanted: set[str]) -> int:
    return max((_matches(cells, wanted) for _, cells in rows[:ROWS_TO_JUDGE_BY]), default=0)


def _choose_sheet(sheets: dict[str, list[Row]], wanted: set[str], path: Path) -> list[Row]:
    filled = {title: rows for title, rows in zip(sheets, map(_cleaned, sheets.values()), strict=True) if rows}
    if len(filled) <= 1:
        return next(iter(filled.values()), [])
    title = max(filled, key=lambda each: (_most_matches(filled[each], wanted), len(filled[each])))
    logger.info("Of the sheets in %s (%s), %r is read.", path.name, listing(filled), title)
    return filled[title]


def _from_header_on(rows: list[Row], wanted: set[str], path: Path) -> list[Row]:
    head = [cells for _, cells in rows[:ROWS_TO_JUDGE_BY]]
    if not head:
        return rows
    filled = [len(set(cells) - {""}) for cells in head]
    if most := _most_matches(rows, wanted):
        # The first that is about as full as any: a title can be the target's name, and so can a label.
        named = [index for index, cells in enumerate(head) if _matches(cells, wanted) == most]
        start = next(index for index in named if filled[index] > 0.6 * max(filled[each] for each in named))
    else:
        start = next(index for index, count in enumerate(filled) if count > 0.6 * max(filled))
        if all(is_number(cell) for cell in head[0] if cell) and head[0] != [str(n) for n in range(len(head[0]))]:
            raise DataError(f"{path} starts with numbers where its header should be. Add a first line of column names.")
    if start:
        logger.info("%s has its header in line %d. What stands above it is left out.", path.name, rows[start][0])
    return rows[start:]


def _without_totals(body: list[Row], path: Path) -> list[Row]:
    if len(body) > 1:
        line, cells = body[-1]
        column, label = next((index, cell) for index, cell in enumerate(cells) if cell)
        if _TOTAL.fullmatch(label) and all(other[column : column + 1] != [label] for _, other in body[:-1]):
            logger.info("Line %d of %s is a row of totals, and is left out.", line, path.name)
            return body[:-1]
    return body


def _refuse_units_row(body: list[Row], path: Path) -> None:
    (line, first), below = body[0], [cells for _, cells in body[1:ROWS_TO_JUDGE_BY]]
    columns = [[cell for cell in column if not is_absent(cell)] for column in zip(*below, strict=False)]
    above_numbers = [
        cell for cell, column in zip(first, columns, strict=False) if column and all(map(is_number, column))
    ]
    words = [cell for cell in above_numbers if not is_absent(cell)]
    if len(words) > 1 and not any(is_number(split_unit(cell)[0]) for cell in words):
        raise DataError(
            f"{path}, line {line}, has text above every column of numbers ({listing(words, most=3)}), so it looks "
            "like units or a second header. Remove the line or, if it is data, empty those cells."
        )


def _require_even(header: list[str], body: list[Row], separator: str, path: Path) -> None:
    named = max(index for index, name in enumerate(header) if name) + 1
    for line, cells in body:
        if len(cells) < named or any(cells[len(header) :]):
            cause = "is cut short, or is a note" if len(cells) < named else f"has a {separator!r} inside a cell"
            raise DataError(
                f"{path}, line {line}, has {len(cells)} cells and the header has {named}. Probably the line "
                f"{cause}: complete it, remove it, or put quotes around the cell."
            )


def _columns(header: list[str], body: list[Row], path: Path) -> dict[str, list[str]]:
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise DataError(f"{path} has more than one column called {repeated[0]!r}. Rename or remove one.")
    columns = {}
    for index in range(max(len(cells) for cells in (header, *(cells for _, cells in body)))):
        name = header[index] if index < len(header) else ""
        cells = [row[index] if index < len(row) else "" for _, row in body]
        if name or any(cells):
            columns[name or f"Unnamed: {index}"] = cells
    return columns
