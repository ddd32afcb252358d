"""What `bitwise=True` costs: a transformer's memory and time beside the ordinary mode's. Linux only."""

import functools
import statistics
import sys
import time
from contextlib import redirect_stdout
from itertools import pairwise, product

from race import race
from scale import next_word_loss, run, texts, transformer, watch_growth

import torch  # isort: skip  (scale sets the threads before torch loads)

import samerun as sr

BATCH, ROUNDS, WARM_UP = 16, 15, 2
# Each is a width, a depth and a number of updates. Short rounds see less of the machine's changing load.
MODELS = {"7.3M": (384, 4, 5), "0.5M": (128, 2, 12)}
# For each number of processes: the micro-batches per rank, and whether the weights are sharded.
CASES = {1: [(4, False)], 2: [(1, False), (4, False), (1, True), (4, True)]}


def milliseconds_per_update(width, depth, updates, **runtime):
    sr.seed(0)
    model, data, ends = transformer(width, depth), texts(BATCH * updates), []
    options = {
        "batch_size": BATCH,
        "epochs": 1,
        "max_grad_norm": 1.0,
        "runtime": sr.Runtime(log_level="error", **runtime),
    }
    trainer = sr.Trainer(model, torch.optim.AdamW(model.parameters()), loss_fn=next_word_loss, **options)
    trainer.add_event_handler(sr.Events.ITERATION_COMPLETED, lambda: ends.append(time.perf_counter()))
    loss = trainer.fit(data).output["loss"]
    return 1000 * statistics.median(end - start for start, end in pairwise(ends[WARM_UP - 1 :])), loss


def compare(processes, folder):
    with redirect_stdout(None if sr.rank() else sys.stdout):
        for size, model in MODELS.items():
            for each, shard in CASES[processes]:
                timed = functools.partial(
                    milliseconds_per_update, *model, micro_batch_size=BATCH // processes // each, shard=shard
                )
                contenders = {"bitwise": functools.partial(timed, bitwise=True), "ordinary": timed}
                title = f"{size} parameters, {processes} x {each} micro-batches{', sharded' * shard}"
                # The ordinary mode's speed beside bitwise's is the factor by which bitwise takes longer.
                race(title, contenders, rounds=ROUNDS, unit="ms", tolerance=1e-3, is_warm=True)
    return 0


def peak_memory(shard, bitwise, folder):
    growth = watch_growth()
    with torch.device("meta"):
        model = transformer(768, 12)
    runtime = sr.Runtime(micro_batch_size=1, shard=shard, bitwise=bitwise, log_level="error")
    options = {"batch_size": 8, "steps": 2, "max_grad_norm": 1.0, "runtime": runtime}
    trainer = sr.Trainer(model, torch.optim.AdamW(model.parameters()), loss_fn=next_word_loss, **options)
    trainer.fit(texts(16))
    most = max(trainer.gather(growth()))
    if sr.rank() == 0:
        print(f"85M parameters, 2 processes, shard={shard}, bitwise={bitwise}: {most:,.0f} MB", flush=True)
    return 0


if __name__ == "__main__":
    torch.optim.SGD([torch.zeros(1)], lr=1.0)  # its imports are no part of a rank's memory
    for shard, bitwise in product((False, True), repeat=2):
        run(functools.partial(peak_memory, shard, bitwise), 2)
    for processes in CASES:
        run(functools.partial(compare, processes), processes)
