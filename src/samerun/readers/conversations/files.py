"""Reading conversations from the paths that a user gives. Each file's format is detected from its content."""

import functools
import itertools
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from samerun.base.errors import DataError, listing
from samerun.readers import changes, datasets, records, text
from samerun.readers.conversations import chats, transcripts, turns
from samerun.readers.conversations.speakers import Speakers
from samerun.readers.conversations.trees import Forest
from samerun.readers.conversations.types import Conversation, ReadOptions
from samerun.readers.paths import files_in, matches_of
from samerun.readers.records import BadRecord, BadRecordPolicy, Record, RecordError
from samerun.readers.tables.reading import read_table

_BY_RECORD: dict[str, Callable[[Record], Iterator[Conversation]]] = {
    "messages": functools.partial(chats.chat, "messages", "role", "content"),
    "sharegpt": functools.partial(chats.chat, "conversations", "from", "value"),
    "alpaca": chats.alpaca,
    "completions": chats.completions,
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
_TABLE_SUFFIXES = {".csv", ".tsv", ".xlsx"}
_LINES_TO_SNIFF = 50


@dataclass(frozen=True)
class File:
    path: Path
    format: str
    container: str  # "json", "parquet" or "text"


def find_files(paths: Sequence[Path], options: ReadOptions, split: str = "train") -> list[File]:
    """In a folder, files that hold no conversations are left out. `split` is the default one of a data set."""
    files: list[File] = []
    for path in itertools.chain.from_iterable(matches_of(datasets.resolved(path, split)) for path in paths):
        files += _in_folder(path, options) if path.is_dir() else [_detect(path, options.encoding, options.format)]
    return list(dict.fromkeys(files))


class Reader:
    def __init__(self, options: ReadOptions) -> None:
        self.rejects = BadRecordPolicy(options.on_error)
        self.speakers = Speakers(options.roles, options.reply_as)
        self._options = options

    def read(self, files: Sequence[File]) -> Iterator[Conversation]:
        forest = Forest(self._options)
        links = {_stem(file.path): file.path for file in files if file.format == "links"}
        found = itertools.chain.from_iterable(self._read(file, forest, links) for file in files)
        for each in itertools.chain(found, forest.conversations()):
            if isinstance(each, BadRecord):
                self.rejects.add(each)
            else:
                yield self.speakers.normalised(each)

    def _read(self, file: File, forest: Forest, links: dict[Path, Path]) -> Iterator[Conversation | BadRecord]:
        path, options = file.path, self._options
        lines = text.lines(path, options.encoding)
        if file.format == "table":
            names = [*turns.expected_names(options.columns), *_FORMAT_BY_KEY, *itertools.chain(*chats.PAIRS)]
            table = read_table(path, names, encoding=options.encoding, rejects=self.rejects)
            kind = _format_of_keys([name.casefold() for name in table.cells])
            if kind in _BY_RECORD and not turns.has_speakers(table, options.columns):
                yield from self._by_record(turns.records(table), kind, forest, path)
            else:
                yield from turns.conversations(table, options.columns)
        elif file.format == "irc":
            linked = links.get(_stem(path))
            yield from transcripts.irc(lines, path, text.lines(linked, options.encoding) if linked else None)
        elif file.format in ("parlai", "dailydialog"):
            yield from getattr(transcripts, file.format)(lines, path)
        elif file.format != "links":
            yield from self._by_record(
                records.from_file(path, file.container, options.encoding), file.format, forest, path
            )

    def _by_record(
        self, found: Iterator[Record | BadRecord], kind: str, forest: Forest, path: Path
    ) -> Iterator[Conversation | BadRecord]:
        for record in found:
            try:
                if isinstance(record, BadRecord):
                    yield record
                elif kind == "tree":
                    forest.add(record, path)
                else:
                    yield from list(map(self.speakers.with_known_roles, _BY_RECORD[kind](record)))
            except RecordError as problem:
                yield BadRecord(record.location, str(problem))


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
    changes.note("files left out, since they hold no conversations", f"{folder}: {listing(others)}", len(others))
    return files


@changes.recording()  # what it meets is noted when the file is read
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
        if not is_json and stated in ("alpaca", "completions"):  # each row is a record
            return File(path, "table", "text")
        if not (is_json or stated in (*_BY_RECORD, "tree")):
            return File(path, _format_of_text(head, stated), "text")
        container = "json"
    values = (each.value for each in records.from_file(path, container, encoding) if isinstance(each, Record))
    keys = [key for value in itertools.islice(values, _LINES_TO_SNIFF) if isinstance(value, dict) for key in value]
    return File(path, stated or _format_of_keys(keys), container)


def _format_of_keys(keys: Collection[str]) -> str:
    other = "completions" if any({*pair} <= {*keys} for pair in chats.PAIRS) else "table"
    return next((kind for key, kind in _FORMAT_BY_KEY.items() if key in keys), other)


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
