"""The interface that both domains of `segment` implement: images on a plane, and signals on a sphere."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np
import torch
from torch import nn

from samerun import ConfigError, DataError, Trainer, listing
from samerun.readers import splits

from .config import SegmentConfig

logger = logging.getLogger(__name__)

IGNORE_INDEX = -100  # the default of cross_entropy and of the metrics


class Preprocessing(TypedDict):
    kind: str
    classes: list[int]  # their values in the masks
    names: list[str]
    background: int  # its index among the classes
    mean: list[float]
    std: list[float]
    form: Any  # what else the domain has fitted: the mask format, or the grid
    training_data: str  # its fingerprint
    valid_fraction: float


class LabelledData(NamedTuple):
    """Labelled data, before anything is fitted."""

    source: Any
    values: dict[int, str]  # in the labels, each with the first file that has it
    samples: int
    skipped: int
    fingerprint: str
    form: Any


class Domain(ABC):
    """A batch is a dict with `inputs` and `labels`, each with a tensor for every sample."""

    def __init__(self, config: SegmentConfig, fitted: Preprocessing) -> None:
        self.config = config
        self.fitted = fitted

    @staticmethod
    @abstractmethod
    def find(config: SegmentConfig, is_valid: bool, form: Any) -> LabelledData:
        """Reads and checks `data.train` or `data.valid`. `form` is `None` until it is fitted."""

    @staticmethod
    @abstractmethod
    def channel_stats(found: LabelledData, rows: list[int]) -> dict[str, list[float]]: ...

    @staticmethod
    def format_value(value: int, form: Any) -> str:
        return str(value)

    @staticmethod
    def value_aliases(form: Any) -> dict[str, int]:
        return {}

    @staticmethod
    def name_of(found: LabelledData, row: int) -> str:
        return f"sample {row} of the data"

    @abstractmethod
    def model(self) -> nn.Module: ...

    @abstractmethod
    def dataset(self, found: LabelledData, rows: list[int], *, is_training: bool) -> Any: ...

    @abstractmethod
    def run(self, model: Any, batch: Any) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
        """The logits and the labels of each sample."""

    def as_image(self, sample: torch.Tensor) -> torch.Tensor:
        """Reshaped to (..., height, width), for display."""
        return sample

    @abstractmethod
    def predict(self, trainer: Trainer, data: Path, out: Path) -> None: ...

    def standardised(self, inputs: torch.Tensor) -> torch.Tensor:
        """Normalises a batch whose second axis is the channels."""
        shape = [-1, *[1] * (inputs.ndim - 2)]
        mean, std = (inputs.new_tensor(each).view(shape) for each in (self.fitted["mean"], self.fitted["std"]))
        return (inputs - mean) / std

    def labels(self, values: np.ndarray) -> torch.Tensor:
        classes = np.array(self.fitted["classes"])
        indices = np.searchsorted(classes, values).clip(max=len(classes) - 1)
        return torch.from_numpy(np.where(classes[indices] == values, indices, IGNORE_INDEX))


def fit(kind: str, domain: type[Domain], found: LabelledData, config: SegmentConfig) -> Preprocessing:
    data, spellings = config.data, {domain.format_value(value, found.form): value for value in sorted(found.values)}

    def value_of(given: object, key: str) -> int:
        if (spelling := str(given).lower()) not in spellings:
            raise ConfigError(f"data.{key} names {given}, and the masks have only {listing(spellings, most=30)}.")
        return spellings[spelling]

    ignored = ignored_value(config, domain, found.form)
    if ignored is not None and ignored not in found.values:  # it may still turn up in data.valid
        logger.warning("data.ignore_value is %s, and the masks have only %s.", data.ignore_value, listing(spellings))
    classes = [value for value in spellings.values() if value != ignored]
    if len(classes) < 2:
        raise DataError(f"The masks have only {listing(spellings)}, which leaves nothing to tell apart. Check them.")
    named = {value_of(value, "class_names"): name for value, name in data.class_names.items()}
    names = [named.get(value) or domain.format_value(value, found.form) for value in classes]
    lowest = next((value for value in classes if value >= 0), classes[0])
    background = lowest if data.background is None else value_of(data.background, "background")
    if len(set(names)) < len(names) or background == ignored:
        raise ConfigError("Each class needs a name of its own, and data.background cannot be data.ignore_value.")
    channel_stats = domain.channel_stats(found, split(found, config)[0])
    return Preprocessing(
        kind=kind,
        classes=classes,
        names=names,
        background=classes.index(background),
        mean=channel_stats["mean"],
        std=channel_stats["std"],
        form=found.form,
        training_data=found.fingerprint,
        valid_fraction=0.0 if data.valid else data.valid_fraction,
    )


def split(found: LabelledData, config: SegmentConfig) -> splits.Split:
    return splits.random_split(found.samples, 0 if config.data.valid else config.data.valid_fraction, config.train.seed)


def ignored_value(config: SegmentConfig, domain: type[Domain], form: Any) -> int | None:
    if config.data.ignore_value is None:
        return None
    value = str(config.data.ignore_value).lower()
    try:
        return domain.value_aliases(form).get(value, int(value[1:], 16) if value.startswith("#") else int(value))
    except ValueError:
        raise ConfigError(f"data.ignore_value is {value}. Give a number, or a colour such as [224,224,192].") from None
