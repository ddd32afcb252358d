"""The images to learn from, each with its class or caption and its conditioning image."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import ArrayLike

from samerun import DataError, listing
from samerun.readers import changes, progress, records, text
from samerun.readers.images import reading
from samerun.readers.images.pairs import match_files
from samerun.readers.images.reading import Size
from samerun.readers.images.scan import ImageScan
from samerun.readers.paths import files_in
from samerun.readers.tables.reading import read_table

from .config import DiffusionConfig
from .dataset import CAPTION_KEYS, as_folder

_METADATA = ("metadata.jsonl", "metadata.csv")
_OVERRULED = "captions left out, since their image has another"


@dataclass(frozen=True)
class ImageSet:
    images: ImageScan | np.ndarray  # files, or pixels from 0 to 1
    classes: list[str]  # of each image, or "" if it is in no folder
    captions: list[str | None]
    controls: ImageScan | None = None
    skipped: int = 0

    @classmethod
    def in_folder(cls, folder: Path, control: Path | None, config: DiffusionConfig, split: str = "train") -> Self:
        folder = as_folder(folder, split)
        found = ImageScan.of(reading.images_in(folder, (".txt", *_METADATA)), config.runtime.workers)
        images = found.take(found.readable_rows(config.data.on_error))
        files, controls = list(map(Path, images.paths)), None
        if control is not None:
            controls = ImageScan.of(match_files(files, folder, control, "conditioning image"), config.runtime.workers)
            controls.readable_rows("stop")
        names = [reading.name_within(folder, file) for file in files]
        classes, captions = [name.parts[0] if len(name.parts) > 1 else "" for name in names], _captions(folder, files)
        return cls(images, classes, captions, controls, len(found) - len(images))

    @classmethod
    def digits(cls) -> Self:
        """1,797 digits of 8 by 8 pixels, by E. Alpaydin and C. Kaynak, as scikit-learn ships them."""
        from sklearn.datasets import load_digits

        pixels, labels = load_digits(return_X_y=True)
        return cls((pixels.reshape(-1, 1, 8, 8) / 16).astype(np.float32), list(map(str, labels)), [None] * len(labels))

    def __len__(self) -> int:
        return len(self.classes)

    def take(self, rows: Sequence[int]) -> Self:
        return replace(
            self,
            images=self.images.take(rows) if isinstance(self.images, ImageScan) else self.images[list(rows)],
            classes=[self.classes[row] for row in rows],
            captions=[self.captions[row] for row in rows],
            controls=self.controls and self.controls.take(rows),
        )

    def image_shape(self) -> tuple[int, Size]:
        """The number of channels, and the median size."""
        if isinstance(self.images, ImageScan):
            return self.images.channels, self.images.median_size
        return self.images.shape[1], (self.images.shape[2], self.images.shape[3])

    def load(self, row: int, channels: int, size: Size) -> torch.Tensor:
        if isinstance(self.images, ImageScan):
            return reading.load(Path(self.images.paths[row]), channels, size, crop=True)
        return F.interpolate(torch.tensor(self.images[row])[None], size, mode="bilinear")[0].expand(channels, -1, -1)

    def size_and_crop(self, row: int, size: Size) -> list[int]:
        """SDXL's conditions: the image's own height and width, and where `load` crops it once it covers `size`."""
        own = self.images.stats["size"][row] if isinstance(self.images, ImageScan) else np.array(self.images.shape[2:])
        return [*own.tolist(), *np.rint((_covering(own[None], size)[0] - size) / 2).astype(int).tolist()]

    def place(self, row: int) -> str:
        return str(self.images.paths[row]) if isinstance(self.images, ImageScan) else f"digit {row + 1}"

    def note(self, what: str, is_affected: ArrayLike) -> None:
        if len(rows := np.flatnonzero(is_affected)):
            changes.note(what, self.place(rows[0]), len(rows))

    def note_fitting(self, channels: int, size: Size) -> None:
        """What `load` changes."""
        if not isinstance(self.images, ImageScan):
            return
        sizes, sides = self.images.stats["size"], f"{size[1]} by {size[0]} pixels"
        self.note(f"images resized to cover {sides}", np.max(size / sizes, axis=1) != 1)
        self.note(f"images cropped in the middle to {sides}", (_covering(sizes, size) > size).any(1))
        is_colour = self.images.stats["is_colour"]
        self.note("colour images made grey, since the model takes one channel", is_colour if channels == 1 else [])
        if self.controls is not None:
            differs = (_covering(self.controls.stats["size"], size) != _covering(sizes, size)).any(1)
            self.controls.note("conditioning images cropped otherwise than their image, by their shape", differs)

    def prompts(self, condition: str, caption: str | None) -> list[str]:
        """Without captions, folder names serve as captions."""
        if condition == "none" or (condition == "caption" and caption is not None):
            return [caption or ""] * len(self)
        is_captioned = condition == "caption" and any(each is not None for each in self.captions)
        found = self.captions if is_captioned else [name or None for name in self.classes]
        if None in found and isinstance(self.images, ImageScan):
            missing = [Path(path).name for path, each in zip(self.images.paths, found, strict=True) if each is None]
            fix = {
                "class": "Put each in the folder of its class, or set data.condition=none",
                "caption": "Give each a .txt file of the same name or a line in metadata.jsonl, or set data.caption",
            }
            raise DataError(
                f"{len(missing)} of the {len(self)} images have no {condition}: {listing(missing)}. {fix[condition]}."
            )
        return list(map(str, found))

    def fingerprint(self) -> str:
        files = [each.fingerprint() for each in (self.images, self.controls) if isinstance(each, ImageScan)]
        return hashlib.sha256(json.dumps([files, self.classes, self.captions]).encode()).hexdigest()[:16]


def _covering(sizes: np.ndarray, size: Size) -> np.ndarray:
    """Each of `sizes`, scaled to just cover `size`."""
    return np.asarray(np.rint(sizes * np.max(size / sizes, axis=1, keepdims=True)))


def _captions(folder: Path, images: list[Path]) -> list[str | None]:
    """A caption in a metadata file goes before one in a .txt file."""
    listed, captions = _listed_captions(folder), list[str | None]()
    for image in progress.counted(images, "Reading captions", "images", len(images)):
        caption = listed.pop(reading.name_within(folder, image).as_posix(), (None, ""))[0]
        if (file := image.with_suffix(".txt")).is_file():
            own = " ".join(filter(None, map(str.strip, text.lines(file))))
            changes.note(_OVERRULED, str(file), bool(caption) and own != caption)
            captions.append(caption or own)
        else:
            captions.append(caption or None)
    for _, location in listed.values():
        changes.note("captions left out, since they have no readable image", location)
    known = {*(image.with_suffix(".txt") for image in images), *(folder / name for name in _METADATA)}
    for file in files_in(folder) if folder.is_dir() else ():
        if file.suffix == ".txt" and file not in known:
            changes.note("text files left out, since no readable image has their name", str(file))
        elif file.name.endswith(_METADATA) and file not in known:
            changes.note("metadata files left out, since they are not at the top of the folder", str(file))
    return captions


def _listed_captions(folder: Path) -> dict[str, tuple[str, str]]:
    """Each with its location, from the datasets library's metadata files, with the columns `file_name` and `text`."""
    lines, sheet = (folder / name for name in _METADATA)
    found = list(records.from_file(lines, "json", None)) if lines.is_file() else []
    if sheet.is_file():
        table = read_table(sheet, ["file_name", *CAPTION_KEYS])
        names = [name.casefold() for name in table.columns]
        rows = zip(table.lines, *table.columns.values(), strict=True)
        found += [
            records.Record(dict(zip(names, cells, strict=True)), f"{sheet}, line {line}") for line, *cells in rows
        ]
    captions: dict[str, tuple[str, str]] = {}
    for record in found:
        if isinstance(record, records.BadRecord):
            raise DataError(f"{record.location}: {record.problem}. Fix it.")
        values = record.value if isinstance(record.value, dict) else {}
        key = next((key for key in CAPTION_KEYS if key in values), None)
        name, caption = values.get("file_name"), values.get(key)
        if not (isinstance(name, str) and isinstance(caption, str)):
            raise DataError(f"{record.location} has no caption. Give it the image's name in file_name, and a text.")
        for other in (other for other in values if other not in ("file_name", key)):
            changes.note(f"captions whose field {other!r} is not read", record.location)
        name, caption = Path(name.replace("\\", "/")).as_posix(), text.sanitised(caption).strip()
        if name in captions and captions[name][0] != caption:
            changes.note(_OVERRULED, captions[name][1])
        captions[name] = caption, record.location
    return captions
