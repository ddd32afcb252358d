"""A Hugging Face data set with a column of images, as a folder of images in the cache."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from samerun import DataError, listing
from samerun.readers import changes, datasets, progress

CAPTION_KEYS = ("text", "caption", "prompt")

_ROWS_AT_ONCE = 64


def as_folder(path: Path, split: str) -> Path:
    """Any other path is returned as it is. An image is named for its row, in a folder named for its label."""
    if (table := datasets.resolved(path, split)) == path:
        if path.suffix == ".parquet":
            raise DataError(f"{path} is Parquet. Name its folder with a split, as in {path.parent}:{split}.")
        return path
    import pyarrow.parquet

    rows = pyarrow.parquet.ParquetFile(table)
    kinds = {field.name: str(field.type) for field in rows.schema_arrow}
    if not (images := [name for name, kind in kinds.items() if kind.startswith("struct<bytes")]):
        raise DataError(f"{path} has no column of images, only {listing(kinds)}. Cast one to datasets.Image().")
    image = "image" if "image" in images else images[0]
    caption = next((name for name in CAPTION_KEYS if kinds.get(name, "").endswith("string")), None)
    label = next(
        (name for name in ("label", "labels") if re.search(r"(string|int\d+|bool)$", kinds.get(name, ""))), None
    )
    for name in (name for name in kinds if name not in (image, caption, label)):
        changes.note(f"rows whose column {name!r} is not read", f"{path}, row 1", rows.metadata.num_rows)
    if not (folder := table.with_suffix("")).exists():
        with tempfile.TemporaryDirectory(dir=table.parent, prefix=".") as scratch:
            _unpack(rows, image, caption, label, draft := Path(scratch, "draft"))
            try:
                draft.rename(folder)
            except OSError:
                if not folder.exists():  # else another process was faster
                    raise
    return folder


def _unpack(rows: Any, image: str, caption: str | None, label: str | None, folder: Path) -> None:
    folder.mkdir()
    batches = rows.iter_batches(_ROWS_AT_ONCE, columns=list(filter(None, (image, caption, label))))
    records, total = (row for batch in batches for row in batch.to_pylist()), rows.metadata.num_rows
    with (folder / "metadata.jsonl").open("w") as listed:
        for number, row in enumerate(progress.counted(records, "Unpacking images", "rows", total), 1):
            # Images are decoded by their content, so one suffix does for all. A missing one counts as broken.
            name = Path(_folder_name(row.get(label)), f"row {number:0{len(str(total))}d}.png")
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes((row[image] or {}).get("bytes") or b"")
            if row.get(caption) is not None:
                listed.write(json.dumps({"file_name": name.as_posix(), "text": row[caption]}) + "\n")


def _folder_name(label: object) -> str:
    """Escaped as in a URL where it would be a path, or hidden."""
    return re.sub(r"[/\\\0]|^[.~]", lambda match: f"%{ord(match[0]):02X}", "" if label is None else str(label))
