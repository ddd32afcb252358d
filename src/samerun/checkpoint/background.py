"""Writing in the background, one job at a time."""

import threading
from collections.abc import Callable


class Background:
    """A job's failure is raised in the caller's thread, by the next `check` or `wait`."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: Exception | None = None

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def start(self, job: Callable[[], None]) -> None:
        def work() -> None:
            try:
                job()
            except Exception as error:
                self._error = error

        self.wait()
        # A daemon, so that a second Ctrl-C does not wait for the disk. Writes are atomic, so exiting is safe.
        self._thread = threading.Thread(target=work, name="samerun-checkpoint", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self._error is not None:
            error, self._error = self._error, None
            raise error

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        self.check()
