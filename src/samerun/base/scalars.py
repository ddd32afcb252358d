"""Numbers that may live on a device."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch


def to_floats(scalars: Sequence[torch.Tensor | float]) -> list[float]:
    """Convert them all with a single device sync."""
    for scalar in scalars:
        if isinstance(scalar, torch.Tensor) and not scalar.is_cpu:
            return torch.stack([_beside(scalar, each) for each in scalars]).tolist()
    return list(map(float, scalars))


def _beside(other: torch.Tensor, scalar: torch.Tensor | float) -> torch.Tensor:
    """`scalar` on the device of `other`. `new_full` avoids a host-to-device copy, which would sync."""
    if isinstance(scalar, torch.Tensor) and not scalar.is_cpu:
        return scalar.to(other.device, widest(other.device))
    return other.new_full((), float(scalar), dtype=widest(other.device))


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def is_scalar(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.ndim == 0)
