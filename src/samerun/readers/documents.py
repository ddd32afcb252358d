"""The documents in files of text or of records, a piece at a time."""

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
from samerun.readers.records import BadRecord, Rejects

logger = logging.getLogger(__name__)

# A tokenizer needs a few hundred times the memory of its text.
PIECE_LENGTH = 1 << 16
_END_OF_A_WORD = re.compile(r"(?<=\w)\s")
_RECORD_SUFFIXES = {".json", ".jsonl", ".ndjson", ".parquet"}
_TEXT_SUFFIXES = {".txt", ".md", ".rst", ".text"}


class Piece(NamedTuple):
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


def pieces(path: Path, container: str, field: str, encoding: str | None, rejects: Rejects) -> Iterator[Piece]:
    """A text file is one document, and so is the `field` of each record."""
    if container == "text":
        yield from _cut_up(f"{line}\n" for line in text.lines(path, encoding))
        return
    for record in records.from_file(path, container, encoding):
        if isinstance(record, BadRecord):
            rejects.add(record)
        elif isinstance(content := _field(record.value, field), str):
            yield from _cut_up([text.mended(content)])
        else:
            rejects.add(BadRecord(record.place, _problem(record.value, field)))


def _cut_up(parts: Iterable[str]) -> Iterator[Piece]:
    """After a word if there is one near, where a tokenizer would cut too. A blank document gives nothing."""
    held, is_blank = "", True
    for part in parts:
        held, start = held + part, 0
        is_blank = is_blank and not part.strip()
        while len(held) - start > 2 * PIECE_LENGTH and not is_blank:
            found = _END_OF_A_WORD.search(held, start + PIECE_LENGTH, start + 2 * PIECE_LENGTH)
            end = found.start() if found else start + PIECE_LENGTH
            yield Piece(held[start:end], False)
            start = end
        held = held[start:]
    if not is_blank:
        yield Piece(held, True)


def _field(record: Any, name: str) -> Any:
    return record.get(name) if isinstance(record, dict) else record


def _problem(record: Any, name: str) -> str:
    if not isinstance(record, dict) or name in record:
        return f"its {name} is no text"
    if "messages" in record or "conversations" in record:
        return "it is a conversation, which the recipe dialogue learns"
    return f"it has no {name!r}. {suggestion(name, record)} Name the right key in data.field"


def _suffixes(path: Path) -> set[str]:
    return {suffix.lower() for suffix in path.suffixes}
