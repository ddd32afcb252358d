"""Learning from images: files, or the pixels in the columns of a table."""

import functools
import json
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from samerun import DataError, Parts
from samerun.modeling import hub
from samerun.modeling.augment import Augment, warp
from samerun.readers.images import reading
from samerun.readers.images.reading import Size
from samerun.readers.images.scan import ImageScan, mean_and_std

from . import networks
from .config import ClassifyConfig
from .kind import InputKind
from .pretrained import Pretrained
from .rows import FILE, Rows

logger = logging.getLogger(__name__)

_LONGEST_SIDE = 64
_BILINEAR = 2  # Pillow's Image.Resampling.BILINEAR


class Pictures(InputKind):  # the name of a handler's class is part of the checkpoint format
    @staticmethod
    def checked(rows: Rows, config: ClassifyConfig, features: Any) -> Rows:
        if rows.pixels is not None:
            return rows
        images = ImageScan.of(rows.files(_column(rows, config, features)), config.runtime.workers)
        return replace(rows, images=images).take(images.readable_rows(config.data.on_error), are_others_skipped=True)

    @staticmethod
    def fit(rows: Rows, targets: list[str], config: ClassifyConfig) -> Any:
        if rows.images is not None:
            form = _input_format(config, rows.images.median_size, rows.images.channel_stats())
            return {"column": _column(rows, config, None), "brightest": 255, **form}
        assert rows.pixels is not None
        brightest = float(rows.pixels.max()) or 1.0
        sampled = rows.pixels[:: max(1, rows.pixels.size >> 24)] / np.float64(brightest)
        channel_stats = mean_and_std(sampled.mean((0, 2, 3)), (sampled**2).mean((0, 2, 3)))
        return {"column": None, "brightest": brightest, **_input_format(config, rows.pixels.shape[2:], channel_stats)}

    def model(self, outputs: list[str]) -> Any:
        options, channels, size = self.config.model, len(self.features["mean"]), tuple(self.features["image_size"])
        if self.config.is_pretrained:
            self._pretrained = Pretrained(str(options.name), self.config, "Image", outputs)
            return self._pretrained.model
        if options.name == "mlp":
            return nn.Sequential(nn.Flatten(), *networks.mlp(options, channels * math.prod(size), len(outputs)))
        return networks.cnn(options, channels, size, len(outputs), has_norms=not self.config.is_regression)

    def completed(self, parts: Parts, *, is_training: bool) -> Parts:
        return self._pretrained.with_lora(parts, is_training=is_training) if self.config.is_pretrained else parts

    def dataset(self, rows: Rows, y: torch.Tensor, *, is_training: bool) -> Any:
        if (images := rows.images) is not None:
            size, is_grey = self.features["image_size"], len(self.features["mean"]) == 1
            images.note(f"images stretched to {size[0]} by {size[1]} pixels", (images.stats["size"] != size).any(1))
            images.note(
                "colour images made grey, since the model takes one channel", images.stats["is_colour"] & is_grey
            )
        return _Samples(self._reader(rows), y, self.config.data.augment if is_training else None)

    def logits(self, model: Any, x: Any) -> torch.Tensor:
        images, params = x
        mean, std = (images.new_tensor(self.features[key])[:, None, None] for key in ("mean", "std"))
        images = ((images if params is None else warp(images, params)) - mean) / std
        return torch.as_tensor(model(pixel_values=images).logits if self.config.is_pretrained else model(images))

    def summary(self) -> dict[str, Any]:
        return {"image_size": self.features["image_size"], "channels": len(self.features["mean"])}

    def write_beside_weights(self, folder: Path) -> None:
        """So that transformers prepares an image as training did."""
        if self.config.is_pretrained:
            size = dict(zip(("height", "width"), self.features["image_size"], strict=True))
            steps = {"size": size, "resample": _BILINEAR, "do_convert_rgb": len(self.features["mean"]) == 3}
            steps |= {"image_mean": self.features["mean"], "image_std": self.features["std"]}
            text = json.dumps({"image_processor_type": "ViTImageProcessor", **steps}, indent=2)
            (folder / "preprocessor_config.json").write_text(text)

    def _reader(self, rows: Rows) -> Callable[[int], torch.Tensor]:
        if rows.pixels is not None:
            if (brightest := rows.pixels.max()) and not 0.1 < brightest / self.features["brightest"] < 10:
                message = "The pixels in %s go up to %g, and those in training to %g. Are they on another scale?"
                logger.warning(message, rows.table.source, brightest, self.features["brightest"])
            return functools.partial(_from_pixels, rows.pixels, self.features)
        files = np.array(list(map(str, rows.files(_column(rows, self.config, self.features)))))
        return functools.partial(_from_file, files, self.features)


@dataclass(frozen=True)
class _Samples:
    read: Callable[[int], torch.Tensor]
    y: torch.Tensor
    augment: Augment | None

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, index: int) -> Any:
        return (self.read(index), None if self.augment is None else self.augment.sample_params()), self.y[index]


def _from_file(files: np.ndarray, features: Any, index: int) -> torch.Tensor:
    return reading.load(Path(files[index]), len(features["mean"]), tuple(features["image_size"]))


def _from_pixels(pixels: np.ndarray, features: Any, index: int) -> torch.Tensor:
    image = torch.from_numpy(pixels[index] / np.float32(features["brightest"]))
    if list(image.shape[1:]) != features["image_size"]:
        image = F.interpolate(image[None], features["image_size"], mode="bilinear", antialias=True)[0]
    return image.expand(len(features["mean"]), -1, -1)


def _column(rows: Rows, config: ClassifyConfig, features: Any) -> str:
    if rows.table.lists_files:
        return FILE
    if config.data.image is not None:
        return rows.table.require(config.data.image, "data.image names")
    if column := (features and features["column"] and rows.table.find(features["column"])) or rows.image_column():
        return str(column)
    raise DataError(f"No column of {rows.table.source} names image files. Say which does, with data.image=COLUMN.")


def _input_format(config: ClassifyConfig, median: Size, data_stats: dict[str, list[float]]) -> dict[str, Any]:
    """The model's input size and normalisation: a pretrained model's own, or else those of the data."""
    wanted, name, revision = config.data.image_size, str(config.model.name), config.model.revision
    if not config.is_pretrained:
        return {"image_size": list(wanted or reading.fit_within(median, _LONGEST_SIDE)), **data_stats}
    transformers, steps = hub.import_optional("transformers"), {}
    with hub.loading("model.name", name, revision):
        own = hub.config_of(name, revision)
        with suppress(OSError):  # it has no preprocessor
            steps = transformers.ImageProcessingMixin.get_image_processor_dict(name, revision=revision)[0]
    own, channels = getattr(own, "vision_config", own), getattr(own, "num_channels", 3)
    crop_size = steps.get("do_center_crop") and steps.get("crop_size")
    size = crop_size or steps.get("size") or getattr(own, "image_size", 224)
    if isinstance(size, dict):
        size = [size["height"], size["width"]] if "height" in size else size["shortest_edge"]
    stats = {key: np.resize(steps.get(f"image_{key}") or each, channels).tolist() for key, each in data_stats.items()}
    return {"image_size": list(wanted or np.resize(size, 2).tolist()), **stats}
