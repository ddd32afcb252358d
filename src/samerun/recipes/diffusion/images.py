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

from samerun import DataError, listing
from samerun.readers import records, text
from samerun.readers.images import reading
from samerun.readers.images.pairs import match_files
from samerun.readers.images.reading import Size
from samerun.readers.images.scan import ImageScan
from samerun.readers.tables.reading import read_table

from .config import DiffusionConfig

_METADATA = ("metadata.jsonl", "metadata.csv")
_CAPTION_KEYS = ("text", "caption", "prompt")


@dataclass(frozen=True)
class ImageSet:
    images: ImageScan | np.ndarray  # files, or pixels from 0 to 1
    classes: list[str]  # of each image, or "" if it is in no folder
    captions: list[str | None]
    controls: ImageScan | None = None
    skipped: int = 0

    @classmethod
    def in_folder(cls, folder: Path, control: Path | None, config: DiffusionConfig) -> Self:
        found = ImageScan.of(reading.images_in(folder, (".txt", *_METADATA)), config.runtime.workers)
        images = found.take(found.readable_rows(config.data.on_error))
        files, controls = list(map(Path, images.paths)), None
        if control is not None:
            controls = ImageScan.of(match_files(files, folder, control, "conditioning image"), config.runtime.workers)
            controls.readable_rows("stop")
        names, listed = [reading.name_within(folder, file) for file in files], _listed_captions(folder)
        captions = [listed.get(name.as_posix()) or _sidecar(file) for name, file in zip(names, files, strict=True)]
        classes = [name.parts[0] if len(name.parts) > 1 else "" for name in names]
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


def _sidecar(image: Path) -> str | None:
    file = image.with_suffix(".txt")
    return " ".join(filter(None, map(str.strip, text.lines(file)))) if file.is_file() else None


def _listed_captions(folder: Path) -> dict[str, str]:
    """From the datasets library's metadata files, with the columns `file_name` and `text`."""
    lines, sheet = (folder / name for name in _METADATA)
    found = list(records.from_file(lines, "json", None)) if lines.is_file() else []
    if sheet.is_file():
        table = read_table(sheet, ["file_name", *_CAPTION_KEYS])
        names = [name.casefold() for name in table.columns]
        rows = zip(table.lines, *table.columns.values(), strict=True)
        found += [
            records.Record(dict(zip(names, cells, strict=True)), f"{sheet}, line {line}") for line, *cells in rows
        ]
    captions = {}
    for record in found:
        if isinstance(record, records.BadRecord):
            raise DataError(f"{record.location}: {record.problem}. Fix it.")
        values = record.value if isinstance(record.value, dict) else {}
        name, caption = values.get("file_name"), next((values[key] for key in _CAPTION_KEYS if key in values), None)
        if not (isinstance(name, str) and isinstance(caption, str)):
            raise DataError(f"{record.location} has no caption. Give it the image's name in file_name, and a text.")
        captions[Path(name.replace("\\", "/")).as_posix()] = text.sanitised(caption).strip()
    return captions
