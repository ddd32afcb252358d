"""Reading conversations from the paths that a user gives. Each file's format is detected from its content."""

import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samerun.base.errors import DataError, listing
from samerun.readers import records, text
from samerun.readers.conversations import chats, transcripts, turns
from samerun.readers.conversations.trees import Forest
from samerun.readers.conversations.types import ROLES, Conversation, ReadOptions, Turn
from samerun.readers.paths import files_in, matches_of
from samerun.readers.records import BadRecord, BadRecordPolicy, Record
from samerun.readers.tables.reading import read_table
from samerun.readers.tables.table import Table

logger = logging.getLogger(__name__)

_BY_RECORD: dict[str, Callable[[Record], Iterator[Conversation]]] = {
    "messages": functools.partial(chats.chat, "messages", "role", "content"),
    "sharegpt": functools.partial(chats.chat, "conversations", "from", "value"),
    "alpaca": chats.alpaca,
    "personachat": chats.personachat,
}
_FORMAT_BY_KEY = {
    "messages": "messages",
    "conversations": "sharegpt",
    "instruction": "alpaca",
    "utterances": "personachat",
    "parent_id": "tree",
    "selftext": "tree",
}
_ALIASES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython"), "tool"),
    "developer": "system",
    **{role: role for role in ROLES},
}
_TABLE_SUFFIXES = {".csv", ".tsv", ".xlsx"}
_LINES_TO_SNIFF = 50
_SPEAKERS_KEPT = 1000


@dataclass(frozen=True)
class File:
    path: Path
    format: str
    container: str  # "json", "parquet" or "text"


def find_files(paths: Sequence[Path], options: ReadOptions) -> list[File]:
    """In a folder, files that hold no conversations are left out."""
    files: list[File] = []
    for path in itertools.chain.from_iterable(map(matches_of, paths)):
        files += _in_folder(path, options) if path.is_dir() else [_detect(path, options.encoding, options.format)]
    return list(dict.fromkeys(files))


def have_named_speakers(files: Sequence[File], options: ReadOptions) -> bool:
    """Whether the speakers that are replied to have names, and not only roles."""
    if any(file.format in ("irc", "tree") for file in files):
        return True
    only_replier = options.reply_as[0].casefold() if len(options.reply_as) == 1 else None
    conversations = Reader(options).read([file for file in files if file.format == "table"])
    return any(turn.speaker.casefold() not in (*ROLES, only_replier) for each in conversations for turn in each.turns)


class Reader:
    def __init__(self, options: ReadOptions) -> None:
        self.rejects = BadRecordPolicy(options.on_error)
        self._empty_turns = 0
        self.speakers: set[str] = set()  # those that the options name, and enough others to suggest a spelling
        self._named = {name.casefold() for name in (*options.roles, *options.reply_as)}
        self._options = options
        self._roles = _ALIASES | {speaker.casefold(): role for speaker, role in options.roles.items()}

    def read(self, files: Sequence[File]) -> Iterator[Conversation]:
        forest = Forest(self._options)
        links = {_stem(file.path): file.path for file in files if file.format == "links"}
        found = itertools.chain.from_iterable(self._read(file, forest, links) for file in files)
        for each in itertools.chain(found, forest.conversations()):
            if isinstance(each, BadRecord):
                self.rejects.add(each)
            else:
                yield replace(each, turns=list(filter(None, map(self._normalised, each.turns))))
        if self._empty_turns:
            logger.warning("Turns that are empty or deleted are left out: %d.", self._empty_turns)

    def _read(self, file: File, forest: Forest, links: dict[Path, Path]) -> Iterator[Conversation | BadRecord]:
        path, options = file.path, self._options
        lines = text.lines(path, options.encoding)
        if file.format == "table":
            yield from turns.conversations(self._table(file), options.columns)
        elif file.format == "irc":
            linked = links.get(_stem(path))
            yield from transcripts.irc(lines, path, text.lines(linked, options.encoding) if linked else None)
        elif file.format in ("parlai", "dailydialog"):
            yield from getattr(transcripts, file.format)(lines, path)
        elif file.format != "links":
            for record in records.from_file(file.path, file.container, options.encoding):
                try:
                    if isinstance(record, BadRecord):
                        yield record
                    elif file.format == "tree":
                        forest.add(record, path)
                    else:
                        yield from list(map(self._with_known_roles, _BY_RECORD[file.format](record)))
                except chats.RecordError as problem:
                    yield BadRecord(record.location, str(problem))

    def _table(self, file: File) -> Table:
        options = self._options
        if file.container != "json":
            return read_table(file.path, turns.expected_names(options.columns), encoding=options.encoding)
        rows: list[dict[str, Any]] = []
        for record in records.from_file(file.path, file.container, options.encoding):
            if isinstance(record, BadRecord):
                self.rejects.add(record)
            elif isinstance(record.value, dict):
                rows.append(record.value)
            else:
                self.rejects.add(BadRecord(record.location, "it is not an object"))
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: ["" if row.get(name) is None else str(row[name]) for row in rows] for name in names}
        return Table(str(file.path), columns, list(range(1, len(rows) + 1)))

    def _with_known_roles(self, conversation: Conversation) -> Conversation:
        if unknown := [turn.speaker for turn in conversation.turns if turn.speaker.casefold() not in self._roles]:
            raise chats.RecordError(
                f"the role {unknown[0]!r} is not known. Say what it is, as in data.roles.{unknown[0]}=user"
            )
        return conversation

    def _normalised(self, turn: Turn) -> Turn | None:
        if len(self.speakers) < _SPEAKERS_KEPT or turn.speaker.casefold() in self._named:
            self.speakers.add(turn.speaker)
        speaker, content = self._roles.get(turn.speaker.casefold(), turn.speaker), _clean(turn.text)
        if speaker == "drop":
            return None
        if not (content or turn.extras.get("tool_calls") or speaker == "tool"):
            self._empty_turns += speaker != "system"
            return None
        distractors = tuple(filter(None, map(_clean, turn.distractors)))
        return replace(turn, speaker=speaker, text=content, distractors=distractors)


def _clean(content: str) -> str:
    return text.sanitised(content).strip()


def _in_folder(folder: Path, options: ReadOptions) -> list[File]:
    files, others = [], []
    for path in files_in(folder):
        is_data = not {".json", ".jsonl", ".parquet", *_TABLE_SUFFIXES}.isdisjoint(path.suffixes)
        try:
            file = _detect(path, options.encoding, None)
        except DataError:
            if is_data and path.stat().st_size:
                raise
            file = None
        if file is None or (file.format == "table" and not is_data):
            others.append(path.name)
        else:
            files.append(file if file.format == "links" else replace(file, format=options.format or file.format))
    if not files:
        raise DataError(f"{folder} has no file of conversations in it. It has: {listing(others) or 'nothing'}.")
    if others:
        logger.info("Left out of %s, since they hold no conversations: %s.", folder, listing(others))
    return files


def _detect(path: Path, encoding: str | None, stated: str | None) -> File:
    with text.opened(path) as file:
        magic = file.read(4)
    if magic == b"PK\x03\x04":
        return File(path, "table", "text")
    container = "parquet"
    if magic != b"PAR1":
        head = list(itertools.islice(filter(str.strip, text.lines(path, encoding)), _LINES_TO_SNIFF))
        if not head:
            raise DataError(f"{path} has nothing in it. Export it again.")
        first = next(filter(None, records.without_comments(head)), "")
        is_json = first.lstrip().startswith(("[", "{")) and not transcripts.IRC_LINE.match(first)
        if not (is_json or stated in (*_BY_RECORD, "tree")):
            return File(path, _format_of_text(head, stated), "text")
        container = "json"
    values = (each.value for each in records.from_file(path, container, encoding) if isinstance(each, Record))
    keys = [key for value in itertools.islice(values, _LINES_TO_SNIFF) if isinstance(value, dict) for key in value]
    detected = next((kind for key, kind in _FORMAT_BY_KEY.items() if key in keys), "table")
    return File(path, stated or detected, container)


def _format_of_text(head: list[str], stated: str | None) -> str:
    def most(pattern: re.Pattern[str]) -> bool:
        return 2 * sum(bool(pattern.fullmatch(line)) for line in head) > len(head)

    if most(transcripts.LINK_LINE):
        return "links"
    if stated is not None:
        return stated
    if transcripts.END_OF_UTTERANCE in head[0]:
        return "dailydialog"
    if most(transcripts.PARLAI_LINE) and re.match(r"\s*1 ", head[0]):
        return "parlai"
    return "irc" if sum(bool(transcripts.IRC_LINE.match(line)) for line in head) > len(head) // 10 else "table"


def _stem(path: Path) -> Path:
    """`day.raw.txt` and `day.annotation.txt` belong together."""
    return path.with_name(path.name.partition(".")[0])
