"""Rows of cells from delimited text, an Excel workbook or Parquet."""

import csv
import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from samerun.base.errors import DataError
from samerun.readers import text

Row = tuple[int, list[str]]  # the line or row number that a person would look for, and its cells

ROWS_TO_SNIFF = 100
_LONGEST_CELL = 1 << 24


def delimited(lines: Iterator[str], path: Path, has_header: Callable[[list[Row]], bool]) -> tuple[Iterator[Row], str]:
    """The rows and their separator: the one that yields the expected header, then the most uniform rows."""
    head = list(itertools.islice(lines, 3 * ROWS_TO_SNIFF))
    if re.match(r'\s*(\[\s*[{\[]|\{\s*"|<[!?a-zA-Z][^,;\t\n]*>)', "\n".join(head)):
        raise DataError(f"{path} holds JSON, XML or HTML. Save the table as CSV, xlsx or Parquet.")
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))

    def score(separator: str) -> tuple[bool, int, int]:
        rows = list(itertools.islice(_parse(head, separator, path, is_trial=True), ROWS_TO_SNIFF))
        widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        width, count = widths.most_common(1)[0] if widths else (1, 0)
        return has_header(rows), count, width

    separator = max(",;\t|", key=score)
    return _parse(itertools.chain(head, lines), separator, path, is_trial=False), separator


def sheets(path: Path) -> dict[str, list[Row]]:
    import openpyxl

    with text.opened(path) as file:
        content = io.BytesIO(file.read())
    try:
        with zipfile.ZipFile(content) as archive:
            is_workbook = "xl/workbook.xml" in archive.namelist()
        if is_workbook:
            with warnings.catch_warnings(action="ignore"):  # about unsupported styles
                book = openpyxl.load_workbook(content, read_only=True, data_only=True)
                return {sheet.title: _sheet_rows(sheet) for sheet in book.worksheets}
    except Exception as error:  # openpyxl lets through whatever its XML and zip readers raise
        raise DataError(f"{path} is a damaged workbook ({error}). Save it again.") from None
    raise DataError(f"{path} is a zip archive, but not an xlsx workbook. Unpack it, or save it as xlsx or CSV.")


def parquet(path: Path) -> Iterator[Row]:
    """The header as row 0, then the data."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    def texts(column: Any) -> Iterator[str]:
        # Arrow prints a float32 in its short form: 39.1, not 39.099998474121094.
        return map(_text, (column.cast(pa.string()) if pa.types.is_floating(column.type) else column).to_pylist())

    with text.opened(path) as source:
        try:
            file = pq.ParquetFile(source, pre_buffer=False, buffer_size=1 << 12)
            names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            yield 0, names
            batches = file.iter_batches(1024, columns=names, use_threads=False)
            rows = (row for batch in batches for row in zip(*map(texts, batch.columns), strict=True))
            yield from enumerate(map(list, rows), 1)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise DataError(f"{path} is a damaged Parquet file ({error}). Write it again.") from None


def _parse(lines: Iterable[str], separator: str, path: Path, *, is_trial: bool) -> Iterator[Row]:
    row_lines: list[str] = []  # the lines of the current row

    def record_line(line: str) -> str:
        row_lines.append(f"{line}\n")
        return row_lines[-1]

    number = 1
    try:
        for cells in csv.reader(map(record_line, lines), delimiter=separator, skipinitialspace=True):
            if len(row_lines) > 1 and not is_trial:
                _require_closed_quotes(row_lines, separator, f"{path}, line {number}")
            yield number, cells
            number += len(row_lines)
            row_lines.clear()
    except csv.Error as error:
        raise DataError(f"{path}, line {number}, cannot be read: {error}. Look there for a stray quote.") from None


def _require_closed_quotes(lines: list[str], separator: str, location: str) -> None:
    """A row that spans lines has a line break in a cell, or a stray quote that has swallowed other rows."""
    tidied = [re.sub(rf'" +(?={re.escape(separator)}|\s*$)', '"', line) for line in lines]
    try:
        list(csv.reader(tidied, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        raise DataError(f'{location}, opens a quote (") that is not closed. Close it or remove it.') from None


def _sheet_rows(sheet: Any) -> list[Row]:
    sheet.reset_dimensions()  # some writers state them wrongly
    return [(number, list(map(_text, row))) for number, row in enumerate(sheet.iter_rows(values_only=True), 1)]


def _text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else str(value)
