"""A metric that needs all the predictions at once."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch

from samerun.base.errors import ConfigError
from samerun.metrics.merging import Rule
from samerun.metrics.metric import Device, Metric, Transform


class EpochMetricWarning(UserWarning):
    """`compute_fn` failed on the first batch. It may still work on the whole epoch."""


class EpochMetric(Metric):
    """Keeps detached copies of predictions and targets on `device`, and calls `compute_fn` once on all of them."""

    merge: ClassVar[Mapping[str, Rule]] = {"_predictions": "cat", "_targets": "cat"}

    def __init__(
        self,
        compute_fn: Callable[[torch.Tensor, torch.Tensor], Any],
        output_transform: Transform = None,
        check_compute_fn: bool = True,
        device: Device = "cpu",
    ) -> None:
        if not callable(compute_fn):
            raise TypeError(f"compute_fn must be a function of (y_pred, y), not {compute_fn!r}.")
        self.compute_fn = compute_fn
        self._check_compute_fn = check_compute_fn
        super().__init__(output_transform, device)

    def reset(self) -> None:
        self._predictions: list[torch.Tensor] = []
        self._targets: list[torch.Tensor] = []
        self._result: list[Any] = []

    def update(self, output: Any) -> None:
        y_pred, y = self._pair(output)
        y_pred, y = self._kept("y_pred", y_pred, self._predictions), self._kept("y", y, self._targets)
        if len(y_pred) != len(y):
            raise ConfigError(f"y_pred has {len(y_pred)} samples and y has {len(y)}. They must have the same.")
        self._predictions.append(y_pred)
        self._targets.append(y)
        self._result = []
        if self._check_compute_fn and len(self._targets) == 1:
            try:
                self.compute_fn(y_pred.clone(), y.clone())
            except Exception as error:
                message = f"compute_fn failed on the first batch, and may fail on the epoch: {error!r}"
                warnings.warn(message, EpochMetricWarning, stacklevel=2)

    def compute(self) -> Any:
        if not self._targets:
            raise self._not_computable()
        self._result = self._result or [self.compute_fn(torch.cat(self._predictions), torch.cat(self._targets))]
        return self._result[0]

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        super().load_state_dict(saved)
        self._result = []

    def _kept(self, name: str, batch: torch.Tensor, earlier: list[torch.Tensor]) -> torch.Tensor:
        if batch.ndim not in (1, 2):
            raise ConfigError(
                f"{name} has shape {tuple(batch.shape)}, and must be (N,) or (N, K). Reshape it in output_transform."
            )
        batch = batch.squeeze(-1) if batch.ndim == 2 else batch
        if earlier and batch.dtype != earlier[0].dtype:
            raise ConfigError(f"{name} has dtype {batch.dtype}, but had {earlier[0].dtype} in earlier batches.")
        if earlier and batch.shape[1:] != earlier[0].shape[1:]:
            raise ConfigError(
                f"{name} has shape {tuple(batch.shape)}, but had {tuple(earlier[0].shape)} in earlier batches."
            )
        return batch.to(self.device or batch.device, copy=True)
