"""A recipe that returns its own optimizers and `update_fn`, through the commands."""

import runpy
from pathlib import Path

import pytest
import toys
from processes import succeed

import samerun as sr

RECIPE = """
import torch
import torch.nn.functional as F
from torch import nn

import samerun as sr


def rebuild(model, x):
    return F.mse_loss(model["decoder"](model["encoder"](x)), x)


def contrast(model, codes):
    return F.cross_entropy(codes @ codes.T, torch.arange(len(codes)))


def update(u):
    u.backward(rebuild)
    u.step("decoder")
    u.backward(sr.BatchLoss(lambda model, x: model["encoder"](x), contrast))
    u.step("encoder")


def parts(lr):
    x = torch.randn(40, 3)
    encoder = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2), nn.Linear(4, 2))
    model = nn.ModuleDict({"encoder": encoder, "decoder": nn.Linear(2, 3)})
    optimizer = {
        "encoder": torch.optim.Adam(model["encoder"].parameters(), lr),
        "decoder": torch.optim.SGD(model["decoder"].parameters(), 0.1, momentum=0.9),
    }
    return sr.Parts(model=model, train=x[:32], valid=x[32:], optimizer=optimizer, update_fn=update, step_fn=rebuild)


def build(config):
    return parts(config.train.lr)
"""
KEYS = ["mine.py:build", "train.batch_size=8", "train.steps=10", "train.lr=0.02", "runtime.micro_batch_size=3"]
KEYS += ["train.schedule=linear", "train.warmup=0", "checkpoints.every=3", "checkpoints.keep_every=3"]
OPEN = ["--recipe", "mine.py:build", "--json"]


@pytest.fixture(autouse=True)
def _recipe(_in_scratch_folder):
    Path("mine.py").write_text(RECIPE)


def test_it_trains_as_the_same_trainer_in_a_script_does_also_through_a_kill(monkeypatch):
    toys.assert_a_kill_changes_nothing(["train", *KEYS], monkeypatch, 8)
    sr.seed(0)
    parts = runpy.run_path("mine.py")["parts"](0.02)
    data = parts.pop("train"), parts.pop("valid")
    options = {"batch_size": 8, "steps": 10, "max_grad_norm": 1.0, "schedule": sr.Schedule("linear")}
    sr.Trainer(**parts, **options, runtime=sr.Runtime(micro_batch_size=3), run_dir="script").fit(*data)
    toys.assert_identical(toys.weights("whole"), toys.weights("script"))
    evaluated = succeed("evaluate", "whole", "--weights", "final", *OPEN).json()
    assert evaluated["loss"] == toys.curve("whole", "valid/loss")[-1]


@pytest.mark.long
def test_check_passes_it():
    assert {each["outcome"] for each in succeed("check", *KEYS, "--json").json().values()} == {"passed"}


def test_replay_repeats_an_update_of_two_processes_and_sees_the_gradients_of_both_steps():
    succeed("train", *KEYS, "run_dir=run", "--procs", 2)
    found = succeed("replay", "run", "--step", 8, *OPEN).json()
    assert found["matches"] in ("exactly", "to rounding")
    assert found["norms"].keys() == {"decoder", "encoder.0", "encoder.2"}
    assert found["norms"]["decoder"] == pytest.approx(toys.curve("run", "train/grad_norm/decoder")[7], rel=1e-5)
    assert [each["loss"] > 0 for each in found["samples"]] == [True] * 8


def test_a_key_that_its_optimizers_leave_unused_is_reported():
    shown = succeed("train", *KEYS, "optimizer.weight_decay=0.3", "optimizer.momentum=0.9").err
    assert shown.count("makes its own optimizers") == 1
    assert "none of them has optimizer.weight_decay=0.3" in shown
