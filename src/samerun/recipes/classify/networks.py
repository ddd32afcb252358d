"""The built-in models. With several targets, the last layer concatenates the logits of all their heads."""

import torch
from torch import nn

from samerun.readers.images.reading import Size

from .config import Model

_MAX_WIDTH, _SMALLEST_SIDE = 512, 4
_FREQUENCIES, _FREQUENCY_SCALE, _AMPLITUDE = 8, 10.0, 0.15


def mlp(options: Model, inputs: int, outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in options.hidden:
        layers += [nn.Linear(inputs, width), nn.ReLU(), nn.Dropout(options.dropout)]
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


class MlpPair(nn.Module):
    """For regression on a table: the mean of two MLPs, which have a loss each so that their errors differ.

    The first learns smooth trends. The second is twice as wide, and also sees sines and cosines of each number, with
    which it learns sharp detail as boosted trees do (Gorishniy et al. 2022, "On Embeddings for Numerical Features").
    """

    def __init__(self, options: Model, numeric: int, inputs: int, outputs: int) -> None:
        super().__init__()
        wide = options.model_copy(update={"hidden": [2 * width for width in options.hidden]})
        self.frequencies = nn.Parameter(_FREQUENCY_SCALE * torch.randn(numeric, _FREQUENCIES))
        self.smooth = mlp(options, inputs, outputs)
        self.sharp = mlp(wide, inputs + 2 * self.frequencies.numel(), outputs)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """The numbers come first in `x`. In training the result is (samples, 2, outputs)."""
        phases = (x[:, : len(self.frequencies), None] * self.frequencies).flatten(1)
        waves = torch.cat([x, _AMPLITUDE * phases.sin(), _AMPLITUDE * phases.cos()], dim=1)
        both = torch.stack([self.smooth(x), self.sharp(waves)], dim=1)
        return both if self.training else both.mean(1)


def cnn(options: Model, channels: int, size: Size, outputs: int, *, has_norms: bool) -> nn.Sequential:
    """BatchNorm would make the result depend on the micro-batch. GroupNorm erases what regression needs: scale."""
    stages: list[nn.Module] = []
    while not stages or max(size) > _SMALLEST_SIDE:
        width = min(options.width << len(stages), max(_MAX_WIDTH, options.width))
        convolution = nn.Conv2d(channels, width, 3, padding=1, bias=not has_norms)
        norm = nn.GroupNorm(1, width) if has_norms else nn.Identity()
        stages.append(nn.Sequential(convolution, nn.MaxPool2d(2, ceil_mode=True), norm, nn.ReLU()))
        channels, size = width, (-(-size[0] // 2), -(-size[1] // 2))
    hidden = [nn.Linear(channels * size[0] * size[1], 8 * options.width), nn.ReLU(), nn.Dropout(options.dropout)]
    return nn.Sequential(*stages, nn.Flatten(), *hidden, nn.Linear(8 * options.width, outputs))
