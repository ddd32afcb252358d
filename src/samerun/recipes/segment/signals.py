"""Signals on the globe, from an .npz file onto the icosahedral grid."""

import functools
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samerun import DataError, listing
from samerun.readers import changes
from samerun.readers.paths import files_in, missing

from . import icosahedron
from .icosahedron import Array

_INPUTS, _LABELS = ("data", "x", "inputs", "features", "signal"), ("labels", "y", "label", "mask", "masks")
_LATITUDES, _LONGITUDES = ("lat", "latitude"), ("lon", "longitude")
_MAX_LEVEL = 7  # the finest level that is chosen automatically


@dataclass(frozen=True)
class Signals:
    inputs: Array  # (samples, vertices, channels)
    labels: Array | None  # (samples, vertices)
    level: int
    is_single: bool  # the file has no axis for the samples
    points: Array | None  # the coordinates of the file's values, unless they are in the grid's order

    def as_in_the_file(self, labels: Array) -> Array:
        if self.points is not None:
            labels = labels[:, icosahedron.nearest(icosahedron.grid(self.level).vertices, self.points)]
        return labels[0] if self.is_single else labels


def files_of(path: Path) -> list[Path]:
    if not path.exists():
        raise missing(path)
    return [file for file in (files_in(path) if path.is_dir() else [path]) if file.suffix.lower() == ".npz"]


def read(path: Path, level: int | None, *, needs_labels: bool) -> Signals:
    arrays = _arrays(path)
    inputs, labels = _pick(arrays, _INPUTS), _pick(arrays, _LABELS) if needs_labels else None
    if inputs is None or (needs_labels and labels is None):
        raise DataError(
            f"{path} has the arrays {listing(arrays)}. It needs a signal called data, and its classes labels."
        )
    lat, lon = (_pick(arrays, names) for names in (_LATITUDES, _LONGITUDES))
    read_ones = (inputs, _pick(arrays, _LABELS), lat, lon, arrays.get("vertices"))
    for name in (name for name, array in arrays.items() if not any(array is each for each in read_ones)):
        changes.note(f"files whose array {name!r} is not read", str(path))
    changes.note("NaN or infinite values read as their channel's mean", str(path), int((~np.isfinite(inputs)).sum()))
    is_by_vertex = lat is not None and lon is not None and lat.shape == lon.shape and icosahedron.level_of(lat.size)
    if lat is not None and lon is not None and (np.ptp(lat) < 120 or np.ptp(lon) < 240):
        raise DataError(f"The lat and lon of {path} do not cover the globe. They must, and be in degrees.")
    sides = [side for side in inputs.shape[-2:] if side > 12 or inputs.ndim == 2]  # 12 is likelier to be channels
    if inputs.ndim in (2, 3) and any(map(_is_a_grid, sides)) and (lat is None or is_by_vertex):
        points = arrays.get("vertices", None if lat is None or lon is None else icosahedron.points_at(lat, lon))
        return _from_vertices(path, inputs, labels, points, level)
    if inputs.ndim not in (3, 4):
        raise DataError(
            f"{path} has data of shape {inputs.shape}. It must be (vertices, channels), with 12, 42, 162, 642, 2562, "
            "10242, ... vertices, or (latitudes, longitudes, channels). Either may have the samples before it."
        )
    return _from_map(path, inputs, labels, lat, lon, level)


def _from_vertices(
    path: Path, inputs: Array, labels: Array | None, points: Array | None, wanted: int | None
) -> Signals:
    is_single = inputs.ndim == 2
    if is_single:
        inputs, labels = inputs[None], None if labels is None else labels[None]
    if not _is_a_grid(inputs.shape[1]) or (_is_a_grid(inputs.shape[2]) and inputs.shape[2] > inputs.shape[1]):
        inputs = inputs.swapaxes(1, 2)
    count = inputs.shape[1]
    if labels is not None and labels.ndim == 3 and labels.shape[1] != count:
        labels = labels.swapaxes(1, 2)
    own = icosahedron.level_of(count) or 0
    if wanted not in (None, own):
        raise DataError(f"{path} is on the grid of level {own}, and level {wanted} is in use. Give all data one grid.")
    order: Any = slice(None)
    if points is not None:
        if points.shape != (count, 3):
            raise DataError(f"{path} has {count} vertices, so their coordinates must have the shape ({count}, 3).")
        points = points / np.linalg.norm(points, axis=1, keepdims=True)
        order = icosahedron.nearest(points, icosahedron.grid(own).vertices)
    labels = None if labels is None else _indices(path, labels, inputs.shape[:2])[:, order]
    return Signals(inputs[:, order].astype(np.float32), labels, own, is_single, points)


def _from_map(
    path: Path, inputs: Array, labels: Array | None, lat: Array | None, lon: Array | None, level: int | None
) -> Signals:
    """Signals are interpolated, and a label is that of the nearest cell."""
    is_single = inputs.ndim == 3
    if is_single:
        inputs, labels = inputs[None], None if labels is None else labels[None]
    height, width = inputs.shape[1:3]
    lat = 90 - (np.arange(height) + 0.5) * 180 / height if lat is None else lat
    lon = np.arange(width) * 360 / width if lon is None else lon
    if (lat.shape, lon.shape) != ((height,), (width,)) or inputs.shape[3] > max(height, width):
        raise DataError(
            f"{path} has data of shape {inputs.shape[is_single:]}, which is read as {height} latitudes and {width} "
            "longitudes. Put the channels last, and give lat and lon one value for each row and column."
        )
    if level is None:
        level = min(
            range(_MAX_LEVEL + 1), key=lambda each: abs(np.log(icosahedron.vertex_count(each) / height / width))
        )
    changes.note(
        f"maps resampled to the {icosahedron.vertex_count(level):,} vertices of level {level}", str(path), len(inputs)
    )
    latitudes, longitudes = _coordinates(level)
    (rows, down), (columns, across) = _between(lat, latitudes, None), _between(lon, longitudes, 360)
    corners = ((down[a] * across[b])[:, None] * inputs[:, rows[a], columns[b]] for a in (0, 1) for b in (0, 1))
    resampled = np.asarray(sum(corners), np.float32)
    if labels is not None:
        row, column = (np.where(weights[0] >= 0.5, *indices) for indices, weights in ((rows, down), (columns, across)))
        labels = _indices(path, labels, inputs.shape[:3])[:, row, column]
    return Signals(resampled, labels, level, is_single, icosahedron.points_at(lat[:, None], lon))


_coordinates = functools.cache(icosahedron.coordinates)


def _between(known: Array, wanted: Array, period: int | None) -> tuple[Array, Array]:
    """For each wanted value, the indices of the two known values around it, and their interpolation weights."""
    values, order = np.unique(known % period if period else known, return_index=True)
    if period:
        values, order = np.r_[values[-1] - period, values, values[0] + period], np.r_[order[-1], order, order[0]]
    position = np.interp(wanted, values, np.arange(len(values)))
    below = position.astype(int)
    return order[[below, np.minimum(below + 1, len(values) - 1)]], np.stack([1 - (position - below), position - below])


def _indices(path: Path, labels: Array, shape: tuple[int, ...]) -> Array:
    """Class indices, from indices or one-hot labels. An all-zero one-hot vector becomes -1."""
    if labels.shape[:-1] == shape:
        if labels.shape[-1] > 1 and not (np.isin(labels, (0, 1)).all() and labels.sum(-1).max(initial=0) <= 1):
            raise DataError(
                f"The labels of {path} have one axis more than indices would, and are not one-hot. If the data has "
                "a single channel, give it an axis for that: data[..., None]."
            )
        labels = labels[..., 0] if labels.shape[-1] == 1 else np.where(labels.any(-1), labels.argmax(-1), -1)
    if labels.shape != shape:
        raise DataError(
            f"The labels of {path} do not fit its data: they have the shape {labels.shape}, and need {shape}, "
            "or one-hot classes after that."
        )
    if not (np.isfinite(labels).all() and (labels % 1 == 0).all()):
        raise DataError(
            f"The labels of {path} are not all whole numbers. Give unknown ones a value for data.ignore_value."
        )
    return labels.astype(np.int32)


def _is_a_grid(count: int) -> bool:
    return icosahedron.level_of(count) is not None


def _arrays(path: Path) -> dict[str, Array]:
    try:
        with np.load(path, allow_pickle=False) as file:
            known = (*_INPUTS, *_LABELS, *_LATITUDES, *_LONGITUDES, "vertices")
            arrays = {name.lower(): file[name] if name.lower() in known else np.empty(0) for name in file}
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(
            f"{path} is not a whole .npz file of plain arrays ({error}). Write it with numpy.savez."
        ) from None
    if not_numeric := [name for name, array in arrays.items() if array.dtype.kind not in "biuf"]:
        raise DataError(f"{path} has no numbers in {listing(not_numeric)}. Save them as numbers.")
    return arrays


def _pick(arrays: dict[str, Array], names: tuple[str, ...]) -> Array | None:
    return next((arrays[name] for name in names if name in arrays and arrays[name].size), None)
