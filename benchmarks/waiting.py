"""The times at which nothing trains: starting, saving and resuming."""

import compileall
import functools
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

import torch
import torch.nn.functional as F
from race import race, timed
from torch import nn

import samerun as sr

QUIET = sr.Runtime(log_level="error", progress=False)
SAMPLES, BATCH = 10_000_000, 1000


def starting():
    def python(*words):
        return timed(lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True)), None

    compileall.compile_dir(Path(sr.__file__).parent, quiet=1)  # as installing does
    lines = {"`import torch`": ("-c", "import torch"), "`samerun --help`": ("-m", "samerun", "--help")}
    lines["`from samerun import Trainer`"] = "-c", "from samerun import Trainer"
    race("Starting", {name: functools.partial(python, *words) for name, words in lines.items()}, rounds=9, unit="s")


def saving():
    """Weights and AdamW's state of 1 GB together. What counts is the time between two updates."""
    model = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(20)))
    optimizer, data = torch.optim.AdamW(model.parameters(), fused=True), (torch.randn(8, 2048),) * 2

    def torch_save():
        with tempfile.TemporaryDirectory() as folder:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            return 1000 * timed(torch.save, state, Path(folder, "checkpoint.pt")), None

    @functools.lru_cache(maxsize=1)
    def waits(_round):
        with tempfile.TemporaryDirectory() as folder:
            options = {"batch_size": 8, "steps": 3, "checkpoints": sr.Checkpoints(every=1, keep=1), "runtime": QUIET}
            trainer, moments = sr.Trainer(model, optimizer, loss_fn=F.mse_loss, run_dir=folder, **options), []

            @trainer.on(sr.Events.ITERATION_COMPLETED)
            def let_the_last_write_end():  # as it has, with minutes between checkpoints
                for thread in threading.enumerate():
                    if thread.name == "samerun-checkpoint":
                        thread.join()

            for event in (sr.Events.ITERATION_COMPLETED, sr.Events.GET_BATCH_STARTED):
                trainer.add_event_handler(event, lambda: moments.append(time.perf_counter()))
            trainer.fit(data)
        return [1000 * (moments[at + 1] - moments[at]) for at in (1, 3)]

    def nth(number):
        rounds = itertools.count()
        return lambda: (waits(next(rounds))[number], None)

    waits("so that the optimizer has state")
    contenders = {"`torch.save`": torch_save, "samerun, the first of a run": nth(0), "samerun, a later one": nth(1)}
    race("Waiting for a checkpoint of 1 GB", contenders, rounds=7, unit="ms")


class Numbers(torch.utils.data.Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return (torch.tensor([index / SAMPLES]),) * 2


def resuming():
    """From the call of `fit` to the end of the first update. The way there is made on the same data as tensors."""

    def trainer(folder, stop):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        made = sr.Trainer(
            model, optimizer, loss_fn=F.mse_loss, batch_size=BATCH, epochs=1, runtime=QUIET, run_dir=folder
        )
        made.add_event_handler(sr.Events.ITERATION_COMPLETED(once=stop), made.interrupt)
        return made

    def resume(paused, step):
        with tempfile.TemporaryDirectory() as scratch:
            again, moments = trainer(shutil.copytree(paused, Path(scratch, "run")), step + 1), [time.perf_counter()]
            again.add_event_handler(sr.Events.ITERATION_COMPLETED, lambda: moments.append(time.perf_counter()))
            again.fit(Numbers(), accept_changes=True)
        assert again.state.iteration == step + 1 and len(moments) == 2  # noqa: PT018
        return moments[1] - moments[0], None

    with tempfile.TemporaryDirectory() as scratch:
        contenders = {}
        for name, step in {"At its start": 1, "At 90%": SAMPLES // BATCH * 9 // 10}.items():
            trainer(Path(scratch, name), step).fit(((torch.arange(SAMPLES) / SAMPLES)[:, None],) * 2)
            contenders[name] = functools.partial(resume, Path(scratch, name), step)
        race("Resuming in an epoch of 10 million samples", contenders, rounds=7, unit="s")


if __name__ == "__main__":
    for work in (starting, saving, resuming):
        if work.__name__ in sys.argv or not sys.argv[1:]:
            work()
