"""A GAN with two optimizers, on the bare Engine. It learns to draw points on a ring."""

import torch
from torch import nn
from torch.nn.functional import softplus

import samerun as sr

sr.seed(0)
generator = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2))
critic = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
for_generator, for_critic = (torch.optim.Adam(net.parameters(), 2e-3, (0.5, 0.99)) for net in (generator, critic))
ring = 2 * nn.functional.normalize(torch.randn(6400, 2)) + 0.05 * torch.randn(6400, 2)


def descend(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def step(engine, real):
    fake = generator(torch.randn(len(real), 4))
    return {
        "critic": descend(for_critic, (softplus(-critic(real)) + softplus(critic(fake.detach()))).mean()),
        "generator": descend(for_generator, softplus(-critic(fake)).mean()),
        "off_ring": (fake.detach().norm(dim=1) - 2).abs().mean(),
    }


engine = sr.Engine(step)
sr.metrics.Average(lambda output: output["off_ring"]).attach(engine, "distance")
objects = {"generator": generator, "critic": critic, "for_generator": for_generator, "for_critic": for_critic}
sr.handlers.Checkpoint(objects, "runs/gan", every="200 steps").attach(engine)
sr.handlers.ProgressBar().attach(engine)

state = engine.run(torch.utils.data.DataLoader(ring, batch_size=128, shuffle=True), max_epochs=20)
print(f"mean distance from the ring: {state.metrics['distance']:.3f}")
