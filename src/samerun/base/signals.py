"""Signal handling. A signal only requests a pause, which the loop acts on between two steps."""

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

    def on_signal(number: int, frame: object) -> None:
        if number == signal.SIGINT and signal.SIGINT in received:
            raise SystemExit(128 + number)
        received.append(signal.Signals(number))
        pause()

    may_handle = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, on_signal) for number in PAUSE_SIGNALS if may_handle}
    try:
        yield received
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)


def exit_with_parent() -> None:
    """Make a `multiprocessing` child exit when its parent does, or at once if the parent is dead already."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def watch() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
