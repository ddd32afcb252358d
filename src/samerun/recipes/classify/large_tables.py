"""A large table is encoded once. A resume, and every other process of the run, takes it from the cache."""

import logging
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from samerun import StorageError
from samerun.readers import changes
from samerun.readers.cache import CacheEntry, file_stamp
from samerun.readers.datasets import resolved

from . import data, rows
from .classifier import Classifier
from .config import ClassifyConfig

logger = logging.getLogger(__name__)

SMALLEST_BYTES = 1 << 22

_VERSION = 1  # bump it when the same file and config give other tensors, preprocessing or notes


def is_large_table(config: ClassifyConfig) -> bool:
    keys = config.data
    if keys.train is None or config.is_pretrained or keys.text or keys.image or keys.image_shape:
        return False
    if not (path := resolved(keys.train, "train")).is_file() or path.stat().st_size < SMALLEST_BYTES:
        return False
    with changes.recording():  # they are noted when the whole file is read
        return next(rows.chunks(path, keys, keys.target, keys.target)).image_column() is None


def encoded(config: ClassifyConfig) -> tuple[data.Facts, dict[str, Any]] | None:
    """The facts, and the tensors of "train" and "valid". `None` if the cache cannot be written."""

    def write(folder: Path) -> dict[str, Any]:
        facts, parts = data.prepare(config)
        classifier = Classifier(config, facts["fitted"])
        for split, part in parts.items():
            for name, tensor in zip("xy", classifier.dataset(part) or (), strict=False):
                tensor.numpy().T.tofile(folder / f"{split}.{name}")  # column by column, as the features lie
        return {"facts": facts}

    named = {"train": config.data.train, "validation": config.data.valid}
    files = [file_stamp(resolved(path, split)) for split, path in named.items() if path]
    settings = config.model_dump(mode="json", include={"data": True, "model": {"name", "class_weights"}})
    try:
        entry = CacheEntry.of("tables", [_VERSION, files, settings, config.train.seed], write)
    except StorageError:
        logger.warning(
            "The cache cannot be written, so each start reads the table anew. Set SAMERUN_CACHE to a folder."
        )
        return None
    pa.default_memory_pool().release_unused()  # or Arrow keeps the text's memory for the whole run
    facts: data.Facts = entry.metadata["facts"]

    def tensors(split: str, count: int) -> Any:
        arrays = (
            entry.array(f"{split}.x", np.float32),
            entry.array(f"{split}.y", np.float32 if config.is_regression else np.int64),
        )
        return tuple(torch.from_numpy(each.reshape(-1, count).T.copy()) for each in arrays)

    counts = {split: each["examples"] for split, each in facts["counts"].items()}
    return facts, {split: tensors(split, count) if count else None for split, count in counts.items()}
