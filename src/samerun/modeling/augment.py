"""Augmentation. Its numbers are drawn for each sample as it is read, and applied to a whole batch on the device."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field

from samerun.base import seeds
from samerun.config.section import Section, Share


class Augment(Section):
    shift: Share = 0.06
    """The most that an image moves, as a share of its size."""
    zoom: float = Field(default=0.1, ge=0, lt=1)
    """The most that it grows or shrinks, as a share."""
    rotate: float = Field(default=10, ge=0, le=180)
    """The most that it turns, in degrees."""
    flip: Literal["none", "horizontal", "both"] = "none"
    """none, horizontal or both. A mirrored digit or letter is another one."""
    brightness: Share = 0.1
    """The most that it gets brighter or darker, as a share."""

    def draw(self) -> torch.Tensor:
        """A row of `warp`'s `changes`."""
        turn, zoom, across, down, light, *flips = seeds.rng().uniform(-1, 1, 7)
        angle, scale = math.radians(turn * self.rotate), 1 + zoom * self.zoom
        x = math.copysign(scale, flips[0]) if self.flip != "none" else scale
        y = math.copysign(scale, flips[1]) if self.flip == "both" else scale
        cos, sin, reach = math.cos(angle), math.sin(angle), 2 * self.shift
        matrix = [x * cos, -y * sin, across * reach, x * sin, y * cos, down * reach]
        return torch.tensor([*matrix, 1 + light * self.brightness], dtype=torch.float32)


def warp(images: torch.Tensor, changes: torch.Tensor) -> torch.Tensor:
    moved = F.grid_sample(images, _grid(images, changes), padding_mode="border", align_corners=False)
    return moved * changes[:, 6, None, None, None]


def warp_labels(labels: torch.Tensor, changes: torch.Tensor, outside: int) -> torch.Tensor:
    """Each pixel's label goes where `warp` takes the pixel."""
    above_zero = (labels - outside).float()[:, None]
    return F.grid_sample(above_zero, _grid(above_zero, changes), "nearest", align_corners=False)[:, 0].long() + outside


def _grid(images: torch.Tensor, changes: torch.Tensor) -> torch.Tensor:
    count, _, height, width = images.shape
    # The grid runs from -1 to 1 along both sides, so a turn would shear an image that is not square.
    aspect = changes.new_tensor([[1, height / width, 1], [width / height, 1, 1]])
    with torch.autocast(images.device.type, enabled=False):  # half precision cannot tell pixels apart
        return F.affine_grid(changes[:, :6].view(-1, 2, 3) * aspect, [count, 1, height, width], align_corners=False)
