"""Keeping a mirror up to date from a thread, so that training waits neither for the network nor for an outage."""

import logging
import threading
from collections.abc import Callable

from samerun.base.errors import SamerunError

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_UPDATES = 60.0  # for the logs. A checkpoint goes up at once.
_FIRST_WAIT = 0.5
_LAST_ATTEMPTS = 5


class Uploads:
    """Calls `update` after each `wake`, with a function that says whether it has been woken again since."""

    def __init__(self, update: Callable[[Callable[[], bool]], None]) -> None:
        self._update = update
        self.is_behind = False
        self._news = threading.Event()
        self._is_closing = False
        self._error: SamerunError | None = None
        self._thread = threading.Thread(target=self._work, name="samerun-mirror", daemon=True)

    def wake(self) -> None:
        self.is_behind = True
        self._news.set()
        if self._thread.ident is None:
            self._thread.start()

    def close(self, *, wait: bool) -> SamerunError | None:
        """Returns the error of the last upload, if that failed."""
        self._is_closing = True
        if wait:
            self.wake()
            self._thread.join()
        else:
            self._update = lambda has_news: None
            self._news.set()
        return self._error

    def _work(self) -> None:
        failures = last_attempts = 0
        while last_attempts < _LAST_ATTEMPTS:
            self._news.clear()
            is_last = self._is_closing
            try:
                self._update(self._news.is_set)
            except SamerunError as error:
                if self._error is None and not is_last:
                    logger.warning("%s. Training goes on, and the upload is tried again.", str(error).rstrip("."))
                self._error, failures, last_attempts = error, failures + 1, last_attempts + is_last
            else:
                if self._error is not None:
                    logger.info("The mirror has caught up.")
                self._error, failures, self.is_behind = None, 0, self._news.is_set()
                if is_last:
                    return
            retry = _FIRST_WAIT * 2 ** (last_attempts - 1 if is_last else min(failures, 10))
            if last_attempts < _LAST_ATTEMPTS:
                self._news.wait(min(retry, _SECONDS_BETWEEN_UPDATES) if failures else _SECONDS_BETWEEN_UPDATES)
