"""A progress bar on a terminal, and a plain line now and then anywhere else."""

import logging
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

from samerun.tracking.history import Line

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_FRAMES = 0.25  # drawing one takes 2 ms
_SECONDS_BETWEEN_LINES = 10.0


class ProgressDisplay:
    def __init__(self, first_step: int, total_steps: int | None, *, enabled: bool, names: Sequence[str] = ()) -> None:
        """It shows the values under `names`, or else all that start with `train/`."""
        self._names = names
        self._total_steps = total_steps
        self._first_step = first_step
        self._enabled = enabled
        self._bar: Any = None
        self._started = time.monotonic()
        self._next_showing = 0.0
        self._samples = 0

    @contextmanager
    def shown(self) -> Iterator[None]:
        from rich import progress  # here, so that importing the trainer stays quick
        from rich.console import Console
        from rich.table import Column

        console = Console(stderr=True)
        if not (self._enabled and console.is_terminal and not console.is_dumb_terminal):
            yield
            return
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=None, table_column=Column(ratio=1)),
            progress.TextColumn("{task.description}", markup=False),
            progress.TextColumn("  "),  # room for a ^C, which would otherwise wrap and leave the bar behind
            console=console,
            auto_refresh=False,  # no thread, which would be in the way of forking loader workers
            expand=True,
            transient=True,
            redirect_stdout=sys.stdout.isatty(),
        )
        self._bar.add_task("starting", total=self._total_steps, completed=self._first_step)
        with self._bar:
            yield

    def restart_clock(self) -> None:
        self._started = time.monotonic()

    def advance(self, step: int, samples: int, get_line: Callable[[], Line]) -> None:
        self._samples += samples
        now = time.monotonic()
        if not self._enabled or (now < self._next_showing and step != self._total_steps):
            return
        line = get_line()
        text = self._describe(line, now - self._started)
        if self._bar is None:
            logger.info("%s", text)
            self._next_showing = now + _SECONDS_BETWEEN_LINES
        else:
            self._bar.update(self._bar.task_ids[0], completed=line["step"], description=text, refresh=True)
            self._next_showing = now + _SECONDS_BETWEEN_FRAMES

    def _describe(self, line: Line, seconds: float) -> str:
        step, total = line["step"], self._total_steps
        parts = [f"step {step}" if total is None else f"step {step}/{total}", f"epoch {line['epoch']}"]
        shown = self._names or [name for name in line if name.startswith("train/")]
        parts += [f"{name.removeprefix('train/')} {line[name]:.3g}" for name in shown if line.get(name) is not None]
        if line.get("lr") is not None:
            parts.append(f"lr {line['lr']:.2g}")
        speed = self._samples / seconds
        parts.append(
            f"{speed / 1000:.0f}k samples/s" if speed >= 10_000 else f"{speed:.{1 if speed < 10 else 0}f} samples/s"
        )
        if total is not None and step - self._first_step > 1:  # the first step is mostly start-up
            left = seconds * max(total - step, 0) / (step - self._first_step)
            parts.append(f"{timedelta(seconds=round(left))} left")
        return "  ".join(parts)
