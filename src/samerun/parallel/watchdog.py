"""A thread that ends this rank when another has failed or hangs, since a collective would wait for it for ever.

The watchdogs of all ranks talk through torch's key-value store, which works while the ranks themselves are stuck.
"""

import json
import logging
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from samerun.base.errors import listing
from samerun.parallel.place import Place

logger = logging.getLogger(__name__)

T = TypeVar("T")
CollectiveCounts = dict[str, int]  # how many collectives a rank has entered, by group
MarkGpu = Callable[[], Callable[[], bool]]  # queues an event, and returns a test of whether the GPU has reached it

_TICK = 0.25
_GRACE = 1.5  # seconds in which the failed rank prints its traceback, and all ranks their stacks
_GRACE_WHILE_RUNNING = 10.0  # a rank that is not stuck may be about to raise the same error itself
_LOST_CONTACT = re.compile(r"gloo/transport|Connection (closed|reset) by peer|Timed out waiting \d+ms|pair closure")
_NCCL_LOST_CONTACT = re.compile(r"ncclRemoteError|remote process exited")


class Alarm(NamedTuple):
    rank: int  # the rank that posted the alarm
    reason: str
    begun: CollectiveCounts  # by that rank. A rank that has begun more is stuck waiting for it.
    late: list[int]  # empty unless this is a hang
    is_exception: bool = False


class Watchdog:
    def __init__(
        self,
        store: Any,
        rank: int,
        size: int,
        collectives_begun: Callable[[], CollectiveCounts],
        timeout: float,
        mark_gpu: MarkGpu,
    ) -> None:
        self.last_words: Callable[[str], None] = lambda reason: None  # called just before the process is ended
        self._store = store
        self._rank = rank
        self._size = size
        self._collectives_begun = collectives_begun
        self._mark_gpu = mark_gpu
        self.timeout = timeout
        self._watched_thread = threading.get_ident()
        self._stopped = threading.Event()
        self._announced = threading.Lock()
        self._roll_calls = 0
        self._forbidden: tuple[int, str] | None = None  # how many had been begun by then, and why no more may

    @contextmanager
    def watching(self) -> Iterator[None]:
        thread = threading.Thread(target=self._watch, name="samerun-watchdog", daemon=True)
        thread.start()
        try:
            yield
        except Exception as error:
            alarm = self.blame(error)
            if alarm is None:
                reason = f"Rank {self._rank} failed with {type(error).__name__}: {error}"
                self._post_alarm(Alarm(self._rank, reason, self._collectives_begun(), [], is_exception=True))
                raise
            self._announce(alarm)
            raise SystemExit(1) from None  # this rank's traceback would only bury the one that matters
        finally:
            self._stopped.set()
            thread.join(_GRACE)  # a process aborts if Python exits while a thread is in a call to the store

    @contextmanager
    def forbidding_collectives(self, reason: str) -> Iterator[None]:
        """Within this, a collective would never be answered. So it ends the run at once, and not after the timeout."""
        self._forbidden = self._collectives_begun()["all"], reason
        try:
            yield
        finally:
            self._forbidden = None

    def blame(self, error: BaseException) -> Alarm | None:
        """The alarm that names the real cause, if `error` only says that another rank is gone. Otherwise `None`."""
        if not isinstance(error, RuntimeError):
            return None
        text = str(error)
        if "nccl" in text.lower():  # most NCCL errors are local, and the cause is past the first line
            detail = _NCCL_LOST_CONTACT.search(text) and " ".join(text.split()).rstrip(".")
        elif isinstance(error, dist.DistError) or _LOST_CONTACT.search(text):
            detail = re.sub(r"^\[.*?] |\. This is typically.*", "", text.partition("\n")[0])
        else:
            detail = None
        return None if detail is None else self._post_alarm(self._lost_contact(detail))

    def _watch(self) -> None:
        try:
            alarm = self._wait_for_alarm()
        except RuntimeError:
            alarm = self._lost_contact("its launcher, or rank 0, does not answer")
        if alarm is None:
            return
        if alarm.late:
            self._announce(alarm)
        deadline = time.monotonic() + _GRACE_WHILE_RUNNING
        while not (alarm.late or _is_ahead(self._collectives_begun(), alarm.begun)) and time.monotonic() < deadline:
            if self._stopped.wait(_TICK):
                return
        if not self._stopped.wait(_GRACE):
            self._announce(alarm)
            with suppress(Exception):
                self.last_words(alarm.reason)
            os._exit(1)

    def _wait_for_alarm(self) -> Alarm | None:
        begun, since = self._collectives_begun(), time.monotonic()
        while not self._stopped.wait(_TICK):
            if self._store.check(["alarm"]):
                return Alarm(*json.loads(self._store.get("alarm")))
            self._answer_roll_call()
            forbidden, now = self._forbidden, self._collectives_begun()
            if forbidden is not None and now["all"] > forbidden[0] and forbidden is self._forbidden:
                return self._post_alarm(Alarm(self._rank, forbidden[1], now, [self._rank]))
            if begun != (begun := self._collectives_begun()):
                since = time.monotonic()
            elif time.monotonic() - since > self.timeout:
                if (late := self._find_late_ranks()) and begun == self._collectives_begun():
                    return self._post_alarm(Alarm(self._rank, _hang(late, self._size, self.timeout), begun, late))
                if self._is_gpu_stuck() and begun == self._collectives_begun():
                    return self._post_alarm(Alarm(self._rank, _gpu_hang(self._rank, self.timeout), begun, [self._rank]))
                since = time.monotonic()
        return None

    def _find_late_ranks(self) -> list[int]:
        """Ask all ranks for their counts, and return those that do not answer or are behind. Level ranks are fine."""
        call = f"roll-call-{self._roll_calls}"
        self._store.set(call, "")
        self._answer_roll_call()
        answers = [f"{call}/{rank}" for rank in range(self._size)]
        if not self._wait_briefly(lambda: self._store.check(answers)):
            return []
        if silent := [rank for rank, key in enumerate(answers) if not self._store.check([key])]:
            return silent
        begun = [json.loads(self._store.get(key)) for key in answers]
        behind = [rank for rank, own in enumerate(begun) if any(_is_ahead(other, own) for other in begun)]
        late = [rank for rank in behind if not any(_is_ahead(begun[rank], other) for other in begun)]
        return late or (list(range(self._size)) if behind else [])

    def _is_gpu_stuck(self) -> bool:
        """A CUDA collective returns at once and waits on the GPU, so all ranks may have begun one that never ends."""
        is_reached = attempt(self._mark_gpu)
        return is_reached is None or (self._wait_briefly(is_reached) and not is_reached())

    def _wait_briefly(self, is_done: Callable[[], bool]) -> bool:
        """Wait for `is_done`, up to a deadline. False if an alarm comes first, since its rank no longer answers."""
        deadline = time.monotonic() + min(max(self.timeout / 2, 2), 60)
        while not is_done() and time.monotonic() < deadline:
            if self._store.check(["alarm"]):
                return False
            self._answer_roll_call()
            time.sleep(_TICK)
        return True

    def _answer_roll_call(self) -> None:
        if self._store.check([call := f"roll-call-{self._roll_calls}"]):
            self._store.set(f"{call}/{self._rank}", json.dumps(self._collectives_begun()))
            self._roll_calls += 1

    def _post_alarm(self, alarm: Alarm) -> Alarm:
        """Post `alarm` unless another rank has posted one, and return the first, which names the cause."""
        first = attempt(lambda: self._store.compare_set("alarm", "", json.dumps(alarm)))
        return Alarm(*json.loads(first)) if first else alarm

    def _lost_contact(self, detail: str) -> Alarm:
        reason = f"Rank {self._rank} lost contact with another, which was probably killed or cut off: {detail}."
        return Alarm(self._rank, reason, self._collectives_begun(), [])

    def _announce(self, alarm: Alarm) -> None:
        """Log the alarm, once. From a rank other than 0, only level ERROR reaches the terminal."""
        if not self._announced.acquire(blocking=False):
            return
        # A hang is reported by the lowest waiting rank, whichever watchdog has noticed it.
        waiting = (rank for rank in range(self._size) if alarm.late and rank not in alarm.late)
        is_reporter = (
            Place.of_this_process().local_rank == 0 if alarm.is_exception else self._rank == next(waiting, alarm.rank)
        )
        logger.log(logging.ERROR if is_reporter else logging.DEBUG, "%s", alarm.reason)
        if alarm.late and (frame := sys._current_frames().get(self._watched_thread)):
            level = logging.ERROR if is_reporter or self._rank in alarm.late else logging.WARNING
            state = "is late" if self._rank in alarm.late else "waits"
            logger.log(level, "Rank %d %s at:\n%s", self._rank, state, "".join(traceback.format_stack(frame)).rstrip())


def attempt(call: Callable[[], T]) -> T | None:
    """Call it with a timeout, since the store blocks once the network is down. `None` if it fails or times out."""
    results: list[T] = []

    def run() -> None:
        with suppress(RuntimeError):
            results.append(call())

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    thread.join(5)
    return results[0] if results else None


def _is_ahead(one: CollectiveCounts, other: CollectiveCounts) -> bool:
    return any(count > other[group] for group, count in one.items() if group in other)


def _hang(late: list[int], size: int, timeout: float) -> str:
    who = f"Rank {late[0]} has" if len(late) == 1 else f"Ranks {listing(late)} have"
    what = f"{who} kept the others waiting" if len(late) < size else "The ranks have waited in different collectives"
    return (
        f"{what} for more than {timeout:g} seconds, so the run ends. The stack of each rank that still answers "
        "follows. If such a wait is expected, raise Runtime(timeout=...)."
    )


def _gpu_hang(rank: int, timeout: float) -> str:
    return (
        f"The GPU of rank {rank} has been stuck for more than {timeout:g} seconds, in a collective or a kernel that "
        "does not finish, so the run ends. NCCL_DEBUG=INFO shows what NCCL was doing. If such a wait is expected, "
        "raise Runtime(timeout=...)."
    )
