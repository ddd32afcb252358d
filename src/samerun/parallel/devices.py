"""Choosing this process's device."""

import torch

from samerun.base.errors import ConfigError
from samerun.parallel.place import Place


def find_device(wanted: str | torch.device, processes: int) -> torch.device:
    has_mps = torch.backends.mps.is_available() and processes == 1  # no collective runs on it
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
    if here.local_size is None and visible == 1:  # a scheduler has shown each process only its own
        return 0
    if (local_size := here.local_size or here.local_rank + 1) > visible:
        raise ConfigError(
            f"This host has {local_size} processes and {visible} GPU{'s' * (visible > 1)}, and each process needs "
            'its own. Start fewer, or set device="cpu".'
        )
    return here.local_rank
