"""Muon for the hidden matrices and AdamW for the rest. A list of optimizers steps on one loss."""

import torch
from torch import nn

import samerun as sr


def build(dropout=0.1, **options):
    sr.seed(0)
    x = torch.randn(1024, 2)
    quadrants = (x[:, 0] > 0).long() + 2 * (x[:, 1] > 0).long()
    hidden = nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Dropout(dropout), nn.Linear(32, 32), nn.GELU())
    model = nn.Sequential(nn.Linear(2, 32), hidden, nn.Linear(32, 4))
    matrices = [parameter for parameter in hidden.parameters() if parameter.ndim == 2]
    rest = [parameter for parameter in model.parameters() if all(parameter is not each for each in matrices)]
    optimizers = [torch.optim.Muon(matrices, lr=0.02), torch.optim.AdamW(rest, lr=0.01)]
    settings = {"batch_size": 64, "epochs": 8, "schedule": sr.Schedule("cosine"), "run_dir": "runs/muon"}
    trainer = sr.Trainer(
        model,
        optimizers,
        loss_fn=nn.CrossEntropyLoss(),
        max_grad_norm=1.0,  # of all gradients together
        metrics={"accuracy": sr.metrics.Accuracy()},
        **settings | options,
    )
    return trainer, (x, quadrants)


if __name__ == "__main__":
    trainer, data = build()
    trainer.fit(data)
    print(f"accuracy: {trainer.evaluate(data)['accuracy']:.3f}")
