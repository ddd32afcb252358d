"""`log` and `timer`: ways for a step or a handler to add to the logs of whichever run is calling it."""

import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from numbers import Real
from typing import Any

import torch
from torch._compile import _disable_dynamo  # the public one would import all of dynamo now

from samerun.base.errors import ConfigError
from samerun.base.pictures import Picture
from samerun.base.scalars import to_floats

_current: ContextVar["Notes | None"] = ContextVar("notes", default=None)

_OURS = ("step", "epoch", "train/loss", "valid/loss")

Unaveraged = tuple[dict[str, tuple[float, int]], dict[str, str | Picture]]


class Timers:
    """Seconds by name. On CUDA they come from events, which are read only once they have passed."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.totals: dict[str, float] = {}
        self._on_cuda = torch.cuda.is_initialized() if device is None else device.type == "cuda"
        self._recent: dict[str, float] = {}
        self._in_flight: list[tuple[str, Any, Any]] = []

    def on_host(self, name: str) -> AbstractContextManager[None]:
        return _Span(self, name)

    def on_device(self, name: str) -> AbstractContextManager[None]:
        return self._between_events(name) if self._on_cuda else _Span(self, name)

    def add(self, name: str, seconds: float) -> None:
        self._recent[name] = self._recent.get(name, 0.0) + seconds
        self.totals[name] = self.totals.get(name, 0.0) + seconds

    def take(self) -> dict[str, float]:
        """What has been measured since the last call, under `time/`."""
        while self._in_flight and self._in_flight[0][2].query():
            name, start, end = self._in_flight.pop(0)
            self.add(name, start.elapsed_time(end) / 1000)
        recent, self._recent = self._recent, {}
        return {f"time/{name}": int(seconds * 1e6) / 1e6 for name, seconds in recent.items()}

    @contextmanager
    def _between_events(self, name: str) -> Iterator[None]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        yield
        end.record()
        self._in_flight.append((name, start, end))


class _Span:
    __slots__ = ("_name", "_started", "_timers")

    def __init__(self, timers: Timers, name: str) -> None:
        self._timers = timers
        self._name = name

    def __enter__(self) -> None:
        self._started = time.perf_counter()

    def __exit__(self, *exception: object) -> None:
        self._timers.add(self._name, time.perf_counter() - self._started)


class Notes:
    """What has been logged since the last `take`. Numbers under one name are averaged, each with `weight`."""

    def __init__(self, timers: Timers) -> None:
        self.timers = timers
        self.weight = 1
        self._sums: dict[str, tuple[Any, int]] = {}
        self._media: dict[str, str | Picture] = {}

    @contextmanager
    def listening(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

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
        sums, media = self.hand_over()
        return {name: total / weight for name, (total, weight) in sums.items()} | media

    def hand_over(self) -> Unaveraged:
        """What `take` would average, for `take_over` to add to the notes of other ranks."""
        sums, media, self._sums, self._media = self._sums, self._media, {}, {}
        totals = to_floats([total for total, _ in sums.values()]) if sums else []
        return {name: (total, sums[name][1]) for name, total in zip(sums, totals, strict=True)}, media

    def take_over(self, shares: Iterable[Unaveraged]) -> None:
        for sums, media in shares:
            self._media |= media
            for name, (total, weight) in sums.items():
                earlier = self._sums.get(name, (0.0, 0))
                self._sums[name] = (earlier[0] + total, earlier[1] + weight)


def current_timers() -> Timers:
    notes = _current.get()
    return Timers() if notes is None else notes.timers


@_disable_dynamo
def log(name: str, value: Any) -> None:
    """Add a number, a text or an image to every log of the run. Outside a run it does nothing.

    From a step, a number is taken for a mean over the samples of that micro-batch.
    """
    if not isinstance(name, str) or not name or name in _OURS:
        raise ConfigError(f"Cannot log under {name!r}. Choose a name that is none of {', '.join(_OURS)}.")
    if (notes := _current.get()) is not None:
        notes.add(name, value)


@_disable_dynamo
def timer(name: str) -> AbstractContextManager[None]:
    """`with sr.timer("vae"):` adds the time of its block to `time/vae`. Outside a run it does nothing."""
    notes = _current.get()
    return nullcontext() if notes is None else notes.timers.on_device(name)
