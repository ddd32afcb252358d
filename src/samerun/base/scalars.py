"""Numbers that may live on a device."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch


def to_floats(scalars: Sequence[torch.Tensor | float]) -> list[float]:
    """Waits for the device once, however many there are."""
    device = next((each.device for each in scalars if isinstance(each, torch.Tensor) and not each.is_cpu), None)
    if device is None:
        return [float(scalar) for scalar in scalars]
    return torch.stack([torch.as_tensor(each, dtype=widest(device), device=device) for each in scalars]).tolist()


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def is_scalar(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.ndim == 0)
