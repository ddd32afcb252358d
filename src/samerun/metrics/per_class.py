"""What metrics of classification share: reading predictions by their shape, and averaging over classes."""

import warnings
from typing import Any, ClassVar, Literal

import torch

from samerun.base.denominators import IGNORED_LABEL
from samerun.base.errors import ConfigError, listing, require_choice
from samerun.metrics.metric import Device, Metric, Transform

Averaging = Literal["auto", "macro", "micro", "weighted"] | bool | None


class UndefinedMetricWarning(UserWarning):
    """A value is NaN, because the samples leave it undefined."""


class Classification(Metric):
    """`y_pred` has a score per class along `class_dim`, or the shape of `y`. Shapes alone decide which it is."""

    higher_is_better: bool | None = True

    def __init__(
        self,
        output_transform: Transform = None,
        *,
        is_multilabel: bool = False,
        ignore_index: int = IGNORED_LABEL,
        class_dim: int = 1,
        device: Device = None,
    ) -> None:
        self._is_multilabel = is_multilabel
        self._ignore_index = ignore_index
        self._class_dim = class_dim
        super().__init__(output_transform, device)

    def _rows(self, output: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """A row per target: `(n, C)` with `(n,)` for classes, `(n,)` with `(n,)`, or `(n, C)` twice for multi-label."""
        y_pred, y = self._pair(output)
        has_axis = y_pred.ndim > 1 and -y_pred.ndim <= self._class_dim < y_pred.ndim
        last = y_pred.movedim(self._class_dim, -1) if has_axis else y_pred
        if self._is_multilabel and has_axis and y_pred.shape == y.shape:
            return last.flatten(0, -2), y.movedim(self._class_dim, -1).flatten(0, -2)
        if not self._is_multilabel and y_pred.shape == y.shape:
            return y_pred.flatten(), y.flatten()
        if not self._is_multilabel and has_axis and last.shape[:-1] == y.shape:
            return last.flatten(0, -2).squeeze(1), y.flatten()
        need = (
            "For multi-label, both must be (N, C, ...)."
            if self._is_multilabel
            else f"It looks for the classes in dimension {self._class_dim}; if they come last, set class_dim=-1."
        )
        raise ConfigError(
            f"{type(self).__name__} cannot compare y_pred of shape {tuple(y_pred.shape)} "
            f"with y of shape {tuple(y.shape)}. {need}"
        )

    def _counted(self, y: torch.Tensor) -> torch.Tensor:
        # Compared as int64, since -100 would wrap to 156 in uint8.
        return (y if y.is_floating_point() else y.long()) != self._ignore_index


class Averaged(Classification):
    """`average="auto"` gives the positive class of a binary task, and `usual_average` otherwise."""

    usual_average: ClassVar[Averaging] = None

    def __init__(self, output_transform: Transform = None, *, average: Averaging = "auto", **options: Any) -> None:
        if not isinstance(average, bool):
            require_choice("average", average, (None, "auto", "macro", "micro", "weighted"))
        self._average = average
        super().__init__(output_transform, **options)

    def _ignored_class(self, classes: int) -> int | None:
        """`ignore_index` may be one of the classes, such as the background. That class then has no value."""
        is_class = classes > 1 and 0 <= self._ignore_index < classes and not self._is_multilabel
        return self._ignore_index if is_class else None

    def _averaging(self, is_binary: bool) -> Averaging | Literal["positive"]:
        if is_binary and self._average in ("auto", False):
            return "positive"
        chosen = self.usual_average if self._average == "auto" else self._average
        return "macro" if chosen is True else chosen or None

    def _combine(self, values: torch.Tensor, support: torch.Tensor, averaging: object, why: str) -> Any:
        """Average per-class values. An undefined class is NaN in a per-class result, and left out of an average."""
        first = 1 if averaging == "positive" else 0
        numbers = values.isnan().nonzero().flatten().tolist()
        undefined = [number for number in numbers if number >= first and number != self._ignored_class(len(values))]
        if undefined:
            where = "" if len(values) == 1 else f" for class {listing(undefined)}"
            effect = "is left out of the average" if averaging in ("macro", "weighted") else "is NaN"
            warnings.warn(
                f"{type(self).__name__} is undefined{where} ({why}), and {effect}.", UndefinedMetricWarning, 3
            )
        if averaging is None:
            return values
        if averaging == "weighted":
            return ((values * support).nansum() / support[~values.isnan()].sum()).item()
        return values[first:].nanmean().item()
