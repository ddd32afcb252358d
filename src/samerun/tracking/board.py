"""TensorBoard event files, with one event per line of the history, so that a resume can truncate both alike."""

import os
import struct
import textwrap
import time
from pathlib import Path
from typing import Any

import google_crc32c

from samerun.base.errors import ConfigError
from samerun.base.pictures import Picture
from samerun.engine.engine import Engine
from samerun.tracking.folder import RunFolder
from samerun.tracking.history import Line
from samerun.tracking.tracker import Tracker

_HEADER_BYTES, _CHECKSUM_BYTES = 12, 4  # before and after each record
_LENGTH = struct.Struct("<Q")


class TensorBoard(Tracker):
    """A Trainer with a `run_dir` writes to `tensorboard/` by itself. Anything else needs this, with a `log_dir`.

    `enabled=False` turns it off. A resume cuts its files back, so that each step shows once.
    """

    def __init__(self, log_dir: str | os.PathLike[str] | None = None, *, enabled: bool = True) -> None:
        self._log_dir = None if log_dir is None else Path(log_dir).expanduser()
        self._enabled = enabled

    def attach(self, engine: Engine, evaluator: Engine | None = None, *, name: str = "valid") -> None:
        if self._enabled and self._log_dir is None and not (engine.keeps_history and engine.run_dir):
            raise ConfigError("TensorBoard needs a log_dir, since there is no run_dir.")
        super().attach(engine, evaluator, name=name)

    def open(self, folder: Path | None, lines: int) -> int:
        if not self._enabled:
            return lines
        home, ending = self._log_dir or RunFolder(folder or "").tensorboard, "samerun"
        if self._log_dir is not None:  # other runs may write there too, and only this run's files may be cut
            ending = f"{RunFolder(folder).read_record().get('id') if folder else time.time_ns()}.{ending}"
        home.mkdir(parents=True, exist_ok=True)
        paths = sorted(home.glob(f"events.out.tfevents.*.{ending}"))
        held, self._last_step, self._is_resumed = 0, -1, bool(paths)
        for path in paths:
            kept, last_step = _truncate(path, lines - held)
            held, self._last_step = held + kept, max(self._last_step, last_step)
        # A running TensorBoard does not notice that a file was truncated, and moves on only to a later name.
        number = max([int(time.time()), *(int(path.name.split(".")[3]) + 1 for path in paths)])
        self._path = home / f"events.out.tfevents.{number:010d}.{ending}"
        return held

    def write(self, lines: list[Line]) -> None:
        if not (self._enabled and lines):
            return
        now = time.time()
        events = [] if self._path.exists() else self._opening(lines[0].get("step", 0), now)
        events += [_encoded(line, now) for line in lines]
        with self._path.open("ab") as file:
            file.write(b"".join(map(_tfrecord, events)))

    def _opening(self, step: int, now: float) -> list[bytes]:
        """START makes a reader forget what it has from that step on. It ignores the first that it meets, hence two."""
        start = _event(wall_time=now, step=max(step, self._last_step + 1), session_log={"status": "START"})
        events = [_event(wall_time=now, file_version="brain.Event:2"), *[start, start] * self._is_resumed]
        return [event.SerializeToString() for event in events]


def _event(**fields: Any) -> Any:
    from tensorboard.compat.proto.event_pb2 import Event

    return Event(**fields)


def _encoded(line: Line, now: float) -> bytes:
    event = _event(wall_time=now, step=line.get("step", 0))
    values = event.summary.value
    for name, value in line.items():
        if isinstance(value, Picture):
            image = values.add(tag=name).image
            (image.width, image.height), image.encoded_image_string = value.size, value.png
        elif isinstance(value, str):
            entry = values.add(tag=name, tensor={"dtype": "DT_STRING"})
            entry.metadata.plugin_data.plugin_name = "text"
            # TensorBoard renders Markdown, in which an indented block is shown as it is.
            entry.tensor.string_val.append(textwrap.indent(value, "    ").encode("utf-8", "replace"))
        elif value is not None and name not in ("step", "epoch"):
            values.add(tag=name, simple_value=value)
    return bytes(event.SerializeToString())


def _tfrecord(event: bytes) -> bytes:
    """Add the TFRecord framing. TensorBoard's RecordWriter has a pure-Python checksum, and is slow to import."""
    length = _LENGTH.pack(len(event))
    return length + _checksum(length) + event + _checksum(event)


def _checksum(data: bytes) -> bytes:
    crc: int = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def _truncate(path: Path, most: int) -> tuple[int, int]:
    """Keep the opening events and at most `most` whole lines. Return how many were kept, and the step of the last."""
    with path.open("r+b") as file:
        size, end, kept, last = file.seek(0, os.SEEK_END), 0, 0, b""
        file.seek(0)
        while kept < most and len(header := file.read(_HEADER_BYTES)) == _HEADER_BYTES:
            length = _LENGTH.unpack_from(header)[0]
            if end + _HEADER_BYTES + length + _CHECKSUM_BYTES > size:
                break
            event, end = file.read(length), file.seek(_CHECKSUM_BYTES, os.SEEK_CUR)
            if kept or _event().FromString(event).WhichOneof("what") not in ("file_version", "session_log"):
                kept, last = kept + 1, event
        if end < size:
            file.truncate(end)  # even an empty file stays, or a TensorBoard that is reading it would stop for good
    return kept, _event().FromString(last).step if kept else -1
