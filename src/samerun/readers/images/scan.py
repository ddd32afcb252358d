"""Decoding every image before training starts, to report broken ones and collect size and colour statistics."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from samerun.base.errors import DataError, listing
from samerun.checkpoint.sealed import sha256
from samerun.readers import changes, progress
from samerun.readers.cache import CacheEntry, file_stamp
from samerun.readers.images.reading import BrokenImage, Size, displayed
from samerun.readers.parallel_map import map_in_order

_VERSION = 2
_STATS = np.dtype([("size", "<i4", 2), ("is_colour", "?"), ("mean", "<f8", 3), ("square", "<f8", 3), ("digest", "S16")])
_MAX_SHOWN = 10


@dataclass(frozen=True)
class ImageScan:
    paths: np.ndarray  # of strings, since forked workers would each copy a list
    stats: np.ndarray

    @classmethod
    def of(cls, paths: Sequence[Path], workers: int) -> Self:
        """The result is cached until a file changes."""

        def write(folder: Path) -> dict[str, int]:
            found = map_in_order(_stats_of, paths, workers, at_once=32)
            (folder / "facts").write_bytes(b"".join(progress.counted(found, "Checking images", "files", len(paths))))
            return {}

        stamps = list(map(file_stamp, progress.counted(paths, "Looking for changed images", "files", len(paths))))
        cached = CacheEntry.of("images", [_VERSION, stamps], write)
        return cls(np.array(list(map(str, paths))), np.array(cached.array("facts", _STATS)))

    def __len__(self) -> int:
        return len(self.paths)

    def take(self, rows: Sequence[int]) -> Self:
        return type(self)(self.paths[list(rows)], self.stats[list(rows)])

    def readable_rows(self, on_error: str) -> list[int]:
        """A broken image is an error, unless `on_error` is "skip"."""
        is_readable = self.stats["size"].all(1)
        if problems := list(map(_problem, (broken := self.paths[~is_readable])[:_MAX_SHOWN])):
            if on_error == "stop" or not is_readable.any():
                named = f"{len(broken)} of the {len(self)} images cannot be read: {listing(problems)}"
                named += " and more" * (len(broken) > _MAX_SHOWN)
                raise DataError(f"{named}. Replace or remove them, or skip them with data.on_error=skip.")
            changes.note("images skipped, since they cannot be read", problems[0], len(broken))
        return list(np.flatnonzero(is_readable).tolist())

    def note(self, what: str, is_affected: np.ndarray) -> None:
        changes.note(what, str(next(iter(self.paths[is_affected]), "")), int(is_affected.sum()))

    @property
    def channels(self) -> int:
        return 3 if self.stats["is_colour"].any() else 1

    @property
    def median_size(self) -> Size:
        height, width = np.median(self.stats["size"], axis=0)
        return int(height), int(width)

    def channel_stats(self) -> dict[str, list[float]]:
        """The mean and standard deviation of each channel."""
        return mean_and_std(*(self.stats[key].mean(0)[: self.channels] for key in ("mean", "square")))

    def fingerprint(self) -> str:
        return hashlib.sha256(self.stats["digest"].tobytes()).hexdigest()[:16]


def mean_and_std(mean: np.ndarray, mean_square: np.ndarray) -> dict[str, list[float]]:
    deviation = np.sqrt(np.maximum(mean_square - mean**2, 0))
    return {"mean": mean.tolist(), "std": np.where(deviation > 1e-7 * abs(mean), deviation, 1).tolist()}


def _stats_of(path: Path) -> bytes:
    with suppress(BrokenImage):
        planes, was_misread = displayed(path)
        pixels, stride = np.dstack(planes), max(1, max(planes[0].size) // 256)
        sampled = pixels[::stride, ::stride] / np.float64(255)
        is_colour = bool((pixels != pixels[..., :1]).any())
        digest = "+" * was_misread + sha256(path)  # so that a run that learned the wrong pixels sees a change
        stats = (pixels.shape[:2], is_colour, sampled.mean((0, 1)), (sampled**2).mean((0, 1)), digest[:16])
        return np.array(stats, _STATS).tobytes()
    return bytes(_STATS.itemsize)


def _problem(path: str) -> str:
    try:
        displayed(Path(path))
    except BrokenImage as error:
        return str(error)
    return path
