"""Starting, supervising and restarting the ranks of a run on this machine.

torchrun is not used because it kills a run that needs over 30 seconds to pause, restarts one that has
paused or was given a wrong setting, and exits with 1 whatever happened.
"""

import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from samerun.base.signals import PAUSE_SIGNALS, exit_with_parent, pausing_on_signals
from samerun.parallel import place

logger = logging.getLogger(__name__)

_GRACE_SECONDS = 5.0  # for the other ranks to end by themselves once one has failed
_PAUSED = [128 + number for number in PAUSE_SIGNALS]


def launch(work: Callable[[], int], processes: int, max_restarts: int) -> int:
    """Run `work` in each rank, and return the exit status of the whole.

    A status that `work` returns is final. After an exception or a kill, all ranks are started again.
    """
    ranks: list[BaseProcess] = []

    def forward_signal() -> None:
        for process in ranks:
            process.terminate()  # not SIGINT: ranks get a Ctrl-C too, and a second one makes them exit unsaved

    with pausing_on_signals(forward_signal) as signals:
        for restart in range(max_restarts + 1):
            with tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
                try:
                    status, is_final = _run_ranks(ranks, work, processes, restart, Path(scratch), signals)
                finally:
                    for process in ranks:
                        process.kill()
                        process.join()
                    ranks.clear()
            if signals and (status in _PAUSED or not is_final):
                return 128 + signals[0]
            if is_final or restart == max_restarts:
                break
            logger.warning("Starting all ranks again, which is restart %d of %d.", restart + 1, max_restarts)
    return status


def _run_ranks(
    ranks: list[BaseProcess], work: Callable[[], int], size: int, restart: int, scratch: Path, signals: list[Any]
) -> tuple[int, bool]:
    # A fork saves each rank the seconds that torch takes to import. On macOS it is not safe.
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, PAUSE_SIGNALS)
    try:
        for rank in range(size):
            process = context.Process(target=_run_rank, args=(work, rank, size, restart, scratch), name=f"rank {rank}")
            process.start()
            ranks.append(process)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    first_failed, deadline = None, float("inf")
    while (alive := [process for process in ranks if process.exitcode is None]) and time.monotonic() < deadline:
        wait([process.sentinel for process in alive], timeout=0.2)  # loader workers can hold a sentinel open
        failed = [process for process in ranks if process.exitcode not in (None, 0, *_PAUSED)]
        if failed and first_failed is None:
            first_failed = min(failed, key=lambda process: process.exitcode or 0)  # a kill is the likelier cause
            deadline = time.monotonic() + _GRACE_SECONDS
            if (code := first_failed.exitcode or 0) < 0 and not signals:
                logger.error("%s was killed by %s.", first_failed.name.capitalize(), signal.Signals(-code).name)
    if statuses := [int(path.suffix[1:]) for path in scratch.glob("status.*")]:
        return max(statuses), True
    code = max(process.exitcode or 0 for process in ranks) if first_failed is None else first_failed.exitcode or 0
    return (128 - code if code < 0 else code), first_failed is None


def _run_rank(work: Callable[[], int], rank: int, size: int, restart: int, scratch: Path) -> None:
    import torch

    exit_with_parent()
    for number in PAUSE_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PAUSE_SIGNALS)
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    variables[place.RESTART_COUNT] = restart
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.environ[place.STORE_FILE] = str(scratch / "store")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")  # no port to the outside
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(torch.get_num_threads() // size, 1))
    try:
        status = work()
    except Exception:
        sys.excepthook(*sys.exc_info())  # multiprocessing would print a shared error once per rank
        sys.exit(1)
    if status:
        (scratch / f"status.{status}").touch()
    sys.exit(status)
