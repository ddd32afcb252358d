"""Files with a prompt in each record: a text, or a chat that waits for a reply."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from samerun.base.errors import DataError, listing
from samerun.readers import changes, datasets, documents, records, text
from samerun.readers.conversations import chats, messages, turns
from samerun.readers.conversations.speakers import Speakers
from samerun.readers.conversations.types import Conversation, Turn
from samerun.readers.paths import files_in, matches_of, missing
from samerun.readers.records import BadRecord, Record, RecordError, field
from samerun.readers.tables.reading import read_table

KEYS = ("prompt", "messages", "conversations", "instruction", "question", "problem", "input", "text")

_TABLE_SUFFIXES = {".csv", ".tsv", ".xlsx"}
_SUFFIXES = {".json", ".jsonl", ".ndjson", ".parquet", *_TABLE_SUFFIXES}
_LINE = "text"  # the key of a line of a text file. Like any text but "prompt", it is a user's message.


class Prompt(NamedTuple):
    conversation: Conversation
    key: str  # of the field that it came from


def find_files(paths: Sequence[Path], split: str = "train") -> list[Path]:
    """`split` is the default one of a data set."""
    files = []
    for path in (each for given in paths for each in matches_of(datasets.resolved(given, split))):
        inside = files_in(path) if path.is_dir() else [path]
        found = [file for file in inside if file == path or _SUFFIXES & _suffixes(file)]
        others = [file.name for file in inside if file not in found]
        if not found:
            raise DataError(f"{path} has no JSON, Parquet or table file in it. It has: {listing(others) or 'nothing'}.")
        changes.note("files left out, since they are not named as records", f"{path}: {listing(others)}", len(others))
        files += found
    if absent := [file for file in files if not file.exists()]:
        raise missing(absent[0])
    return list(dict.fromkeys(files))


def records_in(files: Sequence[Path], encoding: str | None, names: Sequence[str]) -> Iterator[Record | BadRecord]:
    """Of JSON, Parquet and tables, whose header has some of `names`. Of any other file, each line is a record."""
    for path in files:
        if _TABLE_SUFFIXES & _suffixes(path):
            table = read_table(path, names, encoding=encoding)
            for record, cells in zip(turns.records(table), zip(*table.columns.values(), strict=True), strict=True):
                yield record._replace(value=dict(zip(table.cells, cells, strict=True)))
        elif (container := documents.container_of(path, None, encoding)) != "text":
            for each in records.from_file(path, container, encoding):
                is_text = isinstance(each, Record) and isinstance(each.value, str)
                yield Record({_LINE: each[0]}, each.location) if is_text else each
        else:
            lines = enumerate(text.lines(path, encoding), 1)
            yield from (Record({_LINE: line}, f"{path}, line {number}") for number, line in lines if line.strip())


def read(record: Record, speakers: Speakers, key: str | None) -> Prompt:
    """A reply that ends a chat is not part of its prompt."""
    key = key or find_key(record.value, KEYS)
    if key is None:
        raise RecordError(
            f'it has no "prompt" or "messages", but {fields_of(record)}. Name the right one in data.field'
        )
    said = turns_under(key, record)
    if said and speakers.role_of(said[-1]) == "assistant":
        changes.note("chats that end with a reply, in whose place the model writes its own", record.location)
        said = said[:-1]
    return Prompt(conversation_of(said, record, speakers, key), key)


def fields_of(record: Record) -> str:
    value = record.value if isinstance(record.value, dict) else {}
    return listing(key for key in value if value[key] is not None) or "no fields"


def find_key(value: Any, names: Sequence[str]) -> str | None:
    """The first of `names` that the record has, as the record spells it."""
    keys = {key.casefold(): key for key, each in value.items() if each is not None} if isinstance(value, dict) else {}
    return next((keys[name] for name in names if name in keys), None)


def turns_under(key: str, record: Record, speaker: str = "user") -> list[Turn]:
    """Of a list of messages, of one message, or of a text that `speaker` says."""
    given = field(record.value, key, object)
    if isinstance(given, str) and (key in ("messages", "conversations") or record.is_trimmed):  # JSON in a cell
        parsed = messages.decoded(given)
        given = parsed if isinstance(parsed, list) and parsed and isinstance(parsed[0], dict) else given
    if not isinstance(given, list | dict):
        more = field(record.value, "input", str, "") if key.casefold() == "instruction" else ""
        return [Turn(speaker, "\n\n".join(filter(None, [field(record.value, key, str), more])))]
    items = [messages.decoded(each) for each in (given if isinstance(given, list) else [given])]
    spellings = (
        ("from", "value") if isinstance(each, dict) and "from" in each else ("role", "content") for each in items
    )
    return [messages.turn(item, *keys, record) for item, keys in zip(items, spellings, strict=True)]


def conversation_of(said: list[Turn], record: Record, speakers: Speakers, key: str) -> Conversation:
    """As in TRL, a text under "prompt" is plain: the model continues it, with no chat template around it."""
    found = speakers.normalised(speakers.with_known_roles(chats.with_context(said, record)))
    if all(turn.speaker == "system" for turn in found.turns):
        raise RecordError("its prompt is empty")
    is_text = isinstance(record.value.get(key), str) and not record.is_trimmed
    return replace(found, is_plain=is_text and key in ("prompt", "chosen"))


def _suffixes(path: Path) -> set[str]:
    return {suffix.lower() for suffix in path.suffixes}
