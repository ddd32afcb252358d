"""What each hand-written part saves, beside a library's way to do the same, on an MLP so small that it shows.

The ways take turns of 5 updates within one run, which must reach the loss of a run without swaps. A time is the median
of 1,000 updates. The event writers are compared by CPU time, over the history of 1,000 updates.
"""

import functools
import itertools
import json
import math
import os
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

import torch
import torch.distributed as dist
import torch.nn.functional as F
from race import race
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import nn
from torch.utils.tensorboard import SummaryWriter

import samerun as sr
from samerun.parallel.launcher import launch
from samerun.parallel.peers import Peers
from samerun.parallel.world import join
from samerun.training import gradients
from samerun.training.optimizers import Optimizers

BATCH, UPDATES, UPDATES_IN_A_TURN = 64, 1000, 5


def train(steps, after_update=lambda: None, **options):
    """Returns the loss that it reaches."""
    sr.seed(0)
    model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
    x, y = torch.randn(BATCH * steps, 64), torch.randint(10, (BATCH * steps,))
    options |= {"batch_size": BATCH, "steps": steps, "runtime": sr.Runtime(log_level="error")}
    trainer = sr.Trainer(model, torch.optim.AdamW(model.parameters()), loss_fn=F.cross_entropy, **options)
    trainer.add_event_handler(sr.Events.ITERATION_COMPLETED, after_update)
    trainer.fit((x, y))
    return F.cross_entropy(model(x), y).item()


def in_turns(title, swaps, **options):
    """The ways take turns within one run, since they differ by less than two runs of one way do."""
    times, stack = {name: [] for name in swaps}, ExitStack()
    turns = itertools.cycle([name for name in swaps for _ in range(UPDATES_IN_A_TURN)])

    def after_update():
        stack.close()
        for swap in swaps[name := next(turns)]:
            stack.enter_context(swap)
        stack.callback(lambda began: times[name].append(1e6 * (time.perf_counter() - began)), time.perf_counter())

    with stack:
        loss = train(UPDATES * len(swaps), after_update, **options)
    if not math.isclose(loss, train(UPDATES * len(swaps), **options), rel_tol=1e-6):
        raise SystemExit("The swaps changed the loss, so the times do not compare.")
    if sr.rank() == 0:
        print(f"\n{title}\n\n| | An update in µs, with the quartiles | Speed |\n|---|---|---|")
        for name, own in times.items():
            low, middle, high = statistics.quantiles(own)
            speed = statistics.median(times["samerun"]) / middle
            print(f"| {name} | {middle:,.0f} ({low:,.0f} to {high:,.0f}) | {speed:.2f} |", flush=True)


def between_ranks():
    def gather(peers, tag, value):
        if peers.size == 1:
            return [value]
        dist.all_gather_object(values := [None] * peers.size, (tag, value), peers._group)
        return [value for _, value in values]

    def work():
        without_sockets = patch.object(join().peers, "wires", None)
        swaps = {
            "samerun": [],
            "Our all-gather over gloo, as between hosts": [without_sockets],
            "torch's `all_gather_object` and `all_reduce`": [without_sockets, patch.object(Peers, "gather", gather)],
        }
        in_turns("Small messages between two processes", swaps)
        return 0

    if status := launch(work, 2, 0):
        sys.exit(status)


def optimizer_step():
    def norm(parameters, *_, **__):
        return nn.utils.get_total_norm([each.grad for each in parameters])

    def clip(parameters, max_norm, norm):
        nn.utils.clip_grads_with_norm_(parameters, max_norm, torch.tensor(norm))

    def plain(optimizers, name, runner, key):
        runner.step(optimizers[name], lambda each: each.step())

    swaps = {
        "samerun": [],
        "A plain `optimizer.step()`": [patch.object(Optimizers, "step", plain)],
        "The two halves of `clip_grad_norm_`": [patch.multiple(gradients, own_norm=norm, clip=clip)],
    }
    in_turns("Clipping and stepping", swaps, max_grad_norm=0.1)


def event_writer():
    def by_samerun(folder):
        (board := sr.handlers.TensorBoard(folder)).open(None, 0)
        board.write(lines)

    def by_tensorboard(folder):
        with Path(folder, "events").open("ab") as file:
            for line in lines:
                event = Event(wall_time=time.time(), step=line["step"])
                for name in line.keys() - {"step", "epoch"}:
                    event.summary.value.add(tag=name, simple_value=line[name])
                RecordWriter(file).write(event.SerializeToString())

    def by_torch(folder):
        with SummaryWriter(folder) as writer:
            for line in lines:
                for name in line.keys() - {"step", "epoch"}:
                    writer.add_scalar(name, line[name], line["step"])

    def for_a_line(write):
        with tempfile.TemporaryDirectory() as folder:
            began = time.process_time()  # which counts torch's writer thread too
            write(folder)
            return 1e6 * (time.process_time() - began) / len(lines), None

    with tempfile.TemporaryDirectory() as run:
        train(1000, run_dir=run)
        lines = [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]
    ways = {"samerun": by_samerun, "TensorBoard's `RecordWriter`": by_tensorboard, "torch's `SummaryWriter`": by_torch}
    contenders = {name: functools.partial(for_a_line, write) for name, write in ways.items()}
    race("Writing an update's values for TensorBoard", contenders, rounds=9, unit="µs")


if __name__ == "__main__":
    for part in (between_ranks, optimizer_step, event_writer):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            part()
