"""The records of a JSON, JSON Lines or Parquet file, each with its place."""

import itertools
import json
import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from samerun.base.errors import DataError
from samerun.readers import text

logger = logging.getLogger(__name__)

_PARTS = {"train": False, "valid": True, "validation": True, "dev": True}  # whether each is held out
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_LINES_TO_JUDGE_BY = 20
_MOST_SHOWN = 5


class Record(NamedTuple):
    value: Any
    place: str
    is_held_out: bool = False


class BadRecord(NamedTuple):
    place: str
    problem: str


class Rejects:
    """Does with bad records what `data.on_error` says."""

    def __init__(self, on_error: str) -> None:
        self.count = 0
        self._stops = on_error == "stop"

    def add(self, bad: BadRecord) -> None:
        if self._stops:
            raise DataError(f"{bad.place}: {bad.problem}. Mend it, or pass over such records with data.on_error=skip.")
        self.count += 1
        if self.count <= _MOST_SHOWN:
            logger.warning("Skipping %s: %s.", bad.place, bad.problem)


def from_file(path: Path, container: str, encoding: str | None) -> Iterator[Record | BadRecord]:
    return _from_parquet(path) if container == "parquet" else _from_json(path, encoding)


def _from_parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        rows = (row for batch in pyarrow.parquet.ParquetFile(path).iter_batches(1024) for row in batch.to_pylist())
        yield from (Record(row, f"{path}, row {number}") for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise DataError(f"{path} is Parquet, but cut short or damaged ({error}). Copy it again.") from None


def without_remarks(lines: Iterable[str]) -> Iterator[str]:
    """Comment lines and Markdown's fences become blank. No line of JSON can start as they do."""
    return ("" if line.lstrip().startswith(("```", "//", "#")) else line for line in lines)


def _from_json(path: Path, encoding: str | None) -> Iterator[Record | BadRecord]:
    """JSON Lines is read a line at a time. Any other JSON has to be in memory whole."""
    numbered = (
        (number, line) for number, line in enumerate(without_remarks(text.lines(path, encoding)), 1) if line.strip()
    )
    head = list(itertools.islice(numbered, _LINES_TO_JUDGE_BY))
    first = head[0][1].strip() if head else "{"
    if first[0] == "[" or first == "{" or not any(line[0] == "{" and _is_json(line) for _, line in head):
        yield from _from_document("\n".join(without_remarks(text.lines(path, encoding))), path)
        return
    for number, line in itertools.chain(head, numbered):
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            yield BadRecord(f"{path}, line {number}", f"it is not JSON ({getattr(error, 'msg', error)})")
        else:
            yield from _unpacked(value, f"{path}, line {number}")


def _from_document(content: str, path: Path) -> Iterator[Record]:
    """The items of a list are decoded one by one, so that each knows its line."""
    decoder, start = json.JSONDecoder(), len(content) - len(content.lstrip())
    is_list = content.startswith("[", start)
    at, line, counted = start + is_list, 1, 0
    try:
        while (at := _BETWEEN_ITEMS.match(content, at).end()) < len(content) or is_list:  # type: ignore[union-attr]
            if is_list and content.startswith("]", at) and not content[at + 1 :].strip():
                return
            line, counted = line + content.count("\n", counted, at), at
            value, at = decoder.raw_decode(content, at)
            yield from _unpacked(value, f"{path}, line {line}")
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno} is not valid JSON: {error.msg}. Is the file whole?") from None
    except RecursionError:
        raise DataError(f"{path}, line {line} is nested too deeply to be a record.") from None


def _unpacked(value: Any, place: str) -> Iterator[Record]:
    """A file may bring its own parts for training and validation."""
    parts = [value.get(part) for part in _PARTS] if isinstance(value, dict) else []
    if not any(isinstance(part, list) and part and isinstance(part[0], dict) for part in parts):
        yield Record(value, place)
        return
    for part in (part for part in _PARTS if isinstance(value.get(part), list)):
        for number, item in enumerate(value[part], 1):
            yield Record(item, f"{place.rpartition(',')[0]}, record {number} of {part}", _PARTS[part])


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
