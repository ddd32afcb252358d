"""What metrics of classification share: reading predictions by their shape, and averaging over classes."""

import math
import warnings
from typing import Any, ClassVar, Literal

import torch

from samerun.base.denominators import IGNORED_LABEL
from samerun.base.errors import ConfigError, listing, require_choice
from samerun.metrics.metric import Device, Metric, Transform

Averaging = Literal["auto", "macro", "micro", "weighted", "samples"] | bool | None


class UndefinedMetricWarning(UserWarning):
    """The samples leave a value undefined, so it is NaN or `zero_division`."""


class Classification(Metric):
    """`y_pred` has a score per class along `class_dim`, or the shape of `y`. Shapes alone decide which it is."""

    higher_is_better: bool | None = True

    def __init__(
        self,
        output_transform: Transform = None,
        is_multilabel: bool = False,
        device: Device = None,
        *,
        ignore_index: int = IGNORED_LABEL,
        class_dim: int = 1,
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
    """`average="auto"` gives the positive class of a binary task, and `usual_average` otherwise.

    `zero_division` is the value of a class for which the metric is undefined. NaN leaves it out of averages.
    """

    usual_average: ClassVar[Averaging] = None
    averages: ClassVar[tuple[str | None, ...]] = (None, "auto", "macro", "micro", "weighted")

    def __init__(
        self,
        output_transform: Transform = None,
        average: Averaging = "auto",
        is_multilabel: bool = False,
        device: Device = None,
        *,
        zero_division: float = 0,
        **options: Any,
    ) -> None:
        if not isinstance(average, bool):
            require_choice("average", average, self.averages)
        if average == "samples" and not is_multilabel:
            raise ConfigError('average="samples" is a mean over the labels of each sample. Set is_multilabel=True.')
        if not (zero_division in (0, 1) or (isinstance(zero_division, float) and math.isnan(zero_division))):
            raise ConfigError(f"zero_division must be 0, 1 or math.nan, not {zero_division!r}.")
        self._average = average
        self._zero_division = float(zero_division)
        super().__init__(output_transform, is_multilabel=is_multilabel, device=device, **options)

    @property
    def fills_undefined(self) -> bool:
        return not math.isnan(self._zero_division)

    def _ignored_class(self, classes: int) -> int | None:
        """`ignore_index` may be one of the classes, such as the background. That class then has no value."""
        is_class = classes > 1 and 0 <= self._ignore_index < classes and not self._is_multilabel
        return self._ignore_index if is_class else None

    def _averaging(self, is_binary: bool) -> Averaging | Literal["positive"]:
        if is_binary and self._average in ("auto", False):
            return "positive"
        chosen = self.usual_average if self._average == "auto" else self._average
        return "macro" if chosen is True else chosen or None

    def _combine(
        self,
        values: torch.Tensor,
        support: torch.Tensor,
        occurs: torch.Tensor,
        averaging: object,
        why: str,
        fill: float,
    ) -> Any:
        """Average per-class values, with `fill` in place of NaN.

        A class that never `occurs` is left out of a multi-class average, as in scikit-learn and torchmetrics.
        """
        is_wanted = torch.arange(len(values)) >= (averaging == "positive")
        if (ignored := self._ignored_class(len(values))) is not None:
            is_wanted[ignored] = False
        is_undefined = values.isnan() & is_wanted
        is_filled = is_undefined & (not math.isnan(fill))
        if averaging in ("macro", "weighted") and not self._is_multilabel:
            is_filled &= occurs
        if is_undefined.any():
            where = "" if len(values) == 1 else f" for class {_classes(is_undefined)}"
            self._warn(f"{where} ({why})", averaging, is_filled, is_undefined & ~is_filled)
        values = values.masked_fill(is_filled, fill)
        if averaging is None:
            return values
        if averaging == "weighted" and support.any():
            return ((values * support).nansum() / support[~values.isnan()].sum()).item()
        if averaging == "weighted":
            return fill
        return values[int(averaging == "positive") :].nanmean().item()

    def _warn(self, where: str, averaging: object, is_filled: torch.Tensor, is_left_out: torch.Tensor) -> None:
        if is_filled.any():
            effect = f"counts as {self._zero_division:g}. To leave it undefined, set zero_division=math.nan"
            if is_left_out.any():
                effect += f". Class {_classes(is_left_out)} never occurs, and is left out of the average"
        else:
            effect = "is left out of the average" if averaging in ("macro", "weighted", "samples") else "is NaN"
        warnings.warn(f"{type(self).__name__} is undefined{where}, and {effect}.", UndefinedMetricWarning, 4)


def _classes(is_chosen: torch.Tensor) -> str:
    return listing(is_chosen.nonzero().flatten().tolist())
