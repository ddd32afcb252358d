"""Showing what the preparation of a run is busy with, once it takes long enough for the user to wonder."""

import logging
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")

FIRST_AFTER_SECONDS = 2.0
_LONGEST_GAP_SECONDS = 15.0


@dataclass
class _Activity:
    name: str
    unit: str = ""
    total: int | None = None
    done: int = 0

    def __str__(self) -> str:
        of_total = "" if self.total is None else f" of {self.total:,}"
        return f"{self.name}: {self.done:,}{of_total} {self.unit}" if self.done else self.name


_activities: list[_Activity] = []


@contextmanager
def doing(name: str, unit: str = "", total: int | None = None) -> Iterator[_Activity]:
    """Names the work of the block, as in "Reading train.csv". The block may count up the activity's `done`."""
    _activities.append(activity := _Activity(name, unit, total))
    try:
        yield activity
    finally:
        _activities[:] = [each for each in _activities if each is not activity]


def counted(items: Iterable[T], name: str, unit: str, total: int | None = None) -> Iterator[T]:
    with doing(name, unit, total) as activity:
        for item in items:
            yield item
            activity.done += 1


@contextmanager
def shown(name: str) -> Iterator[None]:
    """Logs the innermost activity from a thread, which also works while a library call blocks."""
    began, has_ended = time.monotonic(), threading.Event()

    def show() -> None:
        gap = FIRST_AFTER_SECONDS
        while not has_ended.wait(gap):
            for activity in _activities[-1:]:
                logger.info("%s (%.0f s)", activity, time.monotonic() - began)
            gap = min(2 * gap, _LONGEST_GAP_SECONDS)

    thread = threading.Thread(target=show, name="preparation progress", daemon=True)
    with doing(name):
        thread.start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()
