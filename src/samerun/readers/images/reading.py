"""An image file as the pixels that a viewer shows, whatever its mode."""

import importlib
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from samerun.base.errors import DataError, listing
from samerun.readers import changes
from samerun.readers.paths import files_in, missing

SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm", ".pbm", ".jfif")
# Not every format that Pillow reads: for EPS it would run an external program.
_FORMATS = ("PNG", "JPEG", "BMP", "GIF", "TIFF", "WEBP", "AVIF", "PPM")
_ON_WHITE = "images whose transparent parts are put on white"
_LUMA = np.array([[0.299], [0.587], [0.114]], np.float32)
_FRAMES = "files of which only the first frame or page is read"

Size = tuple[int, int]  # height and width


class BrokenImage(DataError):
    pass


def is_image(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES


def images_in(folder: Path, expected_too: Sequence[str] = ()) -> list[Path]:
    """Other files are noted, unless they end in one of `expected_too`. `folder` may also be a single image."""
    if not folder.exists():
        raise missing(folder)
    files = files_in(folder) if folder.is_dir() else [folder]
    others = [file for file in files if not is_image(file) and not file.name.endswith(tuple(expected_too))]
    if not (found := list(filter(is_image, files))):
        has = listing(file.name for file in others) or "nothing"
        raise DataError(f"There is no image in {folder}. It has: {has}. Name a folder of images.")
    changes.note("files left out, since they are not images", str(next(iter(others), "")), len(others))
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


@contextmanager
def _opened(path: Path) -> Iterator[BinaryIO]:
    """Given a path, Pillow would map an uncompressed TIFF into memory at its rotated size, which scrambles it."""
    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):  # damaged EXIF data does no harm
            warnings.simplefilter("error", Image.DecompressionBombWarning)
            yield file
        return
    except (Image.DecompressionBombWarning, Image.DecompressionBombError):
        problem = f"it has more than {Image.MAX_IMAGE_PIXELS:,} pixels"
    except UnidentifiedImageError:
        problem = "it is not an image"
    except Exception as error:  # a decoder may raise anything at a damaged file
        problem = getattr(error, "strerror", None) or str(error).rstrip(".")
    raise BrokenImage(f"{path} ({problem})")


def decoded(path: Path) -> Image.Image:
    """Rotated as its EXIF data says, and in its original mode. Pillow cuts colours to 8 bits."""
    Image.init()
    with _opened(path) as file:
        image = Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])
        # The further frames of a camera's JPEG are previews and depth maps.
        changes.note(_FRAMES, str(path), image.format != "MPO" and getattr(image, "is_animated", False))
        is_mapped = image.mode in ("L", "P", "RGBA", "CMYK", "I;16", "I;16B") and image.width != image.height
        image.info["was_scrambled"] = is_mapped and [t[:2] for t in image.tile] == [("raw", (0, 0, *image.size[::-1]))]
        return ImageOps.exif_transpose(image)


def deep_channels(path: Path) -> tuple[np.ndarray, np.ndarray] | None:
    """If it has several channels of over 8 bits: its grey or RGB times its alpha, and its alpha, from 0 to 1."""
    with _opened(path) as file:
        if (start := file.read(2)) not in (b"\x89P", b"II", b"MM", b"P3", b"P6"):  # PNG, TIFF and PPM
            return None
        oiio: Any = importlib.import_module("OpenImageIO")
        oiio.attribute("threads", 1)  # the loader's forked workers would not inherit a pool of threads
        image = oiio.ImageBuf(str(path) if str(path).isprintable() else f"/dev/fd/{file.fileno()}")  # only UTF-8
        spec = image.spec()
        if image.geterror() or spec.nchannels == 1 or spec.format.size() == 1:  # Pillow reads it, or says why not
            return None
        if spec.width * spec.height > (Image.MAX_IMAGE_PIXELS or np.inf):
            raise Image.DecompressionBombError
        if not image.read(force=True):
            raise OSError(image.geterror().partition("\n")[0])
        if start == b"\x89P":  # OpenImageIO misses EXIF data that follows the pixels
            image.orientation = Image.open(file).getexif().get(ExifTags.Base.Orientation, 1)
        changes.note(_FRAMES, str(path), oiio.ImageInput.open(image.name).seek_subimage(1, 0))
    values, at, shown = (
        oiio.ImageBufAlgo.reorient(image).get_pixels(),
        spec.alpha_channel,
        3 if spec.nchannels > 2 else 1,
    )
    changes.note("images of which only grey or RGB is read", str(path), spec.nchannels > shown + (at >= 0))
    return values[..., :shown], values[..., [at]] if at >= 0 else np.ones_like(values[..., :1])


def displayed(path: Path) -> tuple[list[Any], bool]:
    """One L or RGB image or, with over 8 bits, an F image per channel; and whether earlier versions misread it."""
    if deep := deep_channels(path):
        changes.note(_ON_WHITE, str(path), bool((deep[1] < 1).any()))
        values = 255 * (deep[0] + (1 - deep[1]))
    elif is_deep(image := decoded(path)):
        values = np.asarray(image, np.float32)[..., None] * np.float32(255 if image.mode == "F" else 1 / 257)
    else:
        if (shown := image).has_transparency_data:
            changes.note(_ON_WHITE, str(path), any((shown := image.convert("RGBA")).histogram()[768:-1]))
            shown = Image.alpha_composite(Image.new("RGBA", image.size, "white"), shown)
        return [shown.convert("L" if shown.mode in ("1", "L") else "RGB")], image.info["was_scrambled"]
    changes.note("images whose NaN or infinite pixels are read as 0", str(path), not np.isfinite(values).all())
    planes = np.moveaxis(np.nan_to_num(values, posinf=0, neginf=0), 2, 0)
    return list(map(Image.fromarray, planes)), bool(deep or image.info["was_scrambled"])


def is_deep(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def load(path: Path, channels: int, size: Size | None = None, *, crop: bool = False) -> torch.Tensor:
    """A (channels, height, width) tensor from 0 to 1. It is stretched to `size`, or centre-cropped if `crop`."""
    with changes.recording():  # the scan has noted them
        planes = [each.convert("L") if channels == 1 and each.mode == "RGB" else each for each in displayed(path)[0]]
    resize = ImageOps.fit if crop else Image.Image.resize
    planes = [resize(each, size[::-1], Image.Resampling.BILINEAR) if size else each for each in planes]
    pixels = np.dstack(planes).astype(np.float32) / np.float32(255)
    return (
        torch.from_numpy(pixels @ _LUMA if len(planes) > channels else pixels).permute(2, 0, 1).expand(channels, -1, -1)
    )


def fit_within(size: Size, longest: int) -> Size:
    """`size` scaled down to at most `longest` on either side, keeping its aspect ratio."""
    scale = min(1, longest / max(size))
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))
