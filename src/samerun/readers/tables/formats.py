"""Blocks of cells from delimited text, an Excel workbook, Parquet or JSON.

The separator is sniffed from the header alone: on the rows of 240 tables with text in them, `csv.Sniffer` was wrong for
54, DuckDB for 27 and CleverCSV for 9. pyarrow parses fastest, but gives no line numbers, so an uneven block goes to
`csv`. Workbooks are read by openpyxl, since python-calamine takes `#DIV/0!` for an empty cell.
"""

import csv
import datetime
import io
import itertools
import re
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from samerun.base.errors import DataError
from samerun.base.iterables import chunks
from samerun.readers import changes, records, text

_LONGEST_CELL = 1 << 24
_ROWS_PER_BLOCK = 8192
_OPENS_WITH_A_QUOTE = re.compile(r'(?m)(^|\t)"[^"\t\n]+" *[^"\t\n ]')  # text with tabs is often written unquoted


class Block(NamedTuple):
    lines: np.ndarray  # each row's line or row number
    widths: np.ndarray  # how many cells each row had before it was padded
    cells: Any  # one Arrow array of strings, column after column
    names: list[str] | None = None  # of the columns, if the format keeps them apart from the rows

    @classmethod
    def of_rows(cls, lines: Iterable[int], rows: list[list[str]], names: list[str] | None = None) -> "Block":
        cells = list(itertools.chain.from_iterable(itertools.zip_longest(*rows, fillvalue="")))
        return cls(np.fromiter(lines, int), np.fromiter(map(len, rows), int), pa.array(cells, pa.string()), names)

    @classmethod
    def of_columns(cls, line: int, columns: list[Any], names: list[str] | None = None) -> "Block":
        count = len(columns[0])
        return cls(np.arange(line, line + count), np.full(count, len(columns)), pa.concat_arrays(columns), names)

    def row(self, at: Any) -> list[str]:
        return list(self.cells.take(at + len(self.lines) * np.arange(self.widths[at])).to_pylist())


def delimited(blocks: Iterator[str], separator: str, path: Path) -> Iterator[Block]:
    """Arrow parses a block that has one even row on each line. It cannot number the lines of any other."""
    line = 1
    for content in blocks:
        if separator == "\t" and '"' in content and (found := list(_OPENS_WITH_A_QUOTE.finditer(content))):
            first = line + content.count("\n", 0, found[0].end())
            changes.note(
                "cells that open with a quotation, whose quotes are removed", f"{path}, line {first}", len(found)
            )
        if columns := _even_columns(content, separator):
            yield Block.of_columns(line, columns)
            line += len(columns[0])
        else:
            rows, (*lines, line) = _uneven_rows(content, blocks, separator, path, line)
            yield Block.of_rows(lines, rows)


def sheets(path: Path) -> dict[str, Block]:
    import openpyxl

    with text.opened(path) as file, warnings.catch_warnings(action="ignore"):  # about unsupported styles
        content, found = io.BytesIO(file.read()), {}
        try:
            for sheet in openpyxl.load_workbook(content, read_only=True, data_only=True).worksheets:
                sheet.reset_dimensions()  # some writers state them wrongly
                rows = [list(map(_text, row)) for row in sheet.values]
                found[sheet.title] = Block.of_rows(range(1, len(rows) + 1), rows)
        except Exception as error:  # openpyxl lets through whatever its XML and zip readers raise
            problem = f"is a damaged workbook, or another kind of zip archive ({error})"
            raise DataError(f"{path} {problem}. Unpack it, or save it as xlsx or CSV.") from None
    return found


def parquet(path: Path) -> Iterator[Block]:
    import pyarrow.parquet as pq

    def texts(column: Any) -> Any:
        # Arrow prints a float32 in its short form: 39.1, not 39.099998474121094.
        if any(test(column.type) for test in (pa.types.is_floating, pa.types.is_integer, pa.types.is_string)):
            return column.cast(pa.string()).fill_null("")
        return pa.array(map(_text, column.to_pylist()), pa.string())

    with text.opened(path) as source:
        try:
            file, line = pq.ParquetFile(source, pre_buffer=False, buffer_size=1 << 12), 1
            names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            rows = max(min(_ROWS_PER_BLOCK, (1 << 22) // max(len(names), 1)), 1)
            for batch in file.iter_batches(rows, columns=names, use_threads=False) if names else ():
                yield Block.of_columns(line, list(map(texts, batch.columns)), names)
                line += len(batch)
        except (pa.ArrowException, OSError, ValueError) as error:
            raise DataError(f"{path} is a damaged Parquet file ({error}). Write it again.") from None


def json_records(path: Path, encoding: str | None, rejects: records.BadRecordPolicy) -> Iterator[Block]:
    """A key is a column, and is empty in the records that lack it."""
    names: dict[str, Any] = {}
    for batch in chunks(enumerate(records.from_file(path, "json", encoding), 1), _ROWS_PER_BLOCK):
        found: dict[int, Any] = {}
        for number, record in batch:
            if isinstance(record, records.BadRecord):
                rejects.add(record)
            elif not isinstance(record.value, dict):
                rejects.add(records.BadRecord(record.location, "it is not an object"))
            else:
                changes.note("records of the file's validation split, read as any other", record[1], record.is_held_out)
                names |= found.setdefault(number, record.value)
        rows = [[_text(values.get(name)) for name in names] for values in found.values()]
        yield Block.of_rows(found, rows, list(map(text.sanitised, names)))


def _even_columns(content: str, separator: str) -> list[Any]:
    if '"' in content and ' "' in content and re.search(f'(?m)(^|[{separator}]) +"', content):
        return []  # Arrow takes a quote after a space for text
    types = {f"f{at}": pa.string() for at in range(content.lstrip("\n").partition("\n")[0].count(separator) + 1)}
    with suppress(pa.ArrowInvalid):
        table = pyarrow.csv.read_csv(
            pa.BufferReader(encoded := content.encode()),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(encoded) + 1, autogenerate_column_names=True),
            pyarrow.csv.ParseOptions(delimiter=separator),
            pyarrow.csv.ConvertOptions(column_types=types, check_utf8=False),
        )
        lines = np.count_nonzero(np.frombuffer(encoded, np.uint8) == ord("\n"))
        if len(table) == lines and not table.columns[-1][-1].as_py().endswith("\n"):  # in a quote that goes on
            return [column.chunk(0) for column in table.combine_chunks().columns]
    return []


def _uneven_rows(content: str, more: Iterator[str], separator: str, path: Path, line: int) -> tuple[Any, list[int]]:
    """The rows, and the line of each and of the next. A quoted cell may go on into `more`."""
    waiting, taken, rows, lines = deque(io.StringIO(content)), list[str](), [], [line]

    def next_line() -> str:
        waiting.extend(() if waiting else io.StringIO(next(more, "")))
        taken.append(waiting.popleft() if waiting else "")
        return taken[-1]

    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    reader = csv.reader(iter(next_line, ""), delimiter=separator, skipinitialspace=True)
    try:
        while waiting:
            rows.append(next(reader))
            if len(taken) > 1:  # a line break in a cell, or a stray quote that has swallowed other rows
                tidied = [re.sub(rf'" +(?=[{separator}]|\s*$)', '"', each) for each in taken]
                list(csv.reader(tidied, delimiter=separator, skipinitialspace=True, strict=True))
            lines.append(lines[-1] + len(taken))
            taken.clear()
    except csv.Error:
        raise DataError(
            f'{path}, line {lines[-1]}, opens a quote (") that is not closed. Close or remove it.'
        ) from None
    return rows, lines


def _text(value: object) -> str:
    if isinstance(value, str):
        return value if value.isascii() else text.LONE_SURROGATE.sub("\ufffd", value)
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return "" if value is None else str(value)
