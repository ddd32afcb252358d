"""A process's part in the run. One process is the layout of size 1.

The ranks form a mesh of replicas x shards x tensor-parallel ranks. The ranks of a tensor-parallel group work on
the same samples, so `rank` and `size` here count along the first two.
"""

import itertools
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

import torch

from samerun.base.errors import ConfigError
from samerun.parallel.devices import find_device, require_a_gpu_each
from samerun.parallel.peers import Peers
from samerun.parallel.world import World

T = TypeVar("T")
# What the other ranks have beside a micro-batch: none, one of another size, or either.
Imbalance = Literal["idle", "sizes", "unknown"]


@dataclass(frozen=True)
class Layout:
    device: torch.device
    rank: int = 0
    size: int = 1
    shard_size: int = 1
    tensor_size: int = 1
    world: World = field(default_factory=World)
    is_bitwise: bool = False  # whatever is summed over the ranks must come to the bits of one process

    @classmethod
    def of(
        cls,
        world: World,
        device: str | torch.device,
        shard: bool,
        shard_size: int | None,
        tensor: int,
        is_bitwise: bool = False,
    ) -> "Layout":
        rank, processes = world.peers.rank, world.peers.size
        if processes % tensor:
            raise ConfigError(
                f"tensor_parallel={tensor} needs a multiple of {tensor} processes, and this run has {processes}. "
                f"Start it with --procs {tensor} or torchrun --nproc-per-node {tensor}, or set tensor_parallel "
                f"to one of {_divisors(processes)}."
            )
        size = processes // tensor
        if size % (shard_size or 1):
            raise ConfigError(
                f"shard_size={shard_size} does not divide the {size} data-parallel rank{'s' * (size > 1)} of this "
                f"run into groups. Set it to one of {_divisors(size)}, or start more processes."
            )
        shard_size = shard_size or (size if shard else 1)
        own = find_device(device, processes)
        if processes > 1 and own.type == "cuda":
            require_a_gpu_each(own, world.peers)
            world.gpu = own
        return cls(own, rank // tensor, size, shard_size, tensor, world, is_bitwise)

    @property
    def peers(self) -> Peers:
        return self.world.peers

    @property
    def is_first(self) -> bool:
        """Whether this is the one process that writes the logs and exports."""
        return self.peers.rank == 0

    @property
    def splits_weights(self) -> bool:
        return self.shard_size > 1 or self.tensor_size > 1

    @property
    def mesh(self) -> Any:
        return self.world.mesh(self.device, self.size // self.shard_size, self.shard_size, self.tensor_size)

    def split(self, batch_size: int, micro_batch_size: int | None) -> list[slice]:
        """The micro-batches of a global batch."""
        width = micro_batch_size or -(-batch_size // self.size)
        return [slice(start, min(start + width, batch_size)) for start in range(0, batch_size, width)]

    def assign(self, count: int, first_to: int = 0) -> range:
        """The indices of this rank's micro-batches, assigned round-robin from rank `first_to`."""
        return range((self.rank - first_to) % self.size, count, self.size)

    def in_order(self, by_rank: list[list[T]]) -> list[T]:
        """Undo `assign`: from each rank's values for its own micro-batches, those of all in their order."""
        if len(by_rank) == 1:
            return by_rank[0]
        return [each for row in itertools.zip_longest(*by_rank) for each in row if each is not None]

    def imbalance(self, number: int, count: int | None, is_last_short: bool) -> Imbalance | None:
        """Of the micro-batch `number`, counted from 0, among `count` that are assigned round-robin."""
        if self.size == 1 or (count is not None and number < (count - 1) // self.size * self.size):
            return None
        return "unknown" if count is None else "idle" if count % self.size else "sizes" if is_last_short else None

    def gather(self, tag: str, value: T) -> list[T]:
        """All-gather over the data-parallel ranks only, so that no sample is counted twice."""
        return self.data_parallel(self.peers.gather(tag, value))

    def data_parallel(self, by_process: list[T]) -> list[T]:
        """Keep one value per tensor-parallel group, whose members have the same samples."""
        return by_process[:: self.tensor_size]

    def activated(self) -> AbstractContextManager[None]:
        """Make the device the current one."""
        return torch.cuda.device(self.device if self.device.type == "cuda" else -1)

    def __getstate__(self) -> dict[str, Any]:
        """A spawned loader worker only splits and assigns batches, and a process group cannot be pickled."""
        return {**vars(self), "world": World()}

    def __str__(self) -> str:
        ways = {
            "replicas": self.size // self.shard_size,
            "shards": self.shard_size,
            "tensor-parallel": self.tensor_size,
        }
        text = " x ".join(f"{count} {name}" for name, count in ways.items() if count > 1) or "one process"
        return text + ", bitwise" * self.is_bitwise


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
