"""Decoding every image before training starts, to name the broken ones and to learn what they are like."""

import hashlib
import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from samerun.base.errors import DataError, listing
from samerun.checkpoint.sealed import sha256
from samerun.readers.cache import Cached, stamp_of
from samerun.readers.images.reading import BrokenImage, Size, as_shown, decoded
from samerun.readers.parallel_map import map_in_order

logger = logging.getLogger(__name__)

_VERSION = 1
_FACTS = np.dtype([("size", "<i4", 2), ("is_colour", "?"), ("mean", "<f8", 3), ("square", "<f8", 3), ("digest", "S16")])
_MOST_SHOWN = 10


@dataclass(frozen=True)
class Survey:
    paths: np.ndarray  # of strings: workers would each make a copy of a list
    facts: np.ndarray

    @classmethod
    def of(cls, paths: Sequence[Path], workers: int) -> Self:
        """What it finds is kept for as long as the files stay as they are."""

        def write(folder: Path) -> dict[str, int]:
            logger.info("Checking %d images.", len(paths))
            with (folder / "facts").open("wb") as out:
                out.writelines(map_in_order(_facts_of, paths, workers, at_once=32))
            return {}

        cached = Cached.of("images", [_VERSION, list(map(stamp_of, paths))], write)
        return cls(np.array(list(map(str, paths))), np.array(cached.array("facts", _FACTS)))

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, rows: Sequence[int]) -> Self:
        return type(self)(self.paths[list(rows)], self.facts[list(rows)])

    def whole_ones(self, on_error: str) -> list[int]:
        """A broken one is an error, unless `on_error` is "skip"."""
        is_whole = self.facts["size"].all(1)
        if not is_whole.all():
            broken = self.paths[~is_whole]
            named = f"{len(broken)} of the {len(self)} images cannot be read: "
            named += listing(map(_problem, broken[:_MOST_SHOWN])) + " and more" * (len(broken) > _MOST_SHOWN)
            if on_error == "stop" or not is_whole.any():
                raise DataError(f"{named}. Replace or remove them, or pass over them with data.on_error=skip.")
            logger.warning("%s. They are skipped.", named)
        return list(np.flatnonzero(is_whole).tolist())

    @property
    def channels(self) -> int:
        return 3 if self.facts["is_colour"].any() else 1

    @property
    def usual_size(self) -> Size:
        height, width = np.median(self.facts["size"], axis=0)
        return int(height), int(width)

    def levels(self) -> dict[str, list[float]]:
        """The mean and the deviation of each channel."""
        return levels_of(*(self.facts[key].mean(0)[: self.channels] for key in ("mean", "square")))

    def fingerprint(self) -> str:
        return hashlib.sha256(self.facts["digest"].tobytes()).hexdigest()[:16]


def levels_of(mean: np.ndarray, mean_square: np.ndarray) -> dict[str, list[float]]:
    deviation = np.sqrt(np.maximum(mean_square - mean**2, 0))
    return {"mean": mean.tolist(), "std": np.where(deviation > 1e-7 * abs(mean), deviation, 1).tolist()}


def _facts_of(path: Path) -> bytes:
    facts: Any = np.zeros((), _FACTS)
    with suppress(BrokenImage):
        image = as_shown(decoded(path))
        stride = max(1, max(image.size) // 256)
        pixels = np.atleast_3d(np.asarray(image))
        some = pixels[::stride, ::stride] / np.float64(255)
        is_colour = bool((pixels != pixels[..., :1]).any())
        facts[()] = (image.size[::-1], is_colour, some.mean((0, 1)), (some**2).mean((0, 1)), sha256(path)[:16])
    return bytes(facts.tobytes())


def _problem(path: str) -> str:
    try:
        decoded(Path(path))
    except BrokenImage as error:
        return str(error)
    return path
