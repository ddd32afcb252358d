"""Where a run's lines go: `metrics.jsonl` and `samples/` if there is a folder, and every tracker."""

import logging
import time

from samerun.base.iterables import chunks
from samerun.tracking import samples
from samerun.tracking.folder import RunFolder
from samerun.tracking.history import History, Line, read_lines
from samerun.tracking.tracker import Tracker, Trackers

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_WRITES = 1.0


class Journal:
    def __init__(
        self, folder: RunFolder | None, trackers: list[Tracker], length: int, step: int, has_work: bool
    ) -> None:
        """Open everything, cut back to the `length` lines, up to `step`, that the checkpoint knows of."""
        self.trackers = Trackers(trackers)
        self.length = length
        self._folder = folder
        self._pending: list[Line] = []
        self._written_at = time.monotonic()
        if folder is None:
            self.length = 0
            self.trackers.open(None, 0)
            return
        self._history = History(folder.history, length)
        if (lost := length - self._history.length) > 0:
            logger.warning("%s has lost %d lines. The run goes on without them.", folder.history, lost)
            self.length -= lost
        samples.cut_back(folder, step if length else -1)
        for tracker, held in self.trackers.open(folder.path, self.length).items():
            if held > self.length and not has_work:  # it has what handlers log at the end already
                self.trackers.remove(tracker)
            elif held < self.length:
                self._fill_in(tracker, folder, held)

    def write(self, line: Line) -> None:
        self._pending.append(line)
        self.length += 1
        if time.monotonic() - self._written_at >= _SECONDS_BETWEEN_WRITES:
            self.flush()

    def flush(self) -> None:
        lines, self._pending, self._written_at = self._pending, [], time.monotonic()
        if self._folder is not None:
            self._history.append([samples.stored(self._folder, line) for line in lines])
        self.trackers.write(lines)
        if self._folder is None:  # with no checkpoints, no line is ever repeated
            self.trackers.saved(self.length)

    def close(self, *, is_finished: bool) -> None:
        try:
            self.flush()
            if is_finished:  # what came after the last checkpoint is final too
                self.trackers.saved(self.length)
        finally:
            self.trackers.close()

    def _fill_in(self, tracker: Tracker, folder: RunFolder, held: int) -> None:
        with self.trackers.tolerating(tracker):
            for lines in chunks(read_lines(folder.history, held), 1000):
                held += len(lines)
                tracker.write([samples.restored(folder, line) for line in lines])
                tracker.saved(held)
