"""A table of text cells, with the source line of each row."""

import functools
import hashlib
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from samerun.base.errors import DataError, suggestion
from samerun.readers import changes


@dataclass
class Selection(Mapping[str, Any]):
    """The columns of some rows of a table. They are not copied, and are parsed only once, in the whole table."""

    whole: "Table"
    rows: np.ndarray

    def __getitem__(self, name: str) -> Any:
        return self.whole.cells[name].filter(np.bincount(self.rows, minlength=len(self.whole)) > 0)

    def __contains__(self, name: object) -> bool:
        return name in self.whole.cells

    def __iter__(self) -> Iterator[str]:
        return iter(self.whole.cells)

    def __len__(self) -> int:
        return len(self.whole.cells)


@dataclass
class Table:
    source: str
    cells: Mapping[str, Any]  # each column as an Arrow array of strings; lists are converted
    lines: Any  # becomes a NumPy array
    separator: str | None = None  # `None` for a file whose numbers are stored as numbers
    decimal: str | None = None  # as the user stated it
    has_header: bool = True  # otherwise the columns are named by their index, from 0
    column_order: tuple[str, ...] = ()  # the file's columns, including any that were removed since
    parsed: dict[Any, Any] = field(default_factory=dict, init=False, compare=False)  # so that none is parsed twice

    def __post_init__(self) -> None:
        self.lines = np.asarray(self.lines, np.int64)
        if not isinstance(self.cells, Selection):
            self.cells = {
                name: each if isinstance(each, pa.ChunkedArray) else pa.chunked_array([each], pa.string())
                for name, each in self.cells.items()
            }

    @staticmethod
    def joined(parts: Sequence["Table"]) -> "Table":
        cells = {
            name: [chunk for p in parts for chunk in (p.cells[name].chunks if name in p.cells else [[""] * len(p)])]
            for name in dict.fromkeys(name for part in parts for name in part.cells)
        }
        cells = {name: pa.chunked_array(chunks, pa.string()) for name, chunks in cells.items()}
        return replace(parts[0], cells=cells, lines=np.concatenate([part.lines for part in parts]))

    def __len__(self) -> int:
        return len(self.lines)

    @functools.cached_property
    def columns(self) -> dict[str, list[str]]:
        """As Python strings, which take several times the memory of `cells`."""
        return {name: cells.to_pylist() for name, cells in self.cells.items()}

    @property
    def lists_files(self) -> bool:
        """Whether the rows are the files in a folder, and so have no line numbers."""
        return self.lines[:1].tolist() == [0]  # type: ignore[no-any-return]

    @property
    def origin(self) -> tuple["Table", Any]:
        """The table that this one was taken from, and the index of its rows there."""
        return (self.cells.whole, self.cells.rows) if isinstance(self.cells, Selection) else (self, slice(None))

    def distinct(self, column: str) -> tuple[Any, np.ndarray]:
        """The column's different cells in the whole table, where some may be of other rows, and each row's index."""
        whole, rows = self.origin
        if column not in whole.parsed:
            encoded = whole.cells[column].dictionary_encode().combine_chunks()
            whole.parsed[column] = encoded.dictionary, encoded.indices.to_numpy()
        return whole.parsed[column][0], whole.parsed[column][1][rows]

    def cell(self, column: str, row: int) -> str:
        whole, rows = self.origin
        return str(whole.cells[column][row if whole is self else rows[row]].as_py())

    def find(self, name: str) -> str | None:
        """The column called `name`, allowing for another case, spacing or punctuation. -1 is the last one."""
        if name in self.cells:
            return name
        if re.fullmatch(r"-\d{1,9}", name):
            return next((each for each in self.column_order[int(name) :][:1] if each in self.cells), None)
        alike = [column for column in self.cells if name_key(column) == name_key(name)]
        return alike[0] if len(alike) == 1 else None

    def require(self, name: str, asked_by: str) -> str:
        found = self.find(name)
        if found is None:
            raise DataError(f"{self.source} has no column {name!r}, which {asked_by}. {suggestion(name, self.cells)}")
        return found

    def take(self, rows: Sequence[int] | np.ndarray) -> "Table":
        """`rows` ascend."""
        (whole, own), rows = self.origin, np.asarray(rows, np.int64)
        return replace(self, cells=Selection(whole, rows if whole is self else own[rows]), lines=self.lines[rows])

    def location(self, column: str, cell: str | int) -> str:
        """Of a row, or of the first with the text `cell` in `column`."""
        if self.lists_files:
            return self.source
        row = pc.index(self.cells[column], cell).as_py() if isinstance(cell, str) else cell
        return f"{self.source}, {self.place(row)}, column {column!r}"

    def place(self, row: int) -> str:
        """Such as "line 7". Only delimited text has lines."""
        return f"{'row' if self.separator is None else 'line'} {self.lines[row]}"

    def note(self, what: str, column: str, is_changed: np.ndarray) -> None:
        if count := np.count_nonzero(is_changed):
            row = int(is_changed.argmax())
            changes.note(what, f"{self.location(column, row)}: {self.cell(column, row)[:40]!r}", int(count))

    def fingerprint(self) -> str:
        """The hash of `json.dumps([name, cells])` for each column. Runs are found by it, so it may not change."""
        digest = hashlib.sha256()
        for name in sorted(self.cells):
            digest.update(f"[{json.dumps(name)}, [".encode())
            for at, chunk in enumerate(filter(len, self.cells[name].chunks)):
                for part in (b', "' if at else b'"', _as_json(chunk), b'"'):
                    digest.update(part)
            digest.update(b"]]")
        return digest.hexdigest()[:16]


def name_key(name: str) -> str:
    return re.sub(r"[\s_\-.]+", "", unicodedata.normalize("NFKC", name).casefold())


def bytes_of(cells: Any) -> np.ndarray:
    """A view of all cells of an Arrow array end to end, which is far quicker to search than they are one by one."""
    _, offsets, content = cells.buffers()
    ends = np.frombuffer(offsets, np.int32)
    return np.frombuffer(content or b"", np.uint8)[ends[cells.offset] : ends[cells.offset + len(cells)]]


def _as_json(cells: Any) -> Any:
    """Without the first and the last quote."""
    codes = bytes_of(cells)
    if codes.min(initial=32) < 32 or codes.max(initial=0) > 126 or ord('"') in codes or ord("\\") in codes:
        return json.dumps(cells.to_pylist())[2:-2].encode()
    return bytes_of(pc.binary_join(pa.ListArray.from_arrays([0, len(cells)], cells), '", "'))
