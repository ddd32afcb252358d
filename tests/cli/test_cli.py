"""The commands, run as a user runs them."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import toys
from flowers import TABLE, runs, write_table
from processes import KILLED, command, refuse, start_command, succeed, wait_until

import samerun as sr

# Imported here so that forked commands do not each import them again.
import samerun.cli.train  # isort: skip
import samerun.recipes.classify.recipe  # isort: skip

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_recipe"


@pytest.fixture(autouse=True)
def _flowers(_in_scratch_folder):
    write_table()


def test_the_demo_learns_the_digits_and_says_what_to_try_next():
    out = succeed("train", "classify").out
    assert toys.curve("runs/latest", "valid/accuracy")[-1] >= 0.97
    assert f"runs/{runs()[0]}/best" in out
    suggested = next(line for line in out.splitlines() if "samerun evaluate" in line).split()[1:]
    assert command(*suggested, "--json").json()["accuracy"] >= 0.97


def test_help_and_status_do_not_load_torch():
    succeed("train", *TABLE)
    for words in (["--help"], ["train", "--help"], ["status", "runs/latest"]):
        done = subprocess.run(
            [sys.executable, "-X", "importtime", "-m", "samerun", *words], capture_output=True, text=True
        )
        assert (done.returncode, bool(done.stdout)) == (0, True)
        assert "typer" in done.stderr
        assert " torch" not in done.stderr


def test_a_recipes_help_lists_keys_whose_defaults_are_the_real_ones():
    listed = (
        succeed("train", "classify", "--help")
        .out.partition("with their defaults:")[2]
        .partition("\n\n")[0]
        .strip()
        .splitlines()
    )
    settings = [line.strip().split("  ")[0].replace('"', "") for line in listed]
    assert {"train.batch_size=64", "data.valid_fraction=0.1", "checkpoints.every=10 minutes"} <= set(settings)
    assert succeed("inspect", "classify", *settings).out == succeed("inspect", "classify").out
    assert "model.width=64" in succeed("train", EXAMPLE / "config.yaml", "--help").out


def test_changes_to_a_named_run_are_refused_accepted_or_started_fresh():
    succeed("train", *TABLE, "run_dir=run")
    assert "optimizer.lr: was 0.003, is now 0.5" in refuse("train", *TABLE, "run_dir=run", "train.lr=0.5")
    assert "model.dropout: was 0.2, is now 0.0" in refuse("train", *TABLE, "run_dir=run", "model.dropout=0")
    Path("flowers.csv").write_text(Path("flowers.csv").read_text().replace("0.7", "0.8"))
    assert "data.content" in refuse("train", *TABLE, "run_dir=run")
    assert "not what the model was trained with" in refuse("evaluate", "run")
    succeed("train", *TABLE, "run_dir=run", "train.epochs=3", "--accept-changes")
    assert toys.curve("run", "step")[-1] == 6
    before = toys.weights("run")
    succeed("train", *TABLE, "run_dir=run", "train.epochs=0", "--fresh", "--init-from", "run/model")
    (old,) = Path().glob("run.old-*")
    toys.assert_identical([toys.weights(old), toys.weights("run")], [before, before])
    succeed("train", old / "config.yaml", "run_dir=branch", "--resume-from", toys.checkpoint(old, 6), "train.epochs=4")
    assert toys.history("branch")[: len(toys.history(old))] == toys.history(old)


def test_debug_runs_a_few_updates_and_leaves_no_run(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    assert "Finished at step 5." in succeed("train", *TABLE, "train.epochs=999", "run_dir=run", "--debug").err
    assert not Path("run").exists()
    assert not Path("runs").exists()


def test_without_validation_there_is_no_evaluation_and_no_best():
    succeed("train", *TABLE, "data.valid_fraction=0")
    assert toys.curve("runs/latest", "valid/loss") == []
    assert command("inspect", *TABLE, "data.valid_fraction=0", "--json").json()["valid"]["examples"] == 0
    assert "data.valid=FILE" in refuse("evaluate", "runs/latest")
    assert "runs/latest/model" in succeed("evaluate", "runs/latest", "data.valid=flowers.csv").err


def test_evaluate_gives_the_logged_values_for_the_weights_asked_for():
    succeed("train", *TABLE, "train.epochs=6", "train.lr=0.3", "checkpoints.keep_every=1 epoch", "run_dir=run")
    logged = {line["step"]: line for line in toys.history("run") if "valid/loss" in line}
    best = min(logged, key=lambda step: logged[step]["valid/loss"])
    for choice, step in [([], best), (["--weights", "final"], 12), (["--weights", "4"], 4)]:
        outcome = command("evaluate", "run", "--json", *choice)
        expected = {name: logged[step][f"valid/{name}"] for name in ("loss", "accuracy", "recall", "f1", "roc_auc")}
        confusion = [[logged[step][f"valid/confusion/{row}/{column}"] for column in range(3)] for row in range(3)]
        assert outcome.json() == expected | {"confusion": confusion}
        assert f"from step {step}." in outcome.err
    assert "It has: best, final, 12" in refuse("evaluate", "run", "--weights", "5")
    assert "cannot change a trained model" in refuse("evaluate", "run", "train.seed=2")
    assert "Did you mean 'run'" in refuse("evaluate", "runn")


def test_a_live_run_can_be_watched_paused_killed_and_finished():
    long = ["train", *TABLE, "train.epochs=600", "train.evaluate_every=100", "checkpoints.every=50"]
    succeed(*long, "run_dir=whole")
    for number, code, status in [(signal.SIGTERM, 143, "paused"), (signal.SIGKILL, KILLED, "killed")]:
        newest = max(toys.saved_steps("run"), default=0)
        child = start_command(*long, "run_dir=run")
        wait_until(lambda newest=newest: max(toys.saved_steps("run"), default=0) > newest + 100)
        os.kill(child.pid, signal.SIGSTOP)  # holds it alive, however slow the commands below are
        try:
            assert command("status", "run", "--json").json()["status"] == "running"
            assert "Another run is using" in refuse(*long, "run_dir=run", "--fresh")
            assert command("evaluate", "run", "--json", "--weights", max(toys.saved_steps("run"))).json()["loss"] > 0
        finally:
            os.kill(child.pid, number)
            os.kill(child.pid, signal.SIGCONT)
        assert child.wait().code == code
        assert f"{status}. Start the same command again" in succeed("status", "run").out
    succeed(*long, "run_dir=run")
    toys.assert_same_run("whole", "run")
    facts = command("status", "run", "--json").json()
    assert (facts["status"], facts["step"], facts["starts"]) == ("finished", 1200, 3)


def test_a_nan_exits_with_a_message_that_status_repeats():
    outcome = command("train", *TABLE, "train.lr=1e30", "train.epochs=9", "train.evaluate_every=never", "run_dir=run")
    assert (outcome.code, "Traceback" in outcome.err) == (1, False)
    assert "--accept-changes" in outcome.err
    assert "failed. NonFiniteError" in succeed("status", "run").out


def test_a_recipe_of_ones_own_trains_and_is_imported_only_when_named():
    succeed("train", EXAMPLE / "config.yaml", "model.width=32")
    assert toys.weights("runs/latest")["0.weight"].shape == (32, 2)
    assert command("inspect", EXAMPLE / "config.yaml", "--json").json()["train"] == {"examples": 2000, "skipped": 0}
    Path("spirals.py").write_text("open('imported', 'w')")
    assert "add --recipe spirals:build" in refuse("evaluate", "runs/latest")
    assert not Path("imported").exists()
    named = ["--recipe", f"{EXAMPLE}/spirals.py:build"]
    assert command("evaluate", "runs/latest", *named, "--json").json()["accuracy"] > 0.9
    assert "predict_fn" in refuse("predict", "runs/latest", *named, "--data", "flowers.csv", "--out", "out.csv")
    assert "Did you mean model.width?" in refuse("train", EXAMPLE / "config.yaml", "model.widht=32")
    assert "Did you mean train.lr?" in refuse("train", EXAMPLE / "config.yaml", "model.lr=0.1")


def test_the_public_names_all_load():
    assert all(getattr(sr, name) for name in sr.__all__)
    with pytest.raises(AttributeError):
        sr.Trainor  # noqa: B018


def test_fresh_moves_the_run_and_none_of_the_users_files():
    Path("project").mkdir()
    os.chdir("project")
    Path("../flowers.csv").rename("flowers.csv")
    for flags in ([], ["--fresh"]):
        assert "Finished at step 4" in succeed("train", *TABLE, "run_dir=.", *flags).err
    (old,) = Path("..").glob("project.old-*")
    toys.assert_same_run(old, ".")
    assert not (old / "flowers.csv").exists()
