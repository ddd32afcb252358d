"""`metrics.jsonl`: a line per update and per evaluation."""

import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import IO, Any

from pydantic_core import PydanticSerializationError, from_json, to_json

from samerun.base.files import is_open_as, set_aside, writing

logger = logging.getLogger(__name__)

Line = dict[str, Any]

_STEP = re.compile(rb'{"step": ?(\d+)')
_MOST_BYTES_IN_MEMORY = 1 << 24


class History:
    """The file stays open, so that it can be written again if it is deleted, and no line goes to another run's."""

    def __init__(self, path: Path, length: int, step: int) -> None:
        """Truncates it to the `length` lines that the checkpoint of `step` counts on."""
        self.path, self.length, self._size = path, 0, 0
        with writing(path):
            self._file = path.open("a+b")
            self._file.seek(0)
            for text in self._file:
                numbered = _STEP.match(text)  # the count alone is too high if lines have been lost
                if self.length == length or not text.endswith(b"\n") or (numbered and int(numbered[1]) > step):
                    break
                self.length += 1
                self._size += len(text)
            self._removed = self._cut()

    def removed_lines(self) -> Iterator[Line]:
        """Those that truncating has taken off."""
        return map(_parse, self._removed)

    def append(self, lines: list[Line]) -> None:
        try:
            self._size += self._file.write(b"\n".join([*map(_encode, lines), b""]))
            self._file.flush()
        except OSError:
            with writing(self.path):
                raise

    def keep_in_place(self) -> None:
        """Notice what has been done to the file from outside. A deleted or replaced one is still open here."""
        with writing(self.path):
            if not is_open_as(self.path, self._file.fileno()):
                moved = self.path.exists() and set_aside(self.path, self.path.with_name("set-aside"), "replaced")
                with self._file as old, self.path.open("wb") as new:
                    old.seek(0)
                    shutil.copyfileobj(old, new)
                self._file = self.path.open("a+b")
                what = f"replaced by a file that is now set aside as {moved}" if moved else "deleted or moved"
                logger.warning("%s was %s during the run. It has been written again.", self.path, what)
            if (size := os.fstat(self._file.fileno()).st_size) < self._size:
                logger.warning("%s was cut short during the run. The run goes on without the lost lines.", self.path)
            self._size = size
            os.close(os.dup(self._file.fileno()))  # NFS shows the new lines to other hosts only on a close

    def close(self) -> None:
        self._removed.close()
        with suppress(OSError):  # a write that failed has been reported
            self._file.close()

    def _cut(self) -> IO[bytes]:
        removed = tempfile.SpooledTemporaryFile(_MOST_BYTES_IN_MEMORY)  # noqa: SIM115
        self._file.seek(self._size)
        shutil.copyfileobj(self._file, removed)
        if removed.tell():
            self._file.truncate(self._size)
        removed.seek(0)
        return removed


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


def last_line(path: Path, matches: Callable[[Line], bool]) -> Line:
    return next(filter(matches, read_backwards(path)), {})


def evaluation_at(path: Path, step: int | None = None) -> dict[str, Any]:
    """The validation metrics of that step, or of the last evaluation."""
    line = last_line(path, lambda line: "time/evaluation" in line and step in (None, line["step"]))
    return {name.removeprefix("valid/"): value for name, value in line.items() if name.startswith("valid/")}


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
