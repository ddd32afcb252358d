"""Each recipe gives one fingerprint on any number of processes, and the commands that show it."""

import re
from pathlib import Path

import awkward
import pytest
import tiny_recipes
import toys
from processes import KILLED, command, kill_self, refuse, succeed

from samerun.training.recorder import Recorder

BITWISE = ["runtime.bitwise=true", "runtime.micro_batch_size=2", "runtime.device=cpu"]
SHORT = ["train.batch_size=7", "train.steps=3"]
ONE_OF_EACH = ["segment images", "dialogue with candidates"]
ONE_OF_EACH += [pytest.param(name, marks=pytest.mark.long) for name in ("classify a table", "diffusion", "lm")]


def fingerprint_in(outcome):
    (found,) = re.findall(r"^fingerprint +([0-9a-f]{16})$", outcome.out, re.MULTILINE)
    return found


def assert_one_fingerprint(name, layouts, *more):
    words = ["train", *tiny_recipes.WORDS[name](), *BITWISE, *SHORT, *more]
    outcomes = [succeed(*words, f"run_dir=run-{at}", *each) for at, each in enumerate(layouts)]
    assert len(set(map(fingerprint_in, outcomes))) == 1
    assert [line for each in outcomes for line in each.err.splitlines() if re.match("Warning.*bitwise", line)] == []
    for at in range(1, len(layouts)):
        awkward.assert_same_bits(f"run-{at}", "run-0")


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_each_recipe_gives_one_fingerprint_on_one_two_and_three_processes(name):
    assert_one_fingerprint(name, [["--procs", count] for count in (1, 2, 3)])


@pytest.mark.long
@pytest.mark.parametrize("name", tiny_recipes.WORDS)
def test_each_kind_of_model_gives_one_fingerprint_also_when_sharded(name):
    assert_one_fingerprint(name, [[], ["--procs", 2], ["runtime.shard=true", "--procs", 3]])


@pytest.mark.long
@pytest.mark.parametrize("name", ["classify with a ResNet", "lm"])
def test_a_compiled_run_gives_one_fingerprint(name):
    assert_one_fingerprint(
        name, [[], ["runtime.shard=true", "--procs", 2]], "runtime.compile=true", "train.batch_size=8"
    )


def test_a_step_of_many_processes_is_verified_and_replayed_exactly_on_one(monkeypatch):
    words = ["train", *tiny_recipes.WORDS["classify a table"](), *BITWISE, "train.batch_size=9", "train.steps=12"]
    words += ["checkpoints.every=5", "checkpoints.best=null", "run_dir=run"]
    with monkeypatch.context() as patch:
        log = Recorder.log

        def log_or_die(self, line):
            if line["step"] == 9:
                self._journal.flush()
                toys.wait_for_the_disk()
                kill_self()
            log(self, line)

        patch.setattr(Recorder, "log", log_or_die)
        assert command(*words, "runtime.shard=true", "--procs", 3).code == 128 - KILLED
    assert succeed("status", "run", "--json").json()["fingerprint"] is None
    assert succeed("replay", "run", "--step", 8, "--json").json()["matches"] == "exactly"
    assert "Put 2 back" in refuse(*words, "runtime.micro_batch_size=3")

    resumed = succeed(*words)
    assert "processes: was 3, is now 1. The run is bitwise" in resumed.err
    assert "Steps 6 to 8 repeated exactly" in resumed.err
    assert "may differ" not in resumed.err
    assert fingerprint_in(succeed("status", "run")) == fingerprint_in(resumed)
    assert fingerprint_in(resumed) in Path("run/report.html").read_text()
