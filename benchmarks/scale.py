"""Each rank's memory under sharding, and the speed of two processes beside a hand-written DDP loop. Linux only."""

import ctypes
import functools
import itertools
import os
import sys
import tempfile
import threading
import time
from contextlib import redirect_stdout
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["CUDA_VISIBLE_DEVICES"] = ""

import torch
import torch.nn.functional as F
from race import race
from torch import nn

import samerun as sr
from samerun.parallel import shards
from samerun.parallel.launcher import launch
from samerun.parallel.world import join

WORDS, LENGTH = 256, 64
ROUNDS, WARM_UP = 9, 3
M_MMAP_THRESHOLD = -3


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.attention, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        heads = self.attention(self.norms[0](x)).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


def transformer(width, depth):
    return nn.Sequential(nn.Embedding(WORDS, width), *(Block(width) for _ in range(depth)), nn.Linear(width, WORDS))


def texts(count):
    words = torch.randint(WORDS, (count, LENGTH))
    return words, words.roll(1, 1)


def next_word_loss(logits, words):
    return F.cross_entropy(logits.flatten(0, 1), words.flatten())


def anonymous_megabytes():
    """What the process holds, without the files that it has mapped."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1024


def watch_growth():
    """Returns a function that gives the most by which the process has grown since, in MB."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 16)  # or glibc would hold on to what has been freed
    before = anonymous_megabytes()
    peak = [before]

    def watch():
        while True:
            peak[0] = max(peak[0], anonymous_megabytes())
            time.sleep(0.005)

    threading.Thread(target=watch, daemon=True).start()
    return lambda: peak[0] - before


def memory(folder):
    peers, growth = join().peers, watch_growth()
    sr.seed(0)
    with torch.device("meta"):
        model = transformer(768, 12)
    optimizer = torch.optim.AdamW(model.parameters())
    for steps in (2, 4):  # the second call resumes
        runtime, saving = (
            sr.Runtime(shard=True, micro_batch_size=1, log_level="error"),
            sr.Checkpoints(best="loss", keep=1),
        )
        options = {"batch_size": 4, "steps": steps, "runtime": runtime, "checkpoints": saving, "run_dir": folder}
        sr.Trainer(model, optimizer, loss_fn=next_word_loss, **options).fit(texts(8), texts(2))
        held = [model.parameters(), (each for state in optimizer.state.values() for each in state.values())]
        own = [sum(shards.local(tensor).nbytes for tensor in tensors) / 2**20 for tensors in held]
        optimizer.state.clear()
        optimizer.zero_grad()
    by_rank = peers.gather("the figures", [*own, growth()])
    if peers.rank == 0:
        print(f"| {peers.size} | " + " | ".join(f"{max(each):,.0f} MB" for each in zip(*by_rank, strict=True)) + " |")
    return 0


def by_hand(model, loss_fn, data, batch_size):
    """Returns the time at which each update ended."""
    wrapped, optimizer = nn.parallel.DistributedDataParallel(model), torch.optim.AdamW(model.parameters())
    ends = []
    for x, y in zip(*(column.split(batch_size) for column in data), strict=True):
        loss = loss_fn(wrapped(x.chunk(2)[sr.rank()]), y.chunk(2)[sr.rank()])
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        ends.append(time.perf_counter())
    return ends


def by_trainer(folder, model, loss_fn, data, batch_size):
    options = {"batch_size": batch_size, "epochs": 1, "max_grad_norm": 1.0, "runtime": sr.Runtime(log_level="error")}
    trainer = sr.Trainer(model, torch.optim.AdamW(model.parameters()), loss_fn=loss_fn, run_dir=folder, **options)
    ends = []
    trainer.add_event_handler(sr.Events.ITERATION_COMPLETED, lambda: ends.append(time.perf_counter()))
    trainer.fit(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*data)))
    return ends


# Each is a model, its loss, its data, the batch size and the number of updates.
WORK = {
    "Transformer, 7.3M parameters, batch 16": (lambda: transformer(384, 4), next_word_loss, texts, 16, 13),
    "Transformer, 0.5M parameters, batch 16": (lambda: transformer(128, 2), next_word_loss, texts, 16, 63),
    "MLP, 10k parameters, batch 64": (
        lambda: nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)),
        F.cross_entropy,
        lambda count: (torch.randn(count, 64), torch.randint(10, (count,))),
        64,
        303,
    ),
}


def speed(folder):
    runs = itertools.count()

    def contender(loop, build, loss_fn, make_data, batch_size, updates):
        sr.seed(0)
        model, data = build(), make_data(batch_size * updates)
        ends = loop(model, loss_fn, data, batch_size)[WARM_UP - 1 :]
        loss = loss_fn(model(data[0][:batch_size]), data[1][:batch_size]).item()
        return 1000 * (ends[-1] - ends[0]) / (len(ends) - 1), loss

    loops = {"DDP by hand": by_hand, "samerun": lambda *work: by_trainer(f"{folder}/{next(runs)}", *work)}
    with redirect_stdout(sys.stdout if join().peers.rank == 0 else None):
        for title, work in WORK.items():
            contenders = {name: functools.partial(contender, loop, *work) for name, loop in loops.items()}
            race(f"Two processes: {title}", contenders, rounds=ROUNDS, unit="ms", tolerance=1e-3, is_warm=True)
    return 0


def run(work, processes):
    with tempfile.TemporaryDirectory() as folder:
        if status := launch(functools.partial(work, folder), processes, 0):
            sys.exit(status)


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)], lr=1.0)  # its imports are no part of a rank's memory
    if "speed" not in sys.argv:
        print("| Processes | Weights | Optimizer | Peak |\n|---|---|---|---|", flush=True)
        for processes in (1, 2, 4):
            run(memory, processes)
    if "memory" not in sys.argv:
        run(speed, 2)
