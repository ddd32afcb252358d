"""The disk cache, when its files are changed under a live run."""

import logging
import os
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import talkers
import tiny_recipes
import toys
from processes import command, succeed

import samerun as sr
from samerun.readers.cache import CacheEntry
from samerun.training.recorder import Recorder


def numbers():
    def write(folder):
        np.arange(5000, dtype="<i4").tofile(folder / "numbers")
        return {}

    return CacheEntry.of("test", "numbers", write), next(Path(".cache").glob("test/*/numbers"))


def cut_short(file):
    os.truncate(file, 0)


def overwrite(file):
    with file.open("r+b") as opened:
        opened.write(file.read_bytes()[::-1])
    os.utime(file, (0, file.stat().st_mtime + 1))  # a test can be faster than the file system's clock


@pytest.mark.parametrize(("damage", "problem"), [(cut_short, "has 0 bytes"), (overwrite, "does not match")])
def test_a_damaged_file_is_an_error_at_the_next_read_and_the_next_start_builds_it_again(damage, problem, caplog):
    entry, file = numbers()
    spawned = pickle.loads(pickle.dumps(entry))
    assert entry.read("numbers", "<i4", 4998, 5000).tolist() == [4998, 4999]
    damage(file)
    for read in (lambda each: each.read("numbers", "<i4", 0, 1), lambda each: each.array("numbers", "<i4")):
        for each in (entry, spawned):
            with pytest.raises(sr.DataError, match=f"numbers {problem}.* Start the same command again"):
                read(each)
    assert numbers()[0].array("numbers", "<i4").tolist() == list(range(5000))
    (record,) = (each for each in caplog.records if each.levelno == logging.WARNING)
    assert f"is damaged: numbers {problem}" in record.getMessage()


@pytest.mark.parametrize("change", [lambda file: os.utime(file, (0, 0)), lambda file: shutil.rmtree(".cache")])
def test_touching_or_deleting_the_cache_does_not_disturb_a_reader(change):
    entry, file = numbers()
    change(file)
    assert entry.read("numbers", "<i4", 7, 9).tolist() == entry.array("numbers", "<i4")[7:9].tolist() == [7, 8]


def test_a_spawned_worker_is_told_of_a_deleted_entry_and_reads_one_that_was_built_again():
    spawned = pickle.loads(pickle.dumps(numbers()[0]))
    shutil.rmtree(".cache")
    with pytest.raises(sr.DataError, match="numbers cannot be read"):
        spawned.read("numbers", "<i4", 7, 9)
    numbers()
    assert spawned.read("numbers", "<i4", 7, 9).tolist() == [7, 8]


def lm():
    return ["lm", talkers.saved(), tiny_recipes.documents(20), "data.max_length=8"]


def dialogue():
    return ["dialogue", talkers.saved(), tiny_recipes.chats(5), "data.candidates=2"]


def globe():
    return ["segment"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("recipe", "workers", "damage"), [(lm, 1, cut_short), (dialogue, 0, overwrite), (globe, 0, cut_short)]
)
def test_a_run_whose_cache_is_damaged_stops_with_the_reason_and_then_ends_with_the_same_bits(
    recipe, workers, damage, monkeypatch
):
    words = ["train", *recipe(), "train.steps=9", "train.batch_size=2", "checkpoints.every=2"]
    succeed(*words, "run_dir=whole")
    log = Recorder.log

    def log_and_damage(self, line):
        for file in Path(".cache").glob("*/*/*"):
            if line["step"] == 3 and file.name != "manifest.json":
                damage(file)
        log(self, line)

    with monkeypatch.context() as patch:
        patch.setattr(Recorder, "log", log_and_damage)
        stopped = command(*words, "run_dir=cut", f"runtime.workers={workers}")
    assert (stopped.code, "changed while it was in use" in stopped.err) == (2, True), stopped.err
    assert "It is built again" in succeed(*words, "run_dir=cut").err
    toys.assert_same_run("cut", "whole")
