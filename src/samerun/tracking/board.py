"""TensorBoard event files, with one event per line of the history, so that a resume can truncate both alike."""

import functools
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

_FRAME_BYTES = 16  # around each record: its length, and two checksums
_LENGTH, _FLOAT = struct.Struct("<Q"), struct.Struct("<f")


class TensorBoard(Tracker):
    """A Trainer with a `run_dir` writes to `tensorboard/` by itself. Anything else needs this, with a `log_dir`."""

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
        held = 0
        for path in sorted(home.glob(f"events.out.tfevents.*.{ending}")):
            held += _truncate(path, lines - held)
        # Each start writes a new file, since a running TensorBoard does not notice that one was truncated.
        self._path = home / f"events.out.tfevents.{held:010d}.{int(time.time())}.{ending}"
        return held

    def write(self, lines: list[Line]) -> None:
        if not (self._enabled and lines):
            return
        now = time.time()
        events = (
            [] if self._path.exists() else [_event(wall_time=now, file_version="brain.Event:2").SerializeToString()]
        )
        events += [_encoded(line, now) for line in lines]
        with self._path.open("ab") as file:
            file.write(b"".join(map(_tfrecord, events)))


def _event(**fields: Any) -> Any:
    from tensorboard.compat.proto.event_pb2 import Event

    return Event(**fields)


def _encoded(line: Line, now: float) -> bytes:
    """One event. Protobuf merges concatenated messages, so each value is encoded apart, and its tag can be cached."""
    values = dict(line)
    head: bytes = _event(wall_time=now, step=values.pop("step", 0)).SerializeToString()
    values.pop("epoch", None)
    try:
        return head + b"".join(map(bytes.__add__, map(_scalar_prefix, values), map(_FLOAT.pack, values.values())))
    except (struct.error, OverflowError):  # not all are numbers that fit a float32
        return head + b"".join(_encoded_value(name, value) for name, value in values.items() if value is not None)


@functools.lru_cache(maxsize=4096)
def _scalar_prefix(name: str) -> bytes:
    return _encoded_value(name, 0.0)[: -_FLOAT.size]


def _tfrecord(event: bytes) -> bytes:
    """Add the TFRecord framing. TensorBoard's own pure-Python checksum would cost a tenth of a small update."""
    length = _LENGTH.pack(len(event))
    return length + _checksum(length) + event + _checksum(event)


def _checksum(data: bytes) -> bytes:
    crc: int = google_crc32c.value(data)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")


def _encoded_value(name: str, value: Any) -> bytes:
    event = _event()
    values = event.summary.value
    if isinstance(value, Picture):
        image = values.add(tag=name).image
        (image.width, image.height), image.encoded_image_string = value.size, value.png
    elif isinstance(value, str):
        entry = values.add(tag=name, tensor={"dtype": "DT_STRING"})
        entry.metadata.plugin_data.plugin_name = "text"
        # TensorBoard renders Markdown, in which an indented block is shown as it is.
        entry.tensor.string_val.append(textwrap.indent(value, "    ").encode("utf-8", "replace"))
    else:
        values.add(tag=name, simple_value=value)
    return bytes(event.SerializeToString())


def _truncate(path: Path, most: int) -> int:
    """Keep the version record and at most `most` whole events after it. Return how many were kept."""
    with path.open("r+b") as file:
        size, end, kept = file.seek(0, os.SEEK_END), 0, 0
        for number in range(most + 1):
            file.seek(end)
            header = file.read(8)
            after = end + _FRAME_BYTES + _LENGTH.unpack(header)[0] if len(header) == 8 else size + 1
            if after > size:
                break
            end, kept = after, number
        if end < size:
            file.truncate(end)
    if kept == 0:
        path.unlink()
    return kept
