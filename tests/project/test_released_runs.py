"""A run that the released code has paused is found by the same command, and finished to that code's bits."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny_recipes
import torch
import toys
from processes import succeed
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
CASES = [(variant, ()) for variant in tiny_recipes.WORDS] + [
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


@pytest.mark.parametrize(("variant", "more"), CASES, ids=[" ".join([variant, *more]) for variant, more in CASES])
def test_a_recipe_paused_by_the_release_ends_as_the_release_ends_it(variant, more, released_source):
    words = ["train", *tiny_recipes.WORDS[variant](), *SETTINGS, *more]

    def run_the_release():
        environment = os.environ | {"PYTHONPATH": str(released_source)}
        subprocess.run([sys.executable, "-c", PAUSING_COMMAND, *words], env=environment, check=False)
        return Path("runs/latest").resolve().name

    name = run_the_release()
    assert toys.saved_steps(f"runs/{name}") == [1]
    shutil.copytree("runs", "paused", symlinks=True)
    run_the_release()
    Path("runs").rename("released")
    Path("paused").rename("runs")
    assert "Resuming from step 1 " in succeed(*words).err

    found, expected = Path("runs", name), Path("released", name)
    toys.assert_identical(toys.weights(found), toys.weights(expected))
    assert len(toys.curve(found, "train/loss")) == 4
    for curve in LOGGED:
        assert toys.curve(found, curve) == toys.curve(expected, curve), curve
