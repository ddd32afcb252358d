import json
import os
import shlex
import signal
import statistics
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from processes import KILLED, command, forked, refuse, start_command, succeed, wait_until

import samerun.cli.sweep  # noqa: F401  (so that forked commands have Optuna already)
from samerun.cli.main import main
from samerun.sweeps.space import Range

RECIPE = """
import os, signal
from pathlib import Path
import torch
import samerun as sr

class Trouble(sr.Handler):
    def __init__(self, name):
        self.name = name

    def after_update(self, trainer):
        for order in Path().glob(f"*.{self.name}.{trainer.state.iteration}"):
            order.unlink()
            if order.name.startswith("kill-all"):
                os.killpg(0, signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL if order.name.startswith("kill") else signal.SIGTERM)

def build(config):
    if config.model.get("width") == 13:
        raise RuntimeError("an unlucky width")
    x = torch.randn(96, 4, generator=torch.Generator().manual_seed(0))
    y = (x.sum(1) > 0).long()
    width = config.model.get("width", 8)
    model = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Dropout(0.1), torch.nn.Linear(width, 2))
    return sr.Parts(
        model=model,
        train=(x[:64], y[:64]),
        valid=(x[64:], y[64:]),
        loss_fn=torch.nn.CrossEntropyLoss(),
        metrics={"accuracy": sr.metrics.Accuracy()},
        handlers=[Trouble(Path(config.run_dir or "alone").name)],
    )
"""
BASE = ("toy:build", "train.epochs=5", "train.batch_size=16", "checkpoints.every=3", "trackers.tensorboard=false")
SEARCH = (*BASE, "--over", "train.lr=1e-5:1:log", "--over", "model.width=2:12", "--trials", 9, "--json")


@pytest.fixture(autouse=True)
def _recipe():
    Path("toy.py").write_text(RECIPE)


def record_of(run_dir):
    return json.loads(Path(run_dir, "run.json").read_text())


def best_of(run_dir, metric, pick):
    lines = map(json.loads, Path(run_dir, "metrics.jsonl").read_text().splitlines())
    return pick(line[f"valid/{metric}"] for line in lines if f"valid/{metric}" in line)


def test_a_grid_with_seeds_ranks_by_the_mean_and_its_command_trains_the_winner():
    words = (*BASE, "--over", "train.lr=1e-4,0.1", "--over", "train.seed=0,1", "--metric", "accuracy")
    found = succeed("sweep", *words, "--json").json()
    settings = [{"train.lr": lr, "train.seed": seed} for lr in (1e-4, 0.1) for seed in (0, 1)]
    assert [trial["settings"] for trial in found["trials"]] == settings
    values = [best_of(trial["run_dir"], "accuracy", max) for trial in found["trials"]]
    assert [trial["value"] for trial in found["trials"]] == values
    best = found["best"]
    assert best["settings"] == {"train.lr": 0.1}
    assert (best["value"], best["std"]) == (statistics.mean(values[2:]), statistics.stdev(values[2:]))

    printed = succeed("sweep", *words).out
    assert len(record_of(best["run_dir"])["starts"]) == 1
    first = printed.strip().splitlines()[1].split()
    assert first == ["1", f"{best['value']:.4g}", "±", f"{best['std']:.2g}", "0.1", "trial-1-seed-*"]
    assert best["command"] in printed
    succeed(*shlex.split(best["command"])[1:])
    assert record_of("runs/latest")["fingerprint"] == record_of(best["run_dir"])["fingerprint"]
    assert "trial-0-seed-0" in (Path(best["run_dir"]).parent / "report.html").read_text()


def test_a_sweep_that_is_killed_three_times_ends_as_an_unbroken_one():
    whole = succeed("sweep", *SEARCH, "--dir", "whole").json()
    assert {trial["status"] for trial in whole["trials"]} == {"finished", "pruned"}
    pruned = next(trial for trial in whole["trials"] if trial["status"] == "pruned")
    assert record_of(pruned["run_dir"])["step"] < 20
    assert "Pruned" in succeed("status", pruned["run_dir"]).out
    assert all(type(trial["settings"]["model.width"]) is int for trial in whole["trials"])
    assert whole["best"]["value"] == min(best_of(trial["run_dir"], "loss", min) for trial in whole["trials"])

    for order in ("kill-all.trial-0.2", f"kill-all.{Path(pruned['run_dir']).name}.7", "kill-all.trial-8.5"):
        Path(order).touch()
    Path("kill-the-trial.trial-1.10").touch()
    Path("pause.trial-2.11").touch()
    outcomes = [command("sweep", *SEARCH, "--dir", "broken") for _ in range(5)]
    assert [each.code for each in outcomes] == [KILLED, 128 + signal.SIGTERM, KILLED, KILLED, 0]
    assert json.loads(outcomes[-1].out.replace("broken/", "whole/")) == whole
    for trial in whole["trials"]:
        twin = trial["run_dir"].replace("whole", "broken")
        assert record_of(twin)["fingerprint"] == record_of(trial["run_dir"])["fingerprint"]


@pytest.mark.long
def test_a_sweep_can_be_extended_and_its_record_rebuilt():
    whole = succeed("sweep", *SEARCH).json()
    home = Path(whole["best"]["run_dir"]).parent
    (home / "sweep.json").write_text('{"trials": [')
    assert "is damaged. Delete it" in refuse("sweep", *SEARCH)
    (home / "sweep.json").unlink()
    assert succeed("sweep", *SEARCH).json() == whole
    assert all(len(record_of(trial["run_dir"])["starts"]) == 1 for trial in whole["trials"])

    home.rename("old")
    assert succeed("sweep", *SEARCH, "--trials", 6).json()["trials"] == whole["trials"][:6]
    assert succeed("sweep", *SEARCH, "runtime.progress=false").json()["trials"] == whole["trials"]
    assert {trial["status"] for trial in succeed("sweep", *SEARCH, "--no-prune").json()["trials"]} == {"finished"}


def test_failed_trials_are_recorded_and_the_rest_go_on():
    words = ("sweep", *BASE, "--over", "model.width=13,4", "--over", "train.lr=1e30,0.1")
    found = succeed(*words, "--json").json()
    assert [trial["status"] for trial in found["trials"]] == ["failed", "failed", "failed", "finished"]
    assert found["trials"][0] | {"run_dir": ""} == {
        "run_dir": "",
        "settings": {"model.width": 13, "train.lr": 1e30},
        "trial": 0,
        "status": "failed",
        "value": None,
        "error": "RuntimeError: an unlucky width",
    }
    assert found["best"]["settings"] == {"model.width": 4, "train.lr": 0.1}
    assert "Why trial-0 failed:\n  RuntimeError: an unlucky width" in succeed(*words).out


def test_a_sweep_in_which_all_failed_starts_again_after_the_fix():
    words = ("sweep", *BASE, "--over", "model.width=13")
    assert (outcome := command(*words)).code == 1
    assert "No trial has finished" in outcome.err
    Path("toy.py").write_text(RECIPE.replace("== 13", "== 1300"))
    assert succeed(*words, "--json").json()["best"]["settings"] == {"model.width": 13}


def test_failed_runs_make_way_for_corrected_values():
    assert command("sweep", *BASE, "--over", "train.lr=1e30", "--dir", "mine").code == 1
    succeed("sweep", *BASE, "--over", "train.lr=0.1", "--dir", "mine")
    assert [record_of(f"mine/{name}")["status"] for name in ("set-aside/failed-trial-0", "trial-0")] == [
        "failed",
        "finished",
    ]


def test_a_time_limit_pauses_the_whole_sweep():
    Path("toy.py").write_text(RECIPE + "import time\ntime.sleep(0.3)\n")  # which no trial's own clock sees
    words = ("sweep", *BASE, "--over", "train.lr=1e-3:1:log", "--trials", 9, "--json")
    found = succeed(*words, "handlers.time_limit.limit=1 second").json()
    assert found["paused"]
    assert len(found["trials"]) < 9


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--over train.lrr=1,2", "Did you mean train.lr?"),
        ("--over train.lr=0.1,-1", "train.lr cannot be -1"),
        ("--over train.lr=0:1:log", "LOW must be above 0"),
        ("--over train.lr=1:2:lin", "LOW:HIGH or LOW:HIGH:log"),
        ("--over train.lr", "is no KEY=VALUES"),
        ("--over train.lr=1,1", "empty or repeated"),
        ("--over train.schedule=cosine,cosin", "Did you mean 'cosine'?"),
        ("--over train.batch_size=1.5:3.5", "train.batch_size cannot be 1.5"),
        ("train.lr=1 --over train.lr=1,2", "train.lr is given twice"),
        ("run_dir=a --over train.lr=1,2", "give --dir DIR"),
        ("--over train.lr=1,2,3 --metric acuracy", "Did you mean 'accuracy'?"),
        ("train.evaluate_every=never --over train.lr=1,2,3", "A sweep needs evaluations"),
    ],
)
def test_a_mistake_is_refused_before_any_training(words, message):
    assert message in refuse("sweep", "toy:build", *words.split())
    assert not list(Path().glob("runs/*"))


def test_a_folder_is_for_one_sweep_and_one_process():
    words = ("sweep", *BASE, "--over", "train.lr=0.1", "--dir", "mine")
    succeed(*words)
    assert "optimizer.name was adamw and is sgd" in refuse(*words, "optimizer.name=sgd")
    assert "optimizer.no_decay was None and is []" in refuse(*words, "optimizer.no_decay=false")
    assert "holds a run" in refuse(*words, "--dir", "mine/trial-0")
    slow = (*words, "--dir", "slow", "train.epochs=100000")
    first = start_command(*slow)
    wait_until(Path("slow/trial-0/metrics.jsonl").exists)
    assert "Another sweep is using slow" in refuse(*slow)
    os.kill(first.pid, signal.SIGINT)
    assert (paused := first.wait()).code == 128 + signal.SIGINT
    assert "The sweep is paused" in paused.err
    assert record_of("slow/trial-0")["status"] == "paused"


@pytest.mark.long
def test_trials_on_two_processes_with_folds_and_with_other_data():
    table = "x,z,y\n" + "".join(f"{i % 7},{i % 3},{'ab'[i % 7 > 3]}\n" for i in range(60))
    Path("t.csv").write_text(table)
    words = ("classify", "data.train=t.csv", "data.target=y", "train.epochs=2", "--over", "model.hidden=[4,4],[]")
    one, two = (succeed("sweep", *words, "--dir", n, "--procs", n, "--json").json()["trials"] for n in (1, 2))
    assert [trial["settings"]["model.hidden"] for trial in one] == [[4, 4], []]
    assert [trial["value"] for trial in two] == pytest.approx([trial["value"] for trial in one], rel=1e-4)
    best = succeed("sweep", *words, "data.folds=2", "--metric", "accuracy", "--json").json()["best"]
    assert best["value"] == succeed("evaluate", best["run_dir"], "--json").json()["accuracy"]
    best = succeed("sweep", *words, "data.folds=2", "--json").json()["best"]
    losses = [best_of(f"{best['run_dir']}/fold-{fold}", "loss", min) for fold in range(2)]
    assert best["value"] == pytest.approx(statistics.mean(losses))
    assert "cannot be compared" in succeed("sweep", *words[:4], "--over", "model.label_smoothing=0,0.3").out
    Path("t.csv").write_text(table + "1,1,a\n")
    assert "data.train was content" in refuse("sweep", *words, "--dir", 1)


def test_without_optuna_the_error_has_the_pip_line():
    def without():
        sys.modules["optuna"] = None
        sys.argv = ["samerun", "sweep", "classify", "--over", "train.lr=1,2"]
        main()

    assert 'pip install "samerun[sweep]"' in forked(without).err


@given(st.floats(1e-9, 1e9), st.floats(1.001, 1e6), st.floats(0, 1), st.booleans())
def test_a_drawn_value_is_spelled_briefly_and_stays_in_its_range(low, ratio, share, is_log):
    high = low * ratio
    value = min(low * ratio**share, high)
    spelled = float(Range(low, high, is_log, is_whole=False).spell(value))
    assert low <= spelled <= high
    assert abs(spelled - value) <= min(value, high - low) / 100
