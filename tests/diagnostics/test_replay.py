"""`samerun replay`, beside gradients worked out by hand."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import talkers
import torch
import toys
from processes import command, refuse, succeed

import samerun as sr
from samerun.checkpoint.format import Checkpoint

RECIPE = """
import torch
from torch import nn


class Root(nn.Module):
    def forward(self, x):
        return x.abs().sqrt()


def build(config):
    x = torch.rand(64, 3) + 0.5
    y = x.sum(1, keepdim=True)
    fault = config.data.get("fault")
    x[13] = {"input": torch.nan, "output": 3e38, "gradient": 0}.get(fault, x[13])
    y[13] = 1e3 if fault == "spike" else y[13].nan_to_num(0, 0)
    wide = nn.Linear(3, 4, bias=False)
    nn.init.uniform_(wide.weight, 1, 2)
    model = nn.Sequential(wide, Root(), nn.Dropout(config.model.get("dropout", 0)), nn.Linear(4, 1))
    return {"model": model, "train": (x, y), "loss_fn": nn.MSELoss()}
"""
TRAIN = ["train", "mine.py:build", "train.batch_size=4", "train.steps=24", "checkpoints.keep_every=5", "run_dir=run"]


@pytest.fixture(autouse=True)
def _recipe(_in_scratch_folder):
    Path("mine.py").write_text(RECIPE)


def replayed(step):
    return succeed("replay", "run", "--step", step, "--recipe", "mine.py:build", "--json").json()


def test_it_gives_each_samples_loss_and_each_layers_gradient_and_leaves_the_run_alone():
    succeed(*TRAIN, "train.max_grad_norm=0.01")
    before, found = toys.contents("run"), replayed(11)
    assert toys.contents("run") == before
    sr.seed(0)
    parts = runpy.run_path("mine.py")["build"](SimpleNamespace(data={}, model={}))
    model, (x, y) = parts["model"], parts["train"]
    model.load_state_dict(Checkpoint.open(toys.checkpoint("run", 10)).section("model"))
    rows = [each["sample"] for each in found["samples"]]
    losses = (model(x[rows]) - y[rows]).square().flatten()
    losses.mean().backward()
    assert [each["loss"] for each in found["samples"]] == pytest.approx(losses.tolist(), rel=1e-5)
    norms = {name: torch.cat([p.grad.flatten() for p in model[int(name)].parameters()]).norm().item() for name in "03"}
    assert found["norms"] == pytest.approx(norms, rel=1e-5)
    assert (found["loss"], found["matches"], found["non_finite"]) == (
        toys.curve("run", "train/loss")[10],
        "exactly",
        None,
    )
    assert "so it has no step 25" in refuse("replay", "run", "--step", 25, "--recipe", "mine.py:build")
    assert "add --recipe" in refuse("replay", "run", "--step", 2)
    Path("mine.py").write_text(RECIPE.replace("abs().sqrt()", "abs().sqrt() / 2"))
    assert replayed(11)["matches"] == "no"


def test_each_step_is_replayed_under_the_config_that_it_was_made_with():
    succeed(*TRAIN, "train.steps=10")
    succeed(*TRAIN, "train.steps=15")
    succeed(*TRAIN, "train.lr=0.1", "--accept-changes")
    assert [replayed(step)["matches"] for step in (4, 10, 14, 19, 24)] == ["exactly"] * 5


def test_it_repeats_the_dropout_of_two_processes_and_the_skips_of_a_rollback():
    spiking = ["data.fault=spike", "handlers.roll_back_on_spike={every: 10, window: 10}", "train.steps=32"]
    succeed(*TRAIN, "model.dropout=0.3", *spiking, "--procs", 2)
    *_, blamed = (line for line in toys.history("run") if "rollback/samples" in line)
    assert replayed(3)["matches"] in ("exactly", "to rounding")
    assert replayed(blamed["step"] + 1)["matches"] in ("exactly", "to rounding")
    found = replayed(blamed["step"])
    assert (found["matches"], max(found["samples"], key=lambda each: each["loss"])["sample"]) == ("skipped", 13)


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        ("input", "the input of 0 (Linear)"),
        ("output", "the output of 0 (Linear)"),
        ("gradient", "the gradient that reaches 0 (Linear)"),
    ],
)
def test_it_names_the_first_module_with_a_value_that_is_not_finite(fault, place):
    assert command(*TRAIN, f"data.fault={fault}").code == 1
    found = replayed(toys.history("run")[-1]["step"])
    assert (found["non_finite"][: len(place)], found["matches"]) == (place, "exactly")
    assert 13 in [each["sample"] for each in found["samples"]]


def test_a_recipes_samples_are_decoded():
    succeed(
        "train", "dialogue", talkers.saved("GPT2", resid_pdrop=0.1), talkers.echoes(), "train.steps=4", "run_dir=run"
    )
    shown = succeed("replay", "run", "--step", 4).out
    assert "It matches the log exactly" in shown
    assert shown.count("again</s><|assistant|>⟦") == 8
