"""An image file as the pixels that a viewer shows, whatever its mode."""

import logging
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from samerun.base.errors import DataError, listing
from samerun.readers.paths import files_in, missing

logger = logging.getLogger(__name__)

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".pbm", ".jfif")
# Not every format that Pillow reads: for EPS it would run an external program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")

Size = tuple[int, int]  # height and width


class BrokenImage(DataError):
    pass


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def images_in(folder: Path, expected_too: Sequence[str] = ()) -> list[Path]:
    """Other files are logged, unless they end in one of `expected_too`. `folder` may also be a single image."""
    if not folder.exists():
        raise missing(folder)
    files = files_in(folder) if folder.is_dir() else [folder]
    others = [file.name for file in files if not is_image(file) and not file.name.endswith(tuple(expected_too))]
    if not (found := list(filter(is_image, files))):
        raise DataError(
            f"There is no image in {folder}. It has: {listing(others) or 'nothing'}. Name a folder of images."
        )
    if others:
        logger.info("Left out of %s, since they are not images: %s.", folder, listing(others))
    return found


def refuse_splits_as_classes(folder: Path, classes: Iterable[str]) -> None:
    names = {name.casefold(): name for name in classes if name}
    if "train" in names and names.keys() <= {"train", "val", "valid", "validation", "test"}:
        raise DataError(
            f"The folders in {folder} ({listing(names.values())}) are splits of a data set, and not its classes. "
            f"Set data.train={folder / names['train']}, and data.valid to another."
        )


def name_within(folder: Path, file: Path) -> Path:
    return file.relative_to(folder) if folder.is_dir() else Path(file.name)


def decoded(path: Path) -> Image.Image:
    """Rotated as its EXIF data says, and in its original mode."""
    Image.init()
    try:
        with warnings.catch_warnings(action="ignore"):  # about damaged EXIF data, which does no harm
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            with Image.open(path, formats=[name for name in _FORMATS if name in Image.OPEN]) as image:
                return ImageOps.exif_transpose(image)
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        problem = f"it has more than {Image.MAX_IMAGE_PIXELS:,} pixels"
    except UnidentifiedImageError:
        problem = "it is not an image"
    except Exception as error:  # a decoder may raise anything at a damaged file
        problem = getattr(error, "strerror", None) or str(error).rstrip(".")
    raise BrokenImage(f"{path} ({problem})")


def to_display_mode(image: Image.Image) -> Image.Image:
    """In mode L or RGB, on white where it is transparent. With more than 8 bits, in mode F from 0 to 255."""
    if image.mode.startswith(("I", "F")):
        values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
        return Image.fromarray(values * np.float32(255 if image.mode == "F" else 1 / 257))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("L" if image.mode in ("1", "L") else "RGB")


def load(path: Path, channels: int, size: Size | None = None, *, crop: bool = False) -> torch.Tensor:
    """A (channels, height, width) tensor from 0 to 1. It is stretched to `size`, or centre-cropped if `crop`."""
    image = to_display_mode(decoded(path))
    if channels == 1 and image.mode == "RGB":
        image = image.convert("L")
    if size is not None:
        image = (ImageOps.fit if crop else Image.Image.resize)(image, size[::-1], Image.Resampling.BILINEAR)
    pixels = torch.from_numpy(np.atleast_3d(np.array(image, np.float32)) / np.float32(255))
    return pixels.permute(2, 0, 1).expand(channels, -1, -1)


def fit_within(size: Size, longest: int) -> Size:
    """`size` scaled down to at most `longest` on either side, keeping its aspect ratio."""
    scale = min(1, longest / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
