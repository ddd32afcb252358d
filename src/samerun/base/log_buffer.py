"""`log` and `timer`: ways for a step or a handler to add to the logs of whichever run is calling it."""

import itertools
from collections import defaultdict
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from numbers import Real
from time import perf_counter
from typing import Any

import torch

from samerun.base import torch_compat
from samerun.base.errors import ConfigError
from samerun.base.pictures import Picture
from samerun.base.scalars import to_floats

_current: ContextVar["LogBuffer | None"] = ContextVar("log_buffer", default=None)

_RESERVED = ("step", "epoch", "train/loss", "valid/loss")

# By name: the weighted numbers and their total weight; and a text or a picture with the position that it came from.
LoggedSums = tuple[dict[str, tuple[list[Any], int]], dict[str, tuple[int, str | Picture]]]


class Timers:
    """Elapsed seconds by name. On CUDA they come from events, read once complete, so timing adds no sync.

    A span from `on_host` or `on_device` may be kept and entered again, but not inside itself.
    """

    def __init__(self, device: torch.device | None = None) -> None:
        self._totals: defaultdict[str, float] = defaultdict(float)
        self._recent: defaultdict[str, float] = defaultdict(float)
        self._on_cuda = torch.cuda.is_initialized() if device is None else device.type == "cuda"
        self._in_flight: list[tuple[str, Any, Any]] = []

    @property
    def totals(self) -> dict[str, float]:
        """The sum of all that `take` has returned, without the prefix."""
        return {key.removeprefix("time/"): seconds for key, seconds in self._totals.items()}

    def on_host(self, name: str) -> AbstractContextManager[None]:
        return _Span(self._recent, f"time/{name}")

    def on_device(self, name: str) -> AbstractContextManager[None]:
        return _CudaSpan(self._in_flight, f"time/{name}") if self._on_cuda else self.on_host(name)

    def take(self) -> dict[str, float]:
        """What has been measured since the last call, under `time/`."""
        while self._in_flight and self._in_flight[0][2].query():
            name, start, end = self._in_flight.pop(0)
            self._recent[name] += start.elapsed_time(end) / 1000
        taken = {}
        for name, seconds in self._recent.items():
            self._totals[name] += seconds
            taken[name] = seconds // 1e-6 / 1e6
        self._recent.clear()
        return taken


class _Span:
    __slots__ = ("_name", "_seconds", "_started")

    def __init__(self, seconds: dict[str, float], name: str) -> None:
        self._seconds = seconds
        self._name = name

    def __enter__(self) -> None:
        self._started = perf_counter()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._seconds[self._name] += perf_counter() - self._started


class _CudaSpan:
    def __init__(self, in_flight: list[tuple[str, Any, Any]], name: str) -> None:
        self._in_flight, self._name = in_flight, name

    def __enter__(self) -> None:
        self._start = torch.cuda.Event(enable_timing=True)
        self._start.record()

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is None:
            (end := torch.cuda.Event(enable_timing=True)).record()
            self._in_flight.append((self._name, self._start, end))


class LogBuffer:
    """What has been logged since the last `take`. Numbers under one name are averaged, each with `weight`.

    Within `with buffer:`, `log` and `timer` write to it. The result does not depend on which rank has logged what.
    """

    def __init__(self, timers: Timers) -> None:
        self.timers = timers
        self.weight, self.position = 1, 0  # of the micro-batch that is running
        self._sums: dict[str, tuple[list[Any], int]] = {}
        self._media: dict[str, tuple[int, str | Picture]] = {}
        self._tokens: list[Any] = []

    def __enter__(self) -> None:
        self._tokens.append(_current.set(self))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        _current.reset(self._tokens.pop())

    def add(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            value = value.detach().reshape(()).to(torch.float32 if value.is_mps else torch.float64)
            value = value.item() if value.is_cpu else value
        elif isinstance(value, Real) or getattr(value, "size", None) == 1:
            value = float(value if isinstance(value, Real) else value.item())
        else:
            self._media[name] = self.position, value if isinstance(value, str) else Picture.of(value, name)
            return
        self._add_numbers(name, [value * self.weight], self.weight)

    def take(self) -> dict[str, Any]:
        if not (self._sums or self._media):
            return {}
        sums, media = self.hand_over()
        means = {name: sum(sorted(numbers)) / weight for name, (numbers, weight) in sums.items()}
        return means | {name: value for name, (_, value) in media.items()}

    def fetch(self, others: list[torch.Tensor | float]) -> list[float]:
        """Convert `others` to floats, and move the logged numbers to the host in the same device sync."""
        if not self._sums:
            return to_floats(others)
        values = to_floats([*others, *(each for numbers, _ in self._sums.values() for each in numbers)])
        logged = iter(values[len(others) :])
        for numbers, _ in self._sums.values():
            numbers[:] = itertools.islice(logged, len(numbers))
        return values[: len(others)]

    def hand_over(self) -> LoggedSums:
        """Return and clear the unaveraged numbers, so that they can be joined with those of other ranks."""
        if self._sums:
            self.fetch([])
        sums, media, self._sums, self._media = self._sums, self._media, {}, {}
        return sums, media

    def take_over(self, *shares: LoggedSums) -> None:
        """Of the ranks' texts or pictures under one name, that of the last micro-batch stays."""
        for sums, _ in shares:
            for name, (numbers, weight) in sums.items():
                self._add_numbers(name, numbers, weight)
        if media := [entry for _, own in shares for entry in own.items()]:
            self._media.update(sorted(media, key=lambda entry: entry[1][0]))

    def _add_numbers(self, name: str, numbers: list[Any], weight: int) -> None:
        held, earlier = self._sums.get(name, ([], 0))
        held += numbers
        self._sums[name] = held, earlier + weight


def current_timers() -> Timers:
    buffer = _current.get()
    return Timers() if buffer is None else buffer.timers


@torch_compat.never_compiled
def log(name: str, value: Any) -> None:
    """Add a number, a text or an image to every log of the run. Outside a run it does nothing.

    From a step, a number is treated as a mean over the samples of that micro-batch.

    An image is a Pillow image, or pixels as (H, W), (C, H, W) or (H, W, C): floats from 0 to 1, or whole numbers up to
    255. What a handler of `STARTED` logs is kept from the first start only.
    """
    if not isinstance(name, str) or not name or name in _RESERVED:
        raise ConfigError(f"Cannot log under {name!r}. Choose a name that is none of {', '.join(_RESERVED)}.")
    if (buffer := _current.get()) is not None:
        buffer.add(name, value)


@torch_compat.never_compiled
def timer(name: str) -> AbstractContextManager[None]:
    """`with sr.timer("vae"):` adds the time of its block to `time/vae`. Outside a run it does nothing."""
    buffer = _current.get()
    return nullcontext() if buffer is None else buffer.timers.on_device(name)
