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

    def __len__(self) -> int:
        return len(self.lines)

    def find(self, name: str) -> str | None:
        """The column called `name`, allowing for another case, spacing or punctuation."""
        if name in self.columns:
            return name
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
        line = self.lines[self.columns[column].index(cell)]
        return f"{self.source}, {'row' if self.separator is None else 'line'} {line}, column {column!r}"

    def fingerprint(self) -> str:
        digest = hashlib.sha256()
        for name in sorted(self.columns):
            digest.update(json.dumps([name, self.columns[name]]).encode())
        return digest.hexdigest()[:16]


def name_key(name: str) -> str:
    return re.sub(r"[\s_\-.]+", "", unicodedata.normalize("NFKC", name).casefold())
