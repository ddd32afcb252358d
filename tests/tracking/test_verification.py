"""A resume compares the steps that it repeats with the log of the run that was killed."""

import random
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import toys
from processes import KILLED, forked, kill_self, succeed
from ranks import Ranks

import samerun as sr

TRAIN, VALID = toys.Noisy(40), toys.Noisy(11, seed=1)
ALARM = "differs from the same step before the restart"


def sound(**options):
    return toys.trainer(
        "run", toys.plain_net(), **({"every": 4, "metrics": {"right": sr.metrics.Accuracy()}} | options)
    )


def forgetful():
    calls = [0]

    def step(model, batch):
        calls[0] += 1
        return F.cross_entropy(model(batch[0] * (1 + calls[0] / 100)), batch[1])

    return sound(step_fn=step, metrics=None)


def start(make, processes=1, killed_at=None):
    """What rank 0 shows."""

    def work():
        subject = make()
        toys.at_step(subject, killed_at or 99, lambda: (toys.wait_for_the_disk(), subject.gather(0), kill_self()))
        subject.fit(TRAIN, VALID)

    first, *_ = [forked(work)] if processes == 1 else Ranks(processes, work).wait()
    assert first.code in ((KILLED, 1) if killed_at else (0,)), first.err
    return first.err


@pytest.mark.parametrize("processes", [1, 2])
def test_repeated_steps_are_confirmed_in_the_log_the_record_the_status_and_the_report(processes):
    def make():
        subject = sound()
        subject.add_event_handler(sr.Events.ITERATION_COMPLETED, lambda: sr.log("load", random.SystemRandom().random()))
        return subject

    assert "repeated" not in start(make, processes, killed_at=8)
    shown, words = start(make, processes), "Steps 5 to 7 repeated exactly."
    assert (shown.count(words), "Warning" in shown) == (1, False), shown
    assert toys.record("run")["verified"] == [{"first": 5, "last": 7, "result": "exactly"}]
    assert words in succeed("status", "run").out
    assert words in Path("run/report.html").read_text()


@pytest.mark.parametrize("processes", [1, 2])
def test_unsaved_state_is_told_at_the_first_repeated_step_with_both_values(processes):
    start(forgetful, processes, killed_at=8)
    before = toys.curve("run", "train/loss")[4]
    shown = start(forgetful, processes)
    now = toys.curve("run", "train/loss")[4]
    assert f"Warning: Step 5 {ALARM}: train/loss was {before}, and is now {now}." in shown
    assert (shown.count(ALARM), "unsaved state" in shown, "private random generator" in shown) == (1, True, True)
    assert shown.index(ALARM) < shown.index("step 10  epoch 2")


def test_a_difference_stays_in_the_status_although_a_later_resume_repeats():
    start(forgetful, killed_at=8)
    start(forgetful, killed_at=8)
    assert "Steps 5 to 7 repeated exactly" in start(forgetful)
    assert f"Step 5 {ALARM}" in succeed("status", "run").out
    assert succeed("status", "run", "--json").json()["verified"][0]["name"] == "train/loss"


def test_a_model_that_was_not_seeded_is_told_although_there_is_no_checkpoint_yet():
    def make():
        torch.seed()
        return toys.trainer("run", torch.nn.Linear(4, 3), every="never")

    start(make, killed_at=3)
    shown = start(make)
    assert (f"Step 1 {ALARM}" in shown, "without sr.seed" in shown) == (True, True)


def test_a_metric_that_differs_is_told():
    def make():
        return sound(metrics={"drawn": lambda batch, output: random.SystemRandom().random()})

    start(make, killed_at=8)
    assert f"Step 5 {ALARM}: valid/drawn was" in start(make)


@pytest.mark.parametrize(("micro", "processes"), [(3, 1), (None, 3)])
def test_another_layout_is_compared_to_rounding(micro, processes):
    start(lambda: sound(every=6), killed_at=12)
    shown = start(lambda: sound(every=6, micro=micro), processes)
    assert ("Steps 7 to 11 repeated to rounding." in shown, ALARM in shown) == (True, False), shown


def test_another_layout_does_not_hide_unsaved_state_or_other_dropout_masks():
    start(lambda: toys.trainer("run", every=4), killed_at=8)
    shown = start(lambda: toys.trainer("run", every=4, micro=4))
    assert f"Step 5 {ALARM}" in shown
    assert "micro_batch_size was None, is now 4); dropout or BatchNorm on other micro-batches" in shown


def crash(subject, step, **options):
    with pytest.raises(ZeroDivisionError):
        toys.at_step(subject, step, lambda: 1 / 0).fit(TRAIN, VALID, **options)


@pytest.mark.parametrize(
    "change",
    [{"lr": 0.1}, {"epochs": 9}, {"handlers": [sr.handlers.Freeze("0")]}, {"batch_size": 4}],
    ids=lambda change: next(iter(change)),
)
def test_steps_that_are_meant_to_differ_raise_no_alarm_nor_does_changing_back(change, caplog):
    crash(sound(schedule=sr.Schedule("cosine")), 8)
    crash(sound(schedule=sr.Schedule("cosine"), **change), 8, accept_changes=True)
    sound(schedule=sr.Schedule("cosine")).fit(TRAIN, VALID)
    assert (ALARM in caplog.text, "verified" in toys.record("run")) == (False, False)


def test_a_run_that_is_killed_after_a_rollback_raises_no_alarm(caplog):
    def make():
        subject = sound(steps=30, every="never", handlers=[sr.handlers.RollBackOnSpike(every=10)], step_fn=step)
        return seen.append(subject) or subject

    def step(model, batch):
        logits = model(batch[0])
        scale = 1000 if seen[-1].state.iteration == 15 and model.training else 1
        return F.cross_entropy(logits, batch[1]) * scale, logits, batch[1]

    seen = []
    crash(make(), 18)
    assert toys.curve("run", "rollback/spike_step")
    make().fit(TRAIN, VALID)
    assert ALARM not in caplog.text


def test_going_back_compares_a_runs_own_steps_and_not_those_of_another(caplog):
    sound(checkpoints=sr.Checkpoints(every=4, keep=9)).fit(TRAIN, VALID)
    sound().fit(TRAIN, VALID, resume_from=toys.checkpoint("run", 8))
    assert "Steps 9 to 15 repeated exactly." in caplog.text
    toys.trainer("other", toys.plain_net()).fit(TRAIN, VALID, resume_from=toys.checkpoint("run", 8))
    assert "verified" not in toys.record("other")
