"""Reading a `Table` from a file as people save it: finds the header, and skips the rows that hold no data."""

import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from samerun.base.errors import DataError, listing
from samerun.readers import changes, progress, text
from samerun.readers.records import BadRecordPolicy
from samerun.readers.tables import formats
from samerun.readers.tables.formats import Block
from samerun.readers.tables.numbers import is_number
from samerun.readers.tables.table import Table, bytes_of, name_key

CELLS_PER_CHUNK = 1 << 18

_ROWS_TO_SNIFF = 100
_SEPARATORS = "\t;,|"
_SPACES = "".join(filter(str.isspace, map(chr, range(0x3001)))) + "\0\ufeff\u200b"


def read_table(path: Path, expected: Collection[str], **options: Any) -> Table:
    return Table.joined(list(read_chunks(path, expected, **options)))


def read_chunks(
    path: Path,
    expected: Collection[str],
    *,
    encoding: str | None = None,
    decimal: str | None = None,
    needs_header: bool = True,
    rejects: BadRecordPolicy | None = None,
) -> Iterator[Table]:
    """`expected` has names for the header, which tell it from a title. `rejects` gets the bad records of JSON."""
    wanted = {name_key(name) for name in expected if needs_header or not is_number(name)}
    blocks, separator = _blocks(path, wanted, encoding, rejects or BadRecordPolicy("stop"))
    place, header, has_header = f"{path}, {'row' if separator is None else 'line'}", list[str](), True
    with progress.doing(f"Reading {path.name}", "rows") as activity:
        for raw in filter(lambda block: header or block.names or bytes(bytes_of(block.cells)).strip(), blocks):
            block, start = raw._replace(cells=_cleaned(raw.cells)), 0
            if block.names is not None:
                header = _cleaned(pa.array(block.names, pa.string())).to_pylist()
            elif not header:
                header, start, has_header = _header(block, wanted, needs_header, path, place)
            if not any(header) or not len(block.lines):
                continue
            is_data = _data_rows(block, start, header, separator, place)
            if raw.cells is not block.cells:
                is_trimmed = _grid(pc.not_equal(raw.cells, pc.utf8_trim(raw.cells, _SPACES)), block).sum(0) * is_data
                _note("cells trimmed of the white space around them", place, block, is_trimmed)
            columns, rows = _columns(block, header, is_data, path), np.flatnonzero(is_data)
            whole = Table(str(path), columns, block.lines, separator, decimal, has_header, tuple(columns))
            size = max(_ROWS_TO_SNIFF, CELLS_PER_CHUNK // len(header))
            for part in (rows[at : at + size] for at in range(0, len(rows), size)):
                activity.done += len(part)
                # A copy, so that the rows that are skipped have no say in how a column is parsed.
                yield whole if len(part) == len(whole) else Table.joined([whole.take(part)])
    if not activity.done:
        raise DataError(f"{path} has {'a header but no rows' if header else 'nothing in it'}. Export the table again.")


def _blocks(path: Path, wanted: set[str], encoding: str | None, rejects: Any) -> tuple[Iterator[Block], str | None]:
    """With the separator, for delimited text."""
    with text.opened(path) as file:
        magic = file.read(4)
    if magic == b"\xd0\xcf\x11\xe0":
        raise DataError(f"{path} is an old or password-protected Excel file. Save it as plain xlsx or CSV.")
    if magic == b"PAR1":
        return formats.parquet(path), None
    if magic == b"PK\x03\x04":
        sheets = {title: sheet for title, sheet in formats.sheets(path).items() if bytes_of(sheet.cells).any()}
        matches = {title: max(_matches(row, wanted) for row in _head(sheet)) for title, sheet in sheets.items()}
        titles = sorted(sheets, key=lambda title: (-matches[title], -np.count_nonzero(sheets[title].widths)))
        changes.note("sheets that are not read", f"{path}, {listing(titles[1:])}", len(titles[1:]))
        return map(sheets.__getitem__, titles[:1]), None
    blocks = text.blocks(path, encoding)
    first = "".join(itertools.islice(blocks, 2)) or "\n"  # an unfinished last line is a block of its own
    if re.match(r'(\s*(```|//|#).*\n)*\s*(\[\s*[{\[]|\{\s*")', first):
        return formats.json_records(path, encoding, rejects), None
    if re.match(r"\s*<[!?a-zA-Z][^,;\t\n]*>", first):
        raise DataError(f"{path} holds XML or HTML. Save the table as CSV, JSON Lines, xlsx or Parquet.")
    # Only the header is sniffed: among the cells of a column of text, every sniffer finds separators that are none.
    head, sniffer, separator = first.split("\n", _ROWS_TO_SNIFF)[:-1], csv.Sniffer(), ","
    line = head[_header_row([re.split(f"[{_SEPARATORS}]", each.replace('"', "")) for each in head], wanted)]
    sniffer.preferred = sorted(_SEPARATORS, key=lambda each: -_matches(line.replace('"', "").split(each), wanted))
    with suppress(csv.Error):  # there is one column
        separator = sniffer.sniff(line[:2000].replace("'", ""), _SEPARATORS).delimiter
    return formats.delimited(itertools.chain([first], blocks), separator, path), separator


def _cleaned(cells: Any) -> Any:
    """Without stray spaces, and with accents composed."""
    codes = bytes_of(cells)
    if codes.view(np.int8).min(initial=33) > 32:  # ASCII with no space
        return cells
    if unicodedata.is_normalized("NFC", str(codes.data, "utf-8")):
        return pc.utf8_trim(cells, _SPACES)
    return pa.array(unicodedata.normalize("NFC", cell.strip(_SPACES)) for cell in cells.to_pylist())


def _head(block: Block) -> list[list[str]]:
    return [block.row(at) for at in np.flatnonzero(block.widths)[:_ROWS_TO_SNIFF]]


def _matches(cells: list[str], wanted: set[str]) -> int:
    return len(wanted.intersection(map(name_key, set(cells))))


def _header_row(rows: list[list[str]], wanted: set[str]) -> int:
    """The first nearly full row of those with the most expected names: a title or a label may have one too."""
    matches = [_matches(cells, wanted) for cells in rows]
    most = max(matches)
    filled = {at: sum(map(bool, set(row) if most else row)) for at, row in enumerate(rows) if matches[at] == most}
    return next((at for at, count in filled.items() if count > 0.6 * max(filled.values())), 0)


def _header(block: Block, wanted: set[str], is_needed: bool, path: Path, place: str) -> tuple[list[str], int, bool]:
    """The names of the columns, the index of the first row below them, and whether the file has them."""
    head, rows = _head(block), np.flatnonzero(block.widths)
    at = _header_row(head, wanted)
    header, numbers, is_named = head[at], list(filter(is_number, head[at])), _matches(head[at], wanted) > 0
    if is_needed and not is_named and len(numbers) == sum(map(bool, header)) and not _counts_up(numbers, 0):
        raise DataError(
            f"{path} starts with numbers where its header should be. Add a first line of column names or, if the "
            "label is in the last column, set data.target=-1."
        )
    are_names = is_needed or is_named or _counts_up(numbers, 0) or _counts_up(numbers, 1)
    if is_data := not are_names and 2 * len(numbers) > len(header):
        header = list(map(str, range(max(n for cells in head for n, cell in enumerate(cells, 1) if cell))))
        at = next(n for n, cells in enumerate(head) if len(cells) >= len(header) or n == at)
    elif not is_needed and not is_named:
        changes.note("rows taken for a header, since they are not mostly numbers", f"{place} {block.lines[rows[at]]}")
    titles = [f"{place} {block.lines[row]}" for row, cells in zip(rows, head[:at], strict=False) if any(cells)]
    changes.note("rows skipped, since they stand above the table", "".join(titles[:1]), len(titles))
    return header, rows[at] + (not is_data), not is_data


def _counts_up(numbers: list[str], first: int) -> bool:
    return numbers == [str(first + at) for at in range(len(numbers))]


def _data_rows(block: Block, start: int, header: list[str], separator: str | None, place: str) -> np.ndarray:
    """A mask. Only rows that cannot be data are left out: what looks like a total or a comment may well be."""
    count, named = len(block.lines), max(at for at, name in enumerate(header) if name) + 1
    is_filled = _grid(pc.binary_length(block.cells), block) > 0
    is_blank, is_below = ~is_filled.any(0), np.arange(count) >= start
    _note("rows skipped, since all their cells are empty", place, block, is_below & is_blank & (block.widths >= named))
    is_data = is_below & ~is_blank
    if block.names is None and sum(bool(name) and not is_number(name) for name in header) > 1:
        is_header = is_data & _grid(pc.equal(block.cells[:count], header[0]), block).any(0)
        is_header[is_header] = [block.row(at) == header for at in np.flatnonzero(is_header)]
        _note("rows skipped, since they repeat the header", place, block, is_header)  # as concatenated files do
        is_data &= ~is_header
    for at in np.flatnonzero(is_data & ((block.widths < named) | is_filled[len(header) :].any(0))) if separator else ():
        if block.row(at) != ["```"]:  # which closes a table that was copied from Markdown
            cause = "is cut short, or is a note" if block.widths[at] < named else f"has a {separator!r} inside a cell"
            raise DataError(
                f"{place} {block.lines[at]}, has {block.widths[at]} cells and the header has {named}. Probably the "
                f"line {cause}: complete it, remove it, or put quotes around the cell."
            )
        is_data[at] = False
    return np.asarray(is_data)


def _columns(block: Block, header: list[str], is_data: np.ndarray, path: Path) -> dict[str, Any]:
    if repeated := [name for name, count in Counter(header).items() if name and count > 1]:
        raise DataError(f"{path} has more than one column called {repeated[0]!r}. Rename or remove one.")
    count = len(block.lines)
    columns = (block.cells[at : at + count] for at in range(0, len(block.cells), count))
    return {
        name or f"Unnamed: {at}": cells or [""] * count
        for at, (name, cells) in enumerate(itertools.zip_longest(header, columns))
        if name or (cells and bytes_of(cells.filter(is_data)).size)
    }


def _grid(values: Any, block: Block) -> np.ndarray:
    """A value for each cell, by column and row."""
    return np.asarray(values).reshape(-1, len(block.lines))


def _note(what: str, place: str, block: Block, counts: np.ndarray) -> None:
    changes.note(what, f"{place} {block.lines[(counts > 0).argmax()]}", counts.sum())
