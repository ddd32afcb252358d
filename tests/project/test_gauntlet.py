"""Runs that are killed over and over, damaged, and cut up in every way. `make gauntlet` is this at full size."""

import collections
import functools
import itertools
import mmap
import os
import random
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import KILLED, Child, forked, kill_self, survivors, wait_until

import samerun as sr
from samerun.checkpoint import pieces, sealed
from samerun.checkpoint.manager import CheckpointManager
from samerun.checkpoint.state import CheckpointState
from samerun.parallel.launcher import launch
from samerun.tracking.journal import Journal
from samerun.training import resume
from samerun.training.recorder import Recorder

IS_FULL = bool(os.environ.get("FULL_GAUNTLET"))
TRAIN, VALID = toys.Noisy(45), toys.Noisy(11, seed=1)

# Where a kill can land. If it is within several, it counts for the last.
PLACES = {
    "resuming": (resume, "restore_and_plan"),
    "an update": (sr.Update, "run"),
    "an evaluation": (sr.Trainer, "_evaluate"),
    "writing the log": (Journal, "flush"),
    "writing the report": (Recorder, "write_report"),
    "a save: the snapshot": (CheckpointState, "snapshot"),
    "a save: the tensors": (pieces, "write"),
    "a save: the manifest": (sealed, "_seal"),
    "a save: the rename": (Path, "rename"),
    "pruning": (sealed, "remove"),
    "exporting the best": (CheckpointManager, "_publish"),
    "the final export": (CheckpointManager, "_publish"),
}


def make(run):
    """With dropout, BatchNorm, augmentation, EMA, a schedule, a best model, a plateau and pruning."""
    return toys.trainer(
        run,
        batch_size=9,
        epochs=4,
        schedule=sr.Schedule("cosine", warmup=3),
        evaluate_every=3,
        metrics={"accuracy": sr.metrics.Accuracy()},
        handlers=[sr.handlers.Ema(0.5), sr.handlers.ReduceOnPlateau("accuracy", patience=1, factor=0.5)],
        checkpoints=sr.Checkpoints(every=2, keep=2, best="loss"),
        runtime=sr.Runtime(device="cpu", micro_batch_size=3, progress=False, timeout="60 seconds"),
    )


class Start:
    """One start of the run. `flags`, which its processes share with this one, say where rank 0 is."""

    def __init__(self, run, processes, aim=None):
        self.flags = mmap.mmap(-1, 1 + len(PLACES))
        self._aim, self._processes = aim, processes
        work = functools.partial(self._train, run)
        self.child = Child(work if processes == 1 else lambda: os._exit(launch(work, processes, 0)))

    def landing(self):
        return next((place for at, place in reversed(list(enumerate(PLACES, 1))) if self.flags[at]), "between those")

    def _train(self, run):
        for at, (place, (owner, name)) in enumerate(PLACES.items(), 1) if sr.rank() == 0 else ():
            setattr(owner, name, self._flagging(at, place, getattr(owner, name)))
        subject = make(run)
        self.flags[0] = 1
        subject.fit(TRAIN, VALID)
        return 0

    def _flagging(self, at, place, function):
        calls = itertools.count()

        def flagged(*arguments, **options):
            if "export" in place and (arguments[1].name == "model") != ("final" in place):
                return function(*arguments, **options)
            self.flags[at] += 1
            is_hit = self._aim is not None and self._aim[:2] == (place, next(calls))
            if is_hit:  # somewhere within it, or else at its end
                threading.Timer(self._aim[2], os.killpg, [0, signal.SIGKILL]).start()
            try:
                return function(*arguments, **options)
            finally:
                if is_hit:
                    os.killpg(0, signal.SIGKILL)
                self.flags[at] -= 1

        return flagged


def files_of(run):
    """Without what records each start, or keeps a half-written checkpoint for inspection."""
    names = (path.relative_to(run).as_posix() for path in Path(run).rglob("*") if path.is_file())
    return {name for name in names if not name.startswith(("tensorboard/", "set-aside/half-written-"))}


@pytest.mark.parametrize("processes", [1, 3])
def test_however_often_and_wherever_it_is_killed_a_run_ends_the_same(processes):
    began = time.monotonic()
    assert Start("whole", processes).child.wait().code == 0
    seconds, rng, landings = time.monotonic() - began, random.Random(processes), collections.Counter()
    verified = collections.Counter()
    wanted = 500 if IS_FULL else 24 if processes == 1 else 6
    aims = itertools.cycle(each for place in reversed(PLACES) for each in (place, None))
    for number in itertools.count():
        run, has_ended = f"run{number}", False
        for _ in range(rng.randint(1, 6)):
            place = next(aims)
            call = 0 if place in ("resuming", "the final export", "writing the report") else rng.randint(0, 2)
            start = Start(run, processes, place and (place, call, rng.random() ** 3 * 0.01))
            if place is None:
                wait_until(lambda start=start: start.flags[0])
                time.sleep(rng.random() * seconds / 3)
                if survivors(start.child.pid):
                    os.killpg(start.child.pid, signal.SIGKILL)
            outcome = start.child.wait()
            assert outcome.code in (0, KILLED), outcome.err
            assert not survivors(start.child.pid)
            if has_ended := outcome.code == 0:
                break
            landings[start.landing()] += 1
        if not has_ended:
            outcome = Start(run, processes).child.wait()
            assert outcome.code == 0, outcome.err
        toys.assert_same_run(run, "whole")
        assert files_of(run) == files_of("whole")
        assert toys.scalars(run, "train/loss") == toys.scalars("whole", "train/loss")
        verified.update(each["result"] for each in toys.record(run).get("verified", []))
        assert "WARNING samerun.tracking.verification" not in Path(run, "train.log").read_text()
        shutil.rmtree(run)
        if landings.total() >= wanted:
            break
    print(
        f"\n{landings.total()} kills in {number + 1} runs on {processes}: {dict(landings)}. Resumes: {dict(verified)}"
    )
    assert verified.keys() <= {"exactly"}
    assert not IS_FULL or verified["exactly"] > 50
    assert not IS_FULL or landings.keys() >= PLACES.keys()


def flip_a_bit(path, rng):
    content = bytearray(path.read_bytes())
    content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
    path.write_bytes(content)


DAMAGES = {
    "cut": lambda path, rng: os.truncate(path, rng.randrange(path.stat().st_size - 1)),
    "flipped": flip_a_bit,
    "removed": lambda path, rng: path.unlink(),
}


@pytest.mark.parametrize("seed", range(10 if IS_FULL else 1))
def test_damage_to_any_file_of_a_checkpoint_or_an_export_changes_nothing_in_a_moved_run(seed):
    make("whole").fit(TRAIN, VALID)
    toys.paused_at(make("paused"), 14).fit(TRAIN, VALID)
    files = [
        file.relative_to("paused")
        for folder in (toys.checkpoint("paused", 14), Path("paused/best"))
        for file in folder.iterdir()
    ]
    assert len(files) == 5
    for number, (file, damage) in enumerate(itertools.product(files, DAMAGES.values())):
        run = shutil.copytree("paused", f"moved/{number}")
        damage(Path(run, file), random.Random(f"{seed} {number}"))
        make(run).fit(TRAIN, VALID)
        toys.assert_same_run(run, "whole")


class Stalling(toys.Noisy):
    def __getitem__(self, index):
        if Path("kill a worker").exists() and torch.utils.data.get_worker_info():
            kill_self()
        return super().__getitem__(index)


def test_a_killed_loader_worker_fails_the_run_and_it_resumes_to_the_same_bits():
    def fit(run):
        subject = (
            toys.at_step(make(run), 6, Path("kill a worker").touch)
            if run == "cut" and not Path(run).exists()
            else make(run)
        )
        subject.fit(torch.utils.data.DataLoader(Stalling(45), shuffle=True, num_workers=1), VALID)

    assert forked(fit, "whole").code == 0
    outcome = forked(fit, "cut")
    assert (outcome.code, "Error: DataLoader worker" in outcome.err, toys.record("cut")["status"]) == (
        1,
        True,
        "failed",
    )
    Path("kill a worker").unlink()
    assert forked(fit, "cut").code == 0
    toys.assert_same_run("cut", "whole")


def test_a_read_only_folder_is_refused_and_left_as_it_was():
    toys.paused_at(make("run"), 5).fit(TRAIN, VALID)
    before = toys.contents("run")

    def fit_without_the_right():
        subject = make("run")
        Path().chmod(0o755)
        for path in (Path("run"), *Path("run").rglob("*")):
            path.chmod(0o555)
        if os.geteuid() == 0:  # who may write anywhere
            os.chroot(".")
            os.setuid(65534)
        subject.fit(TRAIN, VALID)

    assert "Cannot use run as run_dir: Permission denied" in forked(fit_without_the_right).err
    assert toys.contents("run") == before
    for path in (Path("run"), *Path("run").rglob("*")):
        path.chmod(0o755)


@settings(max_examples=150 if IS_FULL else 6)
@given(
    samples=st.integers(1, 20),
    batch=st.integers(1, 9),
    micro=st.none() | st.integers(1, 9),
    processes=st.integers(1, 3),
    shard=st.booleans(),
    cadences=st.tuples(st.integers(1, 5), st.integers(1, 5)),
    stops=st.sets(st.integers(1, 7), max_size=3),
)
def test_any_size_split_layout_cadence_and_stops_give_a_plain_loops_result(
    samples, batch, micro, processes, shard, cadences, stops
):
    shutil.rmtree("run", ignore_errors=True)
    (x, y), valid = toys.points(samples, dtype=torch.float64), toys.points(7, seed=1, dtype=torch.float64)

    def work():
        for stop in [*sorted(stops), 99]:
            model = toys.plain_net(torch.float64)
            runtime = sr.Runtime(
                device="cpu", micro_batch_size=micro, shard=shard, progress=False, timeout="60 seconds"
            )
            options = {"batch_size": batch, "steps": 8, "every": cadences[0], "evaluate_every": cadences[1]}
            subject = toys.trainer("run", model, runtime=runtime, max_grad_norm=0.5, **options)
            toys.paused_at(subject, stop).fit(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y)), valid)
        return 0

    outcome = forked(lambda: os._exit(launch(work, processes, 0)))
    assert outcome.code == 0, outcome.err
    model, scores = toys.plain_net(torch.float64), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    for step, pair in zip(range(1, 9), itertools.cycle(zip(x.split(batch), y.split(batch), strict=True))):
        optimizer.zero_grad()
        F.cross_entropy(model(pair[0]), pair[1]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        if step % cadences[1] == 0 or step == 8:
            scores.append(F.cross_entropy(model(valid[0]), valid[1]).item())
    torch.testing.assert_close(toys.weights("run"), dict(model.state_dict()), rtol=0, atol=1e-10)
    assert toys.curve("run", "valid/loss") == pytest.approx(scores, abs=1e-10)
