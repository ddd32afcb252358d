"""Summing gradients over the ranks in the order of their micro-batches, and so to the bits of one process.

Each rank keeps the running sum of one slice of the gradient. After each accumulation step, an all-to-all brings it
that slice of every rank's fresh gradient, and it adds them from left to right. At the end, the ranks that hold the
same weights all-gather their slices.

Each accumulation step sends half the bytes of an all-reduce, and replicas send as many again once in an update. Beside
the sum, a rank holds four buckets on their way out and four on their way in.
"""

import math
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist

from samerun.base import torch_compat
from samerun.base.errors import ConfigError
from samerun.base.modules import as_bytes
from samerun.parallel import shards
from samerun.parallel.layout import Layout

BUCKET_BYTES = {"cpu": 4 << 20, "gpu": 25 << 20}  # on a CPU, a bucket that fits in the cache is summed sooner
ALIGNMENT = 64  # in bytes, as of a new tensor. A kernel may sum a misaligned one in another order.
GATHERS_BY_BROADCAST = ("cpu",)  # gloo's all-gather goes through copies, and takes twice as long
_BUCKETS_IN_FLIGHT = 4  # with fewer, the ranks keep waiting for each other


class OrderedSum:
    """For one global batch. Every rank sends the same buckets in the same order, in each accumulation step."""

    def __init__(self, names: Mapping[torch.Tensor, str], sparse: Collection[Any], layout: Layout) -> None:
        """`names` has the parameters, in the order in which a backward pass is likely to reach them."""
        self.names, self._reached = names, set[torch.Tensor]()
        self._layout = layout
        self._sparse = [each for each in names if each in sparse]
        self._buckets = [_Bucket(each, layout) for each in in_buckets(each for each in names if each not in sparse)]
        self._in_flight = deque[tuple[_Bucket, bool]]()  # each with whether its sum is then complete
        self._sparse_sums: dict[torch.Tensor, torch.Tensor] = {}
        self.begin_step(is_last=False)

    def begin_step(self, is_last: bool) -> None:
        self.reached_in_step = set[torch.Tensor]()
        self._fresh: dict[torch.Tensor, torch.Tensor] = {}
        self._ready = set[torch.Tensor]()
        self._unsent, self._is_last = deque(self._buckets), is_last

    def take(self, parameter: torch.Tensor, holder: torch.Tensor) -> None:
        """Take the fresh gradient away from `holder`, which is the parameter or its gathered form."""
        gradient, holder.grad = holder.grad, None
        if gradient is None or parameter not in self.names:
            return
        if parameter in self.reached_in_step or parameter in self._ready:
            raise ConfigError(
                f"{self.names[parameter]} gets a gradient from a backward pass within the step, which bitwise=True "
                "cannot add in the order of one process. Return the loss instead of calling its backward(), and in "
                "place of torch's reentrant checkpoint use Runtime(recompute=True) or use_reentrant=False."
            )
        self.reached_in_step.add(parameter)
        self._fresh[parameter] = gradient

    def mark_ready(self, parameters: Iterable[torch.Tensor]) -> None:
        """These get nothing more in this accumulation step. Sends each bucket that has waited only for them."""
        self._ready.update(parameters)
        while self._unsent and self._ready.issuperset(self._unsent[0].parameters):
            bucket = self._unsent.popleft()
            while len(self._in_flight) >= _BUCKETS_IN_FLIGHT or any(each is bucket for each, _ in self._in_flight):
                self._add_oldest()
            bucket.send([self._fresh.pop(each, None) for each in bucket.parameters])
            self._in_flight.append((bucket, self._is_last))

    def end_step(self) -> None:
        self.mark_ready(self.names)
        self._reached |= self.reached_in_step
        if self._sparse:
            self._add_sparse()

    def finish(self, parameters: list[torch.Tensor]) -> set[int]:
        """Give each parameter its gradient. Returns the indices of the `parameters` that this rank never reached."""
        while self._in_flight:
            self._add_oldest()
        for bucket in self._buckets:
            bucket.hand_out()
        for parameter, total in self._sparse_sums.items():
            parameter.grad = total
        return {at for at, each in enumerate(parameters) if each not in self._reached}

    def _add_oldest(self) -> None:
        bucket, is_complete = self._in_flight.popleft()
        bucket.add_received()
        if is_complete:
            bucket.gather()

    def _add_sparse(self) -> None:
        """Every rank adds all the rows as autograd would. They go by way of the host, since NCCL has no sparse type."""
        own = {at: self._fresh.pop(each).cpu() for at, each in enumerate(self._sparse) if each in self._fresh}
        for of_rank in self._layout.gather("the sparse gradients", own):
            for at, rows in of_rank.items():
                parameter = self._sparse[at]
                total, fresh = self._sparse_sums.get(parameter), rows.to(parameter.device)
                if total is not None:
                    fresh = fresh + total if total.is_sparse and not fresh.is_sparse else total.add_(fresh)
                self._sparse_sums[parameter] = fresh


class _Bucket:
    """Gradients that travel together. They are cut into FSDP's shards, and each shard into a slice per replica."""

    def __init__(self, parameters: list[torch.Tensor], layout: Layout) -> None:
        self.parameters = parameters
        self._dtype, self._device, is_sharded = _kind(parameters[0])
        self._shards = layout.shard_size if is_sharded else 1
        self._replicas = layout.size // self._shards
        self._group = layout.mesh.get_group("replica") if is_sharded else None
        rows = [each.shape or (1,) for each in parameters]
        sizes = [-(-first // self._shards) * math.prod(rest) for first, *rest in rows]
        self._paddings = [-size % (ALIGNMENT // self._dtype.itemsize) for size in sizes]
        self._paddings[-1] += -sum(sizes + self._paddings) % self._replicas
        self._widths = [size + padding for size, padding in zip(sizes, self._paddings, strict=True)]
        self._replica = layout.rank // self._shards
        self._total: torch.Tensor | None = None  # of this rank's shard, with a row for the slice of each replica
        self._works: list[Any] = []

    def send(self, fresh: list[torch.Tensor | None]) -> None:
        pieces = []
        for parameter, gradient, padding in zip(self.parameters, fresh, self._paddings, strict=True):
            if gradient is None:  # -0.0 changes no sum, whereas 0.0 would change a sum of -0.0
                gradient = self._zeros(*parameter.shape).neg_()
            pieces += [torch.atleast_1d(gradient.detach().to_dense()), self._zeros(self._shards, padding)]
        by_shard = torch_compat.chunk_cat([each for each in pieces if each.numel()], 0, self._shards)
        by_rank = by_shard.view(self._shards, self._replicas, -1).transpose(0, 1).flatten(0, 1).contiguous()
        self._received = torch.empty_like(by_rank)
        self._works = [dist.all_to_all_single(as_bytes(self._received), as_bytes(by_rank), async_op=True)]

    def add_received(self) -> None:
        self._wait()
        rows = iter(self._received)
        if self._total is None:
            self._total = torch.empty_like(self._received[: self._replicas])
            self._total[self._replica] = next(rows)
        for fresh in rows:
            self._total[self._replica].add_(fresh)
        del self._received

    def gather(self) -> None:
        if self._total is None or self._replicas == 1:
            return
        slices, group = self._total.view(torch.uint8), self._group
        if self._device.type in GATHERS_BY_BROADCAST:
            self._works = [dist.broadcast(row, None, group, True, group_src=at) for at, row in enumerate(slices)]
        else:
            self._works = [torch_compat.all_gather_single(slices.view(-1), slices[self._replica], group, True)]

    def hand_out(self) -> None:
        self._wait()
        if self._total is not None:  # an empty batch has no accumulation step
            for parameter, flat in zip(self.parameters, self._total.view(-1).split(self._widths), strict=True):
                shape = shards.local(parameter).shape
                parameter.grad = shards.from_local(parameter, flat[: shape.numel()].view(shape))

    def _wait(self) -> None:
        while self._works:
            self._works.pop().wait()

    def _zeros(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=self._dtype, device=self._device)


def in_buckets(parameters: Iterable[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    filling: dict[Any, list[torch.Tensor]] = {}
    sizes: dict[Any, int] = {}
    for parameter in filter(torch.numel, parameters):
        kind = _kind(parameter)
        filling.setdefault(kind, []).append(parameter)
        sizes[kind] = sizes.get(kind, 0) + parameter.numel() * parameter.element_size()
        if sizes[kind] >= BUCKET_BYTES["cpu" if parameter.is_cpu else "gpu"]:
            del sizes[kind]
            yield filling.pop(kind)
    yield from filling.values()


def _kind(parameter: torch.Tensor) -> tuple[torch.dtype, torch.device, bool]:
    return parameter.grad_dtype or parameter.dtype, parameter.device, shards.is_sharded(parameter)
