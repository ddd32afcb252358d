"""Reading documents from text files or records, a chunk at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from samerun.base.errors import DataError, listing, suggestion
from samerun.readers import changes, records, text
from samerun.readers.paths import files_in, matches_of
from samerun.readers.records import BadRecord, BadRecordPolicy

# A tokenizer needs a few hundred times the memory of its text.
CHUNK_LENGTH = 1 << 16
_END_OF_A_WORD = re.compile(r"(?<=\w)\s")
_RECORD_SUFFIXES = {".json", ".jsonl", ".ndjson", ".parquet"}
_TEXT_SUFFIXES = {".txt", ".md", ".rst", ".text"}
_CONVERSATION_KEYS = {"messages", "conversations", "completion", "instruction", "chosen"}


class Chunk(NamedTuple):
    text: str
    ends_document: bool
    location: str


def files_of(given: Path) -> list[Path]:
    files: list[Path] = []
    others: list[Path] = []
    for path in matches_of(given):
        for file in files_in(path) if path.is_dir() else [path]:
            (files if file == path or _suffixes(file) & (_TEXT_SUFFIXES | _RECORD_SUFFIXES) else others).append(file)
    if not files:
        raise DataError(
            f"{given} has no .txt, .md, .jsonl or .parquet file. It has: "
            f"{listing(file.name for file in others) or 'nothing'}. Name other files by a glob, as in 'src/**/*.py'."
        )
    for file in others:
        changes.note("files left out, since they are not named as text or records", str(file))
    return files


def container_of(path: Path, stated_format: str | None, encoding: str | None) -> str:
    with text.opened(path) as file:
        if file.read(4) == b"PAR1":
            return "parquet"
    if stated_format is not None:
        return "json" if stated_format == "records" else "text"
    first = next(filter(str.strip, text.lines(path, encoding)), "")
    with suppress(ValueError, RecursionError):
        if isinstance(json.loads(first), dict):
            return "json"
    return "json" if _suffixes(path) & _RECORD_SUFFIXES else "text"


def chunks(path: Path, container: str, field: str, encoding: str | None, rejects: BadRecordPolicy) -> Iterator[Chunk]:
    """A text file is one document, and so is the `field` of each record."""
    if container == "text":
        yield from _split_long((f"{line}\n" for line in text.lines(path, encoding)), str(path))
        return
    for record in records.from_file(path, container, encoding):
        if isinstance(record, BadRecord):
            rejects.add(record)
            continue
        given = record.value if isinstance(record.value, dict) else {field: record.value}
        if not isinstance(content := given.get(field), str):
            rejects.add(BadRecord(record.location, _problem(field, given)))
            continue
        records.note_unread(given, [field, *records.DESCRIPTIVE], "records", record.location)
        if record.is_held_out:
            changes.note("records of a file's own validation split, which are read like the rest", record.location)
        if (clean := text.sanitised(content)) != content:
            changes.note("documents whose Windows line endings or broken characters were replaced", record.location)
        yield from _split_long([clean], record.location)


def _split_long(parts: Iterable[str], location: str) -> Iterator[Chunk]:
    """Splits after a word where possible, as a tokenizer would."""
    buffer, is_blank = "", True
    for part in parts:
        buffer, start = buffer + part, 0
        is_blank = is_blank and not part.strip()
        while len(buffer) - start > 2 * CHUNK_LENGTH and not is_blank:
            found = _END_OF_A_WORD.search(buffer, start + CHUNK_LENGTH, start + 2 * CHUNK_LENGTH)
            end = found.start() if found else start + CHUNK_LENGTH
            yield Chunk(buffer[start:end], False, location)
            start = end
        buffer = buffer[start:]
    if is_blank:
        changes.note("documents skipped, since they are blank", location)
    else:
        yield Chunk(buffer, True, location)


def _problem(field: str, record: dict[str, Any]) -> str:
    if record.get(field) is None and any(map(record.get, _CONVERSATION_KEYS)):
        return f"it has no {field!r} and is a conversation, which is for the dialogue recipe"
    if field in record:
        return f"its {field} is not text"
    return f"it has no {field!r}. {suggestion(field, record)} Name the right key in data.field"


def _suffixes(path: Path) -> set[str]:
    return {suffix.lower() for suffix in path.suffixes}
