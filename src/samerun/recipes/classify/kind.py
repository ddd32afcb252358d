"""The interface that each kind of input implements: tables, images and text."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import nn

from samerun import Handler, Parts

from .config import ClassifyConfig
from .rows import Rows


class InputKind(Handler, ABC):
    """`features` is the plain data that `fit` returned. As a handler, it can export files with the weights."""

    def __init__(self, config: ClassifyConfig, features: Any) -> None:
        self.config = config
        self.features = features

    @staticmethod
    def checked(rows: Rows, config: ClassifyConfig, features: Any) -> Rows:
        """The usable rows. `features` is `None` until they are fitted."""
        return rows

    @staticmethod
    @abstractmethod
    def fit(rows: Rows, targets: list[str], config: ClassifyConfig) -> Any: ...

    @staticmethod
    def columns(features: Any) -> list[str]:
        """The columns that a table must have."""
        return list(filter(None, [features["column"]]))

    @abstractmethod
    def model(self, outputs: list[str]) -> nn.Module: ...

    @abstractmethod
    def dataset(self, rows: Rows, y: torch.Tensor, *, is_training: bool) -> Any:
        """Its batches are `(x, y)`."""

    @abstractmethod
    def logits(self, model: Any, x: Any) -> torch.Tensor: ...

    def completed(self, parts: Parts, *, is_training: bool) -> Parts:
        """The recipe's parts, with whatever this kind adds to them."""
        return parts

    def summary(self) -> dict[str, Any]:
        return {name: value for name, value in self.features.items() if value is not None}
