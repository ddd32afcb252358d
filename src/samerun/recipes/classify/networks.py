"""The built-in models. With several targets, the last layer concatenates the logits of all their heads."""

from torch import nn

from samerun.readers.images.reading import Size

from .config import Model

_MAX_WIDTH, _SMALLEST_SIDE = 512, 4


def mlp(options: Model, inputs: int, outputs: int) -> nn.Sequential:
    layers: list[nn.Module] = []
    for width in options.hidden:
        layers += [nn.Linear(inputs, width), nn.ReLU(), nn.Dropout(options.dropout)]
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, outputs))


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
