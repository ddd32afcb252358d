"""Numbers that may live on a device."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch


def to_floats(scalars: Sequence[torch.Tensor | float]) -> list[float]:
    """Waits for the device once, however many there are."""
    for scalar in scalars:
        if isinstance(scalar, torch.Tensor) and not scalar.is_cpu:
            return torch.stack([_beside(scalar, each) for each in scalars]).tolist()
    return list(map(float, scalars))


def _beside(other: torch.Tensor, scalar: torch.Tensor | float) -> torch.Tensor:
    """Filled in rather than copied from the host, which would be a wait of its own."""
    if isinstance(scalar, torch.Tensor) and not scalar.is_cpu:
        return scalar.to(other.device, widest(other.device))
    return other.new_full((), float(scalar), dtype=widest(other.device))


def widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def is_scalar(value: Any) -> bool:
    return isinstance(value, Real) or (isinstance(value, torch.Tensor) and value.ndim == 0)
