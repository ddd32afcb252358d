"""Helpers that work alike on plain tensors and DTensors."""

import functools
from typing import Any

import torch

from samerun.base import torch_compat

Box = tuple[slice, ...]  # the index of a shard in the unsharded tensor


def is_sharded(value: object) -> bool:
    """Whether it is a DTensor, without importing that, which takes a second."""
    return type(value).__name__ == "DTensor"


def local(tensor: Any) -> torch.Tensor:
    """This rank's shard, which shares memory with the tensor."""
    part: torch.Tensor = tensor
    if is_sharded(tensor):
        with torch.no_grad():
            part = tensor.to_local()
    return part


def whole(value: Any) -> Any:
    """All the shards of a DTensor as one tensor, which is a collective. Any other value is returned as it is."""
    return value.detach().full_tensor() if is_sharded(value) else value


def box(tensor: Any) -> Box:
    """Where this rank's part lies in the whole."""
    if not is_sharded(tensor):
        return tuple(slice(0, size) for size in tensor.shape)
    chunk = torch_compat.local_chunk(tensor)
    return tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))


def speaks_for(tensor: Any, rank: int) -> bool:
    """True on exactly one of the ranks that hold a replica of this shard, so that it is counted or saved once."""
    return _is_first_copy(tensor.device_mesh, tensor.placements) if is_sharded(tensor) else rank == 0


def from_local(like: Any, part: torch.Tensor) -> torch.Tensor:
    """The tensor that is split as `like` is, and of which this rank has `part`."""
    if not is_sharded(like):
        return part
    mesh, placements = like.device_mesh, like.placements
    joined: torch.Tensor = type(like).from_local(
        part.to(mesh.device_type), mesh, placements, shape=like.shape, stride=like.stride()
    )
    return joined


def placed_like(like: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """A copy of `value` with its own type, but with the device, memory format and split of `like`."""
    part = local(value) if is_sharded(value) or not is_sharded(like) else value[box(like)].reshape(local(like).shape)
    return from_local(like, torch.empty_like(local(like), dtype=value.dtype).copy_(part.detach()))


def replicated(like: Any, value: torch.Tensor) -> torch.Tensor:
    """`value` as a replicated DTensor if `like` is a DTensor, so that the two can be combined."""
    copy: torch.Tensor = value.to(like.device)
    return type(like).from_local(copy, like.device_mesh) if is_sharded(like) else copy


def is_partial(tensor: Any) -> bool:
    return is_sharded(tensor) and any(placement.is_partial() for placement in tensor.placements)


def summed(tensor: Any) -> torch.Tensor:
    """Reduce a DTensor's `Partial` placements. This is a collective."""
    result: torch.Tensor = tensor
    if is_partial(tensor):
        from torch.distributed.tensor import Replicate

        result = tensor.redistribute(placements=[Replicate() if p.is_partial() else p for p in tensor.placements])
    return result


@functools.cache
def _is_first_copy(mesh: Any, placements: tuple[Any, ...]) -> bool:
    along_copies = [at for at, each in zip(mesh.get_coordinate(), placements, strict=True) if each.is_replicate()]
    return 0 in mesh.mesh and not any(along_copies)
