"""Signals on the globe, with a label for each vertex."""

import functools
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from samerun import ConfigError, DataError, Trainer, rank
from samerun.readers import changes, progress
from samerun.readers.cache import CacheEntry, file_stamp
from samerun.readers.images.reading import name_within
from samerun.readers.images.scan import mean_and_std
from samerun.readers.paths import files_in, new_folder

from . import icosahedron, signals, storms
from .config import SegmentConfig
from .domain import Domain, LabelledData
from .signals import Signals
from .unet import SphereUNet

logger = logging.getLogger(__name__)

_VERSION = 2
_MAX_CLASSES = 1000
_MAP_HEIGHT = 180


class Sphere(Domain):
    @staticmethod
    def find(config: SegmentConfig, is_valid: bool, form: Any) -> LabelledData:
        """The samples are resampled to the grid once, and then read from the cache."""
        path, level = config.data.valid if is_valid else config.data.train, form["level"] if form else config.data.level
        if config.data.masks is not None:
            raise ConfigError("An .npz file holds its own labels, so leave out data.masks.")
        if path is None:
            logger.info("No data is given, so these are generated storms, and not real weather.")
            cached = CacheEntry.of("signals", [_VERSION], functools.partial(_write, [("the storms", storms.generated)]))
        else:
            files = _files(path)
            readers = [(str(f), functools.partial(signals.read, f, level, needs_labels=True)) for f in files]
            key = [_VERSION, level, list(map(file_stamp, files))]
            cached = CacheEntry.of("signals", key, functools.partial(_write, readers))
        metadata: Any = cached.metadata
        found = {"level": metadata["level"], "channels": metadata["channels"]}
        if form is not None and found != form:
            raise DataError(f"{path} has {metadata['channels']} channels, and the model takes {form['channels']}.")
        values = {int(value): file for value, file in metadata["values"].items()}
        return LabelledData(cached, values, metadata["samples"], 0, cached.fingerprint, found)

    @staticmethod
    def channel_stats(found: LabelledData, rows: list[int]) -> dict[str, list[float]]:
        totals = np.zeros((3, found.form["channels"]))
        for row in progress.counted(rows, "Measuring the channels", "samples", len(rows)):
            sample = _sample(found.source, row)[0].astype(np.float64)
            is_known = np.isfinite(sample)
            totals += [np.where(is_known, sample**power, 0).sum(0) for power in range(3)]
        return mean_and_std(*totals[1:] / totals[0].clip(1))

    def model(self) -> nn.Module:
        options, level = self.config.model, self.fitted["form"]["level"]
        if options.depth > level + 1:
            raise ConfigError(
                f"A grid of level {level} can be pooled {level} times. Set model.depth={level + 1} or less."
            )
        return SphereUNet(len(self.fitted["mean"]), len(self.fitted["classes"]), options, level)

    def dataset(self, found: LabelledData, rows: list[int], *, is_training: bool) -> Any:
        return _Samples(self, found.source, np.array(rows))

    def run(self, model: Any, batch: Any) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
        return self._logits(model, batch["inputs"]), batch["labels"]

    def as_image(self, sample: torch.Tensor) -> torch.Tensor:
        return sample[..., _map_of(self.fitted["form"]["level"]).to(sample.device)]

    def predict(self, trainer: Trainer, data: Path, out: Path) -> None:
        form, classes = self.fitted["form"], np.array(self.fitted["classes"])
        with new_folder(out) as staging:
            for file in _files(data):
                found = signals.read(file, form["level"], needs_labels=False)
                if found.inputs.shape[2] != form["channels"]:
                    raise DataError(
                        f"{file} has {found.inputs.shape[2]} channels, and the model takes {form['channels']}."
                    )
                predicted = trainer.predict(found.inputs.swapaxes(1, 2), lambda m, x: self._logits(m, x).argmax(1))
                if rank() == 0:
                    (path := staging / name_within(data, file)).parent.mkdir(parents=True, exist_ok=True)
                    with path.open("wb") as written:
                        np.savez_compressed(written, labels=found.as_in_the_file(classes[predicted.numpy()]))

    def _logits(self, model: Any, inputs: torch.Tensor) -> Any:
        """A value that is missing, as over land in a map of the sea, counts as the mean."""
        return model(self.standardised(inputs).nan_to_num(0, 0, 0))


@dataclass(frozen=True)
class _Samples:
    sphere: Sphere
    cached: CacheEntry
    rows: np.ndarray

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        inputs, labels = _sample(self.cached, self.rows[index])
        return {"inputs": torch.tensor(inputs).T, "labels": self.sphere.labels(labels)}


def _files(path: Path) -> list[Path]:
    if not (files := signals.files_of(path)):
        raise DataError(f"There is no .npz file in {path}, and the spherical model reads no other kind.")
    if others := sorted(set(files_in(path) if path.is_dir() else ()) - set(files)):
        changes.note("files left out, since they are not .npz", str(others[0]), len(others))
    return files


def _write(readers: Sequence[tuple[str, Any]], folder: Path) -> dict[str, Any]:
    metadata: dict[str, Any] = {"samples": 0, "values": {}}
    with (folder / "inputs").open("wb") as inputs, (folder / "labels").open("wb") as labels:
        for name, read in progress.counted(readers, "Reading signals", "files", len(readers)):
            found: Signals = read()
            assert found.labels is not None
            shape = {"level": found.level, "channels": found.inputs.shape[2]}
            if not metadata["samples"]:
                _warn_if_shuffled(name, found)
            if any(metadata.setdefault(key, value) != value for key, value in shape.items()):
                raise DataError(
                    f"{name} has {shape['channels']} channels on a grid of level {found.level}, and earlier files "
                    f"have {metadata['channels']} on level {metadata['level']}. Make them alike, or set data.level."
                )
            metadata["values"] = dict.fromkeys(map(str, np.unique(found.labels).tolist()), name) | metadata["values"]
            if len(metadata["values"]) > _MAX_CLASSES:
                raise DataError(f"The labels of {name} have over {_MAX_CLASSES} values. Are they classes?")
            metadata["samples"] += len(found.inputs)
            inputs.write(found.inputs.astype("<f4").tobytes())
            labels.write(found.labels.astype("<i4").tobytes())
    return metadata


def _sample(cached: CacheEntry, row: int) -> tuple[np.ndarray, np.ndarray]:
    """The inputs, by vertex and channel, and the labels."""
    vertices, channels = icosahedron.vertex_count(cached.metadata["level"]), cached.metadata["channels"]
    start, stop = row * vertices, (row + 1) * vertices
    inputs = cached.read("inputs", "<f4", start * channels, stop * channels)
    return inputs.reshape(vertices, channels), cached.read("labels", "<i4", start, stop)


def _warn_if_shuffled(name: str, found: Signals) -> None:
    """Other programs order the vertices differently, which would otherwise go unnoticed."""
    if found.points is None and found.level > 2:
        signal = np.nan_to_num(found.inputs[:8].astype(np.float64), posinf=0, neginf=0)
        one, other = (signal[:, ends] for ends in icosahedron.grid(found.level).edges.T)
        if (((one - other) ** 2).mean((0, 1)) > 1.6 * signal.var(1).mean(0)).all():
            logger.warning(
                "Neighbouring vertices in %s are no more alike than any others. If the file numbers them in another "
                "order than samerun, give their coordinates too, as the arrays lat and lon.",
                name,
            )


@functools.cache
def _map_of(level: int) -> torch.Tensor:
    """The vertex at each pixel of a map of the world."""
    lat, lon = np.linspace(90, -90, _MAP_HEIGHT), np.linspace(0, 360, 2 * _MAP_HEIGHT, endpoint=False)
    return torch.tensor(icosahedron.nearest(icosahedron.grid(level).vertices, icosahedron.points_at(lat[:, None], lon)))
