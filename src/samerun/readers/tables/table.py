"""A table as text cells, each row knowing the line it came from."""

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
    has_header: bool = True  # or else the columns are named by their places, from 0
    places: tuple[str, ...] = ()  # the file's columns in their order, whichever have been taken out since

    @staticmethod
    def joined(pieces: Sequence["Table"]) -> "Table":
        names = dict.fromkeys(name for piece in pieces for name in piece.columns)
        columns = {name: [cell for p in pieces for cell in p.columns.get(name) or [""] * len(p)] for name in names}
        return replace(pieces[0], columns=columns, lines=[line for piece in pieces for line in piece.lines])

    def __len__(self) -> int:
        return len(self.lines)

    @property
    def lists_files(self) -> bool:
        """Whether the rows are the files in a folder, and so come from no line."""
        return self.lines[:1] == [0]

    def find(self, name: str) -> str | None:
        """The column called `name`, allowing for another case, spacing or punctuation. -1 is the last one."""
        if name in self.columns:
            return name
        if re.fullmatch(r"-\d{1,9}", name):
            return next((each for each in self.places[int(name) :][:1] if each in self.columns), None)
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

    def place(self, column: str, cell: str) -> str:
        """Where `cell` first stands in `column`."""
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
