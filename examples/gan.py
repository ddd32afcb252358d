"""A GAN with a gradient penalty, which learns to draw points on a ring. It has two optimizers and an update_fn."""

import torch
from torch import nn
from torch.nn.functional import softplus

import samerun as sr


def mlp(inputs, outputs, dropout):
    return nn.Sequential(
        nn.Linear(inputs, 64), nn.ReLU(), nn.Dropout(dropout), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs)
    )


def critic_loss(model, batch):
    real, noise = batch[0].clone().requires_grad_(), batch[1]
    scores = model["critic"](real)
    (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
    fake = model["generator"](noise).detach()
    critic = (softplus(-scores) + softplus(model["critic"](fake))).mean()
    return {"loss": {"critic": critic, "penalty": 0.05 * slope.square().sum(dim=1).mean()}}


def generator_loss(model, noise):
    fake = model["generator"](noise)
    sr.log("off_ring", (fake.norm(dim=1) - 2).abs().mean())
    return softplus(-model["critic"](fake)).mean()


def update(u):
    # Noise that is drawn here is the same on every rank, and however the batch is split.
    noise = torch.randn(len(u.batch), 4)
    u.backward(critic_loss, batch=(u.batch, noise))
    u.step("critic")
    if u.iteration % 2 == 0:
        u.backward(generator_loss, batch=noise)
        u.step("generator")


def build(dropout=0.0, **options):
    sr.seed(0)
    ring = 2 * nn.functional.normalize(torch.randn(1280, 2)) + 0.05 * torch.randn(1280, 2)
    model = nn.ModuleDict({"generator": mlp(4, 2, 0.0), "critic": mlp(2, 1, dropout)})
    optimizers = {name: torch.optim.Adam(part.parameters(), 3e-3, (0.5, 0.99)) for name, part in model.items()}
    settings = {"batch_size": 64, "epochs": 50, "schedule": sr.Schedule("linear"), "run_dir": "runs/gan"}
    return sr.Trainer(model, optimizers, update_fn=update, **settings | options), ring


if __name__ == "__main__":
    trainer, ring = build()
    trainer.fit(ring)
    points = trainer.predict(torch.randn(1000, 4), lambda model, noise: model["generator"](noise))
    print(f"mean distance from the ring: {(points.norm(dim=1) - 2).abs().mean():.3f}")
