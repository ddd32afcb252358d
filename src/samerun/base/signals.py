"""How a process ends. A signal only leaves a note, on which the loop acts between two steps."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

PAUSE_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)


@contextmanager
def pausing_on_signals(pause: Callable[[], None]) -> Iterator[list[signal.Signals]]:
    """Call `pause` on a signal, and yield the list of those received. A second Ctrl-C exits at once."""
    received: list[signal.Signals] = []

    def take_note(number: int, frame: object) -> None:
        if number == signal.SIGINT and signal.SIGINT in received:
            raise SystemExit(128 + number)
        received.append(signal.Signals(number))
        pause()

    may_handle = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, take_note) for number in PAUSE_SIGNALS if may_handle}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def exit_with_parent() -> None:
    """For a child of `multiprocessing`: end as soon as the parent does, even if that was killed a moment ago."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
