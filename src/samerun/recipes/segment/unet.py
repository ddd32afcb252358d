"""U-Nets for the plane and the sphere, which differ in their blocks and in how they change resolution.

Every operation is smooth: at the kink of a ReLU or a max, a rounding difference would flip a whole gradient term.
"""

import itertools
import math
from collections.abc import Callable
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from . import icosahedron
from .config import Model


class _UNet(nn.Module):
    _no_split_modules: ClassVar[list[str]] = ["_PlaneBlock", "_SphereBlock"]

    def __init__(self, block: Callable[[int, int, int], nn.Module], channels: int, options: Model) -> None:
        super().__init__()
        widths, size = [options.width << level for level in range(options.depth)], options.kernel_size
        self.down = nn.ModuleList(block(*pair, size) for pair in itertools.pairwise([channels, *widths]))
        self.up = nn.ModuleList(block(coarse + fine, fine, size) for coarse, fine in itertools.pairwise(widths[::-1]))


class PlaneUNet(_UNet):
    """From (samples, channels, height, width) of any size to a score for each class and pixel."""

    def __init__(self, channels: int, classes: int, options: Model) -> None:
        super().__init__(_PlaneBlock, channels, options)
        self.head = nn.Conv2d(options.width, classes, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        (height, width), multiple = x.shape[2:], 1 << len(self.up)
        x, skipped = F.pad(x, [0, -width % multiple, 0, -height % multiple]), []
        for level, block in enumerate(self.down):
            skipped.append(x := block(F.avg_pool2d(x, 2) if level else x))
        for block, fine in zip(self.up, skipped[-2::-1], strict=True):
            x = block(torch.cat([F.interpolate(x, scale_factor=2.0), fine], 1))
        return torch.as_tensor(self.head(x)[:, :, :height, :width])


class SphereUNet(_UNet):
    """From (samples, channels, vertices) to a score for each class and vertex."""

    def __init__(self, channels: int, classes: int, options: Model, level: int) -> None:
        super().__init__(_SphereBlock, channels, options)
        levels = range(level, level - options.depth, -1)
        self.laplacians = nn.ModuleList(Stencil(*icosahedron.scaled_laplacian(each)) for each in levels)
        self.pools = nn.ModuleList(Stencil(*icosahedron.pooling(each)) for each in levels[:-1])
        self.unpools = nn.ModuleList(Stencil(*icosahedron.unpooling(each)) for each in levels[:-1])
        self.head = nn.Linear(options.width, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x, skipped = x.permute(2, 0, 1), []
        for level, block in enumerate(self.down):
            skipped.append(x := block(self.pools[level - 1](x) if level else x, self.laplacians[level]))
        for block, level in zip(self.up, reversed(range(len(self.up))), strict=True):
            x = block(torch.cat([self.unpools[level](x), skipped[level]], 2), self.laplacians[level])
        return torch.as_tensor(self.head(x).permute(1, 2, 0))


class Stencil(nn.Module):
    """A sparse matrix, as the columns and values of each row. It is applied to (vertices, samples, channels)."""

    columns: torch.Tensor
    values: torch.Tensor

    def __init__(self, columns: icosahedron.Array, values: icosahedron.Array) -> None:
        super().__init__()
        self.register_buffer("columns", torch.tensor(columns), persistent=False)
        self.register_buffer("values", torch.tensor(values, dtype=torch.float32), persistent=False)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows = x.flatten(1).to(self.values.dtype)
        sums = F.embedding_bag(self.columns, rows, mode="sum", per_sample_weights=self.values)
        return sums.view(len(sums), *x.shape[1:])


class ChebyshevConvolution(nn.Module):
    """A polynomial of the Laplacian for each pair of channels (Defferrard et al., 2016)."""

    def __init__(self, inputs: int, outputs: int, terms: int) -> None:
        super().__init__()
        self._terms = terms
        self.mix = nn.Linear(terms * inputs, outputs)

    def forward(self, x: torch.Tensor, laplacian: nn.Module) -> torch.Tensor:
        terms = [x]
        while len(terms) < self._terms:
            terms.append(2 * laplacian(terms[-1]) - terms[-2] if len(terms) > 1 else laplacian(x))
        return torch.as_tensor(self.mix(torch.cat(terms, 2)))


def _norm(channels: int) -> nn.Module:
    """Not BatchNorm, which would make the result depend on the micro-batch."""
    return nn.GroupNorm(math.gcd(channels, 4), channels)


class _PlaneBlock(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, size: int) -> None:
        super().__init__()
        for channels in (inputs, outputs):
            self.extend([nn.Conv2d(channels, outputs, size, padding="same"), _norm(outputs), nn.SiLU()])

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = x.contiguous(memory_format=torch.channels_last)  # in which convolutions are faster
        for layer in self:
            x = layer(x)
        return x


class _SphereBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, terms: int) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(ChebyshevConvolution(each, outputs, terms) for each in (inputs, outputs))
        self.norms = nn.ModuleList(_norm(outputs) for _ in range(2))

    def forward(self, x: torch.Tensor, laplacian: nn.Module) -> torch.Tensor:
        for convolution, norm in zip(self.convolutions, self.norms, strict=True):
            x = F.silu(norm(convolution(x, laplacian).permute(1, 2, 0)).permute(2, 0, 1))
        return x
