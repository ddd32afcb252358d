"""The time of an update on small models, beside a bare loop and other trainers."""

import copy
import functools
import os
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
os.environ |= {"TTY_COMPATIBLE": "1", "TERM": "xterm"}  # so that the bars are drawn, although nobody sees them

import loops
import torch
import torch.nn.functional as F
from race import race, timed
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

BATCH = 64
LOOPS = {
    "A bare loop": loops.bare,
    "samerun": loops.samerun,
    "Lightning": loops.lightning_trainer,
    "Ignite": loops.ignite,
    "Hugging Face Trainer": loops.hugging_face,
}


def mlp():
    return nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))


def cnn():
    def block(inputs, outputs):
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(3, 16), *block(16, 32), *block(32, 64), nn.Flatten(), nn.Linear(64 * 4 * 4, 10))


def samples(count, *shape):
    """A third of the labels are drawn again, so that every trainer can reach the same floor."""
    torch.manual_seed(0)
    y = torch.randint(10, (count,))
    x = torch.randn(count, *shape) + torch.randn(10, shape[0], *[1] * len(shape[1:]))[y]
    return x, torch.where(torch.rand(count) < 1 / 3, torch.randint(10, (count,)), y)


class Augmented(Dataset):
    """A random crop, flip and brightness."""

    def __init__(self, x, y):
        self.x, self.y = x, y

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        top, left = torch.randint(9, (2,)).tolist()
        image = F.pad(self.x[index], [4] * 4, "reflect")[:, top : top + 32, left : left + 32]
        return (image.flip(2) if torch.rand(()) < 0.5 else image) * (0.95 + 0.1 * torch.rand(())), self.y[index]


class Ready:
    """Lightning would take a plain list of batches for a list of loaders."""

    def __init__(self, batches):
        self.batches = batches

    def __len__(self):
        return len(self.batches)

    def __iter__(self):
        return iter(self.batches)


def run(loop, build, loader, epochs, data, scale):
    """The whole call is timed, with whatever a trainer does at its start and its end."""
    torch.manual_seed(0)
    model = build()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    with (
        tempfile.TemporaryDirectory() as folder,
        Path(os.devnull).open("w") as nowhere,
        redirect_stdout(nowhere),
        redirect_stderr(nowhere),
    ):
        seconds = timed(loop, model, optimizer, copy.copy(loader), epochs, folder)  # each starts its own workers
    with torch.no_grad():
        loss = F.cross_entropy(model.eval()(data[0][:1000]), data[1][:1000]).item()
    return scale * seconds / (epochs * len(loader)), loss


def compare(title, loaders, build, epochs, data, unit, tolerance, rounds=7):
    """`loaders` has one for each loop that takes part."""
    scale = {"µs": 1e6, "ms": 1e3}[unit]
    runs = {name: functools.partial(run, LOOPS[name], build, loaders[name], epochs, data, scale) for name in loaders}
    race(title, runs, rounds=rounds, unit=unit, tolerance=tolerance)


def ready_batches():
    data = samples(1000 * BATCH, 64)
    batches = list(zip(*(column.split(BATCH) for column in data), strict=True))
    loaders = dict.fromkeys(LOOPS, Ready(batches)) | {"samerun": DataLoader(batches, batch_size=None)}
    compare("An update of a tiny MLP, on batches that are ready", loaders, mlp, 8, data, "µs", 1e-5)


def tensor_dataset():
    data = samples(1000 * BATCH, 64)
    loader = DataLoader(TensorDataset(*data), BATCH, shuffle=True)
    loaders = dict.fromkeys(["A bare loop", "samerun"], loader)
    compare("An update of that MLP, on a shuffled TensorDataset", loaders, mlp, 4, data, "µs", 0.02)


def augmentation():
    data = samples(100 * BATCH, 3, 32, 32)
    loader = DataLoader(Augmented(*data), BATCH, shuffle=True, num_workers=2, persistent_workers=True)
    loaders = dict.fromkeys(["A bare loop", "samerun", "Lightning"], loader)
    compare("An update of a CNN, with augmentation in two workers", loaders, cnn, 2, data, "ms", 0.05, rounds=15)


if __name__ == "__main__":
    for work in (ready_batches, tensor_dataset, augmentation):
        if work.__name__ in sys.argv or not sys.argv[1:]:
            work()
