"""The base of all metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from numbers import Number
from typing import Any, ClassVar

import numpy as np
import torch

from samerun.base import nested
from samerun.base.errors import ConfigError, NotComputableError
from samerun.engine.engine import Engine


class Metric(ABC):
    """Write `reset`, `update` and `compute`. Attributes that hold plain data are saved in checkpoints."""

    higher_is_better: ClassVar[bool | None] = None

    def __init__(self, output_transform: Callable[[Any], Any] | None = None) -> None:
        self.output_transform = output_transform
        self.reset()

    @abstractmethod
    def reset(self) -> None:
        """Forget every sample."""

    @abstractmethod
    def update(self, output: Any) -> None:
        """Take in a batch, usually as `(y_pred, y)`."""

    @abstractmethod
    def compute(self) -> Any:
        """The value over all samples since `reset`."""

    def attach(self, engine: Engine, name: str) -> None:
        """Measure each epoch of `engine`, and put the value in `engine.state.metrics` before it ends."""
        if any(metric is self for metric in engine.attached_metrics.values()):
            raise ConfigError(f"This {type(self).__name__} is attached already. Make another for {name!r}.")
        engine.attached_metrics[name] = self

    def detach(self, engine: Engine) -> None:
        engine.attached_metrics = {name: m for name, m in engine.attached_metrics.items() if m is not self}

    def observe(self, output: Any) -> None:
        """`update` with the part of a step's output that this metric reads."""
        with torch.no_grad():
            chosen = output if self.output_transform is None else self.output_transform(output)
            self.update(nested.detach(_pair_if_any(chosen)))

    def report(self, name: str) -> dict[str, Any]:
        """The value under `name`, or each of its entries under `name/entry`."""
        return _entries(name, self.compute())

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if _is_plain(value)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        vars(self).update(saved)

    def _pair(self, output: Any) -> tuple[torch.Tensor, torch.Tensor]:
        pair = _pair_if_any(output)
        if isinstance(pair, tuple | list) and len(pair) == 2:
            return torch.as_tensor(pair[0]), torch.as_tensor(pair[1])
        given = f"a dict with {list(output)}" if isinstance(output, Mapping) else f"a {type(output).__name__}"
        raise ConfigError(
            f'{type(self).__name__} needs predictions and targets, and got {given}. Return "y_pred" and "y" '
            "from the step, or pick them out with output_transform."
        )

    def _not_computable(self) -> NotComputableError:
        return NotComputableError(f"{type(self).__name__} has not seen a sample with a target yet.")


def _pair_if_any(output: Any) -> Any:
    if isinstance(output, Mapping) and "y_pred" in output and "y" in output:
        return output["y_pred"], output["y"]
    if isinstance(output, tuple | list) and len(output) == 3 and getattr(output[0], "ndim", None) == 0:
        return output[1], output[2]  # after the loss
    return output


def _entries(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.tolist()
    parts = nested.children(value)
    if parts is None:
        return {name: value}
    return {key: number for part, item in parts.items() for key, number in _entries(f"{name}/{part}", item).items()}


def _is_plain(value: Any) -> bool:
    plain = (Number, str, torch.Tensor, np.ndarray, np.generic)
    return value is not None and all(isinstance(leaf, plain) for leaf in nested.leaves(value))
