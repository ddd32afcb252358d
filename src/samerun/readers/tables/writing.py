"""Writing a table in the format of its file extension. Text is never left to run as a spreadsheet formula."""

import csv
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from samerun.base.errors import ConfigError, listing
from samerun.base.files import replacing, writing
from samerun.readers import changes
from samerun.readers.tables.numbers import is_number

Columns = Mapping[str, Sequence[str] | Sequence[float]]

_MAX_ROWS_IN_A_SHEET = 1 << 20
_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")


def require_writable_format(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise ConfigError(f"Cannot write a table as {path}. Name a file that ends in one of {listing(_SUFFIXES)}.")


def write_table(path: Path, chunks: Iterable[Columns]) -> None:
    """All chunks have the same columns. If producing one fails, `path` is left unchanged."""
    suffix, chunks = path.suffix.lower(), iter(chunks)
    first = next(chunks)
    chunks = itertools.chain([first], ({name: chunk[name] for name in first} for chunk in chunks))
    rows = itertools.chain([tuple(first)], (row for chunk in chunks for row in zip(*chunk.values(), strict=True)))
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch, changes.recording() as noted:
        if suffix == ".parquet":
            import pyarrow as pa
            import pyarrow.parquet as pq

            with pq.ParquetWriter(scratch, pa.table(dict(first)).schema) as writer:
                for chunk in chunks:
                    writer.write_table(pa.table(dict(chunk)))
        elif suffix == ".xlsx":
            _write_workbook(scratch, rows)
        else:
            with scratch.open("w", encoding="utf-8", newline="") as file:
                table = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",", lineterminator="\n")
                table.writerows([_as_inert(cell, path, line) for cell in row] for line, row in enumerate(rows, 1))
    changes.note_again(noted)  # each kind once, however many chunks had it


def _as_inert(cell: Any, path: Path, line: int) -> Any:
    """A spreadsheet would run text that looks like a formula. The apostrophe tells it not to."""
    if not isinstance(cell, str) or not re.match(r"[=+\-@].*\w", cell, re.DOTALL) or is_number(cell):
        return cell
    changes.note("cells written after an apostrophe, since they look like a formula", f"{path}, row {line}: {cell!r}")
    return f"'{cell}"


def _write_workbook(path: Path, rows: Iterable[Sequence[object]]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def as_text(value: str) -> object:
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value))
        cell.data_type = "s"  # not a formula, whatever it starts with
        return cell

    for number, row in enumerate(rows, 1):
        if number > _MAX_ROWS_IN_A_SHEET:
            raise ConfigError(
                f"A sheet holds {_MAX_ROWS_IN_A_SHEET:,} rows, and there are more. Write .csv or .parquet."
            )
        sheet.append([as_text(value) if isinstance(value, str) else value for value in row])
    book.save(path)
