"""A float32 model with all that could make bits depend on the layout, and a run's every bit, for `bitwise`."""

from pathlib import Path

import torch
import torch.nn.functional as F
import toys
from torch import nn

import samerun as sr
from samerun.base import nested
from samerun.checkpoint.finding import open_checkpoint
from samerun.parallel import ordered_sum

WORDS, LENGTH = 11, 4

# Each is a number of processes, and the options of Runtime.
LAYOUTS = {
    "one": (1, {}),
    **{f"replicas{count}": (count, {}) for count in (2, 3, 4)},
    **{f"shards{count}": (count, {"shard": True}) for count in (2, 3, 4)},
    "hybrid4": (4, {"shard_size": 2}),
}


def runtime(layout, micro=2, bucket=512, **options):
    """Also makes the buckets of this process so small that a tiny model has many, until the test ends."""
    ordered_sum.BUCKET_BYTES = dict.fromkeys(ordered_sum.BUCKET_BYTES, bucket)
    ordered_sum.GATHERS_BY_BROADCAST = ("cpu",) * (LAYOUTS[layout][0] % 2)  # even counts gather as GPUs do
    usual = {"device": "cpu", "timeout": "60 seconds", "bitwise": True, "micro_batch_size": micro, "progress": False}
    return sr.Runtime(**(usual | LAYOUTS[layout][1] | options))


class Block(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.up, self.norm, self.down = nn.Linear(width, 19), nn.BatchNorm1d(19), nn.Linear(19, width)
        self.drop = nn.Dropout(dropout)

    def forward(self, hidden):
        return hidden + self.drop(self.down(self.norm(self.up(hidden).flatten(0, 1)).tanh()).view_as(hidden))


class Model(nn.Module):
    """Each micro-batch takes a way of its own through the blocks: it skips some, repeats some, or turns back."""

    def __init__(self, width, dropout):
        super().__init__()
        self.embed, self.places = nn.Embedding(WORDS, width), nn.Parameter(torch.randn(1, LENGTH, width))
        self.blocks = nn.ModuleList(Block(width, dropout) for _ in range(4))
        self.blocks[2].norm.momentum = None
        self.head = nn.Linear(width, WORDS)
        self.head.weight = self.embed.weight
        self.temperature, self.never_used = nn.Parameter(torch.ones(())), nn.Linear(2, 1)
        self.blocks[0].up.bias.requires_grad_(False)

    def forward(self, words):
        hidden = self.embed(words) + self.places
        for number in [(0, 2), (0, 2), (0, 1, 2), (2, 0), (0, 2, 0)][words[0, 0] % 5]:
            hidden = self.blocks[number](hidden)
        return self.head(hidden) * self.temperature


def model(width=9, dropout=0.2):
    sr.seed(0)
    return Model(width, dropout)


def sentences(count, seed=0):
    """Words, labels of which some are ignored, and weights whose sums round."""
    generator = torch.Generator().manual_seed(seed)
    words = torch.randint(WORDS, (count, LENGTH), generator=generator)
    is_ignored = torch.rand(count, LENGTH, generator=generator).index_fill(0, torch.tensor(0), 1) < 0.4
    weights = torch.rand(count, generator=generator, dtype=torch.float64)
    return words, words.roll(1, 1).masked_fill(is_ignored, -100), weights


def step(model, batch):
    words, labels, weights = batch
    logits = model(words).float()
    sr.log("weight", weights.mean())
    sr.log("first", f"{words[0].tolist()}")
    size = (logits.square().mean((1, 2)) * weights.float()).sum() / weights.sum().float()
    return {"loss": {"tags": F.cross_entropy(logits.mT, labels), "size": 0.01 * size}, "y_pred": logits.mT, "y": labels}


def count(batch):
    return {"tags": (batch[1] != -100).sum(), "size": batch[2].sum()}


def adamw(model, **options):
    matrices, others = ([each for each in model.parameters() if (each.ndim == 2) == is_it] for is_it in (True, False))
    return torch.optim.AdamW([{"params": matrices}, {"params": others, "weight_decay": 0.1}], lr=0.02, **options)


def _spread(output):
    return output["y_pred"].double().exp().mean((1, 2))


def trainer(runtime, run_dir, net=None, optimizer=adamw, **options):
    net = model() if net is None else net
    kept = sr.metrics.EpochMetric(lambda y_pred, y: y_pred.cumsum(0).sum().item(), lambda each: (_spread(each),) * 2)
    usual = {
        "step_fn": step,
        "count_fn": count,
        "batch_size": 9,
        "epochs": 2,
        "max_grad_norm": 0.5,
        "metrics": {"accuracy": sr.metrics.Accuracy(), "spread": sr.metrics.Average(_spread), "kept": kept},
        "checkpoints": sr.Checkpoints(every=2, best="loss"),
        "handlers": [sr.handlers.Ema(0.7)],
    }
    subject = sr.Trainer(net, optimizer(net), runtime=runtime, run_dir=run_dir, **(usual | options))
    if "step_fn" not in options:
        sr.metrics.Average(_spread).attach(subject, "spread")
        sr.metrics.Accuracy().attach(subject, "accuracy")
        sr.metrics.RunningAverage(output_transform=_spread).attach(subject, "lately")
    return subject


def as_bytes(tree):
    """Unlike numbers, bytes tell -0.0 from 0.0, and a NaN equals itself."""

    def of_leaf(leaf):
        is_tensor = isinstance(leaf, torch.Tensor)
        return leaf.to_dense().contiguous().view(-1).view(torch.uint8).numpy().tobytes() if is_tensor else repr(leaf)

    return nested.map_leaves(of_leaf, tree)


def bits_of(run, optimizers=("optimizer",)):
    """All that the promise names, from the run's files."""
    last, record = open_checkpoint(toys.checkpoint(run, toys.saved_steps(run)[-1])), toys.record(run)
    found = {
        "history": toys.history(run),
        "weights": last.section("model"),
        **{name: last.section(name)["state"] for name in optimizers},
        "final": toys.weights(run),
        "best": toys.weights(run, "best") if Path(run, "best").exists() else None,
        **{name: record[name] for name in ("status", "step", "fingerprint")},
        "best step": record["best"],
    }
    return as_bytes(found)


def assert_same_bits(one, other, optimizers=("optimizer",)):
    ours, theirs = bits_of(one, optimizers), bits_of(other, optimizers)
    for name in ours:
        assert ours[name] == theirs[name], f"{one} and {other} differ in their {name}"
