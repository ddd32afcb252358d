"""The rate that each update really uses."""

import math

import pytest
import torch
import toys
from torch import nn
from torch.optim import lr_scheduler as lrs

import samerun as sr

DATA = torch.arange(40)  # five steps to an epoch


def rates(schedule, run_dir=None, pause=None, lr=1.0, accept=(), valid=None, **length):
    model, used = nn.Linear(1, 1), []
    optimizer = torch.optim.SGD(
        [{"params": [model.weight]}, {"params": [model.bias], "lr": lr / 2}], lr=lr, momentum=0.9
    )
    optimizer.register_step_pre_hook(lambda *_: used.append([group["lr"] for group in optimizer.param_groups]))
    schedule = schedule(optimizer) if callable(schedule) else schedule
    trainer = toys.trainer(
        run_dir,
        model,
        optimizer,
        step_fn=lambda net, batch: net.weight.sum() * 0,
        schedule=schedule,
        **(length or {"steps": 10}),
    )
    (toys.paused_at(trainer, pause) if pause else trainer).fit(DATA, valid, accept_changes=accept)
    return [first for first, _ in used], [second for _, second in used]


WARMUP = [0.2, 0.4, 0.6, 0.8, 1.0]
TABLES = {
    "constant": (sr.Schedule(warmup=5), [*WARMUP, 1, 1, 1, 1, 1]),
    "linear": (sr.Schedule("linear", warmup="50%"), [*WARMUP, 1, 0.8, 0.6, 0.4, 0.2]),
    "to a floor": (sr.Schedule("linear", warmup="1 epoch", final=0.5), [*WARMUP, 1, 0.9, 0.8, 0.7, 0.6]),
    "cosine": (sr.Schedule("cosine", warmup=5), WARMUP + [(1 + math.cos(math.pi * k / 5)) / 2 for k in range(5)]),
    "from half": (sr.Schedule(warmup="0.7 epoch", warmup_from=0.6), [0.7, 0.8, 0.9, 1, 1, 1, 1, 1, 1, 1]),
    "points": (sr.Schedule([(0, 0), (5, 1), ("100%", 0)]), [*WARMUP, 1, 0.8, 0.6, 0.4, 0.2]),
    "points held": (sr.Schedule([("20%", 1), (4, 0.5)], warmup=2), [0.5, 1, 1, 0.75, 0.5, 0.5, 0.5, 0.5, 0.5, 0.5]),
    "torch": (lambda o: sr.Schedule(lrs.ExponentialLR(o, 0.5), warmup=5), [*WARMUP, 1, 0.5, 0.25, 0.125, 0.0625]),
    "torch by epoch": (
        lambda o: sr.Schedule(lrs.StepLR(o, 1, 0.1), warmup=2, interval="epoch"),
        [0.5, 1, 1, 1, 1] + [0.1] * 5,
    ),
}


@pytest.mark.parametrize("name", TABLES)
def test_rates_match_a_hand_written_table_with_a_resume_in_warm_up_at_the_join_and_in_the_decay(name):
    schedule, table = TABLES[name]
    first, second = rates(schedule)
    assert first == pytest.approx(table)
    assert second == pytest.approx([rate / 2 for rate in table])
    assert [rate for pause in (2, 5, 7, None) for rate in rates(schedule, "run", pause)[0]] == first
    assert toys.curve("run", "lr") == first


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lrs.OneCycleLR(o, max_lr=2.0, total_steps=10),
        lambda o: lrs.MultiStepLR(o, [3, 6]),
        lambda o: lrs.LambdaLR(o, lambda step: 1 / (1 + step)),
        lambda o: lrs.CosineAnnealingWarmRestarts(o, 2, 2),
        lambda o: lrs.CyclicLR(o, 0.1, 1.0, step_size_up=2, mode="triangular2"),
        lambda o: lrs.SequentialLR(o, [lrs.LinearLR(o, 0.1, total_iters=3), lrs.CosineAnnealingLR(o, 7)], [3]),
    ],
)
def test_a_bare_torch_scheduler_gives_what_it_gives_in_a_plain_loop(make):
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], lr=1.0, momentum=0.9), []
    scheduler = make(optimizer)
    for _ in range(10):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert [rate for pause in (2, 3, 7, None) for rate in rates(make, "run", pause)[0]] == expected


def test_torchs_plateau_scheduler_follows_the_validation_loss():
    def make(optimizer):
        return sr.Schedule(lrs.ReduceLROnPlateau(optimizer, factor=0.5, patience=1), warmup=2)

    used = [rate for pause in (7, 16, None) for rate in rates(make, "run", pause, valid=DATA, epochs=4)[0]]
    assert used == [0.5] + [1.0] * 14 + [0.5] * 5


def test_a_changed_torch_scheduler_or_rate_is_refused_or_really_applied():
    rates(lambda o: lrs.StepLR(o, 2, 0.5), "run", pause=4)
    with pytest.raises(sr.ResumeError, match=r"gamma=0.5.*gamma=0.1"):
        rates(lambda o: lrs.StepLR(o, 2, 0.1), "run")
    assert rates(lambda o: lrs.StepLR(o, 2, 0.1), "run", 6, accept=["schedule"])[0] == pytest.approx([0.01, 0.01])
    assert rates(lambda o: lrs.StepLR(o, 2, 0.1), "run", 8, lr=3.0, accept=["lr"])[0] == pytest.approx([0.003, 0.003])


def test_a_longer_run_keeps_the_warm_up_stretches_the_decay_and_says_so(caplog):
    schedule = sr.Schedule("linear", warmup="20%")
    rates(schedule, "run", pause=6)
    assert rates(schedule, "run", steps=22)[0] == pytest.approx([1 - k / 20 for k in range(4, 20)])
    assert "now 22 steps long instead of 10. The learning rate goes from 0.5 to 0.8" in caplog.text


def test_percentages_round_up_but_not_through_floating_point_error():
    assert rates(sr.Schedule(warmup="7%"), steps=100)[0].index(1.0) == 6
    assert rates(sr.Schedule(warmup="21%"))[0].index(1.0) == 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: sr.Schedule("cosin"), "Did you mean 'cosine'"),
        (lambda: sr.Schedule(warmup=0.1), "not a duration"),
        (lambda: sr.Schedule(warmup="2 minutes"), "clock"),
        (lambda: sr.Schedule("linear", final=2), "from 0 to 1"),
        (lambda: sr.Schedule([(5, 1), (2, 0.5)]), "in order"),
        (lambda: sr.Schedule([(0, 1), (5, 0)]), "rate 0 at step 6"),
        (lambda: sr.Schedule([1, 2]), "points"),
        (lambda: lrs.StepLR(torch.optim.SGD([torch.zeros(1)]), 1), "another optimizer"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(sr.ConfigError, match=message):
        rates(make())


def test_a_changed_lambda_is_noticed():
    rates(lambda o: lrs.LambdaLR(o, lambda step: min(1, (step + 1) / 10)), "run", pause=4)
    with pytest.raises(sr.ResumeError, match="LambdaLR"):
        rates(lambda o: lrs.LambdaLR(o, lambda step: min(1, (step + 1) / 1000)), "run")
