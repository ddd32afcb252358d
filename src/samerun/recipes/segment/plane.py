"""Images with masks."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader

from samerun import ConfigError, DataError, Trainer, rank, rng
from samerun.config.schema import with_workers
from samerun.modeling.augment import warp, warp_labels
from samerun.readers.images import masks, reading
from samerun.readers.images.pairs import TAG, match_files
from samerun.readers.images.scan import ImageScan
from samerun.readers.paths import new_folder, output_names

from .config import SegmentConfig
from .domain import IGNORE_INDEX, Domain, LabelledData
from .unet import PlaneUNet

_PREDICTED_AT_ONCE = 32


class Plane(Domain):
    @staticmethod
    def find(config: SegmentConfig, is_valid: bool, form: Any) -> LabelledData:
        data, workers = config.data, config.runtime.workers
        root_key, masks_key = ("valid", "valid_masks") if is_valid else ("train", "masks")
        root, folder = data[root_key], data[masks_key]
        if root is None or folder is None:
            raise ConfigError(f"Name a folder of images in data.{root_key}, and their masks in data.{masks_key}.")
        files = _without_masks(root, folder)
        surveyed = ImageScan.of(files, workers)
        images = surveyed.take(surveyed.readable_rows(data.on_error))
        paths = match_files(list(map(Path, images.paths)), root, folder, "mask")
        infos = masks.survey(paths, data.threshold, workers)
        for image, size, mask, own in zip(images.paths, images.stats["size"].tolist(), paths, infos, strict=True):
            if size != own["size"]:
                raise DataError(
                    f"{image} is {size[1]} by {size[0]} pixels, and its mask {mask} is {own['size'][1]} by "
                    f"{own['size'][0]}. Give them one size, as a viewer shows them."
                )
        crop = np.minimum(images.stats["size"].max(0), data.crop).tolist()
        form = form or masks.format_of(infos, data.threshold) | {"crop": crop}
        values = {
            v: str(path) for path, own in zip(paths[::-1], infos[::-1], strict=True) for v in masks.values_in(own, form)
        }
        digest = hashlib.sha256("".join(own["digest"] for own in infos).encode()).hexdigest()[:16]
        source = images, np.array(list(map(str, paths)))
        return LabelledData(source, values, len(images), len(files) - len(images), images.fingerprint() + digest, form)

    @staticmethod
    def channel_stats(found: LabelledData, rows: list[int]) -> dict[str, list[float]]:
        return dict(found.source[0].take(rows).channel_stats())

    @staticmethod
    def format_value(value: int, form: Any) -> str:
        return f"#{value:06x}" if form["kind"] == "colour" else str(value)

    @staticmethod
    def value_aliases(form: Any) -> dict[str, int]:
        """A palette's index may also be named by its colour."""
        return {f"#{colour:06x}": int(at) for at, colour in form["palette"].items()}

    @staticmethod
    def name_of(found: LabelledData, row: int) -> str:
        return str(found.source[0].paths[row])

    def model(self) -> nn.Module:
        if self.config.model.kernel_size % 2 == 0:
            raise ConfigError("A kernel on images has a middle, so model.kernel_size must be odd.")
        return PlaneUNet(len(self.fitted["mean"]), len(self.fitted["classes"]), self.config.model)

    def dataset(self, found: LabelledData, rows: list[int], *, is_training: bool) -> Any:
        images, paths = found.source
        self._note_changes(images.take(rows))
        samples: Any = _Samples(self, images.paths[rows], paths[rows], is_training)
        collate = self._collate_crops if is_training else _collate_lists
        return DataLoader(samples, shuffle=is_training, collate_fn=collate)

    def run(self, model: Any, batch: Any) -> tuple[Sequence[torch.Tensor], Sequence[torch.Tensor]]:
        inputs, labels = batch["inputs"], batch["labels"]
        if torch.is_tensor(inputs):
            return model(self.standardised(inputs)), labels
        logits = [self._full_size_logits(model, image, own.shape) for image, own in zip(inputs, labels, strict=True)]
        return logits, labels

    def predict(self, trainer: Trainer, data: Path, out: Path) -> None:
        def step(model: Any, batch: Any) -> list[torch.Tensor]:
            wholes = (self._full_size_logits(model, *each) for each in zip(batch["inputs"], batch["size"], strict=True))
            return [logits.argmax(0).short().flatten() for logits in wholes]

        classes = self.fitted["classes"]
        surveyed = ImageScan.of(_without_masks(data, self.config.data.masks), self.config.runtime.workers)
        images = surveyed.take(surveyed.readable_rows(self.config.data.on_error))
        self._note_changes(images)
        suffix = _suffix_for(self.fitted["form"], classes)
        names = output_names([reading.name_within(data, Path(path)) for path in images.paths], suffix)
        with new_folder(out) as staging:
            for rows in np.split(np.arange(len(images)), range(_PREDICTED_AT_ONCE, len(images), _PREDICTED_AT_ONCE)):
                samples: Any = _Samples(self, images.paths[rows], None, False, images.stats["size"][rows])
                loader = DataLoader(samples, collate_fn=_collate_lists)
                predicted = trainer.predict(with_workers(loader, self.config), step)
                for row, labels in zip(rows, predicted, strict=True) if rank() == 0 else ():
                    (path := staging / names[row]).parent.mkdir(parents=True, exist_ok=True)
                    values = np.array(classes)[labels.numpy()].reshape(images.stats["size"][row])
                    _write_mask(values, self.fitted["form"], classes, path)

    def _note_changes(self, images: ImageScan) -> None:
        longest, is_grey = self.config.data.max_side, len(self.fitted["mean"]) == 1
        images.note(f"images shrunk to data.max_side={longest}", images.stats["size"].max(1) > longest)
        images.note("colour images made grey, since the model takes one channel", images.stats["is_colour"] & is_grey)

    def _full_size_logits(self, model: Any, image: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
        logits: torch.Tensor = model(self.standardised(image[None]))
        return (logits if logits.shape[2:] == tuple(size) else F.interpolate(logits, list(size), mode="bilinear"))[0]

    def _collate_crops(self, samples: Sequence[dict[str, torch.Tensor]]) -> dict[str, torch.Tensor]:
        """Augmented here and not on the device, since it changes how many pixels have a label."""
        batch = {key: torch.stack([each[key] for each in samples]) for key in samples[0]}
        if (params := batch.pop("params", None)) is None:
            return batch
        return {"inputs": warp(batch["inputs"], params), "labels": warp_labels(batch["labels"], params, IGNORE_INDEX)}


@dataclass(frozen=True)
class _Samples:
    plane: Plane
    images: np.ndarray
    masks: np.ndarray | None
    is_training: bool
    sizes: Any = None  # of the images, when there are no masks to take them from

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, index: int) -> dict[str, Any]:
        fitted, data = self.plane.fitted, self.plane.config.data
        labels = None if self.masks is None else self.plane.labels(masks.read(Path(self.masks[index]), fitted["form"]))
        size: Any = tuple(self.sizes[index].tolist() if labels is None else labels.shape)
        image = reading.load(Path(self.images[index]), len(fitted["mean"]), reading.fit_within(size, data.max_side))
        if labels is None:
            return {"inputs": image, "size": size}
        if not self.is_training:
            return {"inputs": image, "labels": labels}
        labels = F.interpolate(labels[None, None].float(), image.shape[1:], mode="nearest-exact")[0, 0].long()
        sample = _cropped(image, labels, fitted["form"]["crop"])
        return sample | {"params": data.augment.sample_params()} if data.augment else sample


def _without_masks(root: Path, masks_at: Path | None) -> list[Path]:
    """Masks may be in a folder among the images, or beside them with a tag in their names."""
    root, files = root.absolute(), reading.images_in(root)
    if masks_at is not None and masks_at.is_relative_to(root):
        is_beside = masks_at == root
        files = [f for f in files if not (TAG.search(f.stem) if is_beside else f.absolute().is_relative_to(masks_at))]
    if not files:
        raise DataError(f"All images in {root} are masks. Name the folder of the images themselves.")
    return files


def _suffix_for(form: masks.MaskFormat, classes: Sequence[int]) -> str:
    """Never JPEG, which would change the values."""
    return ".png" if form["kind"] == "colour" or (min(classes) >= 0 and max(classes) < 1 << 16) else ".tif"


def _write_mask(values: np.ndarray, form: masks.MaskFormat, classes: Sequence[int], path: Path) -> None:
    if form["kind"] == "colour":
        image = Image.fromarray(np.stack([values >> 16, values >> 8, values], axis=2).astype(np.uint8))
    else:
        kind = np.int32 if path.suffix == ".tif" else np.uint8 if max(classes) < 256 else np.uint16
        image = Image.fromarray(values.astype(kind))
    if form["kind"] == "palette":
        image.putpalette(b"".join(form["palette"].get(str(at), 0).to_bytes(3) for at in range(256)))
    image.save(path)


def _cropped(image: torch.Tensor, labels: torch.Tensor, size: list[int]) -> dict[str, torch.Tensor]:
    """A random crop. A smaller image is padded with ignored pixels."""
    spare = [have - want for have, want in zip(labels.shape, size, strict=True)]
    top, left = (int(rng().integers(max(each, 0) + 1)) for each in spare)
    pad = [-left, left - spare[1], -top, top - spare[0]]
    return {"inputs": F.pad(image, pad, value=float(image.mean())), "labels": F.pad(labels, pad, value=IGNORE_INDEX)}


def _collate_lists(samples: Sequence[dict[str, Any]]) -> dict[str, list[Any]]:
    """Whole images differ in size, so each runs by itself."""
    return {key: [each[key] for each in samples] for key in samples[0]}
