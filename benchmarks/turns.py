"""Training runs that take turns on one GPU. Each is a process of its own, which calls `tick` after every update."""

import multiprocessing
import time
from contextlib import suppress
from pathlib import Path

import torch

UPDATES_IN_A_TURN = 9  # the first is not timed, since it allocates again what the last turn has given back


class Contender:
    def __init__(self, train, *arguments, compiles=False):
        self.compiles, self.peak = compiles, 0.0
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_be_contender, args=(theirs, train, arguments))
        self._process.start()
        theirs.close()

    def begin_turn(self, profile=None):
        with suppress(OSError):
            self._pipe.send(profile)

    def end_turn(self):
        """The milliseconds of an update, and the last loss."""
        try:
            milliseconds, loss, peak = self._pipe.recv()
        except (EOFError, OSError):
            raise ChildProcessError("A contender has failed, with the traceback above.") from None
        self.peak = max(self.peak, peak)
        return milliseconds, loss

    def __call__(self, profile=None):
        self.begin_turn(profile)
        return self.end_turn()

    def stop(self):
        self._process.kill()
        self._process.join()


def warm_up(contenders):
    """Those that compile do so side by side. The others would only take each other's memory."""
    compiling = [each for each in contenders if each.compiles]
    for each in compiling:
        each.begin_turn()
    for each in sorted(contenders, key=lambda each: not each.compiles):
        with suppress(ChildProcessError):  # it shows when its table is measured
            each.end_turn() if each.compiles else each()
        each.peak = 0.0


class _Clock:
    def __init__(self, pipe):
        self._pipe = pipe

    def wait_for_turn(self):
        self._profile, self._updates = self._pipe.recv(), 0
        torch.cuda.reset_peak_memory_stats()

    def tick(self, loss):
        """`loss` is a number or a tensor, which is read only at the end of a turn."""
        self._updates += 1
        if self._updates == 1:
            torch.cuda.synchronize()
            if self._profile:
                self._profiler = torch.profiler.profile().__enter__()
            self._started = time.perf_counter()
        elif self._updates == UPDATES_IN_A_TURN:
            torch.cuda.synchronize()
            milliseconds = 1000 * (time.perf_counter() - self._started) / (UPDATES_IN_A_TURN - 1)
            if self._profile:
                self._profiler.__exit__(None, None, None)
                table = self._profiler.key_averages().table("self_device_time_total", 70, max_name_column_width=90)
                Path(self._profile).write_text(table)
            peak = torch.cuda.max_memory_allocated() / 1e9
            torch.cuda.empty_cache()
            self._pipe.send((milliseconds, float(loss), peak))
            self.wait_for_turn()


def _be_contender(pipe, train, arguments):
    torch.set_num_threads(2)
    train(_Clock(pipe), *arguments)
