"""Reading documents from text files or records, a chunk at a time."""

import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from samerun.base.errors import DataError, listing, suggestion
from samerun.readers import records, text
from samerun.readers.paths import files_in, matches_of
from samerun.readers.records import BadRecord, BadRecordPolicy

logger = logging.getLogger(__name__)

# A tokenizer needs a few hundred times the memory of its text.
CHUNK_LENGTH = 1 << 16
_END_OF_A_WORD = re.compile(r"(?<=\w)\s")
_RECORD_SUFFIXES = {".json", ".jsonl", ".ndjson", ".parquet"}
_TEXT_SUFFIXES = {".txt", ".md", ".rst", ".text"}


class Chunk(NamedTuple):
    text: str
    ends_document: bool


def files_of(given: Path) -> list[Path]:
    files, others = [], []
    for path in matches_of(given):
        for file in files_in(path) if path.is_dir() else [path]:
            is_wanted = file == path or _suffixes(file) & (_TEXT_SUFFIXES | _RECORD_SUFFIXES)
            files += [file] if is_wanted else []
            others += [] if is_wanted else [file.name]
    if not files:
        raise DataError(
            f"{given} has no .txt, .md, .jsonl or .parquet file. It has: {listing(others) or 'nothing'}. "
            "Name other files by a glob, as in 'src/**/*.py'."
        )
    if others:
        logger.info("Left out of %s, since they are not named as text: %s.", given, listing(others))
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
        yield from _split_long(f"{line}\n" for line in text.lines(path, encoding))
        return
    for record in records.from_file(path, container, encoding):
        if isinstance(record, BadRecord):
            rejects.add(record)
        elif isinstance(content := _field(record.value, field), str):
            yield from _split_long([text.sanitised(content)])
        else:
            rejects.add(BadRecord(record.location, _problem(record.value, field)))


def _split_long(parts: Iterable[str]) -> Iterator[Chunk]:
    """Splits after a word where possible, as a tokenizer would. A blank document yields nothing."""
    buffer, is_blank = "", True
    for part in parts:
        buffer, start = buffer + part, 0
        is_blank = is_blank and not part.strip()
        while len(buffer) - start > 2 * CHUNK_LENGTH and not is_blank:
            found = _END_OF_A_WORD.search(buffer, start + CHUNK_LENGTH, start + 2 * CHUNK_LENGTH)
            end = found.start() if found else start + CHUNK_LENGTH
            yield Chunk(buffer[start:end], False)
            start = end
        buffer = buffer[start:]
    if not is_blank:
        yield Chunk(buffer, True)


def _field(record: Any, name: str) -> Any:
    return record.get(name) if isinstance(record, dict) else record


def _problem(record: Any, name: str) -> str:
    if not isinstance(record, dict) or name in record:
        return f"its {name} is not text"
    if "messages" in record or "conversations" in record:
        return "it is a conversation, which is for the dialogue recipe"
    return f"it has no {name!r}. {suggestion(name, record)} Name the right key in data.field"


def _suffixes(path: Path) -> set[str]:
    return {suffix.lower() for suffix in path.suffixes}
