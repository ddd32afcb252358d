"""Tiny models and data, and ways to compare two runs."""

import json
import random
import threading
from pathlib import Path

import numpy as np
import torch
from processes import KILLED, command, forked, kill_self, succeed
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
from torch import nn

import samerun as sr
from samerun.training.recorder import Recorder


def points(count, seed=0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, 4, generator=generator, dtype=dtype)
    return x, (x[:, 0] > 0).long() + (x[:, 1] > 0).long()


class Noisy(torch.utils.data.Dataset):
    """Augments with every generator that the trainer answers for."""

    def __init__(self, count, seed=0):
        self.x, self.y = points(count, seed)

    def __len__(self):
        return len(self.x)

    def __getitem__(self, index):
        noise = random.random() + np.random.rand() + sr.rng().random()
        return self.x[index] + 0.05 * (torch.randn(4) + noise), self.y[index]


def noisy_net():
    sr.seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.3), nn.Linear(8, 3))


def plain_net(dtype=torch.float32):
    sr.seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3)).to(dtype)


def trainer(run_dir=None, model=None, optimizer=None, lr=0.01, micro=None, every="3 steps", **options):
    """Five steps to an epoch on `Noisy(40)`, for three epochs."""
    model = noisy_net() if model is None else model
    defaults = {
        "loss_fn": None if "step_fn" in options else nn.CrossEntropyLoss(),
        "batch_size": 8,
        "epochs": None if "steps" in options else 3,
        "checkpoints": sr.Checkpoints(every=every),
        "runtime": sr.Runtime(micro_batch_size=micro, device="cpu"),
    }
    optimizer = optimizer or torch.optim.AdamW(model.parameters(), lr=lr)
    return sr.Trainer(model, optimizer, run_dir=run_dir, **(defaults | options))


def stepping(step, **options):
    """A trainer whose loss is a trivial one, and whose step calls `step(batch)`."""

    def step_fn(model, batch):
        step(batch)
        return model.weight.sum() ** 2

    return trainer(model=nn.Linear(1, 1), step_fn=step_fn, **options)


def at_step(subject, step, action, event=sr.Events.ITERATION_COMPLETED):
    subject.add_event_handler(event(once=step), lambda: action())
    return subject


def paused_at(subject, step):
    return at_step(subject, step, subject.interrupt)


def wait_for_the_disk():
    for thread in threading.enumerate():
        if thread.name == "samerun-checkpoint":
            thread.join()


def fit_until_killed(make, step, *data):
    """SIGKILL a child during `step`, once the checkpoint that it was writing is on disk."""

    def die():
        wait_for_the_disk()
        kill_self()

    outcome = forked(lambda: at_step(make(), step, die).fit(*data))
    assert outcome.code == KILLED, outcome.err


def iterations(subject):
    seen = []
    subject.add_event_handler(sr.Events.ITERATION_COMPLETED, lambda engine: seen.append(engine.state.iteration))
    return seen


def history(run):
    lines = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [{key: value for key, value in line.items() if not key.startswith(("time/", "speed/"))} for line in lines]


def curve(run, name):
    return [line[name] for line in history(run) if name in line]


def scalars(run, tag):
    events = [e for file in sorted(Path(run, "tensorboard").iterdir()) for e in LegacyEventFileLoader(str(file)).Load()]
    return [(event.step, value.simple_value) for event in events for value in event.summary.value if value.tag == tag]


def record(run):
    return json.loads((Path(run) / "run.json").read_text())


def weights(run, which="model"):
    """Adapters too. Those in a folder of their own have its name before theirs."""
    folder = Path(run) / which
    files = {file: file.parent.relative_to(folder) for file in folder.rglob("*.safetensors")}
    assert files, f"{folder} has no weights"
    return {str(place / name): tensor for file, place in files.items() for name, tensor in load_file(file).items()}


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in (Path(run) / "checkpoints").glob("step-*"))


def checkpoint(run, step):
    return Path(run) / "checkpoints" / f"step-{step:08d}"


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.name != "train.log"}


def assert_identical(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def assert_same_run(one, other):
    assert history(one) == history(other)
    assert_identical(weights(one), weights(other))
    assert record(one)["best"] == record(other)["best"]
    if record(one)["best"]:
        assert_identical(weights(one, "best"), weights(other, "best"))


def assert_a_kill_changes_nothing(words, monkeypatch, step, *on_resume):
    """Runs the command into whole/, and into cut/ with a SIGKILL as it logs `step`."""
    succeed(*words, "run_dir=whole")
    with monkeypatch.context() as patch:
        log = Recorder.log
        patch.setattr(Recorder, "log", lambda self, line: kill_self() if line["step"] == step else log(self, line))
        assert command(*words, "run_dir=cut").code == KILLED
    succeed(*words, "run_dir=cut", *on_resume)
    assert_same_run("cut", "whole")
