"""Files that are moved, deleted or changed while a run is using them."""

import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import toys
from processes import Child, succeed
from ranks import Ranks

import samerun as sr
from samerun.checkpoint import pieces, sealed
from samerun.training import recorder

TRAIN, VALID = toys.Noisy(40), toys.Noisy(11, seed=1)


def make(**options):
    return toys.trainer("run", checkpoints=sr.Checkpoints(every=3, best="loss"), **options)


def stall():
    os.kill(os.getpid(), signal.SIGSTOP)


def stalling_in(owner, name):
    usual = getattr(owner, name)

    def once(*arguments, **options):
        setattr(owner, name, usual)
        time.sleep(0.1)  # or the main thread might stop between its check of the lock and its write
        stall()
        return usual(*arguments, **options)

    return lambda: setattr(owner, name, once)


STALLS = {
    "a step": stall,
    "writing tensors": stalling_in(pieces, "write"),
    "sealing": stalling_in(sealed, "_seal"),
    "the report": stalling_in(recorder, "write_report"),
}


@pytest.mark.parametrize(
    ("where", "fate", "processes"), [*((each, "moved", 1) for each in STALLS), ("a step", "deleted", 2)]
)
def test_a_stalled_run_never_writes_into_the_next_run_at_its_path(where, fate, processes):
    def work():
        toys.at_step(make(lr=0.5), 7, lambda: sr.rank() or (toys.wait_for_the_disk(), STALLS[where]())).fit(
            TRAIN, VALID
        )

    children = [Child(work)] if processes == 1 else (ranks := Ranks(processes, work)).children
    os.waitpid(children[0].pid, os.WUNTRACED)
    Path("run").rename("aside") if fate == "moved" else shutil.rmtree("run")
    make().fit(TRAIN, VALID)
    before, log = toys.contents("run"), Path("run/train.log").read_text()
    os.kill(children[0].pid, signal.SIGCONT)
    outcome = children[0].wait() if processes == 1 else ranks.wait()[0]
    assert (toys.contents("run"), Path("run/train.log").read_text()) == (before, log)
    assert "run, or its lock file, was moved or deleted during the run" in outcome.err
    assert (outcome.code == 0) == (where == "the report")  # by when it had finished and saved


def test_a_run_whose_folder_was_moved_goes_on_there_to_the_same_bits():
    toys.trainer("whole").fit(TRAIN, VALID)
    moving = toys.at_step(toys.trainer("run"), 7, lambda: (toys.wait_for_the_disk(), Path("run").rename("moved")))
    with pytest.raises(sr.StorageError, match="with its new path"):
        moving.fit(TRAIN, VALID)
    assert not Path("run").exists()
    toys.trainer("moved").fit(TRAIN, VALID)
    toys.assert_same_run("moved", "whole")


def replace(path):
    path.unlink()
    path.write_text("mine")


@pytest.mark.parametrize(("mishap", "words"), [(Path.unlink, "deleted or moved"), (replace, "replaced by a file")])
def test_a_history_that_is_deleted_or_replaced_is_written_again_with_a_warning(mishap, words, caplog):
    toys.trainer("whole").fit(TRAIN, VALID)
    toys.at_step(toys.trainer("run"), 8, lambda: mishap(Path("run/metrics.jsonl"))).fit(TRAIN, VALID)
    assert caplog.text.count(f"metrics.jsonl was {words}") == 1
    toys.assert_same_run("run", "whole")
    assert [path.read_text() for path in Path("run").glob("set-aside/*")] == ["mine"] * (mishap is replace)


def test_a_history_that_is_emptied_is_told_and_a_resume_doubles_no_step(caplog):
    emptied = toys.at_step(toys.trainer("run"), 5, lambda: os.truncate("run/metrics.jsonl", 0))
    with pytest.raises(ZeroDivisionError):
        toys.at_step(emptied, 9, lambda: 1 / 0).fit(TRAIN)
    assert caplog.text.count("metrics.jsonl was cut short") == 1
    toys.trainer("run").fit(TRAIN)
    assert toys.curve("run", "step") == list(range(5, 16))


def test_the_closing_summary_names_only_files_that_exist():
    Path("run/report.html").mkdir(parents=True)
    outcome = succeed("train", "classify", "train.steps=2", "run_dir=run", "trackers.tensorboard=false")
    assert "report.html could not be written" in outcome.err
    assert ("run/model" in outcome.out, "report.html" in outcome.out, "tensorboard" in outcome.out) == (
        True,
        False,
        False,
    )
