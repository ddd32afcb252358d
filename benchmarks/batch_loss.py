"""The memory and time of `BatchLoss` at a batch of 1,024, beside ordinary micro-batches of 32. Linux only."""

import ctypes
import functools
import multiprocessing
import os
import time
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

import torch
import torch.nn.functional as F
from race import race
from scale import M_MMAP_THRESHOLD, WORDS, Block
from torch import nn

import samerun as sr

BATCH, MICRO_BATCH, LENGTH, WIDTH, DEPTH = 1024, 32, 32, 128, 2


def tower():
    return nn.Sequential(nn.Embedding(WORDS, WIDTH), *(Block(WIDTH) for _ in range(DEPTH)))


def embed(model, batch):
    return [F.normalize(each(words).mean(dim=1)) for each, words in zip(model, batch, strict=True)]


def info_nce(model, embeddings):
    logits = 10 * embeddings[0] @ embeddings[1].T
    partners = torch.arange(len(logits))
    return (F.cross_entropy(logits, partners) + F.cross_entropy(logits.T, partners)) / 2


def plain_step(model, batch):
    return info_nce(model, embed(model, batch))


def fit(step_fn, batch_size, micro_batch_size):
    """Two updates, so that the second has the optimizer's state. Returns the seconds for a sample in that one."""
    sr.seed(0)
    model, data = nn.ModuleList([tower(), tower()]), tuple(torch.randint(WORDS, (2, 2 * batch_size, LENGTH)))
    runtime = sr.Runtime(micro_batch_size=micro_batch_size, log_level="warning")
    optimizer, ends = torch.optim.AdamW(model.parameters()), []
    trainer = sr.Trainer(model, optimizer, step_fn=step_fn, batch_size=batch_size, epochs=1, runtime=runtime)
    trainer.add_event_handler(sr.Events.ITERATION_COMPLETED, lambda: ends.append(time.perf_counter()))
    trainer.fit(data)
    return (ends[1] - ends[0]) / batch_size


def megabytes(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def peak(*job):
    """The growth of the process, after a tiny run has loaded all code."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 1 << 12)  # or glibc would hold on to what has been freed
    fit(job[0], 4, 2)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = megabytes("VmRSS")
    fit(*job)
    return megabytes("VmHWM") - before


def main():
    cached = sr.BatchLoss(embed, info_nce)
    jobs = {
        f"One micro-batch of {MICRO_BATCH}": (plain_step, MICRO_BATCH, MICRO_BATCH),
        f"Ordinary accumulation to {BATCH:,}": (plain_step, BATCH, MICRO_BATCH),
        f"BatchLoss over {BATCH:,}": (cached, BATCH, MICRO_BATCH),
        f"All {BATCH:,} at once": (plain_step, BATCH, BATCH),
    }
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        peaks = dict(zip(jobs, pool.starmap(peak, jobs.values(), chunksize=1), strict=True))
    print("| | Peak in MB | Ratio |\n|---|---|---|")
    for name, size in peaks.items():
        print(f"| {name} | {size:,.0f} | {size / next(iter(peaks.values())):.2f} |")
    timed = {name: functools.partial(lambda job: (1e3 * fit(*job), None), jobs[name]) for name in list(jobs)[1:3]}
    race("The time for a sample", timed, rounds=7, unit="ms")


if __name__ == "__main__":
    main()
