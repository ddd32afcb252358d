"""Checkpoints under kills, damage and full disks."""

import collections
import copy
import json
import math
import os
import posix
import resource
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import toys
from hypothesis import given
from hypothesis import strategies as st
from processes import KILLED, Child, forked, kill_self, wait_until

import samerun as sr
from samerun.checkpoint.codec import Snapshot
from samerun.checkpoint.format import Checkpoint, Needs

TRAIN, VALID = toys.Noisy(40), toys.Noisy(11, seed=1)
FILES = ["manifest.json", "state.json", "tensors-00000.safetensors"]
FILE_EVENTS = ("open", "os.rename", "os.mkdir", "os.remove", "os.rmdir", "os.chmod", "os.truncate")


def with_best(run_dir, **options):
    return toys.trainer(run_dir, checkpoints=sr.Checkpoints(every=3, keep=1, best="loss"), **options)


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.long)])
def test_a_kill_at_any_file_operation_of_saving_exporting_or_pruning_changes_nothing(stride):
    """Python's audit hook counts the operations, and the child dies before the nth."""
    options = {"steps": 4, "evaluate_every": 2, "lr": 0.05}
    with_best("whole", **options).fit(TRAIN, VALID)

    def die_at(count, run_dir):
        operations = iter(range(1, 10_000))

        def hook(event, arguments):
            is_writer = threading.current_thread().name == "samerun-checkpoint"
            is_read = event == "open" and arguments[1] == "r"
            if event in FILE_EVENTS and is_writer and not is_read and next(operations) == count:
                kill_self()

        sys.addaudithook(hook)
        with_best(run_dir, **options).fit(TRAIN, VALID)

    for count in range(1, 1000, stride):
        outcome = forked(die_at, count, f"cut{count}")
        with_best(f"cut{count}", **options).fit(TRAIN, VALID)
        toys.assert_same_run("whole", f"cut{count}")
        assert toys.saved_steps(f"cut{count}") == toys.saved_steps("whole")
        assert [path.name for path in Path(f"cut{count}").rglob(".*") if "set-aside" not in path.parts] == [".lock"]
        if outcome.code != KILLED:
            break
    assert outcome.code == 0, outcome.err
    assert count > 60


def test_a_checkpoint_is_on_the_disk_before_it_gets_its_name_and_the_name_after(monkeypatch):
    synced, path = [], Path("checkpoint")

    def fsync(descriptor):
        synced.append((os.fstat(descriptor).st_ino, path.exists()))
        posix.fsync(descriptor)

    monkeypatch.setattr(os, "fsync", fsync)
    round_trip(torch.ones(2), path)
    order = [path / FILES[2], path / "state.json", path / "manifest.json", path]
    assert synced == [*((each.stat().st_ino, False) for each in order), (path.parent.stat().st_ino, True)]


def test_each_of_many_checkpoints_has_the_values_of_its_step_while_the_state_changes_shape():
    class Growing:
        def state_dict(self):
            step = subject.state.iteration
            return {"rows": torch.full((step // 2,), step, dtype=torch.int64 if step % 3 else torch.float32)}

        def load_state_dict(self, saved):
            pass

    subject, expected = toys.trainer("run", steps=7, checkpoints=sr.Checkpoints(every=1, keep=7)), []
    subject.register("growing", growing := Growing())
    subject.add_event_handler(
        sr.Events.ITERATION_COMPLETED,
        lambda: expected.append(copy.deepcopy([subject.model.state_dict(), growing.state_dict()])),
    )
    subject.fit(toys.Noisy(40))
    saved = map(Checkpoint.open, sorted(Path("run/checkpoints").glob("step-*")))
    found = [[each.section("model"), each.section("parts")["growing"]] for each in saved]
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_weights_whose_sum_overflows_are_still_saved():
    model = toys.plain_net()
    model.large = torch.nn.Parameter(torch.ones(9), requires_grad=False)
    subject = toys.trainer("run", model, steps=2)
    toys.at_step(subject, 1, lambda: model.large.data.fill_(3e38)).fit(toys.Noisy(40))
    assert toys.weights("run")["large"].min() > 1e38


def test_a_slow_write_holds_the_earlier_values_and_prunes_only_when_complete():
    def work():
        may_write, observed = threading.Event(), {}
        sys.addaudithook(lambda event, args: event == "os.mkdir" and "00000006" in str(args[0]) and may_write.wait())
        trainer = toys.trainer("run", checkpoints=sr.Checkpoints(every=3, keep=1))
        toys.at_step(trainer, 6, lambda: observed.update(weight=trainer.model[0].weight.detach().clone()))
        toys.at_step(trainer, 8, lambda: (observed.update(steps=toys.saved_steps("run")), may_write.set(), 1 / 0))
        with pytest.raises(ZeroDivisionError):
            trainer.fit(TRAIN)
        assert (observed["steps"], toys.saved_steps("run")) == ([3], [6])
        saved = Checkpoint.open(toys.checkpoint("run", 6)).section("model")["0.weight"]
        assert torch.equal(saved, observed["weight"])
        assert not torch.equal(saved, trainer.model[0].weight)

    outcome = forked(work)
    assert outcome.code == 0, outcome.err


def damage(path, how):
    content = bytearray(path.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    if how == "removed":
        path.unlink()
    else:
        path.write_bytes(content if how == "flipped" else content[: len(content) // 2])


@pytest.mark.parametrize("how", ["flipped", "truncated", "removed"])
@pytest.mark.parametrize("file", FILES)
def test_a_damaged_checkpoint_is_reported_and_set_aside(file, how, caplog):
    toys.trainer("whole").fit(TRAIN, VALID)
    toys.paused_at(toys.trainer("run"), 8).fit(TRAIN, VALID)
    damage(toys.checkpoint("run", 8) / file, how)
    trainer = toys.trainer("run")
    steps = toys.iterations(trainer)
    trainer.fit(TRAIN, VALID)
    assert steps[0] == 7
    assert f"step-00000008 is damaged: {file}" in caplog.text
    assert Path("run/set-aside/damaged-step-00000008").is_dir()
    toys.assert_same_run("whole", "run")


@pytest.mark.parametrize("file", FILES)
def test_with_every_checkpoint_damaged_it_stops_each_time_and_touches_nothing(file):
    toys.paused_at(toys.trainer("run"), 4).fit(TRAIN)
    for step in (3, 4):
        damage(toys.checkpoint("run", step) / file, "removed")
    before = toys.contents("run")
    for _ in range(2):
        with pytest.raises(
            sr.CheckpointError, match=r"(?s)no whole one.*00000004 is damaged.*00000003 is damaged.*--fresh"
        ):
            toys.trainer("run").fit(TRAIN)
    assert toys.contents("run") == before


@pytest.mark.parametrize("name", [".step-00000003.partial", "step-00000003"])
def test_with_none_ever_completed_it_starts_over_and_says_so(name, caplog):
    toys.trainer("whole").fit(TRAIN)
    toys.fit_until_killed(lambda: toys.trainer("run"), 2, TRAIN)
    Path("run/checkpoints", name).mkdir(parents=True)
    Path("run/checkpoints", name, "state.json").write_text("{")
    toys.trainer("run").fit(TRAIN)
    assert "set aside" in caplog.text
    toys.assert_same_run("whole", "run")


def test_a_damaged_older_checkpoint_does_not_count_toward_keep():
    toys.paused_at(toys.trainer("run"), 9).fit(TRAIN)
    damage(toys.checkpoint("run", 6) / FILES[2], "flipped")
    toys.paused_at(toys.trainer("run"), 10).fit(TRAIN)
    assert toys.saved_steps("run") == [3, 9, 10]


def test_a_newer_format_is_refused_and_left_alone():
    toys.paused_at(toys.trainer("run"), 4).fit(TRAIN)
    manifest = toys.checkpoint("run", 4) / "manifest.json"
    assert json.loads(manifest.read_text())["format_version"] == toys.record("run")["format_version"] == 1
    manifest.write_text(manifest.read_text().replace('"format_version": 1', '"format_version": 2'))
    with pytest.raises(sr.CheckpointError, match="newer samerun"):
        toys.trainer("run").fit(TRAIN)
    assert toys.saved_steps("run") == [3, 4]


class Scripted(sr.metrics.Metric):
    """Scores from a list, by the step."""

    def __init__(self, scores):
        self.score_now = lambda: scores[self.trainer.state.iteration - 1]
        super().__init__()

    def reset(self):
        pass

    def update(self, output):
        pass

    def compute(self):
        return self.score_now()


def scored(run_dir, scores, **saving):
    metric, saving = Scripted(scores), sr.Checkpoints(best="score", mode="max", **saving)
    metric.trainer = toys.trainer(
        run_dir, metrics={"score": metric}, steps=len(scores), evaluate_every=1, checkpoints=saving
    )
    return metric.trainer


def test_retention_keeps_the_newest_the_permanent_and_the_best_they_name():
    scores = [math.nan, 1, 5, 5, math.nan, 2, 7, 7, 1, 1, 1]
    scored("run", scores, every=2, keep=2, keep_every=5).fit(TRAIN, VALID)
    assert toys.saved_steps("run") == [3, 5, 7, 10, 11]
    assert toys.record("run")["best"] == {"of": "highest valid/score", "step": 7, "value": 7}
    toys.assert_identical(toys.weights("run", "best"), Checkpoint.open(toys.checkpoint("run", 7)).section("model"))


def test_best_is_cut_back_with_the_run_and_rebuilt_if_it_is_lost():
    scores = [1, 3, 2, 4, 0, 0]
    toys.paused_at(scored("run", scores, every=1), 4).fit(TRAIN, VALID)
    damage(toys.checkpoint("run", 4) / "state.json", "flipped")
    trainer, at_start = scored("run", scores, every=1, keep=9), []
    trainer.add_event_handler(sr.Events.STARTED, lambda: at_start.append(toys.weights("run", "best")))
    trainer.fit(TRAIN, VALID)
    toys.assert_identical(at_start[0], Checkpoint.open(toys.checkpoint("run", 2)).section("model"))
    damage(Path("run/best/model.safetensors"), "flipped")
    scored("run", scores).fit(TRAIN, VALID)
    toys.assert_identical(toys.weights("run", "best"), Checkpoint.open(toys.checkpoint("run", 4)).section("model"))


@pytest.mark.parametrize(
    ("saving", "valid", "message"),
    [
        ({"best": "acuracy", "mode": "max"}, VALID, "Did you mean 'accuracy'"),
        ({"best": "acuracy"}, VALID, "Did you mean 'accuracy'"),
        ({"best": "loss"}, None, "this run has none"),
    ],
)
def test_a_best_that_cannot_work_is_refused_before_the_first_step(saving, valid, message):
    trainer = toys.trainer("run", metrics={"accuracy": sr.metrics.Accuracy()}, checkpoints=sr.Checkpoints(**saving))
    with pytest.raises(sr.ConfigError, match=message):
        trainer.fit(TRAIN, valid)
    assert trainer.state.iteration == 0


def test_timed_checkpoints_are_written_and_change_nothing():
    toys.trainer("whole", every="never").fit(TRAIN)
    toys.trainer("timed", every="0.000001 seconds").fit(TRAIN)
    assert (toys.saved_steps("whole"), toys.saved_steps("timed")) == ([15], [13, 14, 15])
    toys.assert_same_run("whole", "timed")


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if not shutil.which("mount") or subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", disk]).returncode:
        pytest.skip("mounting a small disk needs root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk, leave):
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - leave))


@pytest.mark.parametrize("leave", [0, 4096, 8192])
def test_a_full_disk_stops_the_run_with_earlier_checkpoints_intact(small_disk, leave):
    toys.trainer("whole").fit(TRAIN, VALID)
    run, trainer = small_disk / "run", toys.trainer(small_disk / "run")
    toys.at_step(
        trainer, 8, lambda: (wait_until(lambda: toys.record(run).get("checkpoint") == 6), fill(small_disk, leave))
    )
    with pytest.raises(sr.StorageError, match=r"the disk is full.*start the same command again"):
        trainer.fit(TRAIN, VALID)
    assert [Checkpoint.open(path).step for path in sorted((run / "checkpoints").iterdir())] == [3, 6]
    (small_disk / "filler").unlink()
    toys.trainer(run).fit(TRAIN, VALID)
    toys.assert_same_run("whole", run)


def test_a_failed_write_stops_the_run_and_that_step_can_be_saved_again():
    def limited():
        trainer = toys.trainer("run")
        limit = (toys.checkpoint("run", 3) / "state.json").stat().st_size // 2
        toys.at_step(trainer, 5, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, -1)))
        with pytest.raises(sr.StorageError, match="step-00000006: File too large"):
            trainer.fit(TRAIN)

    toys.paused_at(toys.trainer("run"), 3).fit(TRAIN)
    assert forked(limited).code == 0
    assert [path.name for path in Path("run/checkpoints").iterdir()] == ["step-00000003"]
    toys.paused_at(toys.trainer("run"), 6).fit(TRAIN)
    assert toys.saved_steps("run") == [3, 6]


def test_a_second_run_is_refused_and_a_dead_owner_locks_nobody_out():
    owner = Child(
        toys.at_step(toys.trainer("run"), 4, lambda: (Path("alive").touch(), threading.Event().wait())).fit, TRAIN
    )
    try:
        wait_until(Path("alive").exists)
        with pytest.raises(sr.ResumeError, match=f"Another run is using run .process {owner.pid}"):
            toys.trainer("run").fit(TRAIN)
    finally:
        os.kill(owner.pid, 9)
        owner.wait()
    nested = toys.at_step(toys.trainer("run"), 6, lambda: toys.trainer("run").fit(TRAIN))
    with pytest.raises(sr.ResumeError, match="Another run"):
        nested.fit(TRAIN)
    Path("run").rename("moved")
    assert toys.trainer("moved").fit(TRAIN).iteration == 15


def test_a_folder_with_someone_elses_model_in_it_is_refused():
    Path("project/model").mkdir(parents=True)
    with pytest.raises(sr.ConfigError, match="would overwrite"):
        toys.trainer("project").fit(TRAIN)


def test_opening_a_checkpoint_unpickles_nothing():
    toys.paused_at(toys.trainer("run"), 4).fit(TRAIN)

    def resume():
        sys.addaudithook(lambda event, arguments: event == "pickle.find_class" and kill_self())
        assert toys.trainer("run").fit(TRAIN).iteration == 15

    assert sorted(path.name for path in toys.checkpoint("run", 4).iterdir()) == FILES
    assert forked(resume).code == 0


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_torchs_distributed_checkpointer_reads_the_tensors_by_name():
    trainer = toys.trainer("run")
    trainer.fit(TRAIN)
    wanted = {"model/0.weight": torch.zeros(8, 4), "optimizer/state/0.weight/exp_avg": torch.zeros(8, 4)}
    dcp.load(wanted, storage_reader=dcp.HuggingFaceStorageReader(str(toys.checkpoint("run", 15))))
    weight = trainer.model[0].weight
    toys.assert_identical(list(wanted.values()), [weight, trainer.optimizer.state[weight]["exp_avg"]])


KEYS = st.text("ab$/'", max_size=2) | st.integers() | st.tuples(st.integers(), st.booleans()) | st.none()
PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.tuples(inner, inner) | st.dictionaries(KEYS, inner, max_size=3),
)


def round_trip(value, folder):
    return Checkpoint.write(Path(folder), Snapshot.of({"value": value}), 1, Needs(None, False)).section("value")


@given(value=PLAIN)
def test_plain_data_comes_back_as_it_was(value):
    assert repr(round_trip(value, "plain")) == repr(value)


def test_tensors_arrays_and_collections_come_back_as_they_were():
    base = torch.arange(12.0).reshape(3, 4)
    value = {
        "tensors": [base, base, base.T, base[1:], torch.zeros(0), torch.tensor(True), base.bfloat16(), base.cdouble()],
        "same place": {1: torch.ones(1), "1": torch.zeros(1)},
        "numpy": [np.arange(3, dtype=np.uint32)[::-1], np.float32(0.1), np.array(["a", "bc"]), np.array(2.5)],
        "collections": [collections.deque([1, 2], 2), collections.Counter("aab"), {1}, frozenset([2])],
    }
    assert repr(round_trip(value, "rich")) == repr(value)


@pytest.mark.parametrize("every", [1, 3])
def test_weights_that_the_optimizer_made_nan_never_replace_a_good_checkpoint(every):
    trainer = toys.trainer("run", checkpoints=sr.Checkpoints(every=every, keep=1))
    toys.at_step(trainer, 4, lambda: trainer.model[0].weight.data.fill_(math.nan))
    with pytest.raises(sr.NonFiniteError, match=r"0\.weight NaN or infinite"):
        trainer.fit(TRAIN)
    assert toys.saved_steps("run") == [3]


def test_files_that_the_user_put_beside_the_weights_stay():
    toys.trainer("run", epochs=1).fit(TRAIN)
    Path("run/model/tokenizer.json").write_text("mine")
    toys.trainer("run", epochs=2).fit(TRAIN)
    assert Path("run/model/tokenizer.json").read_text() == "mine"
