"""A run that the released code has paused is found by the same command, and finished to that code's bits."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import talkers
import tiny_recipes
import torch
import toys
from processes import refuse, succeed
from recipe_curves import LOGGED, SETTINGS

pytestmark = [pytest.mark.long, pytest.mark.skipif(torch.__version__ < "2.13", reason="the release needs torch 2.13")]

RELEASE = "cfc772b"
PAUSING_COMMAND = """
import samerun as sr
from samerun.cli.main import main

def fit(trainer, *args, fit=sr.Trainer.fit, **kwargs):
    trainer.add_event_handler(sr.Events.ITERATION_COMPLETED(once=1), lambda: trainer.interrupt())
    return fit(trainer, *args, **kwargs)

sr.Trainer.fit = fit
main()
"""
IN_THE_RELEASE = json.loads((Path(__file__).with_name("recipe_curves") / "0.1.0.json").read_text())["runs"]
CASES = [(variant, ()) for variant in IN_THE_RELEASE] + [
    ("lm", ("model.label_smoothing=0.1",)),
    ("dialogue", ("runtime.mixed_precision=bf16",)),
    ("dialogue with candidates", ("runtime.micro_batch_size=1",)),
]


@pytest.fixture(scope="module")
def released_source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    archive = ["git", "archive", "--output", folder / "source.tar", RELEASE, "src"]
    if subprocess.run(archive, cwd=Path(__file__).parents[2], check=False).returncode:
        pytest.skip("this checkout has no history")
    subprocess.run(["tar", "-xf", "source.tar"], cwd=folder, check=True)
    return folder / "src"


def run_the_release(source, words):
    """It pauses after the first update. Returns the name of the run."""
    environment = os.environ | {"PYTHONPATH": str(source)}
    subprocess.run([sys.executable, "-c", PAUSING_COMMAND, *words], env=environment, check=False)
    return Path("runs/latest").resolve().name


def dialogue(template, *turns):
    """The command for eight copies of a conversation, each with its own number."""
    records = (json.dumps({"messages": turns}).replace("#", str(number)) for number in range(8))
    Path("chats.jsonl").write_text("\n".join(records))
    words = ["data.train=chats.jsonl", "data.valid_fraction=0.25", "train.batch_size=2", "train.epochs=1"]
    return ["train", "dialogue", talkers.saved(template=template), *words]


def runs():
    return {path.name for path in Path("runs").glob("*-*")}


@pytest.mark.parametrize(("variant", "more"), CASES, ids=[" ".join([variant, *more]) for variant, more in CASES])
def test_a_recipe_paused_by_the_release_ends_as_the_release_ends_it(variant, more, released_source):
    words = ["train", *tiny_recipes.WORDS[variant](), *SETTINGS, *more]

    name = run_the_release(released_source, words)
    assert toys.saved_steps(f"runs/{name}") == [1]
    shutil.copytree("runs", "paused", symlinks=True)
    run_the_release(released_source, words)
    Path("runs").rename("released")
    Path("paused").rename("runs")
    assert "Resuming from step 1 " in succeed(*words).err

    found, expected = Path("runs", name), Path("released", name)
    toys.assert_identical(toys.weights(found), toys.weights(expected))
    assert len(toys.curve(found, "train/loss")) == 4
    for curve in LOGGED:
        assert toys.curve(found, curve) == toys.curve(expected, curve), curve


ASKED, CALL = {"role": "user", "content": "say #"}, {"function": {"name": "say", "arguments": {}}}
NOW_READ_OTHERWISE = {
    "indentation": [ASKED, {"role": "assistant", "content": "    return #\n"}],
    "a tool call": [ASKED, {"role": "assistant", "tool_calls": [CALL]}, ASKED, {"role": "assistant", "content": "#"}],
}


@pytest.mark.parametrize("case", NOW_READ_OTHERWISE)
def test_a_run_whose_tokens_a_fix_changes_is_found_and_goes_on_only_if_that_is_accepted(case, released_source):
    words = dialogue(talkers.TEMPLATE, *NOW_READ_OTHERWISE[case])
    name = run_the_release(released_source, words)
    Path("moved").mkdir()
    for entry in ("runs", "base", "chats.jsonl"):
        shutil.move(entry, "moved")
    os.chdir("moved")
    message = refuse(*words)
    assert all(text in message for text in (f"began runs/{name}", "data.content", "--accept-changes"))
    assert toys.saved_steps(f"runs/{name}") == [1]
    assert "Resuming from step 1 " in succeed(*words, "--accept-changes").err
    assert "already finished" in succeed(*words).err
    assert runs() == {name}
    assert succeed("evaluate", f"runs/{name}", "--json").json()["loss"] > 0

    words = dialogue(talkers.TEMPLATE, ASKED, {"role": "assistant", "content": "new #"})
    assert "Resuming" not in succeed(*words).err
    assert len(runs()) == 2


def test_the_folds_of_a_table_whose_last_row_the_release_dropped_are_found(released_source):
    rows = [f"{number % 7},{number % 5},{'ab'[number % 2]}" for number in range(40)]
    Path("table.csv").write_text("\n".join(["kind,x,y", *(f"k{row}" for row in rows), "total,3,a"]))
    words = ["train", "classify", "data.train=table.csv", "data.target=y", "data.folds=2", "train.epochs=2"]
    name = run_the_release(released_source, words)
    assert "data.content" in refuse(*words)
    assert "Resuming from step 1 " in succeed(*words, "--accept-changes").err
    assert succeed(*words).err.count("already finished") == 2
    assert runs() == {name}


def test_a_key_that_the_release_lacked_is_a_change_like_any_other(released_source):
    words = [*dialogue(talkers.TEMPLATE, ASKED, {"role": "assistant", "content": "#"}), "run_dir=run"]
    run_the_release(released_source, words)
    Path("same.jinja").write_text(talkers.TEMPLATE)
    assert "model.chat_template: was None" in refuse(*words, "model.chat_template=same.jinja")
    assert "Resuming from step 1 " in succeed(*words, "model.chat_template=same.jinja", "--accept-changes").err


def test_other_data_and_a_fresh_start_leave_a_paused_run_of_the_release_alone(released_source):
    words = dialogue(talkers.TEMPLATE, *NOW_READ_OTHERWISE["indentation"])
    name = run_the_release(released_source, words)
    Path("other.jsonl").write_text(Path("chats.jsonl").read_text().replace("say", "write"))
    for more in (["data.train=other.jsonl"], ["--fresh"], []):
        assert name not in succeed(*words, *more).err
    assert (len(runs()), toys.saved_steps(f"runs/{name}")) == (3, [1])


@pytest.mark.parametrize("more", [[], ["run_dir=runs/my-own"]], ids=["automatic", "named"])
def test_a_run_on_single_exchanges_keeps_the_role_tokens_that_it_began_with(more, released_source):
    words = [*dialogue(None, ASKED, {"role": "assistant", "content": "#"}), *more]
    name = run_the_release(released_source, words)
    shutil.copytree("runs", "paused", symlinks=True)
    run_the_release(released_source, words)
    Path("runs").rename("released")
    Path("paused").rename("runs")
    assert "Resuming from step 1 " in succeed(*words).err
    toys.assert_identical(toys.weights(f"runs/{name}"), toys.weights(f"released/{name}"))
    assert "already finished" in succeed(*words).err
    assert len({succeed("evaluate", f"{home}/{name}").out for home in ("runs", "released")}) == 1
