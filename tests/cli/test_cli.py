"""The commands, run as a user runs them."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import toys
import yaml
from processes import KILLED, command, refuse, start_command, succeed, wait_until

import samerun as sr

# Imported here so that forked commands do not each import them again.
import samerun.cli.train  # isort: skip
import samerun.recipes.classify.recipe  # isort: skip

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_recipe"
TABLE = ["classify", "data.train=flowers.csv", "data.target=kind", "train.epochs=2"]


@pytest.fixture(autouse=True)
def _flowers(_in_scratch_folder):
    rows = [f"{i},{(i % 3) + (i * 7 % 10) / 10},{'red' if i % 2 else 'blue'},{'abc'[i % 3]}" for i in range(90)]
    Path("flowers.csv").write_text("\n".join(["id,height,colour,kind", *rows]))


def runs():
    return sorted(path.name for path in Path("runs").iterdir() if path.name != "latest")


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


def test_the_same_experiment_has_one_folder_and_a_changed_one_starts_beside_it():
    succeed("train", *TABLE)
    Path("flowers.csv").rename("moved.csv")
    again = succeed("train", *TABLE, "data.train=moved.csv", "runtime.micro_batch_size=7")
    assert "already finished" in again.err
    (first,) = runs()
    succeed("train", *TABLE, "data.train=moved.csv", "train.lr=0.02")
    Path("moved.csv").write_text(Path("moved.csv").read_text().replace("red", "pink"))
    succeed("train", *TABLE, "data.train=moved.csv")
    assert len(runs()) == 3
    assert Path("runs/latest").resolve().name != first


def test_every_value_shows_in_the_saved_config_and_training_from_it_repeats_the_run():
    Path("mine.json").write_text(json.dumps({"recipe": "classify", "train": {"lr": 0.02}, "model": {"hidden": [5]}}))
    succeed(
        "train",
        "mine.json",
        *TABLE[1:],
        "train.schedule=[[0,1],[100%,0.1]]",
        "optimizer.betas=[0.8,0.9]",
        "run_dir=one",
    )
    saved = yaml.safe_load(Path("one/config.yaml").read_text())
    assert (saved["train"]["lr"], saved["train"]["epochs"], saved["optimizer"]["betas"]) == (0.02, 2, [0.8, 0.9])
    assert toys.weights("one")["0.weight"].shape[0] == 5
    os.chdir("one")
    succeed("train", "config.yaml", "run_dir=../two")
    toys.assert_same_run(".", "../two")


def test_setting_one_key_keeps_the_recipes_defaults_for_the_others():
    succeed("train", *TABLE[:3], "train.seed=1")
    assert toys.curve("runs/latest", "epoch")[-1] == 30


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("train.epoch=3", "Did you mean train.epochs?"),
        ("lr=0.1", "Did you mean train.lr?"),
        ("optimizer.lr=0.1", "Did you mean train.lr?"),
        ("train.micro_batch_size=2", "Did you mean runtime.micro_batch_size?"),
        ("train.learning_rate=0.1", "Did you mean train.lr?"),
        ("trian.lr=0.1", "Did you mean train?"),
        ("train.zzz=1", "The keys under train are: batch_size"),
        ("train=3", "train is a section"),
        ("handlers.early_stoping.patience=3", "Did you mean handlers.early_stopping?"),
        ("early_stopping.patience=3", "Did you mean handlers.early_stopping?"),
        ("handlers.ema.decai=0.9", "Did you mean handlers.ema.decay?"),
        ("handlers.time_limit=true", "add handlers.time_limit.limit=VALUE"),
        ("handlers.freeze.modules=trunk", "not in the model"),
        ("train.lr=fast", "train.lr cannot be 'fast'"),
        ("train.lr=-1", "greater than 0"),
        ("train.batch_size=2.5", "train.batch_size cannot be 2.5"),
        ("train.batch_size=true", "train.batch_size cannot be True"),
        ("train.warmup=0.1", 'For a share, write "10%"'),
        ("train.evaluate_every=5 minutes", "clock"),
        ("train.schedule=cosin", "Did you mean 'cosine'"),
        ("optimizer.momentum=0.9", "not an option of adamw"),
        ("checkpoints.best=acuracy", "Did you mean 'accuracy'"),
        ("runtime.device=tpu", "no device 'tpu'"),
        ("model.hidden=[3,", "brackets"),
        ("run_dir=${nothing}", "Cannot work out run_dir"),
        ("run_dir=flowers.csv/run", "Cannot use flowers.csv/run as run_dir"),
        ("train.lr", "key=value"),
        ("data.train=flower.csv", "flowers.csv?"),
        ("data.target=knd", "Did you mean 'kind'"),
        ("data.target=null", "The columns are: id, height, colour, kind"),
        ("data.ignore=[color]", "Did you mean 'colour'"),
        ("data.target=id", "ids rather than classes"),
    ],
)
def test_a_mistake_fails_before_any_work_and_names_the_fix(setting, message):
    assert message in refuse("train", *TABLE, setting)
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.yaml", "recipe: classify\ntrain:\n  lr: 1\n  lr: 2\n", "line 4, is not valid YAML: found duplicate key lr"),
        ("a.yaml", "recipe: classify\ntrain:\n\tlr: 1\n", "spaces, not tabs"),
        ("a.yaml", "recipe: classify\nmodel:\n  lr: 1\n", "Did you mean train.lr?"),
        ("a.yaml", "recipe: classify\nrun_dir: !!python/object/apply:os.getcwd []\n", "not valid YAML"),
        ("a.yaml", "recipe: classify\nrun_dir: !!python/object/apply:pathlib.Path [1]\n", "not valid YAML"),
        ("a.yaml", "train: {lr: 1}\n", "names no recipe"),
        ("a.yaml", "recipe: clasify\n", "Did you mean 'classify'"),
        ("a.yaml", "recipe: nowhere:build\n", "Cannot find the module 'nowhere'"),
        ("a.yaml", "- classify\n", "is not a config"),
        ("a.json", '{"recipe": "classify",\n}', "line 2, is not valid JSON"),
        ("a.json", '{"recipe": "classify", "recipe": "x"}', "twice"),
        ("a.csv", "a,b\n1,2\n", "data.train=a.csv"),
    ],
)
def test_a_bad_config_file_is_named(name, text, message):
    Path(name).write_text(text)
    assert message in refuse("train", name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_save_it_reads_like_a_clean_one(encoding):
    Path("configs").mkdir()
    text = "---\nrecipe: classify # é\ndata: {train: ../flowers.csv, target: kind}\n"
    text += "model:\ntrain.epochs: '2'\ntrain:\n  lr:\u00a03e-3\n"
    Path("configs/a.YML").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert succeed("inspect", "configs/a.YML").out == succeed("inspect", *TABLE).out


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


TYPED = """
import torch, samerun as sr

class Model(sr.Section):
    width: int = 3
    '''Of the output.'''

class MyConfig(sr.Config):
    model: Model = Model()

def build(config: MyConfig):
    print("chatter")
    data = torch.ones(len(open(config.data.file).read()), 1)
    return {"model": torch.nn.Linear(1, config.model.width), "train": data, "step_fn": lambda net, x: net(x).mean()}
"""


def test_a_typed_recipe_has_help_and_checks_and_its_files_count_by_content():
    Path("typed.py").write_text(TYPED)
    assert "model.width=3" in succeed("train", "typed:build", "--help").out
    assert "model.width cannot be 'wide'" in refuse("train", "typed:build", "model.width=wide")
    assert "Add data.file=VALUE" in refuse("train", "typed:build")
    for name, text in [("a.txt", "one"), ("b.txt", "one"), ("a.txt", "two")]:
        Path(name).write_text(text)
        succeed("train", "typed:build", f"data.file={name}")
    assert len(runs()) == 2
    assert command("inspect", "typed:build", "data.file=a.txt", "--json").json()["train"]["examples"] == 3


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


def test_every_handler_can_be_switched_on_from_a_config():
    switched = [
        "early_stopping.patience=2",
        "reduce_on_plateau={patience: 0, threshold: 0.9}",
        "ema=true",
        "skip_non_finite.limit=1",
    ]
    switched += ["freeze={modules: '0', until: 2}", "log_samples.count=2", "profile.skip=1"]
    words = [
        "train",
        *TABLE,
        "train.epochs=200",
        "trackers.tensorboard=false",
        *(f"handlers.{each}" for each in switched),
    ]
    assert "Paused and saved at step 1." in succeed(*words, "handlers.time_limit.limit=0.000001 seconds").err
    said = succeed(*words, "handlers.early_stopping.min_delta=0", "runtime.micro_batch_size=auto").err
    assert all(
        text in said for text in ("Resuming from step 1", "0 trains from step 3", "on a plateau", "Wrote the profile")
    )
    assert "predicted" in next(Path("runs/latest/samples").rglob("*.txt")).read_text()
    assert not Path("runs/latest/tensorboard").exists()
    step = toys.saved_steps("runs/latest")[-1]
    assert (
        command("evaluate", "runs/latest", "--json", "--weights", step).json()["loss"]
        == toys.curve("runs/latest", "valid/loss")[-1]
    )
    assert "Stopping early" in succeed(*words, "handlers.early_stopping.min_delta=9").err
    assert len(runs()) == 2
