"""Finding the mask, or the conditioning image, that belongs to each image."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from samerun.base.errors import DataError, listing
from samerun.readers import changes
from samerun.readers.images.reading import images_in, name_within

TAG = re.compile(r"[_\-.](masks?|labels?|seg|segmentation|gt|control|cond)$", re.IGNORECASE)


def match_files(images: Sequence[Path], root: Path, folder: Path, what: str) -> list[Path]:
    """A match has the image's path relative to `root`, with any extension and perhaps a tag such as `_mask`."""
    exact: defaultdict[str, list[Path]] = defaultdict(list)
    untagged: defaultdict[str, list[Path]] = defaultdict(list)
    own = set(images)
    noted = [""] * folder.absolute().is_relative_to(root.absolute())  # the other files in `root` are, already
    candidates = [file for file in images_in(folder, noted) if file not in own]
    for file in candidates:
        exact[_stem(folder, file)].append(file)
        untagged[TAG.sub("", _stem(folder, file))].append(file)
    found = [exact.get(_stem(root, image)) or untagged.get(_stem(root, image), []) for image in images]
    if unmatched := [name_within(root, image) for image, files in zip(images, found, strict=True) if not files]:
        raise DataError(
            f"{len(unmatched)} of the {len(images)} images have no {what} in {folder}: {listing(unmatched)}. "
            f"Give each {what} the name of its image, or remove those images."
        )
    if ambiguous := next((files for files in found if len(files) > 1), None):
        raise DataError(f"{listing(ambiguous)} could each be the {what} of one image. Keep one.")
    if unused := sorted(set(candidates) - {files[0] for files in found}):
        changes.note(f"{what}s left out, since they have no readable image", str(unused[0]), len(unused))
    return [files[0] for files in found]


def _stem(folder: Path, file: Path) -> str:
    return name_within(folder, file).with_suffix("").as_posix()
