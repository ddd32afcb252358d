"""TensorBoard's scalars, kept as a mirror of `metrics.jsonl`: one event for each of its lines."""

import io
import os
import struct
import time
from collections.abc import Iterable
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from samerun.tracking.history import Line

_FRAME_BYTES = 16  # around each record: its length, and two checksums


class Board:
    def __init__(self, folder: Path, length: int) -> None:
        """Cut the event files back to `length` lines, so that a resume doubles no step."""
        folder.mkdir(exist_ok=True)
        self.length = 0
        for path in sorted(folder.glob("events.out.tfevents.*.samerun")):
            self.length += _cut(path, length - self.length)
        # A file of its own for each start: a running TensorBoard does not notice one that shrank.
        self._path = folder / f"events.out.tfevents.{self.length:010d}.{int(time.time())}.samerun"

    def extend(self, lines: Iterable[Line]) -> None:
        buffer, now = io.BytesIO(), time.time()
        records = RecordWriter(buffer)
        for line in lines:
            if buffer.tell() == 0 and not self._path.exists():
                records.write(Event(wall_time=now, file_version="brain.Event:2").SerializeToString())
            event = Event(wall_time=now, step=line.get("step", 0))
            for name, value in line.items():
                if name not in ("step", "epoch") and isinstance(value, int | float):
                    event.summary.value.add(tag=name, simple_value=value)
            records.write(event.SerializeToString())
        if buffer.tell():
            with self._path.open("ab") as file:
                file.write(buffer.getvalue())


def _cut(path: Path, most: int) -> int:
    """Keep the version record and at most `most` whole events after it. Return how many were kept."""
    with path.open("r+b") as file:
        size, end, kept = file.seek(0, os.SEEK_END), 0, 0
        for number in range(most + 1):
            file.seek(end)
            header = file.read(8)
            after = end + _FRAME_BYTES + struct.unpack("<Q", header)[0] if len(header) == 8 else size + 1
            if after > size:
                break
            end, kept = after, number
        if end < size:
            file.truncate(end)
    if kept == 0:
        path.unlink()
    return kept
