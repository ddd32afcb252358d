"""Filling a competition's submission file. It has its own row order, so predictions are buffered on disk."""

import functools
import itertools
import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import Any

from samerun.base.errors import ConfigError, DataError, listing, suggestion
from samerun.experiments.ensemble import Predicted
from samerun.readers import changes
from samerun.readers.tables.reading import read_chunks
from samerun.readers.tables.table import Table, name_key
from samerun.readers.tables.writing import Columns
from samerun.recipes.classify.rows import FILE

_ROW_ID, _COMPONENT, _TARGET = "row_id", "component", "target"


class SubmissionTemplate:
    def __init__(self, path: Path, classes: dict[str, list[str]], id_name: str | None) -> None:
        self._path = path
        self._classes = classes
        self._id_name = id_name
        with changes.recording():  # they are noted when it is filled
            self._head = next(self._chunks())
        self._is_long = all(map(self._head.find, (_ROW_ID, _COMPONENT)))
        # For each column to fill: its target, and the class whose probability it holds, or None for the label.
        self._filled: dict[str, tuple[str, str | None]] = {}

    def filled(self, predictions: Iterable[Predicted]) -> Iterator[Columns]:
        predictions = iter(predictions)
        first = next(predictions)
        own_id, data_id = self._id_columns(first)
        self._filled = {} if self._is_long else self._columns_to_fill(own_id)
        with closing(sqlite3.connect("")) as database:  # a temporary file
            database.execute("CREATE TABLE predicted (id TEXT, answer TEXT)")
            numbers = map(str, itertools.count(0 if "0" in self._head.columns[own_id] else 1))
            for chunk in itertools.chain([first], predictions):
                ids = chunk.rows.table.columns[data_id] if data_id else itertools.islice(numbers, len(chunk.rows))
                database.executemany("INSERT INTO predicted VALUES (?, ?)", self._answers(chunk, ids))
            database.execute("CREATE INDEX by_id ON predicted (id)")
            for table in self._chunks():
                answers = [
                    _look_up(database, table, own_id, cell, first.rows.table.source) for cell in table.columns[own_id]
                ]
                yield self._long(table, answers) if self._is_long else self._wide(table, answers)

    def _chunks(self) -> Iterator[Table]:
        return read_chunks(self._path, [*self._classes, _ROW_ID, _COMPONENT, *filter(None, [self._id_name])])

    def _id_columns(self, first: Predicted) -> tuple[str, str | None]:
        """The id column of the template and of the data. A table with only pixels is identified by row number."""
        head, rows = self._head, first.rows
        if self._id_name is not None:
            own = head.require(self._id_name, "--id names")
            return own, FILE if rows.table.lists_files else rows.table.require(self._id_name, "--id names")
        answers = [*self._classes, *((_ROW_ID, _COMPONENT, _TARGET) if self._is_long else ())]
        others = [name for name in head.columns if name not in map(head.find, answers)]
        if rows.table.lists_files and others:
            return others[0], FILE
        if rows.pixels is not None and not rows.table.columns and others:
            return others[0], None
        shared = [name for name in others if rows.table.find(name)]
        if len(shared) > 1:
            shared = [name for name in shared if rows.table.find(name) in first.ids] or shared
        if len(shared) != 1:
            found = f"the columns {listing(shared)}" if shared else "no column"
            raise ConfigError(
                f"{self._path} shares {found} with {rows.table.source}, so its rows cannot be told apart. "
                "Both need one column of ids, which --id COLUMN can name."
            )
        return shared[0], rows.table.require(shared[0], "the template has")

    def _columns_to_fill(self, own_id: str) -> dict[str, tuple[str, str | None]]:
        head, others = self._head, [name for name in self._head.columns if name != own_id]
        (target, labels), *more = self._classes.items()
        if labels and not more and target not in others and all(label in others for label in labels):
            return {label: (target, label) for label in labels}
        if not more and len(others) == 1:
            return {others[0]: (target, None)}
        return {head.require(each, "the runs predict"): (each, None) for each in self._classes}

    def _answers(self, chunk: Predicted, ids: Iterable[str]) -> Iterator[tuple[str, str]]:
        """(id, answer) pairs. An image's id may be its path, its name, or its name without the extension."""
        columns: dict[str, list[Any]] = {target: chunk.labels(target) for target in self._classes if self._is_long}
        by_class = functools.cache(chunk.by_class)
        for name, (target, label) in self._filled.items():
            columns[name] = chunk.labels(target) if label is None else by_class(target)[label]
        for cell, *values in zip(ids, *columns.values(), strict=True):
            path, answer = PurePosixPath(cell), json.dumps(dict(zip(columns, values, strict=True)))
            keys = {cell, path.name, path.stem} if chunk.rows.table.lists_files else {cell}
            yield from ((key, answer) for key in keys)

    def _wide(self, table: Table, answers: list[dict[str, Any]]) -> Columns:
        return table.columns | {name: [answer[name] for answer in answers] for name in self._filled}

    def _long(self, table: Table, answers: list[dict[str, Any]]) -> Columns:
        column, heads = table.require(_COMPONENT, "names the head"), {name_key(each): each for each in self._classes}
        components = table.columns[column]
        for cell in (cell for cell in components if name_key(cell) not in heads):
            hint = suggestion(cell, self._classes)
            raise DataError(f"{table.location(column, cell)}: no head is called {cell!r}. {hint}")
        labels = [answer[heads[name_key(cell)]] for answer, cell in zip(answers, components, strict=True)]
        return {_ROW_ID: table.columns[table.require(_ROW_ID, "names the row")], _TARGET: labels}


def _look_up(database: sqlite3.Connection, table: Table, column: str, cell: str, source: str) -> dict[str, Any]:
    found = database.execute("SELECT answer FROM predicted WHERE id = ? LIMIT 2", [cell]).fetchall()
    if len(found) != 1:
        problem = "is there more than once" if found else "has no prediction, since it is not"
        raise DataError(
            f"{table.location(column, cell)}: the id {cell!r} {problem} in {source}. Each id must be there once, "
            "spelled alike: 7 is not 007."
        )
    return dict(json.loads(found[0][0]))
