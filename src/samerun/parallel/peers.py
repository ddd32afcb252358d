"""Exchanging small Python values between the processes of a run, on the host."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch

from samerun.base.errors import ConfigError, SamerunError
from samerun.parallel.wires import Wires

T = TypeVar("T")

_LENGTH_BYTES = 8
_LARGEST_ENVELOPE = 1 << 14


class Peers:
    """Every rank must make the same calls in the same order. `occasion` shows it when they do not."""

    def __init__(self, group: Any = None) -> None:
        self.rank: int = 0 if group is None else group.rank()
        self.size: int = 1 if group is None else group.size()
        self.exchanges = 0
        self.wires: Wires | None = None
        self._group = group
        self._envelope = 512
        self._distances = [1 << power for power in range((self.size - 1).bit_length())]
        self._in_rank_order = (np.arange(self.size) - self.rank) % self.size

    def connect_directly(self) -> None:
        """If all ranks are on one host."""
        self.wires = Wires.between(self.rank, self._distances, lambda value: self.gather("connecting", value))

    def gather(self, occasion: str, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        occasions, values = zip(*map(pickle.loads, self._exchange(pickle.dumps((occasion, value)))), strict=True)
        if len(set(occasions)) > 1:
            odd = next(rank for rank, other in enumerate(occasions) if other != occasions[0])
            raise ConfigError(
                f"The ranks are out of step: rank 0 is at {occasions[0]}, and rank {odd} at {occasions[odd]}. "
                "Call fit, evaluate and predict on every rank alike, also from a handler."
            )
        return list(values)

    def gather_results(self, occasion: str, work: Callable[[], T]) -> list[T]:
        """What `work` returns on each rank. If it raises one of our errors on any, all raise it."""
        if self.size == 1:
            return [work()]
        own: T | SamerunError
        try:
            own = work()
        except SamerunError as error:
            own = error
        results: list[Any] = self.gather(occasion, own)
        results[self.rank] = own  # with its traceback
        for result in results:
            if isinstance(result, SamerunError):
                raise on_every_rank(result)
        return results

    def from_first(self, occasion: str, work: Callable[[], T]) -> T:
        """Rank 0 does `work` while the others wait, and all get its result."""
        results: list[Any] = self.gather_results(occasion, work if self.rank == 0 else lambda: None)
        first: T = results[0]
        return first

    def require_same(self, subject: str, values: Mapping[str, Any], fix: str) -> None:
        """Refuse to go on if any rank has other `values` than rank 0."""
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
        """In one exchange if every message fits the envelope, where torch's all_gather_object takes two."""
        envelopes = self._all_gather(len(message).to_bytes(_LENGTH_BYTES) + message, self._envelope)
        lengths = [int.from_bytes(envelope[:_LENGTH_BYTES].tobytes()) for envelope in envelopes]
        bodies = envelopes[:, _LENGTH_BYTES:]
        if max(lengths) > bodies.shape[1]:
            bodies = self._all_gather(message, max(lengths))
            if 2 * max(lengths) <= _LARGEST_ENVELOPE:
                self._envelope = 2 * max(lengths)
        return [body[:length].tobytes() for body, length in zip(bodies, lengths, strict=True)]

    def _all_gather(self, data: bytes, width: int) -> np.ndarray:
        """Each rank doubles what it has in every round. gloo's own takes a round per rank, on another thread."""
        self.exchanges += 1
        rows = np.zeros((self.size, width), np.uint8)  # row i is that of the i-th rank after this one
        rows[0, : len(data)] = np.frombuffer(data[:width], np.uint8)
        for held in self._distances:
            count = min(held, self.size - held)
            self._swap(held, rows[:count], rows[held : held + count])
        return np.asarray(rows[self._in_rank_order])

    def _swap(self, distance: int, leaving: np.ndarray, arriving: np.ndarray) -> None:
        if self.wires is not None:
            self.wires.swap(distance, leaving.data.cast("B"), arriving.data.cast("B"))
            return
        receiving = self._group.recv([torch.from_numpy(arriving)], (self.rank + distance) % self.size, 0)
        sending = self._group.send([torch.from_numpy(leaving)], (self.rank - distance) % self.size, 0)
        receiving.wait()
        sending.wait()


ALONE = Peers()


def on_every_rank(error: SamerunError) -> SamerunError:
    """Mark an error that all ranks raise at the same point, so that they can still save together."""
    error.is_on_every_rank = True
    return error
