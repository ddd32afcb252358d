"""The run behind the folders in tests/formats/. Run this file to add that of a new format version."""

from pathlib import Path

import torch
import toys

import samerun as sr
from samerun.base.files import FORMAT_VERSION

HOME = Path(__file__).parents[1] / "formats"
TRAIN, VALID, PAUSED_AT = toys.Noisy(40), toys.Noisy(11, seed=1), 7


def make(run):
    """With state in the model, the optimizer, a metric and the handlers."""
    model = toys.noisy_net()
    handlers = [
        sr.handlers.Ema(0.5),
        sr.handlers.EarlyStopping("loss", patience=9),
        sr.handlers.ReduceOnPlateau("accuracy", patience=1),
        sr.handlers.SkipNonFinite(),
        sr.handlers.RollBackOnSpike(every=6, window=10),
    ]
    subject = toys.trainer(
        run,
        model,
        torch.optim.AdamW(model.parameters(), lr=0.01, eps=1e-3),  # or it would amplify another processor's rounding
        schedule=sr.Schedule("cosine", warmup=2),
        metrics={"accuracy": sr.metrics.Accuracy()},
        checkpoints=sr.Checkpoints(keep=1, best="loss"),
        handlers=handlers,
    )
    sr.metrics.Accuracy().attach(subject, "accuracy")
    return subject


if __name__ == "__main__":
    folder = HOME / f"version-{FORMAT_VERSION}"
    folder.mkdir(parents=True)
    toys.paused_at(make(folder), PAUSED_AT).fit(TRAIN, VALID)
    for name in ("report.html", "train.log", ".lock"):  # large, or about this machine
        (folder / name).unlink()
