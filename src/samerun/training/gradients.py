"""Scaling, measuring and clipping gradients. It works on this rank's parts."""

import functools
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from samerun.base import torch_compat
from samerun.parallel import shards
from samerun.parallel.layout import Layout
from samerun.parallel.ordered_sum import ALIGNMENT
from samerun.parallel.whole_tensors import norms_of_wholes

_UPDATES_BEFORE_DOUBLING = 2000
# Gradients that still overflow at this loss scale are not overflowing because of it.
_LOWEST_SCALE = 2.0**-8


@dataclass
class LossScale:
    """Loss scaling for fp16, by the rule of torch's GradScaler, which cannot take a partly tensor-parallel model."""

    is_enabled: bool
    factor: float = 2.0**16
    updates_without_overflow: int = 0

    @property
    def can_fall(self) -> bool:
        return self.is_enabled and self.factor > _LOWEST_SCALE

    def scaled(self, loss: torch.Tensor) -> torch.Tensor:
        return loss * self.factor if self.is_enabled else loss

    def unscale(self, parameters: Sequence[torch.Tensor]) -> None:
        if self.is_enabled:
            _multiply(_parts(parameters), 1 / self.factor)

    def adapt(self, *, overflowed: bool) -> None:
        if not self.is_enabled:
            return
        self.updates_without_overflow += 1
        if overflowed or self.updates_without_overflow == _UPDATES_BEFORE_DOUBLING:
            self.factor *= 0.5 if overflowed else 2.0
            self.updates_without_overflow = 0

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved, is_enabled=self.is_enabled)


def add(earlier: dict[torch.Tensor, torch.Tensor]) -> None:
    """Add to each parameter's gradient one that was set aside."""
    for parameter, gradient in earlier.items():
        if parameter.grad is not None:
            gradient = parameter.grad + gradient if gradient.is_sparse else gradient.add_(parameter.grad)
        parameter.grad = gradient


def keep_apart(parameters: Sequence[torch.Tensor]) -> None:
    """Copy gradients that share memory, as in `a.view(n) + b.view(n)`, or they would be clipped twice."""
    spans = [
        (gradient.data_ptr(), gradient.nbytes, at)
        for at, parameter in enumerate(parameters)
        if type(gradient := parameter.grad) is torch.Tensor and not gradient.is_sparse
    ]
    taken_until = 0
    for start, size, at in sorted(spans):
        if start < taken_until:
            parameters[at].grad = parameters[at].grad.clone()  # type: ignore[union-attr]
        else:
            taken_until = start + size


def own_norm(parameters: Sequence[torch.Tensor], layout: Layout, *, as_torch_rounds: bool) -> torch.Tensor | float:
    """The norm of this rank's shards, with each replica counted on one rank. The ranks' results combine by `hypot`.

    Under `bitwise` it is a collective, and rank 0 has the whole norm.
    """
    rank = layout.peers.rank
    if layout.is_bitwise and layout.splits_weights:
        parts = _parts_of_whole_norm(parameters)
        parts = parts if rank == 0 else []
    else:
        parts = _parts(parameters if rank == 0 else [each for each in parameters if shards.speaks_for(each, rank)])
    if {part.is_cpu for part in parts} != {True}:
        if layout.is_bitwise:  # on one process, a gradient may be a view into another
            parts = [part.clone() if part.data_ptr() % ALIGNMENT else part for part in parts]
        return torch.nn.utils.get_total_norm(parts)
    norms = torch_compat.foreach_norm(parts)  # without torch's sorting by device, which a small model would notice
    return torch.linalg.vector_norm(torch.stack(norms)) if as_torch_rounds else math.hypot(*map(float, norms))


def clip(parameters: Sequence[torch.Tensor], max_norm: float, norm: float) -> None:
    """To the same bits as torch's `clip_grad_norm_`."""
    if norm + 1e-6 > max_norm:
        parts = _parts(parameters)
        dtype = functools.reduce(torch.promote_types, {part.dtype.to_real() for part in parts})
        _multiply(parts, (max_norm / (torch.tensor(norm, dtype=dtype) + 1e-6)).clamp(max=1.0).item())


def _parts(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    parts = []
    for parameter in parameters:
        if (gradient := parameter.grad) is None:
            continue
        if gradient.is_sparse:
            parameter.grad = gradient.coalesce()
            gradient = parameter.grad.values()
        parts.append(gradient if type(gradient) is torch.Tensor else shards.local(gradient))
    return parts


def _parts_of_whole_norm(parameters: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Each sharded gradient is replaced by its norm. The norm of that one number is the number, to the bit."""
    reached = [each for each in parameters if each.grad is not None]
    sharded = [each for each in reached if shards.is_sharded(each)]
    norms = dict(zip(sharded, norms_of_wholes([each.grad for each in sharded]) if sharded else (), strict=True))
    return [norms.get(each, part) for each, part in zip(reached, _parts(reached), strict=True)]


def _multiply(parts: list[torch.Tensor], factor: float) -> None:
    if parts:
        torch_compat.foreach_mul_(parts, factor)
