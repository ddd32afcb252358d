"""Mask files as numbers. A value is a grey level, a palette index, or a colour as 0xRRGGBB."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypedDict

import numpy as np
from PIL import Image

from samerun.base.errors import DataError
from samerun.checkpoint.sealed import sha256
from samerun.readers import changes, progress
from samerun.readers.cache import CacheEntry, file_stamp
from samerun.readers.images.reading import BrokenImage, decoded, deep_channels, is_deep
from samerun.readers.parallel_map import map_in_order

_VERSION = 2
_MAX_VALUES = 150  # in one mask; a blurred edge has nearly every grey level
_GREY = 0x010101


class MaskFormat(TypedDict):
    kind: Literal["grey", "palette", "colour"]
    palette: dict[str, int]  # index to colour
    threshold: int | None


class MaskInfo(TypedDict):
    size: list[int]
    colours: list[int]  # grey levels if it has more than 8 bits
    is_deep: bool
    palette: dict[str, int]  # of the indices that it uses
    digest: str


def survey(paths: Sequence[Path], threshold: int | None, workers: int) -> list[MaskInfo]:
    def write(folder: Path) -> dict[str, list[MaskInfo]]:
        found = map_in_order(_info_of, ((path, threshold) for path in paths), workers, at_once=32)
        return {"masks": list(progress.counted(found, "Checking masks", "files", len(paths)))}

    return list(CacheEntry.of("masks", [_VERSION, threshold, list(map(file_stamp, paths))], write).metadata["masks"])


def format_of(surveyed: Sequence[MaskInfo], threshold: int | None) -> MaskFormat:
    """Classes are palette indices if all masks agree on the palette, and otherwise the visible colours."""
    palette: dict[str, int] = {}
    pairs = (pair for info in surveyed for pair in info["palette"].items())
    if all(info["palette"] for info in surveyed) and all(palette.setdefault(at, c) == c for at, c in pairs):
        return MaskFormat(kind="palette", palette=palette, threshold=None)
    is_grey = all(info["is_deep"] or all(c == c % 256 * _GREY for c in info["colours"]) for info in surveyed)
    return MaskFormat(kind="grey" if is_grey else "colour", palette={}, threshold=threshold)


def values_in(info: MaskInfo, form: MaskFormat) -> list[int]:
    """The values that `read` would return, without reading the file."""
    if _uses_indices(info["palette"], form):
        return list(map(int, info["palette"]))
    return list(_from_colours(np.array(info["colours"]), info["is_deep"], form).tolist())


def read(path: Path, form: MaskFormat) -> np.ndarray:
    with changes.recording():  # the survey has noted them
        image = decoded(path)
    if form["kind"] == "palette" and _uses_indices(_palette_of(image), form):
        return np.asarray(image, np.int64)
    return _from_colours(_colours(image, form["threshold"]), is_deep(image), form)


def _uses_indices(palette: dict[str, int], form: MaskFormat) -> bool:
    agrees = all(form["palette"].get(at, colour) == colour for at, colour in palette.items())
    return form["kind"] == "palette" and bool(palette) and agrees


def _palette_of(image: Image.Image) -> dict[str, int]:
    """Of the indices that it uses."""
    table = bytes(image.getpalette() or ()).ljust(768, b"\0")
    used = np.flatnonzero(image.histogram()) if image.mode == "P" else ()
    return {str(at): int.from_bytes(table[3 * at : 3 * at + 3]) for at in used}


def _from_colours(colours: np.ndarray, has_levels: bool, form: MaskFormat) -> np.ndarray:
    if has_levels or form["kind"] == "colour":
        return colours
    distinct, inverse = np.unique(colours, return_inverse=True)
    indices = {colour: int(at) for at, colour in form["palette"].items()}
    values = [indices.get(each, each % 256 if each == each % 256 * _GREY else each) for each in distinct.tolist()]
    return np.asarray(np.array(values)[inverse].reshape(colours.shape))


def _colours(image: Image.Image, threshold: int | None) -> np.ndarray:
    """Fully transparent pixels are black, whatever colour an editor has left under them."""
    if is_deep(image):
        values = np.rint(np.asarray(image)).astype(np.int64)
        return np.asarray(values if threshold is None else 255 * (values >= threshold))
    red, green, blue, alpha = np.moveaxis(np.asarray(image.convert("RGBA"), np.int64), 2, 0)
    is_opaque = (alpha > 0) | (image.mode not in ("RGBA", "LA"))
    if threshold is not None:
        return np.asarray(0xFFFFFF * is_opaque * (np.maximum.reduce([red, green, blue]) >= threshold))
    return np.asarray((red << 16 | green << 8 | blue) * is_opaque)


def _info_of(request: tuple[Path, int | None]) -> MaskInfo:
    path, threshold = request
    try:
        image = decoded(path)
        deep = None if is_deep(image) or threshold else deep_channels(path)
    except BrokenImage as error:
        raise DataError(f"A mask cannot be read: {error}. Replace it, or remove it with its image.") from None
    distinct = np.unique(colours := _colours(image, threshold)).tolist()
    if len(distinct) > (2 if path.suffix.lower() in (".jpg", ".jpeg") else _MAX_VALUES):
        raise DataError(
            f"{path} has {len(distinct)} different values, and each would be a class. Was it blurred by resizing or by "
            "JPEG? Save masks as PNG, resized by the nearest pixel or, for two classes, set data.threshold=128."
        )
    if deep and len(np.unique(deep[0][deep[1][..., 0] == 1], axis=0)) > len(distinct):
        raise DataError(f"{path} has classes that differ only in the low 8 bits of a colour. Save it as 16-bit grey.")
    changes.note("masks whose 16-bit colours are read with 8 bits", str(path), deep is not None)
    changes.note("masks whose fractions are rounded", str(path), image.mode == "F" and not np.all(colours == image))
    is_clear = image.mode in ("RGBA", "LA") and image.getchannel("A").histogram()[0] > 0
    changes.note("masks whose transparent parts count as black", str(path), is_clear)
    palette, size = _palette_of(image) if threshold is None else {}, [image.height, image.width]
    return MaskInfo(size=size, colours=distinct, is_deep=is_deep(image), palette=palette, digest=sha256(path)[:16])
