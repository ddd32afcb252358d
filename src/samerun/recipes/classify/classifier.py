"""Joins an input kind and the heads into the recipe's step, datasets and predictions."""

import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from samerun import Trainer
from samerun.config.schema import with_workers
from samerun.readers.datasets import resolved

from . import rows
from .config import ClassifyConfig
from .data import Preprocessing, validation_rows
from .heads import Heads
from .inputs import KINDS
from .regression import RegressionHeads
from .rows import Rows

logger = logging.getLogger(__name__)

_COLUMNS_SHOWN = 6


class Classifier:
    def __init__(self, config: ClassifyConfig, fitted: Preprocessing) -> None:
        self.config = config
        self.fitted = fitted
        self.kind = KINDS[fitted["kind"]](config, fitted["features"])
        self.heads = RegressionHeads(fitted["scales"]) if "scales" in fitted else Heads(fitted, config.model)

    def step(self, model: Any, batch: Any) -> dict[str, Any]:
        return self.heads.compute_loss(self.kind.logits(model, batch[0]), batch[1])

    def dataset(self, labelled: Rows, *, is_training: bool = False) -> Any:
        return self.kind.dataset(labelled, self.labels(labelled), is_training=is_training) if len(labelled) else None

    def validation_rows(self) -> Rows:
        return validation_rows(self.config, self.fitted)

    def labels(self, labelled: Rows) -> torch.Tensor:
        return torch.from_numpy(self.heads.encode(labelled.table))

    def chunks(self, path: Path) -> Iterator[Rows]:
        """Chunks of new data, which needs no labels."""
        data, features, path = self.config.data, self.fitted["features"], resolved(path, "test")
        if data.image_root is not None and not path.is_dir():  # the training folder may have the same names
            logger.warning(
                "The images that %s names are read from %s, which is data.image_root.", path, data.image_root
            )
        chunks = rows.chunks(path, data, [*self.heads.classes, *self.kind.columns(features)], list(self.heads.classes))
        return (self.kind.checked(chunk, self.config, features) for chunk in chunks)

    def logits(self, trainer: Trainer, chunk: Rows) -> torch.Tensor:
        data = self.kind.dataset(chunk, torch.zeros(len(chunk), 0), is_training=False)
        found = trainer.predict(with_workers(data, self.config), lambda model, batch: self.kind.logits(model, batch[0]))
        return torch.as_tensor(found).double()

    def render(self, model: Any, batch: Any) -> list[str]:
        by_target = self.heads.described(self.kind.logits(model, batch[0]), batch[1])
        return ["; ".join(row) for row in zip(*by_target, strict=True)]

    def describe(self, part: Rows, row: int) -> str:
        table = part.table
        location = Path(table.columns[rows.FILE][row]) if table.lists_files else table.place(row)
        shown = dict.fromkeys([*self.heads.classes, *self.kind.columns(self.fitted["features"])[:_COLUMNS_SHOWN]])
        return f"{location}: " + ", ".join(f"{name}={table.cell(name, row)}" for name in shown if name != rows.FILE)

    def summary(self) -> dict[str, Any]:
        return self.heads.summary() | self.kind.summary()
