"""Running trials in processes of their own: forks of this one, or of a new interpreter."""

import functools
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import cloudpickle
import torch

from samerun.base.errors import ConfigError
from samerun.diagnostics.trial import Build, Record, Trial, Work
from samerun.parallel.launcher import launch

_SERVE = """
import pickle, sys
sys.path[:], sys.argv[:], works = pickle.load(sys.stdin.buffer)
from samerun.diagnostics.processes import serve
sys.exit(serve(works))
"""
_PAUSED = (130, 143)


class CannotSend(ConfigError):
    """The build function cannot be pickled."""


def forks_can_use_cuda() -> bool:
    """Even asking whether CUDA is available spoils it for them, and torch does not say if that has happened."""
    if not torch.cuda.device_count():
        return True
    return not torch.cuda.is_initialized() and launch(_start_cuda, 1, 0) == 0


def _start_cuda() -> int:
    with suppress(RuntimeError):
        torch.cuda.init()
    return int(not torch.cuda.is_initialized())


def import_optimizers() -> None:
    """The first optimizer takes seconds to import, and every fork would repeat that."""
    torch.optim.SGD([torch.zeros(1)])


def run(build: Build, trials: Sequence[Trial], *, in_new_interpreter: bool) -> list[Record]:
    """Each trial as its rank 0 saw it."""
    with tempfile.TemporaryDirectory(prefix="samerun-check-") as scratch:
        works = [Work(build, trial, Path(scratch, str(number))) for number, trial in enumerate(trials)]
        for work in works:
            work.scratch.mkdir()
        status = _send(works) if in_new_interpreter else _launch_each([(w, w.trial.processes) for w in works])
        if status in _PAUSED:
            sys.exit(status)
        return [_record_in(work.scratch, status) for work in works]


def serve(works: list[tuple[bytes, int]]) -> int:
    """In the new interpreter. Each rank unpickles the work for itself, since that may put a tensor on the GPU."""
    import_optimizers()
    return _launch_each([(functools.partial(_unpickle_and_call, work), processes) for work, processes in works])


def _launch_each(works: Sequence[tuple[Callable[[], int], int]]) -> int:
    """Up to the first whose process dies."""
    return next(filter(None, (launch(work, processes, 0) for work, processes in works)), 0)


def _unpickle_and_call(work: bytes) -> int:
    try:
        function: Callable[[], int] = pickle.loads(work)
    except Exception as error:  # such as for a module that was imported by its path
        print(f"The build function cannot be loaded in a new interpreter: {error!r}", file=sys.stderr)
        return 1
    return function()


def _send(works: list[Work]) -> int:
    try:
        pickled = [(cloudpickle.dumps(work), work.trial.processes) for work in works]
    except (pickle.PicklingError, TypeError, RuntimeError, ValueError) as error:
        raise CannotSend(
            f"check must send the build function to a new process, and cannot: {error}. Let the function make all "
            "that it uses, or call check before anything is put on the GPU."
        ) from None
    return subprocess.run([sys.executable, "-c", _SERVE], input=pickle.dumps((sys.path, sys.argv, pickled))).returncode


def _record_in(scratch: Path, status: int) -> Record:
    records: list[Record] = [pickle.loads(path.read_bytes()) for path in sorted(scratch.glob("record-*"))]
    if not records:
        return Record(error=f"Its process ended with status {status}.")
    return next((each for each in records if each.error), records[0])
