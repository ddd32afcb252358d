"""`metrics.jsonl`: a line per update and per evaluation."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from samerun.base.files import writing

Line = dict[str, Any]


class History:
    """A checkpoint records `length`, the number of lines, and a resume truncates the file to it."""

    def __init__(self, path: Path, length: int) -> None:
        self.path = path
        with writing(path), path.open("a+b") as file:
            file.seek(0)
            self.length = size = 0
            for text in file:
                if self.length == length or not text.endswith(b"\n"):
                    break
                self.length += 1
                size += len(text)
            if size != file.seek(0, os.SEEK_END):
                file.truncate(size)

    def append(self, lines: list[Line]) -> None:
        if lines:
            with writing(self.path), self.path.open("ab") as file:
                file.write(b"\n".join([*map(_encode, lines), b""]))


def loggable(values: Mapping[str, Any]) -> Line:
    """The numbers, texts and pictures in `values`. Arrays and dicts are dropped, as their entries are logged."""
    kept = {name: value for name, value in values.items() if isinstance(value, Real | str) or hasattr(value, "png")}
    return {name: value.item() if hasattr(value, "item") else value for name, value in kept.items()}


def read_lines(path: Path, first: int = 0) -> Iterator[Line]:
    """The lines from number `first` on. One that cannot be read is empty, so that the numbering holds."""
    with path.open("rb") as file:
        for number, text in enumerate(file):
            if number >= first:
                yield _parse(text)


def read_backwards(path: Path, block: int = 1 << 16) -> Iterator[Line]:
    """The lines from last to first, reading no more of the file than is asked for."""
    with suppress(FileNotFoundError), path.open("rb") as file:
        end, rest = file.seek(0, os.SEEK_END), b""
        while end > 0:
            start = file.seek(max(end - block, 0))
            rest, *texts = (file.read(end - start) + rest).split(b"\n")
            yield from filter(None, map(_parse, reversed([rest, *texts] if start == 0 else texts)))
            end = start


def _encode(line: Line) -> bytes:
    """pydantic's JSON is five times as fast as the standard library's, but it refuses lone surrogates."""
    try:
        return to_json(line, ensure_ascii=True)
    except (PydanticSerializationError, UnicodeError):
        return json.dumps(line).encode()


def _parse(text: bytes) -> Line:
    for decode in (from_json, json.loads):
        try:
            line = decode(text)
        except ValueError:
            continue
        return line if isinstance(line, dict) else {}
    return {}
