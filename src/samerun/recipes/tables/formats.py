"""Rows of cells from delimited text, a workbook or Parquet. The format is told from the content."""

import csv
import datetime
import io
import itertools
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from samerun.base.errors import DataError

Row = tuple[int, list[str]]  # the line or row number that a person would look for, and its cells

ROWS_TO_JUDGE_BY = 100
_LONGEST_CELL = 1 << 24


def delimited(content: str, path: Path, has_header: Callable[[list[Row]], bool]) -> tuple[list[Row], str]:
    """The rows and their separator: the one that shows the expected header, and the most even rows."""
    if re.match(r'\s*(\[\s*[{\[]|\{\s*"|<[!?a-zA-Z][^,;\t\n]*>)', content):
        raise DataError(f"{path} holds JSON, XML or HTML. Save the table as CSV, xlsx or Parquet.")
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    lines = io.StringIO(content, newline="").readlines()

    def evenness(separator: str) -> tuple[bool, int, int]:
        rows = list(itertools.islice(_parse(lines[: 10 * ROWS_TO_JUDGE_BY], separator, path), ROWS_TO_JUDGE_BY))
        widths = Counter(len(cells) for _, cells in rows if len(cells) > 1)
        width, count = widths.most_common(1)[0] if widths else (1, 0)
        return has_header(rows), count, width

    separator = max(",;\t|", key=evenness)
    rows = list(_parse(lines, separator, path))
    for (line, _), (next_line, _) in itertools.pairwise([*rows, (len(lines) + 1, [])]):
        if next_line - line > 1:
            _require_closed_quotes(lines[line - 1 : next_line - 1], separator, f"{path}, line {line}")
    return rows, separator


def sheets(content: bytes, path: Path) -> dict[str, list[Row]]:
    import openpyxl

    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            is_workbook = "xl/workbook.xml" in archive.namelist()
        if is_workbook:
            with warnings.catch_warnings(action="ignore"):  # about styles, which do not concern us
                book = openpyxl.load_workbook(io.BytesIO(content), read_only=True, data_only=True)
                return {sheet.title: _sheet_rows(sheet) for sheet in book.worksheets}
    except Exception as error:  # openpyxl lets through whatever its XML and zip readers raise
        raise DataError(f"{path} is a damaged workbook ({error}). Save it again.") from None
    raise DataError(f"{path} is a zip archive, but not an xlsx workbook. Unpack it, or save it as xlsx or CSV.")


def parquet(content: bytes, path: Path) -> list[Row]:
    """The header as row 0, then the data."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        table = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
        names = [name for name in table.column_names if not name.startswith("__index_level_")]
        columns = [
            # Arrow's own spelling of a float32 is the short one: 39.1, not 39.099998474121094.
            [
                _text(value)
                for value in (column.cast(pa.string()) if pa.types.is_floating(column.type) else column).to_pylist()
            ]
            for name, column in zip(table.column_names, table.columns, strict=True)
            if name in names
        ]
    except (pa.ArrowException, OSError, ValueError) as error:
        raise DataError(f"{path} is a damaged Parquet file ({error}). Write it again.") from None
    return list(enumerate([names, *map(list, zip(*columns, strict=True))]))


def _parse(lines: list[str], separator: str, path: Path) -> Iterator[Row]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line}, cannot be read: {error}. Look there for a stray quote.") from None


def _require_closed_quotes(lines: list[str], separator: str, place: str) -> None:
    """A row that spans lines has a line break in a cell, or a stray quote that has swallowed other rows."""
    tidied = [re.sub(rf'" +(?={re.escape(separator)}|\s*$)', '"', line) for line in lines]
    try:
        list(csv.reader(tidied, delimiter=separator, skipinitialspace=True, strict=True))
    except csv.Error:
        raise DataError(f'{place}, opens a quote (") that is not closed. Close it or remove it.') from None


def _sheet_rows(sheet: Any) -> list[Row]:
    sheet.reset_dimensions()  # some writers state them wrongly
    return [(number, list(map(_text, row))) for number, row in enumerate(sheet.iter_rows(values_only=True), 1)]


def _text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else str(value)
