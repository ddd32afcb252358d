"""A recipe of your own: `samerun train examples/own_recipe/config.yaml`."""

import math

import torch
from torch import nn

import samerun as sr


def spirals(count: int, arms: int) -> tuple[torch.Tensor, torch.Tensor]:
    radius, arm = torch.rand(count), torch.randint(arms, (count,))
    angle = 4 * radius + 2 * math.pi * arm / arms + 0.2 * torch.randn(count)
    return radius[:, None] * torch.stack([angle.cos(), angle.sin()], dim=1), arm


def build(config) -> sr.Parts:
    # samerun has seeded every generator from train.seed, so the data and the first weights repeat.
    arms, width = config.data.arms, config.model.width
    return sr.Parts(
        model=nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU(), nn.Linear(width, arms)),
        train=spirals(config.data.points, arms),
        valid=spirals(300, arms),
        loss_fn=nn.CrossEntropyLoss(),
        metrics={"accuracy": sr.metrics.Accuracy()},
    )
