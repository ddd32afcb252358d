"""A table of text cells, with the source line of each row."""

import hashlib
import json
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace

from samerun.base.errors import DataError, suggestion


@dataclass(frozen=True)
class Table:
    source: str
    columns: dict[str, list[str]]
    lines: list[int]
    separator: str | None = None  # `None` for a file whose numbers are stored as numbers
    decimal: str | None = None  # as the user stated it
    has_header: bool = True  # otherwise the columns are named by their index, from 0
    column_order: tuple[str, ...] = ()  # the file's columns, including any that were removed since

    @staticmethod
    def joined(chunks: Sequence["Table"]) -> "Table":
        names = dict.fromkeys(name for chunk in chunks for name in chunk.columns)
        columns = {name: [cell for p in chunks for cell in p.columns.get(name) or [""] * len(p)] for name in names}
        return replace(chunks[0], columns=columns, lines=[line for chunk in chunks for line in chunk.lines])

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def lists_files(self) -> bool:
        """Whether the rows are the files in a folder, and so have no line numbers."""
        return self.lines[:1] == [0]

    def find(self, name: str) -> str | None:
        """The column called `name`, allowing for another case, spacing or punctuation. -1 is the last one."""
        if name in self.columns:
            return name
        if re.fullmatch(r"-\d{1,9}", name):
            return next((each for each in self.column_order[int(name) :][:1] if each in self.columns), None)
        alike = [column for column in self.columns if name_key(column) == name_key(name)]
        return alike[0] if len(alike) == 1 else None

    def require(self, name: str, asked_by: str) -> str:
        found = self.find(name)
        if found is None:
            raise DataError(f"{self.source} has no column {name!r}, which {asked_by}. {suggestion(name, self.columns)}")
        return found

    def take(self, rows: Sequence[int]) -> "Table":
        columns = {name: [cells[row] for row in rows] for name, cells in self.columns.items()}
        return replace(self, columns=columns, lines=[self.lines[row] for row in rows])

    def location(self, column: str, cell: str) -> str:
        """Where `cell` first occurs in `column`, for an error message."""
        if self.lists_files:
            return self.source
        line = self.lines[self.columns[column].index(cell)]
        return f"{self.source}, {'row' if self.separator is None else 'line'} {line}, column {column!r}"

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name in sorted(self.columns):
            digest.update(json.dumps([name, self.columns[name]]).encode())
        return digest.hexdigest()[:16]


def name_key(name: str) -> str:
    return re.sub(r"[\s_\-.]+", "", unicodedata.normalize("NFKC", name).casefold())
