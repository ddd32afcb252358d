"""`log` and `timer`: ways for a step or a handler to add to the logs of whichever run is calling it."""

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

LoggedSums = tuple[dict[str, tuple[float, int]], dict[str, str | Picture]]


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

    Within `with buffer:`, `log` and `timer` write to it.
    """

    def __init__(self, timers: Timers) -> None:
        self.timers = timers
        self.weight = 1
        self._sums: dict[str, tuple[Any, int]] = {}
        self._media: dict[str, str | Picture] = {}
        self._tokens: list[Any] = []

    def __enter__(self) -> None:
        self._tokens.append(_current.set(self))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        _current.reset(self._tokens.pop())

    def add(self, name: str, value: Any) -> None:
        if isinstance(value, torch.Tensor) and value.numel() == 1:
            value = value.detach().reshape(()).to(torch.float32 if value.is_mps else torch.float64)
        elif isinstance(value, Real) or getattr(value, "size", None) == 1:
            value = float(value if isinstance(value, Real) else value.item())
        else:
            self._media[name] = value if isinstance(value, str) else Picture.of(value, name)
            return
        total, weight = self._sums.get(name, (0.0, 0))
        self._sums[name] = (total + value * self.weight, weight + self.weight)

    def take(self) -> dict[str, Any]:
        if not (self._sums or self._media):
            return {}
        sums, media = self.hand_over()
        return {name: total / weight for name, (total, weight) in sums.items()} | media

    def fetch(self, others: list[torch.Tensor | float]) -> list[float]:
        """Convert `others` to floats, and move the logged sums to the host in the same device sync."""
        if not self._sums:
            return to_floats(others)
        values = to_floats([*others, *(total for total, _ in self._sums.values())])
        for (name, (_, weight)), total in zip(self._sums.items(), values[len(others) :], strict=True):
            self._sums[name] = total, weight
        return values[: len(others)]

    def hand_over(self) -> LoggedSums:
        """Return and clear the unaveraged sums, so that they can be added to those of other ranks."""
        if self._sums:
            self.fetch([])
        sums, media, self._sums, self._media = self._sums, self._media, {}, {}
        return sums, media

    def take_over(self, share: LoggedSums) -> None:
        sums, media = share
        self._media |= media
        for name, (total, weight) in sums.items():
            earlier = self._sums.get(name, (0.0, 0))
            self._sums[name] = (earlier[0] + total, earlier[1] + weight)


def current_timers() -> Timers:
    buffer = _current.get()
    return Timers() if buffer is None else buffer.timers


@torch_compat.never_compiled
def log(name: str, value: Any) -> None:
    """Add a number, a text or an image to every log of the run. Outside a run it does nothing.

    From a step, a number is treated as a mean over the samples of that micro-batch.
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
