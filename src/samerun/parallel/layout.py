"""A process's place in the run. One process is the layout of size 1."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from samerun.base.errors import ConfigError

T = TypeVar("T")


@dataclass(frozen=True)
class Layout:
    device: torch.device
    rank: int = 0
    size: int = 1

    @classmethod
    def of_this_process(cls, device: str | torch.device) -> "Layout":
        launched = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE") or 1)
        if launched > 1:
            raise ConfigError(
                f"This process is one of {launched}, but this version of samerun trains on one process. "
                "Start the script with python instead of torchrun."
            )
        return cls(_find_device(device))

    def deal(self, batch_size: int, micro_batch_size: int | None) -> list[tuple[int, slice]]:
        """Cut a global batch into numbered micro-batches, and return those that fall to this rank."""
        width = micro_batch_size or -(-batch_size // self.size)
        cuts = [slice(start, min(start + width, batch_size)) for start in range(0, batch_size, width)]
        return list(enumerate(cuts))[self.rank :: self.size]

    def gather(self, items: Sequence[T]) -> list[T]:
        """Every rank's items, in rank order, on every rank."""
        if self.size == 1:
            return list(items)
        by_rank: list[Any] = [None] * self.size
        dist.all_gather_object(by_rank, items)
        return [item for share in by_rank for item in share]

    @contextmanager
    def activated(self, deterministic: bool) -> Iterator[None]:
        """Make the device current and, if asked, restrict torch to kernels that repeat exactly."""
        was_deterministic = torch.are_deterministic_algorithms_enabled()
        only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
        was_tuning = torch.backends.cudnn.benchmark
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
            torch.backends.cudnn.benchmark = False
        try:
            with torch.cuda.device(self.device if self.device.type == "cuda" else -1):
                yield
        finally:
            if deterministic:
                torch.use_deterministic_algorithms(was_deterministic, warn_only=only_warned)
                torch.backends.cudnn.benchmark = was_tuning


def _find_device(wanted: str | torch.device) -> torch.device:
    present = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if wanted == "auto":
        wanted = next(kind for kind, count in present.items() if count)
    try:
        device = torch.device(wanted)
    except RuntimeError:
        device = None
    if device is None or (device.index or 0) >= present.get(device.type, 0):
        choices = ["auto", "cpu", *(f"cuda:{i}" for i in range(present["cuda"])), *["mps"] * present["mps"]]
        raise ConfigError(f"This machine has no device {str(wanted)!r}. Set device to one of: {', '.join(choices)}.")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device
