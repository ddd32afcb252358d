"""Any input of `classify` as the rows of a table: a file, a folder of images, or the built-in digits."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa

from samerun import DataError
from samerun.readers.images.reading import SUFFIXES, images_in, is_image, name_within, refuse_splits_as_classes
from samerun.readers.images.scan import ImageScan
from samerun.readers.records import BadRecordPolicy
from samerun.readers.tables.reading import read_chunks
from samerun.readers.tables.table import Table

from .config import Data

FILE, LABEL, DIGIT = "file", "label", "digit"

_IMAGES_PER_CHUNK = 4096


@dataclass(frozen=True)
class Rows:
    table: Table
    root: Path  # the folder that image names are relative to
    pixels: np.ndarray | None = None  # (rows, channels, height, width), taken out of the table
    images: ImageScan | None = None
    skipped: int = 0

    def __len__(self) -> int:
        return len(self.table)

    def take(self, rows: Any, *, are_others_skipped: bool = False) -> Self:
        """`rows` are ascending indices."""
        return replace(
            self,
            table=self.table.take(rows),
            pixels=None if self.pixels is None else self.pixels[list(rows)],
            images=None if self.images is None else self.images.take(rows),
            skipped=self.skipped + (len(self) - len(rows)) * are_others_skipped,
        )

    def fingerprint(self) -> str:
        pixels = "" if self.pixels is None else hashlib.sha256(np.ascontiguousarray(self.pixels).data).hexdigest()[:16]
        return self.table.fingerprint() + pixels + ("" if self.images is None else self.images.fingerprint())

    def image_column(self) -> str | None:
        """The first column whose cells look like names of images."""
        starts = {name: list(filter(None, cells[:20].to_pylist())) for name, cells in self.table.cells.items()}
        return next((name for name, cells in starts.items() if cells and all(is_image(Path(c)) for c in cells)), None)

    def files(self, column: str) -> list[Path]:
        """A name may lack its extension, as the ids in competitions do."""

        def find(cell: str) -> Path:
            path = self.root / (cell if self.table.lists_files else cell.replace("\\", "/"))
            spellings = (Path(f"{path}{suffix}") for suffix in ("", *SUFFIXES, *map(str.upper, SUFFIXES)))
            return path if is_image(path) else next(filter(Path.is_file, spellings), path)

        files = list(map(find, self.table.columns[column]))
        if not any(map(Path.is_file, files)):
            raise DataError(
                f"None of the images in column {column!r} of {self.table.source} is there, such as {files[0]}. "
                "Name the folder that they are in, with data.image_root=FOLDER."
            )
        return files


def chunks(path: Path, data: Data, expected: Collection[str], targets: Collection[str]) -> Iterator[Rows]:
    """Yields chunks, to bound memory. `expected` has names that the header should contain."""
    if path.is_dir() or is_image(path):
        whole = _folder(path, next(iter(targets), LABEL))
        for start in range(0, len(whole), _IMAGES_PER_CHUNK):
            yield whole.take(range(start, min(start + _IMAGES_PER_CHUNK, len(whole))))
        return
    needs_header = data.image_shape is None and not any(re.fullmatch(r"-\d+", name) for name in data.target)
    options: Any = {"encoding": data.encoding, "decimal": data.decimal, "rejects": BadRecordPolicy(data.on_error)}
    for table in read_chunks(path, expected, needs_header=needs_header, **options):
        yield _with_pixels(Rows(table, data.image_root or path.parent), data, targets)


def read(path: Path, data: Data, expected: Collection[str], targets: Collection[str]) -> Rows:
    parts = list(chunks(path, data, expected, targets))
    pixels = [part.pixels for part in parts if part.pixels is not None]
    table = Table.joined([part.table for part in parts])
    rows = replace(parts[0], table=table, pixels=np.concatenate(pixels) if pixels else None)
    if rows.table.lists_files:
        _require_classes(rows, rows.table.columns[next(iter(targets), LABEL)])
    return rows


def digits(data: Data) -> Rows:
    """1,797 digits of 8 by 8 pixels, by E. Alpaydin and C. Kaynak, as scikit-learn ships them."""
    from sklearn.datasets import load_digits

    found = load_digits()
    values = zip([*found.feature_names, DIGIT], [*found.data.T, found.target], strict=True)
    columns = {name: [str(int(value)) for value in cells] for name, cells in values}
    table = Table("scikit-learn's digits", columns, list(range(1, len(found.target) + 1)))
    return _with_pixels(Rows(table, Path()), data, [DIGIT])


def _folder(folder: Path, target: str) -> Rows:
    """An image's label is the folder that it is in, at the top level."""
    names = [name_within(folder, file) for file in images_in(folder)]
    labels = [name.parts[0] if len(name.parts) > 1 else "" for name in names]
    table = Table(str(folder), {FILE: [name.as_posix() for name in names], target: labels}, [0] * len(names))
    return Rows(table, folder if folder.is_dir() else folder.parent)


def _require_classes(rows: Rows, classes: list[str]) -> None:
    if not any(classes):
        raise DataError(
            f"{rows.root} has images, but no folder for each class. Sort them into such folders, or name a table "
            "of their files and labels in data.train."
        )
    refuse_splits_as_classes(rows.root, classes)


def _with_pixels(rows: Rows, data: Data, targets: Collection[str]) -> Rows:
    if data.image_shape is None:
        return rows
    table, shape = rows.table, data.image_shape
    names = _pixel_columns(table, math.prod(shape), [*targets, *data.ignore])
    cells = pa.chunked_array([chunk for name in names for chunk in table.cells[name].chunks]).combine_chunks()
    try:
        flat = np.asarray(cells.cast(pa.float64()))
    except pa.ArrowInvalid:
        flat = np.array(list(map(_number, cells.to_pylist())))
    values = flat.astype(np.float32).reshape(len(names), -1).T
    if not np.isfinite(values).all():
        row, column = np.argwhere(~np.isfinite(values))[0]
        cell = table.columns[names[column]][row]
        raise DataError(
            f"{table.location(names[column], cell)}: {cell!r} is not a pixel value. Every pixel needs a number."
        )
    if ((values >= 0) & (values <= 255) & (values % 1 == 0)).all():
        values = values.astype(np.uint8)
    images = values.reshape(len(table), *shape)
    if len(shape) == 3 and shape[2] in (1, 3):
        images = images.transpose(0, 3, 1, 2)
    elif len(shape) == 3 and shape[0] not in (1, 3):
        raise DataError(f"data.image_shape is {shape}, and needs its 1 or 3 channels first or last.")
    taken = set(names)
    others = {name: cells for name, cells in table.cells.items() if name not in taken}
    return replace(rows, table=replace(table, cells=others), pixels=images[:, None] if len(shape) == 2 else images)


def _pixel_columns(table: Table, count: int, not_pixels: list[str]) -> list[str]:
    """Tries the unnamed columns, then those named like pixel0, pixel1, ..., which are sorted by their number."""
    named = set(map(table.find, not_pixels))
    rest = [name for name in table.cells if name not in named]
    patterns = {name: re.sub(r"\d+", "0", name) for name in rest}
    usual = next(iter(Counter(patterns.values()).most_common(1)), ("", 0))[0]
    for choice in (rest, [name for name in rest if patterns[name] == usual], [] if table.has_header else table.cells):
        if len(choice) == count:
            numbers = {name: re.findall(r"\d+", name) for name in choice}
            is_numbered = all(patterns.get(name) == usual and len(own) == 1 for name, own in numbers.items())
            return sorted(choice, key=lambda name: int(numbers[name][0])) if is_numbered else list(choice)
    raise DataError(
        f"data.image_shape makes {count} pixels, and {table.source} has {len(rest)} columns beside the target. "
        "Correct the shape, or name the columns that are not pixels in data.target and data.ignore."
    )


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan
