"""A small student learns the predictions of a frozen teacher, which stays out of the checkpoints."""

import torch
import torch.nn.functional as F
from torch import nn

import samerun as sr

TEMPERATURE = 2.0


def mlp(width, dropout):
    return nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Dropout(dropout), nn.Linear(width, 3))


def distil(model, x):
    wanted, logits = 10 * model["teacher"](x), model["student"](x)
    targets, predictions = (F.log_softmax(each / TEMPERATURE, dim=1) for each in (wanted, logits))
    loss = TEMPERATURE**2 * F.kl_div(predictions, targets, reduction="batchmean", log_target=True)
    return {"loss": loss, "y_pred": logits, "y": wanted.argmax(dim=1)}


def build(dropout=0.05, **options):
    sr.seed(0)
    x = torch.randn(1024, 4)
    # A real teacher would be loaded here. Its dropout stays off, since it stays in eval mode.
    model = nn.ModuleDict({"student": mlp(16, dropout), "teacher": sr.frozen(mlp(128, 0.5))})
    optimizer = torch.optim.AdamW(model["student"].parameters(), lr=0.02)
    settings = {"batch_size": 64, "epochs": 10, "run_dir": "runs/distillation"}
    return sr.Trainer(
        model, optimizer, step_fn=distil, metrics={"agreement": sr.metrics.Accuracy()}, **settings | options
    ), x


if __name__ == "__main__":
    trainer, x = build()
    trainer.fit(x)
    print(f"agreement with the teacher: {trainer.evaluate(x)['agreement']:.3f}")
