"""A float64 tagger with ragged targets and every awkward kind of parameter, and a plain loop that trains it."""

import torch
import torch.nn.functional as F
from torch import nn

import samerun as sr

WORDS, LENGTH, WIDTH = 7, 5, 6
RARE = 6  # a word that only a few samples start with


class Block(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.drop = nn.LayerNorm(WIDTH), nn.Dropout(dropout)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, hidden):
        return hidden + self.drop(self.down(self.up(self.norm(hidden)).tanh()))


class Tagger(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(4))
        self.head = nn.Linear(WIDTH, WORDS)
        self.head.weight = self.embed.weight
        self.temperature = nn.Parameter(torch.ones(()))
        self.never_used = nn.Linear(2, 1)
        self.blocks[0].norm.requires_grad_(False)

    def reset_parameters(self):
        nn.init.ones_(self.temperature)

    def forward(self, words):
        hidden = self.blocks[0](self.embed(words))
        is_rare = words[:, 0] == RARE
        if is_rare.any():  # so some ranks skip this block, and in some updates all do
            hidden = torch.where(is_rare[:, None, None], self.blocks[1](hidden), hidden)
        return self.head(self.blocks[2](hidden)) * self.temperature  # and the last block is never called


def tagger(dropout=0.0, seed=0, dtype=torch.float64):
    sr.seed(seed)
    return Tagger(dropout).to(dtype)


def sentences(count, seed=0):
    """Some have no target at all."""
    generator = torch.Generator().manual_seed(seed)
    words = torch.randint(WORDS, (count, LENGTH), generator=generator)
    lengths = torch.randint(LENGTH + 1, (count, 1), generator=generator).index_fill(0, torch.tensor(0), LENGTH)
    return words, (words.roll(1, 1) % 3).masked_fill(torch.arange(LENGTH) >= lengths, -100)


def in_order(data):
    return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data))


def step(model, batch):
    logits = model(batch[0])
    sr.log("mean_logit", logits.mean())
    terms = {"tags": F.cross_entropy(logits.mT, batch[1]), "size": 0.01 * logits.square().mean()}
    return {"loss": terms, "y_pred": logits.mT, "y": batch[1]}


def count(batch):
    return {"tags": (batch[1] != -100).sum()}


def adamw(model, **options):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == 2], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim != 2], "weight_decay": 0.01, "lr": 0.02},
    ]
    return torch.optim.AdamW(groups, lr=0.01, **options)


def trainer(runtime, run_dir=None, model=None, optimizer=adamw, **options):
    """Four steps to an epoch on `sentences(22)`, the last of them with one sample."""
    model = tagger() if model is None else model
    defaults = {"step_fn": step, "count_fn": count, "batch_size": 7, "epochs": 2, "max_grad_norm": 0.5}
    return sr.Trainer(model, optimizer(model), runtime=runtime, run_dir=run_dir, **(defaults | options))


def by_hand(data, epochs=2):
    """The weights, and each update's loss and gradient norm."""
    model = tagger()
    optimizer, losses, norms = adamw(model), [], []
    for batch in list(zip(data[0].split(7), data[1].split(7), strict=True)) * epochs:
        terms = step(model, batch)["loss"]
        loss = terms["size"] + (terms["tags"] if count(batch)["tags"] else 0)
        optimizer.zero_grad()
        loss.backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.5).item())
        optimizer.step()
        losses.append(loss.item())
    return model.state_dict(), losses, norms


def assert_close(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=1e-10)
