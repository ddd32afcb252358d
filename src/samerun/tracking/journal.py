"""Where a run's numbers go: `metrics.jsonl`, and TensorBoard after it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from samerun.base.iterables import chunks
from samerun.tracking.board import Board
from samerun.tracking.folder import RunFolder
from samerun.tracking.history import History, Line, read_lines

logger = logging.getLogger(__name__)


class Journal:
    def __init__(self, folder: RunFolder, length: int) -> None:
        """Open both, cut back to the `length` lines that the checkpoint knows of."""
        self._history = History(folder.history, length)
        if self._history.length < length:
            logger.warning("%s has lost %d lines. The run goes on without them.", folder.history, length - self.length)
        self._board: Board | None = None
        with self._tolerating_tensorboard():
            self._board = Board(folder.tensorboard, self.length)
            if self._board.length < self.length:
                for lines in chunks(read_lines(folder.history, self._board.length), 10_000):
                    self._board.extend(lines)

    @property
    def length(self) -> int:
        return self._history.length

    def write(self, line: Line) -> None:
        if self._history.append(line):
            self.flush()

    def flush(self) -> None:
        lines = self._history.flush()
        if self._board is not None:
            with self._tolerating_tensorboard():
                self._board.extend(lines)

    @contextmanager
    def _tolerating_tensorboard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._board = None
            logger.warning("TensorBoard's files cannot be written (%s). The next start fills them in.", error)
