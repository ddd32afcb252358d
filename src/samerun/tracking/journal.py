"""Where a run's lines go: `metrics.jsonl` and `samples/` if there is a folder, and every tracker."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Protocol

from samerun.base.errors import StorageError
from samerun.base.iterables import chunks
from samerun.engine.state import Status
from samerun.tracking import samples
from samerun.tracking.folder import RunFolder
from samerun.tracking.history import History, Line, read_lines

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_WRITES = 1.0
# So many lines after each flush go straight to the history, for a resume to compare itself with after a kill. Only
# tiny steps make more in a second, and a system call would slow those by 2%.
_WRITTEN_AT_ONCE = 64


class Sink(Protocol):
    """What is called on a tracker. `Tracker` documents each method."""

    def open(self, folder: Path | None, lines: int) -> int: ...
    def write(self, lines: list[Line]) -> None: ...
    def saved(self, lines: int) -> None: ...
    def ended(self, status: Status) -> None: ...
    def close(self) -> None: ...


class Journal:
    def __init__(
        self, folder: RunFolder | None, trackers: Iterable[Sink], length: int, step: int, has_work: bool
    ) -> None:
        """Open the history and trackers, truncated to the checkpoint's `length` lines and its `step`."""
        self.trackers = Trackers(trackers)
        self.length = length
        self._folder = folder
        self._pending: list[Line] = []
        self._written_at = time.monotonic()
        if folder is None:
            self.length = 0
            self.trackers.open(None, 0)
            return
        self.history = History(folder.history, length, step)
        if (lost := length - self.history.length) > 0:
            logger.warning("%s has lost %d lines. The run goes on without them.", folder.history, lost)
            self.length -= lost
        samples.cut_back(folder, step if length else -1)
        for tracker, held in self.trackers.open(folder.path, self.length).items():
            if held > self.length and not has_work:  # a finished run must not send its last lines twice
                self.trackers.remove(tracker)
            elif held < self.length:
                self._backfill(tracker, folder, held)

    def write(self, line: Line) -> None:
        if self._folder is not None and len(self._pending) < _WRITTEN_AT_ONCE:
            self.history.append([samples.stored(self._folder, line)])
        self._pending.append(line)
        self.length += 1
        if time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES:
            self.flush()

    def flush(self) -> None:
        lines, self._pending, self._written_at = self._pending, [], time.monotonic()
        if self._folder is not None:
            self.history.append([samples.stored(self._folder, line) for line in lines[_WRITTEN_AT_ONCE:]])
            self.history.keep_in_place()  # before the trackers, since it raises if the folder is no longer this run's
        self.trackers.write(lines)
        if self._folder is None:  # with no checkpoints, no line is ever repeated
            self.trackers.saved(self.length)

    def close(self, status: Status) -> None:
        try:
            self.flush()
            if status == "finished":  # what came after the last checkpoint is final too
                self.trackers.saved(self.length)
        except StorageError:
            status = "failed"
            raise
        finally:
            self.trackers.close(status)
            if self._folder is not None:
                self.history.close()

    def _backfill(self, tracker: Sink, folder: RunFolder, held: int) -> None:
        with self.trackers.tolerating(tracker):
            for lines in chunks(read_lines(folder.history, held), 1000):
                held += len(lines)
                tracker.write([samples.restored(folder, line) for line in lines])
                tracker.saved(held)


class Trackers(list[Sink]):
    """A tracker that fails is warned about and left out from then on. It never stops the run."""

    def open(self, folder: Path | None, lines: int) -> dict[Sink, int]:
        held = {}
        for tracker in list(self):
            with self.tolerating(tracker):
                held[tracker] = tracker.open(folder, lines)
        return held

    def write(self, lines: list[Line]) -> None:
        self._tell("write", lines)

    def saved(self, lines: int) -> None:
        self._tell("saved", lines)

    def close(self, status: Status) -> None:
        self._tell("ended", status)
        self._tell("close")

    @contextmanager
    def tolerating(self, tracker: Sink) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self[:] = [other for other in self if other is not tracker]
            logger.warning("%s has failed, and the run goes on without it: %s", type(tracker).__name__, error)

    def _tell(self, method: str, *arguments: Any) -> None:
        for tracker in list(self):
            with self.tolerating(tracker):
                getattr(tracker, method)(*arguments)
