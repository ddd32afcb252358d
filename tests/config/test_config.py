"""Loading, overriding, validating and hashing configs, through the commands."""

import json
import os
from pathlib import Path

import pytest
import toys
import yaml
from flowers import TABLE, runs, write_table
from processes import command, refuse, succeed

# Imported here so that forked commands do not each import them again.


@pytest.fixture(autouse=True)
def _flowers(_in_scratch_folder):
    write_table()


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
