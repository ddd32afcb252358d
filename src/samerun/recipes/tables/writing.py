"""Writing a table in the format that its file name asks for. Text stays text in a spreadsheet."""

import csv
import logging
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from samerun.base.errors import ConfigError, listing
from samerun.base.files import replacing, writing
from samerun.recipes.tables.numbers import is_number

logger = logging.getLogger(__name__)

Columns = Mapping[str, Sequence[str] | Sequence[float]]

_SUFFIXES = (".csv", ".tsv", ".xlsx", ".parquet")


def require_writable_format(path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES or path.is_dir():
        raise ConfigError(f"Cannot write a table as {path}. Name a file that ends in one of {listing(_SUFFIXES)}.")


def write_table(path: Path, columns: Columns) -> None:
    suffix, rows = path.suffix.lower(), [tuple(columns), *zip(*columns.values(), strict=True)]
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as scratch:
        if suffix == ".parquet":
            import pyarrow as pa
            import pyarrow.parquet as pq

            pq.write_table(pa.table(dict(columns)), scratch)
        elif suffix == ".xlsx":
            _write_workbook(scratch, rows)
        else:
            with scratch.open("w", encoding="utf-8", newline="") as file:
                writer = csv.writer(file, delimiter="\t" if suffix == ".tsv" else ",", lineterminator="\n")
                writer.writerows([_inert(cell) for cell in row] for row in rows)
            if changed := next((cell for row in rows for cell in row if _inert(cell) is not cell), None):
                logger.warning(
                    "Text such as %r is written with an apostrophe before it, or a spreadsheet would take it for "
                    "a formula. In .xlsx and .parquet files it is written as it is.",
                    changed,
                )


def _inert(cell: object) -> object:
    """A spreadsheet would run text that looks like a formula. The apostrophe tells it not to."""
    if isinstance(cell, str) and re.match(r"[=+\-@].*\w", cell, re.DOTALL) and not is_number(cell):
        return f"'{cell}"
    return cell


def _write_workbook(path: Path, rows: Sequence[Sequence[object]]) -> None:
    from openpyxl import Workbook
    from openpyxl.cell.cell import ILLEGAL_CHARACTERS_RE, WriteOnlyCell

    book = Workbook(write_only=True)
    sheet = book.create_sheet()

    def as_text(value: str) -> object:
        cell = WriteOnlyCell(sheet, ILLEGAL_CHARACTERS_RE.sub("\ufffd", value))
        cell.data_type = "s"  # not a formula, whatever it starts with
        return cell

    for row in rows:
        sheet.append([as_text(value) if isinstance(value, str) else value for value in row])
    book.save(path)
