"""Choosing this process's device, and copying batches to it."""

import functools
import platform
from typing import Any

import torch
import torch.distributed as dist

from samerun.base import nested
from samerun.base.errors import ConfigError
from samerun.parallel.peers import Peers, on_every_rank
from samerun.parallel.place import Place


def find_device(wanted: str | torch.device, processes: int) -> torch.device:
    has_mps = torch.backends.mps.is_available() and processes == 1  # MPS has no collectives
    present = {"cuda": torch.cuda.device_count(), "mps": int(has_mps), "cpu": 1}
    if wanted == "auto":
        wanted = next(kind for kind, count in present.items() if count)
    try:
        device = torch.device(wanted)
    except RuntimeError:
        device = None
    if device is None or (device.index or 0) >= present.get(device.type, 0):
        choices = ["auto", "cpu", *(f"cuda:{i}" for i in range(present["cuda"])), *["mps"] * present["mps"]]
        shared = f" for one of {processes} processes" if processes > 1 else ""
        raise ConfigError(
            f"This machine has no device {str(wanted)!r}{shared}. Set device to one of: {', '.join(choices)}."
        )
    if device.type != "cuda":
        return device
    if processes == 1:
        return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    index = gpu_for(Place.of_this_process(), present["cuda"]) if device.index is None else device.index
    torch.cuda.set_device(index)  # NCCL and the device mesh take the current one
    return torch.device("cuda", index)


def gpu_for(here: Place, visible: int) -> int:
    if here.local_size is None and visible == 1:  # the scheduler has made only this process's GPU visible
        return 0
    if (local_size := here.local_size or here.local_rank + 1) > visible:
        raise ConfigError(
            f"This host has {local_size} processes and {visible} GPU{'s' * (visible > 1)}, and each process needs "
            'its own. Start fewer, or set device="cpu".'
        )
    return here.local_rank


def require_a_gpu_each(device: torch.device, peers: Peers) -> None:
    """Fail now, where NCCL would fail at the first collective. A script that has chosen gloo may share a GPU."""
    if "nccl" in dist.get_backend_config():
        refuse_shared_gpus(f"{torch.cuda.get_device_properties(device).uuid} of {platform.node()}", str(device), peers)


def refuse_shared_gpus(identity: str, name: str, peers: Peers) -> None:
    identities, names = zip(*peers.gather("the choice of a GPU", (identity, name)), strict=True)
    for rank, own in enumerate(identities):
        if (first := identities.index(own)) < rank:
            error = ConfigError(
                f"Ranks {first} and {rank} were both given the GPU {names[rank]}, and each needs its own. Set "
                'device to "cuda" or "auto", and let CUDA_VISIBLE_DEVICES show as many GPUs as there are processes.'
            )
            raise on_every_rank(error)


def upload(batch: Any, device: torch.device) -> Any:
    """Copy a batch to the device. Pinned tensors use a separate CUDA stream, so the copy overlaps computation."""
    if device.type == "cuda":
        working, copying = torch.cuda.current_stream(device), _copy_stream(device)

        def send(leaf: Any) -> Any:
            if type(leaf) is not torch.Tensor or leaf.layout != torch.strided or not leaf.is_pinned():
                return leaf
            sent = leaf.to(device, non_blocking=True)
            sent.record_stream(working)
            return sent

        with torch.cuda.stream(copying):
            batch = nested.map_leaves(send, batch)
        working.wait_stream(copying)
    return nested.to_device(batch, device)


@functools.cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
