"""Reading a `Table` from a file as people save it: finds the header, and drops titles and totals."""

import functools
import itertools
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from samerun.base.errors import DataError, listing
from samerun.base.iterables import chunks as batched
from samerun.readers import text
from samerun.readers.tables import formats
from samerun.readers.tables.formats import ROWS_TO_SNIFF, Row
from samerun.readers.tables.numbers import is_absent, is_number, split_unit
from samerun.readers.tables.table import Table, name_key

logger = logging.getLogger(__name__)

CELLS_PER_CHUNK = 1 << 18

_EDGES = re.compile(r"^[\s\x00\ufeff\u200b]+|[\s\x00\ufeff\u200b]+$")
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|summe|gesamt|totale?):?", re.IGNORECASE)
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"


def read_table(
    path: Path, expected: Collection[str], *, encoding: str | None = None, decimal: str | None = None
) -> Table:
    return Table.joined(list(read_chunks(path, expected, encoding=encoding, decimal=decimal)))


def read_chunks(
    path: Path,
    expected: Collection[str],
    *,
    encoding: str | None = None,
    decimal: str | None = None,
    needs_header: bool = True,
) -> Iterator[Table]:
    """`expected` has names that the header should contain, which tell it from a title and choose the sheet."""
    wanted = {name_key(name) for name in expected if needs_header or not is_number(name)}
    rows, separator, has_schema = _rows(path, wanted, encoding)
    head = list(itertools.islice(rows, 2 * ROWS_TO_SNIFF))
    start = _first_full_row(head)
    has_header = needs_header or has_schema or not head or not _is_data(head[start][1], wanted)
    if not has_header:
        width = max(number for _, cells in head for number, cell in enumerate(cells, 1) if cell)
        head = [(0, list(map(str, range(width)))), *head[start:]]
    elif not has_schema:
        head = _from_header_on(head, wanted, path)
    header, body = (head[0][1], itertools.chain(head[1:], rows)) if head else ([], rows)
    body = _without_totals((row for row in body if row[1] != header), path)  # concatenated files repeat their header
    is_empty = True
    for chunk in batched(body, max(ROWS_TO_SNIFF, CELLS_PER_CHUNK // max(len(header), 1))):
        if separator is not None:
            _require_even(header, chunk, separator, path)
        if is_empty:
            _refuse_units_row(chunk, path)
        is_empty, columns = False, _columns(header, chunk, path)
        yield Table(str(path), columns, [line for line, _ in chunk], separator, decimal, has_header, tuple(columns))
    if is_empty:
        raise DataError(f"{path} has {'a header but no rows' if head else 'nothing in it'}. Export the table again.")


def _rows(path: Path, wanted: set[str], encoding: str | None) -> tuple[Iterator[Row], str | None, bool]:
    """The rows, their separator, and whether the format guarantees that the first row is the header."""
    with text.opened(path) as file:
        magic = file.read(4)
    if magic == _OLD_OFFICE:
        raise DataError(f"{path} is an old or password-protected Excel file. Save it as plain xlsx or CSV.")
    if magic == b"PAR1":
        return _cleaned(formats.parquet(path), None), None, True
    if magic == b"PK\x03\x04":
        return iter(_choose_sheet(formats.sheets(path), wanted, path)), None, False
    rows, separator = formats.delimited(text.lines(path, encoding), path, lambda head: _most_matches(head, wanted) > 0)
    return _cleaned(rows, path), separator, False


def _first_full_row(rows: list[Row]) -> int:
    """The index of the first row that is full enough not to be a title."""
    filled = [sum(map(bool, cells)) for _, cells in rows]
    return next((at for at, count in enumerate(filled) if count > 0.6 * max(filled)), 0)


def _is_data(cells: list[str], wanted: set[str]) -> bool:
    """Whether a row is data. A numeric row is still a header if it counts up from 0 or 1, or has a known name."""
    numbers = list(filter(is_number, cells))
    counts = any(numbers == [str(first + at) for at in range(len(numbers))] for first in (0, 1))
    return 2 * len(numbers) > len(cells) and not counts and wanted.isdisjoint(map(name_key, cells))


def _cleaned(rows: Iterable[Row], path: Path | None) -> Iterator[Row]:
    """Without stray spaces, blank rows, or the fence around a table that was copied from Markdown.

    If `path` is given, rows of empty cells between data rows cause a warning.
    """

    @functools.lru_cache(1 << 16)  # also makes equal cells share their memory
    def clean(cell: str) -> str:
        return cell if cell.isascii() and cell.isalnum() else unicodedata.normalize("NFC", _EDGES.sub("", cell))

    gaps, empty, has_begun = list[int](), list[int](), False
    for line, cells in rows:
        cells = list(map(clean, cells))
        if not any(cells):
            empty += [line] * (has_begun and len(cells) > 1)
        elif len(cells) > 1 or not cells[0].startswith("```"):
            gaps += empty
            empty, has_begun = [], has_begun or sum(map(bool, cells)) > 1
            yield line, cells
    if gaps and path is not None:
        logger.warning("%s has only empty cells in line %s, which is left out.", path.name, listing(gaps))


def _matches(cells: list[str], wanted: set[str]) -> int:
    return len(wanted.intersection(map(name_key, cells)))


def _most_matches(rows: list[Row], wanted: set[str]) -> int:
    return max((_matches(cells, wanted) for _, cells in rows[:ROWS_TO_SNIFF]), default=0)


def _choose_sheet(sheets: dict[str, list[Row]], wanted: set[str], path: Path) -> list[Row]:
    filled = {title: rows for title, raw in sheets.items() if (rows := list(_cleaned(raw, None)))}
    if len(filled) <= 1:
        return next(iter(filled.values()), [])
    title = max(filled, key=lambda each: (_most_matches(filled[each], wanted), len(filled[each])))
    logger.info("Of the sheets in %s (%s), %r is read.", path.name, listing(filled), title)
    return filled[title]


def _from_header_on(rows: list[Row], wanted: set[str], path: Path) -> list[Row]:
    head = [cells for _, cells in rows[:ROWS_TO_SNIFF]]
    if not head:
        return rows
    filled = [len(set(cells) - {""}) for cells in head]
    if most := _most_matches(rows, wanted):
        # Take the first nearly full match: a title or a label may also equal the target's name.
        named = [index for index, cells in enumerate(head) if _matches(cells, wanted) == most]
        start = next(index for index in named if filled[index] > 0.6 * max(filled[each] for each in named))
    else:
        start = next(index for index, count in enumerate(filled) if count > 0.6 * max(filled))
        if all(is_number(cell) for cell in head[0] if cell) and head[0] != [str(n) for n in range(len(head[0]))]:
            raise DataError(
                f"{path} starts with numbers where its header should be. Add a first line of column names or, if the "
                "label is in the last column, set data.target=-1."
            )
    if start:
        logger.info("%s has its header in line %d. What stands above it is left out.", path.name, rows[start][0])
    return rows[start:]


def _without_totals(body: Iterator[Row], path: Path) -> Iterator[Row]:
    """Drops the last row if it starts with a word such as Total, and no other row does."""
    labels: Counter[tuple[int, str]] = Counter()
    last, count, label = None, 0, (0, "")
    for row in body:
        yield from [last] if last else ()
        last, count, label = row, count + 1, next((at, cell) for at, cell in enumerate(row[1]) if cell)
        if _TOTAL.fullmatch(label[1]):
            labels[label] += 1
    if last and count > 1 and labels[label] == 1:
        logger.info("Line %d of %s is a row of totals, and is left out.", last[0], path.name)
    elif last:
        yield last


def _refuse_units_row(body: list[Row], path: Path) -> None:
    (line, first), below = body[0], [cells for _, cells in body[1:ROWS_TO_SNIFF]]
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
    columns = enumerate(itertools.zip_longest(header, *(cells for _, cells in body), fillvalue=""))
    return {name or f"Unnamed: {index}": cells for index, (name, *cells) in columns if name or any(cells)}
