"""An image on its way to the logs."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from samerun.base.errors import ConfigError

_CHANNELS = (1, 3, 4)


@dataclass(frozen=True)
class Picture:
    png: bytes

    @classmethod
    def of(cls, value: Any, name: str) -> "Picture":
        """From a Pillow image, or pixels as (H, W), (C, H, W) or (H, W, C): floats from 0 to 1, or 0 to 255."""
        from PIL import Image, PngImagePlugin

        image = value if isinstance(value, Image.Image) else Image.fromarray(_pixels(value, name))
        buffer, texts = io.BytesIO(), PngImagePlugin.PngInfo()
        if isinstance(description := image.info.get("Description"), str):
            texts.add_itxt("Description", description.encode(errors="replace"))
        (image if image.mode in ("L", "RGB", "RGBA") else image.convert("RGBA")).save(buffer, "PNG", pnginfo=texts)
        return cls(buffer.getvalue())

    @property
    def description(self) -> str:
        """What the Pillow image had in `info["Description"]`."""
        from PIL import Image

        return str(Image.open(io.BytesIO(self.png)).info.get("Description", ""))

    @property
    def size(self) -> tuple[int, int]:
        """Width and height, from the PNG's header."""
        return int.from_bytes(self.png[16:20]), int.from_bytes(self.png[20:24])


def _pixels(value: Any, name: str) -> np.ndarray:
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    pixels: Any = value if isinstance(value, np.ndarray) else np.empty(0)
    if pixels.ndim == 3 and pixels.shape[0] in _CHANNELS:
        pixels = pixels.transpose(1, 2, 0)
    if not (pixels.ndim == 2 or (pixels.ndim == 3 and pixels.shape[2] in _CHANNELS)) or pixels.size == 0:
        what = f"has shape {value.shape}" if isinstance(value, np.ndarray) else f"is a {type(value).__name__}"
        raise ConfigError(f"Cannot log {name!r}, which {what}. Log one number, a text, or one image as (C, H, W).")
    scaled = np.nan_to_num(pixels) * 255.0 if pixels.dtype.kind in "fb" else pixels
    whole: np.ndarray = np.rint(scaled).clip(0, 255).astype(np.uint8)
    return whole[:, :, 0] if whole.shape[2:] == (1,) else whole
