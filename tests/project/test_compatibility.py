"""What has been released stays: the run folders of each format, and the public names."""

import inspect
import json
import math
import shutil
from pathlib import Path

import old_runs
import pytest
import stored_names
import torch
import toys
import typer

import samerun as sr
from samerun.base.files import FORMAT_VERSION
from samerun.cli.main import app
from samerun.config.keys import keys_of
from samerun.config.recipe import BUILT_IN, Recipe

PINNED = Path(__file__).with_name("public_names.txt")


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_run_of_each_format_opens_and_ends_as_one_made_today(version):
    shutil.copytree(old_runs.HOME / f"version-{version}", "old")
    resumed = old_runs.make("old")
    steps = toys.iterations(resumed)
    for subject in (resumed, old_runs.make("new")):
        subject.fit(old_runs.TRAIN, old_runs.VALID)
    assert steps[0] == old_runs.PAUSED_AT + 1
    # To rounding, since the folder may be from another processor.
    for which in ("model", "best"):
        torch.testing.assert_close(toys.weights("old", which), toys.weights("new", which))
    for name in ("lr", "train/loss", "train/accuracy", "valid/loss"):
        assert toys.curve("old", name) == pytest.approx(toys.curve("new", name), rel=1e-5)


@pytest.mark.parametrize(("zero_division", "warnings"), [(0, 1), (math.nan, 0)])
def test_a_best_precision_from_before_undefined_classes_counted_is_told_once(zero_division, warnings, caplog):
    def make():
        metrics = {"precision": sr.metrics.Precision(average="macro", zero_division=zero_division)}
        return toys.trainer("run", metrics=metrics, checkpoints=sr.Checkpoints(best="precision"))

    as_released = toys.paused_at(make(), 6)
    toys.at_step(as_released, 6, lambda: as_released._progress.conditions.pop("samerun"))
    for subject in (as_released, toys.paused_at(make(), 8), make()):
        subject.fit(old_runs.TRAIN, old_runs.VALID)
    assert caplog.text.count("is from samerun 0.1.0, which left undefined classes out") == warnings


def test_the_stored_names_and_the_seed_keys_are_those_of_the_release():
    """The file is from commit cfc772b. Names may be added, and handlers are stored under those of their classes."""
    found, released = stored_names.record(), json.loads(PINNED.with_name("stored_names.json").read_text())
    assert found["drawn"] == released["drawn"]
    for file, names in released["names"].items():
        assert set(names) - set(found["names"][file]) == set(), file


def arguments(name, thing):
    try:
        parameters = inspect.signature(thing).parameters.values()
    except (TypeError, ValueError):
        return name
    named = (
        f"{each.name}=" if each.kind == each.KEYWORD_ONLY else each.name for each in parameters if each.name != "self"
    )
    return f"{name}({', '.join(named)})"


def public_names():
    for module in (sr, sr.metrics, sr.handlers):
        for name in module.__all__:
            thing, name = getattr(module, name), f"{module.__name__}.{name}"
            is_data = inspect.isclass(thing) and issubclass(thing, sr.Section | sr.EventEnum | sr.Update | Exception)
            yield name if is_data else arguments(name, thing)
    methods = {
        sr.Trainer: ["fit", "evaluate", "predict", "find_lr", "gather", "samples_to_come", "watch"],
        sr.Update: ["backward", "step", "map", "batch"],
        sr.Handler: [name for name in vars(sr.Handler) if not name.startswith("_")],
    }
    for kind, names in methods.items():
        yield from (arguments(f"{kind.__name__}.{name}", getattr(kind, name)) for name in names)
    yield from (f"Events.{event.name}" for event in sr.Events)
    yield from (f"Parts.{key}" for key in sr.Parts.__annotations__ if not key.startswith("_"))
    for name, command in typer.main.get_command(app).commands.items():
        yield f"samerun {name}"
        yield from (f"samerun {name} {flag}" for each in command.params for flag in each.opts if flag.startswith("-"))
    yield from (shared := keys_of(sr.Config))
    for name in BUILT_IN:
        yield from (f"{name}: {key}" for key in keys_of(Recipe.load(name).schema) if key not in shared)


def test_the_public_names_are_those_that_are_pinned():
    """Add a new name to the file. One that is there may gain options, and is never removed."""
    found, pinned = set(public_names()), set(PINNED.read_text().splitlines())
    assert {"gone": pinned - found, "new": found - pinned} == {"gone": set(), "new": set()}
