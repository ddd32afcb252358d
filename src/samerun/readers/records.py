"""The records of a JSON, JSON Lines or Parquet file, each with its location for error messages."""

import itertools
import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from samerun.base.errors import DataError
from samerun.readers import changes, text

_SPLITS = {"train": False, "valid": True, "validation": True, "dev": True}  # whether each is held out
_BETWEEN_ITEMS = re.compile(r"[\s,]*")
_LINES_TO_SNIFF = 20
_BOOKKEEPING = re.compile(
    r"(^|_)(u?u?ids?|idx|index|hash|dataset|split|url|licen[cs]e|timestamp|created)$|^(meta|metadata|__index_level_0__)$",
    re.IGNORECASE,
)
# Beside a whole conversation or document these only describe it. Beside an instruction they may be its input.
DESCRIPTIVE = ("source", "lang", "language", "date", "time", "category", "topic", "tags", "model")


class Record(NamedTuple):
    value: Any
    location: str
    is_held_out: bool = False
    is_columnar: bool = False
    is_trimmed: bool = False  # as the cells of a table are


class RecordError(Exception):
    """A record is malformed."""


class BadRecord(NamedTuple):
    location: str
    problem: str
    fix: str = "Fix it"


class BadRecordPolicy:
    """Raises at a bad record or counts it, as `data.on_error` says."""

    def __init__(self, on_error: str) -> None:
        self.count = 0
        self._stops = on_error == "stop"

    def add(self, bad: BadRecord) -> None:
        if self._stops:
            raise DataError(f"{bad.location}: {bad.problem}. {bad.fix}, or skip such records with data.on_error=skip.")
        self.count += 1
        changes.note(f"records skipped, since {bad.problem}", bad.location)


def field(value: Any, key: str, kind: Any, default: Any = None) -> Any:
    """`value[key]`, checked to be a `kind`. It is required unless there is a `default`."""
    if not isinstance(value, dict):
        raise RecordError(f'there is a {type(value).__name__} where an object with "{key}" should be')
    found = default if value.get(key) is None else value[key]
    if found is None:
        raise RecordError(f'"{key}" is missing')
    if kind is str and type(found) in (int, float):
        return str(found)
    if not isinstance(found, kind):
        raise RecordError(f'"{key}" cannot be a {type(found).__name__}')
    return found


def may_matter(name: str) -> bool:
    return not _BOOKKEEPING.search(name)


def note_unread(value: dict[str, Any], read: Collection[str], kind: str, location: str) -> None:
    """Reports each field that holds something and is not `read`. `kind` is a plural, such as "records"."""
    for key in value:
        if key not in read and value[key] not in (None, "", [], {}) and may_matter(key):
            changes.note(f'{kind} with the field "{key}", which is not read', location)


def from_file(path: Path, container: str, encoding: str | None) -> Iterator[Record | BadRecord]:
    return _from_parquet(path) if container == "parquet" else _from_json(path, encoding)


def _from_parquet(path: Path) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    try:
        file = pyarrow.parquet.ParquetFile(path)
        rows = (row for batch in file.iter_batches(1024) for row in batch.to_pylist(maps_as_pydicts="lossy"))
        if "arrow.json" in str(kind := pyarrow.struct(file.schema_arrow)):
            rows = (_with_json_decoded(row, kind) for row in rows)
        yield from (Record(row, f"{path}, row {number}", is_columnar=True) for number, row in enumerate(rows, 1))
    except pyarrow.ArrowException as error:
        raise DataError(f"{path} is Parquet, but cut short or damaged ({error}). Copy it again.") from None


def _with_json_decoded(value: Any, kind: Any) -> Any:
    """`datasets` stores values of no one shape in Arrow's JSON type."""
    if isinstance(value, list):
        return [_with_json_decoded(each, kind.value_type) for each in value]
    if isinstance(value, dict) and str(kind).startswith("struct"):
        return {key: _with_json_decoded(each, kind[key].type) for key, each in value.items()}
    return json.loads(value) if isinstance(value, str) and "arrow.json" in str(kind) else value


def without_comments(lines: Iterable[str]) -> Iterator[str]:
    """Blanks comment lines and Markdown fences. No line of JSON can start as they do."""
    return ("" if line.lstrip().startswith(("```", "//", "#")) else line for line in lines)


def _from_json(path: Path, encoding: str | None) -> Iterator[Record | BadRecord]:
    """JSON Lines is read a line at a time. Any other JSON has to be in memory whole."""
    numbered = (
        (number, line) for number, line in enumerate(without_comments(text.lines(path, encoding)), 1) if line.strip()
    )
    head = list(itertools.islice(numbered, _LINES_TO_SNIFF))
    first = head[0][1].strip() if head else "{"
    if first[0] == "[" or first == "{" or not any(line[0] == "{" and _is_json(line) for _, line in head):
        yield from _from_document("\n".join(without_comments(text.lines(path, encoding))), path)
        return
    for number, line in itertools.chain(head, numbered):
        try:
            value = json.loads(line)
        except (ValueError, RecursionError) as error:
            yield BadRecord(f"{path}, line {number}", f"it is not JSON ({getattr(error, 'msg', error)})")
        else:
            yield from _unpacked(value, f"{path}, line {number}")


def _from_document(content: str, path: Path) -> Iterator[Record]:
    """A list's items are decoded one by one, so that each gets its line number."""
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


def _unpacked(value: Any, location: str) -> Iterator[Record]:
    """Unpacks a record that holds the file's own training and validation splits."""
    splits = [value.get(split) for split in _SPLITS] if isinstance(value, dict) else []
    if not any(isinstance(split, list) and split and isinstance(split[0], dict) for split in splits):
        yield Record(value, location)
        return
    note_unread(value, _SPLITS, "files", location)
    for split in (split for split in _SPLITS if isinstance(value.get(split), list)):
        for number, item in enumerate(value[split], 1):
            yield Record(item, f"{location.rpartition(',')[0]}, record {number} of {split}", _SPLITS[split])


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True
