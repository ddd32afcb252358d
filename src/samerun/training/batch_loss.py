"""A loss that mixes samples, such as InfoNCE, over a batch that is split into micro-batches."""

import logging
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from samerun.base import nested
from samerun.base.errors import ConfigError
from samerun.data import rows
from samerun.training.executor import Executor

logger = logging.getLogger(__name__)

_MOST_DIFFERENCE = 0.05  # between the two passes, which may use other kernels in half precision


@dataclass(frozen=True)
class BatchLoss:
    """A `step_fn` whose loss sees the whole batch, in the memory of one micro-batch.

    `forward_fn(model, micro_batch)` returns tensors with a row for each sample. `loss_fn(model, outputs)` gets them for
    the whole batch, and returns what any step does.

    `loss_fn` may read parameters off the model, such as a temperature. Return labels from `forward_fn` if it needs
    them. Rows must have one shape in all micro-batches, and `forward_fn` must give the same outputs twice. In
    evaluation the loss sees `batch_size` samples at a time. A step function that calls a `BatchLoss` is refused.
    """

    forward_fn: Callable[[Any, Any], Any]
    loss_fn: Callable[[Any, Any], Any]

    def __post_init__(self) -> None:
        for name, function in vars(self).items():
            if not callable(function):
                raise ConfigError(f"BatchLoss's {name} must be a function, not a {type(function).__name__}.")

    def __call__(self, model: Any, batch: Any) -> Any:
        """As a plain step, for use outside a trainer."""
        if any(frame.f_code is Executor.run.__code__ for frame, _ in traceback.walk_stack(None)):
            raise ConfigError(
                "A step function calls a BatchLoss, which would then see only one micro-batch. Give the BatchLoss "
                "itself as step_fn or to u.backward, and scale it or add other terms in its loss_fn."
            )
        return self.loss_fn(model, self.forward_fn(model, batch))


def checked(outputs: Any, size: int) -> Any:
    """Whatever the split, so that code which works on one layout works on all."""
    for tensor in _tensors(outputs):
        if tensor.shape[:1] != (size,):
            raise ConfigError(
                f"BatchLoss's forward_fn returned a tensor of shape {tuple(tensor.shape)} for {size} samples. Each "
                "must have a row for each sample. Read parameters, such as a temperature, off the model in loss_fn."
            )
    return outputs


def joined(parts: rows.Parts) -> Any:
    shapes = {tuple(tensor.shape[1:] for tensor in _tensors(outputs)) for _, _, outputs in parts}
    if len(shapes) > 1:
        one, other = ([tuple(shape) for shape in shapes.pop()] for _ in range(2))
        raise ConfigError(
            f"BatchLoss's forward_fn returned rows of the shapes {one} for one micro-batch and {other} for another, "
            "so they cannot be joined. Pool them, or pad them to a fixed length."
        )
    return rows.join(parts)


class GradientCache:
    """The outputs of the first pass for the whole batch, and then the gradient of the loss with respect to them."""

    def __init__(self, parts: rows.Parts) -> None:
        self._outputs = joined(parts)
        self._leaves = [each.requires_grad_(_is_differentiable(each)) for each in _tensors(self._outputs)]
        self._rows, start = {}, 0
        for position, size, _ in sorted(parts, key=lambda part: part[0]):
            self._rows[position], start = slice(start, start + size), start + size
        self.gradients: list[torch.Tensor | None] = []

    def outputs(self) -> Any:
        return nested.copied(self._outputs)  # so that the loss may change them in place

    def take_gradients(self) -> list[torch.Tensor | None]:
        return [leaf.grad for leaf in self._leaves]

    def surrogate_loss(self, position: int, outputs: Any) -> torch.Tensor | None:
        """A number whose gradient with respect to one micro-batch's `outputs` is that of the whole batch's loss."""
        products = [
            (output.conj() * gradient[self._rows[position]].to(output.device)).real.sum()
            for output, gradient in zip(_tensors(outputs), self.gradients, strict=True)
            if gradient is not None and output.requires_grad
        ]
        return sum(products[1:], products[0]) if products else None

    def warn_if_different(self, position: int, outputs: Any) -> None:
        for again, leaf in zip(_tensors(outputs), self._leaves, strict=True):
            if again.is_floating_point():
                first = leaf.detach()[self._rows[position]].to(again.device, torch.float32)
                if (again.detach().float() - first).norm() > _MOST_DIFFERENCE * first.norm():
                    logger.warning(
                        "BatchLoss runs forward_fn twice on each micro-batch, and the outputs differ, so the gradient "
                        "is wrong. It must not count its calls, or draw from a generator of its own."
                    )
                    return


def _tensors(outputs: Any) -> list[torch.Tensor]:
    return [leaf for leaf in nested.leaves(outputs) if isinstance(leaf, torch.Tensor)]


def _is_differentiable(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()
