"""Image augmentation. Its parameters are sampled as each image is read, and applied to a whole batch at once."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field

from samerun.base import seeds
from samerun.config.section import Fraction, Section


class Augment(Section):
    shift: Fraction = 0.06
    """The largest shift, as a fraction of the image's size."""
    zoom: float = Field(default=0.1, ge=0, lt=1)
    """The largest change of scale, as a fraction."""
    rotate: float = Field(default=10, ge=0, le=180)
    """The largest rotation, in degrees."""
    flip: Literal["none", "horizontal", "both"] = "none"
    """none, horizontal or both. Flipping can change the class of a digit or letter."""
    brightness: Fraction = 0.1
    """The largest change of brightness, as a fraction."""

    def sample_params(self) -> torch.Tensor:
        """One row of `warp`'s `params`: a 2 by 3 affine matrix and a brightness factor."""
        rotation, zoom, shift_x, shift_y, brightness, *flips = seeds.rng().uniform(-1, 1, 7)
        angle, scale = math.radians(rotation * self.rotate), 1 + zoom * self.zoom
        x = math.copysign(scale, flips[0]) if self.flip != "none" else scale
        y = math.copysign(scale, flips[1]) if self.flip == "both" else scale
        cos, sin, reach = math.cos(angle), math.sin(angle), 2 * self.shift
        matrix = [x * cos, -y * sin, shift_x * reach, x * sin, y * cos, shift_y * reach]
        return torch.tensor([*matrix, 1 + brightness * self.brightness], dtype=torch.float32)


def warp(images: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
    moved = F.grid_sample(images, _grid(images, params), padding_mode="border", align_corners=False)
    return moved * params[:, 6, None, None, None]


def warp_labels(labels: torch.Tensor, params: torch.Tensor, outside: int) -> torch.Tensor:
    """Moves each pixel's label as `warp` moves the pixel. Labels from outside the image become `outside`."""
    above_zero = (labels - outside).float()[:, None]
    return F.grid_sample(above_zero, _grid(above_zero, params), "nearest", align_corners=False)[:, 0].long() + outside


def _grid(images: torch.Tensor, params: torch.Tensor) -> torch.Tensor:
    count, _, height, width = images.shape
    # The grid runs from -1 to 1 along both sides, so a rotation would shear an image that is not square.
    aspect = params.new_tensor([[1, height / width, 1], [width / height, 1, 1]])
    with torch.autocast(images.device.type, enabled=False):  # half precision is too coarse for pixel coordinates
        return F.affine_grid(params[:, :6].view(-1, 2, 3) * aspect, [count, 1, height, width], align_corners=False)
