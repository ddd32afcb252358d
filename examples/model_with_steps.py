"""A model that brings its own train_step and test_step: a classifier that also learns to redraw its input."""

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset, random_split

import samerun as sr


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(64, 48), nn.ReLU())
        self.head, self.decoder = nn.Linear(48, 10), nn.Linear(48, 64)

    def train_step(self, batch):
        x, y = batch
        return self.test_step((x + 0.1 * torch.randn_like(x), y))

    def test_step(self, batch):
        x, y = batch
        with sr.timer("encoder"):
            code = self.encoder(x)
        sr.log("active_units", (code > 0).float().mean())
        logits = self.head(code)
        terms = {"label": F.cross_entropy(logits, y), "redraw": F.mse_loss(self.decoder(code), x)}
        return {"loss": terms, "y_pred": logits, "y": y}


sr.seed(0)
x, y = load_digits(return_X_y=True)
train, valid = random_split(TensorDataset(torch.tensor(x / 16).float(), torch.tensor(y)), [0.8, 0.2])
model = Classifier()
trainer = sr.Trainer(
    model,
    torch.optim.AdamW(model.parameters(), lr=0.02),
    batch_size=64,
    epochs=15,
    schedule=sr.Schedule("cosine", warmup="5%"),
    metrics={"accuracy": sr.metrics.Accuracy(), "f1": sr.metrics.F1()},
    checkpoints=sr.Checkpoints(best="f1"),
    handlers=[sr.handlers.Ema(0.9), sr.handlers.EarlyStopping("f1", patience=5)],
    run_dir="runs/model-with-steps",
)
state = trainer.fit(train, valid)
print(f"accuracy: {state.metrics['accuracy']:.3f}")
