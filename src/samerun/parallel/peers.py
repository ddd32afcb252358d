"""Collectives for small Python values, on the CPU: a faster `all_gather_object`, and what is built on it."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from samerun.base.errors import ConfigError, SamerunError
from samerun.parallel.sockets import LocalSockets

T = TypeVar("T")

_LENGTH_BYTES = 8
_MAX_BUFFER_BYTES = 1 << 14


class Peers:
    """All ranks of a process group. Each must make the same calls in the same order, which `tag` checks."""

    def __init__(self, group: Any = None) -> None:
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self.exchanges = 0
        self.wires: LocalSockets | None = None
        self._group = group
        self._buffer_bytes = 512
        self._distances = [1 << power for power in range((self.size - 1).bit_length())]
        self._in_rank_order = (np.arange(self.size) - self.rank) % self.size

    def connect_directly(self) -> None:
        """Bypass gloo with Unix sockets, if all ranks are on one host."""
        self.wires = LocalSockets.connect(self.rank, self._distances, lambda value: self.gather("connecting", value))

    def gather(self, tag: str, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        tags, values = zip(*map(pickle.loads, self._exchange(pickle.dumps((tag, value)))), strict=True)
        if len(set(tags)) > 1:
            odd = next(rank for rank, other in enumerate(tags) if other != tags[0])
            raise ConfigError(
                f"The ranks are out of step: rank 0 is at {tags[0]}, and rank {odd} at {tags[odd]}. "
                "Call fit, evaluate and predict on every rank alike, also from a handler."
            )
        return list(values)

    def gather_results(self, tag: str, work: Callable[[], T]) -> list[T]:
        """What `work` returns on each rank. If it raises one of our errors on any, all raise it."""
        if self.size == 1:
            return [work()]
        own: T | SamerunError
        try:
            own = work()
        except SamerunError as error:
            own = error
        results: list[Any] = self.gather(tag, own)
        results[self.rank] = own  # with its traceback
        for result in results:
            if isinstance(result, SamerunError):
                raise on_every_rank(result)
        return results

    def from_first(self, tag: str, work: Callable[[], T]) -> T:
        """Rank 0 does `work` while the others wait, and all get its result."""
        results: list[Any] = self.gather_results(tag, work if self.rank == 0 else lambda: None)
        first: T = results[0]
        return first

    def require_same(self, subject: str, values: Mapping[str, Any], fix: str) -> None:
        """Raise on all ranks if any rank's `values` differ from rank 0's."""
        if self.size == 1:
            return
        first = self.from_first(subject, lambda: values)

        def compare() -> None:
            for name in {**first, **values}:
                if (there := repr(first.get(name))) != (here := repr(values.get(name))):
                    raise ConfigError(
                        f"The ranks differ in {subject}: {name} is {there} on rank 0, "
                        f"and {here} on rank {self.rank}. {fix}"
                    )

        self.gather_results(subject, compare)

    def _exchange(self, message: bytes) -> list[bytes]:
        """One all-gather if every message fits the buffer, where torch's `all_gather_object` always takes two."""
        buffers = self._all_gather(len(message).to_bytes(_LENGTH_BYTES) + message, self._buffer_bytes)
        lengths = [int.from_bytes(buffer[:_LENGTH_BYTES].tobytes()) for buffer in buffers]
        bodies = buffers[:, _LENGTH_BYTES:]
        if max(lengths) > bodies.shape[1]:
            bodies = self._all_gather(message, max(lengths))
            if 2 * max(lengths) <= _MAX_BUFFER_BYTES:
                self._buffer_bytes = 2 * max(lengths)
        return [body[:length].tobytes() for body, length in zip(bodies, lengths, strict=True)]

    def _all_gather(self, data: bytes, width: int) -> np.ndarray:
        """Bruck's all-gather, in log2(size) rounds. gloo's takes a round per rank, on another thread."""
        self.exchanges += 1
        rows = np.zeros((self.size, width), np.uint8)  # row i is that of the i-th rank after this one
        rows[0, : len(data)] = np.frombuffer(data[:width], np.uint8)
        for held in self._distances:
            count = min(held, self.size - held)
            self._send_recv(held, rows[:count], rows[held : held + count])
        return np.asarray(rows[self._in_rank_order])

    def _send_recv(self, distance: int, outgoing: np.ndarray, incoming: np.ndarray) -> None:
        if self.wires is not None:
            self.wires.send_recv(distance, outgoing.data.cast("B"), incoming.data.cast("B"))
            return
        receiving = self._group.recv([torch.from_numpy(incoming)], (self.rank + distance) % self.size, 0)
        sending = self._group.send([torch.from_numpy(outgoing)], (self.rank - distance) % self.size, 0)
        receiving.wait()
        sending.wait()


ALONE = Peers()


def on_every_rank(error: SamerunError) -> SamerunError:
    """Mark an error that all ranks raise at the same point, so that they can still save together."""
    error.is_on_every_rank = True
    return error
