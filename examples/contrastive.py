"""Two encoders that learn to match views of one thing, as CLIP's do. The loss sees the whole batch on any layout."""

import torch
import torch.nn.functional as F
from torch import nn

import samerun as sr


class TwoTowers(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.images = nn.Sequential(nn.Linear(12, 32), nn.GELU(), nn.Dropout(dropout), nn.Linear(32, 8))
        self.texts = nn.Sequential(nn.Linear(6, 32), nn.GELU(), nn.Dropout(dropout), nn.Linear(32, 8))
        self.log_scale = nn.Parameter(torch.tensor(2.0))  # the learned temperature


def embed(model, batch):
    return F.normalize(model.images(batch[0])), F.normalize(model.texts(batch[1]))


def info_nce(model, embeddings):
    images, texts = embeddings
    logits = model.log_scale.exp() * images @ texts.T
    partners = torch.arange(len(logits), device=logits.device)
    loss = (F.cross_entropy(logits, partners) + F.cross_entropy(logits.T, partners)) / 2
    sr.log("matched", (logits.argmax(dim=1) == partners).double().mean())
    return loss


def build(dropout=0.05, **options):
    sr.seed(0)
    things = torch.randn(1024, 6)
    views = (things @ torch.randn(6, 12) / 3).tanh(), things + 0.05 * torch.randn(1024, 6)
    model = TwoTowers(dropout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    runtime = sr.Runtime(micro_batch_size=32)
    settings = {"batch_size": 128, "epochs": 10, "runtime": runtime, "run_dir": "runs/contrastive"}
    return sr.Trainer(model, optimizer, step_fn=sr.BatchLoss(embed, info_nce), **settings | options), views


if __name__ == "__main__":
    trainer, views = build()
    trainer.fit(views)
    print(f"share of images matched with their text, among 128: {trainer.evaluate(views)['matched']:.3f}")
