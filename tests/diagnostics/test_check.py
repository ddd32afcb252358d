"""`check` on models with a fault planted in each."""

import functools
import random
import threading
from pathlib import Path

import numpy as np
import pytest
import talkers
import torch
import torch.nn.functional as F
import toys
import zoo
from processes import command, refuse
from torch import nn
from zoo import Net

import samerun as sr
from samerun.diagnostics.causes import first_difference
from samerun.diagnostics.check import verdicts
from samerun.diagnostics.processes import run
from samerun.diagnostics.trial import Trial

VALID = toys.points(10, seed=1)


class Warming(nn.Module):
    """It counts its calls in a plain attribute, in evaluation too."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + self.calls / 10)


class Private(toys.Noisy):
    def __init__(self, generator):
        super().__init__(40)
        self.jitter = generator

    def __getitem__(self, index):
        return self.x[index] + self.jitter.random(), self.y[index]


def ragged():
    x, y = toys.points(40)
    return x, y.masked_fill(x[:, 2] > 0.3, -100)


def building(
    middle=lambda: None, train=lambda: toys.Noisy(40), loss=F.cross_entropy, seeded=True, change=None, **options
):
    def build():
        if seeded:
            sr.seed(0)
        model = Net(middle())
        if change:
            change(model)
        step_fn = lambda model, batch: loss(model(batch[0]), batch[1])  # noqa: E731
        return toys.trainer("mine", model, step_fn=step_fn, **options), train(), VALID

    return build


def partly_optimized():
    """Its handler sets the rate, which is no fault."""
    sr.seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.first.parameters(), lr=0.1)
    trainer = toys.trainer(None, model, optimizer)
    for event in (sr.Events.ITERATION_STARTED, sr.Events.ITERATION_COMPLETED):
        trainer.on(event)(lambda: optimizer.param_groups[0].update(lr=0.1 / trainer.state.iteration))
    return trainer, toys.points(40)


def with_teacher():
    sr.seed(0)
    teacher = nn.Linear(4, 3).requires_grad_(False)

    def step(model, batch):
        return F.mse_loss(model(batch[0]), teacher(batch[0]))

    trainer = toys.trainer(None, Net(), step_fn=step)
    trainer.on(sr.Events.ITERATION_COMPLETED)(lambda: teacher.weight.mul_(0.9))
    return trainer, toys.points(40)


def of_splitting(words):
    return dict.fromkeys(["micro_batch", "processes"], words)


# Each with the verdicts that must fail, and what their reasons must say.
FAULTS = {
    "none": (building(train=ragged, count_fn=lambda batch: (batch[1] >= 0).sum(), max_grad_norm=0.1), {}),
    "an unseeded model": (building(seeded=False), {"repeatable": "first.weight differs before the first update"}),
    "an unseeded generator": (
        building(train=lambda: Private(np.random.default_rng())),
        {"repeatable": "The batch of step 1 differs, and then first.weight. dataset.jitter is a private generator"},
    ),
    "a private generator": (
        building(train=lambda: Private(random.Random(0))),
        dict.fromkeys(["resumable", "processes"], "dataset.jitter is a private generator"),
    ),
    "a wrong count": (
        building(train=ragged, loss=lambda *pair: F.cross_entropy(*pair).nan_to_num()),
        of_splitting("count_fn must give the number that it is a mean over, such as (labels != -100).sum()"),
    ),
    "a sum": (building(loss=lambda *pair: F.cross_entropy(*pair, reduction="sum")), of_splitting("It is a sum")),
    "a sum under noise and BatchNorm": (
        building(
            lambda: nn.BatchNorm1d(8), loss=lambda x, y: F.cross_entropy(x + torch.rand(3) / 9, y, reduction="sum")
        ),
        {"micro_batch": "Return the mean. BatchNorm (middle)", "processes": "BatchNorm (middle)"},
    ),
    "a counter in the model": (
        building(Warming),
        {
            "micro_batch": "Each forward pass changes model.middle.calls",
            "processes": "model.middle.calls",
            "evaluation": "model.middle.calls has another value. Change it only if model.training",
        },
    ),
    "a layer that the optimizer lacks": (partly_optimized, {"gradients": "does not hold last.weight, last.bias"}),
    "a teacher that is not registered": (with_teacher, {"resumable": "teacher (used by step).weight"}),
    "an unused layer": (
        building(change=lambda model: model.add_module("spare", nn.Linear(1, 1))),
        {"gradients": "never reached spare.weight, spare.bias"},
    ),
    "a contrastive loss": (zoo.contrastive, of_splitting("see the whole batch, make the step an sr.BatchLoss")),
    "a contrastive loss under noise": (functools.partial(zoo.contrastive, noise=0.1), of_splitting("sr.BatchLoss")),
    "BatchNorm": (zoo.batch_norm, of_splitting("BatchNorm (middle) sees only the micro-batch")),
    "BatchNorm in fixed micro-batches": (
        functools.partial(zoo.batch_norm, micro=4),
        {"micro_batch": "BatchNorm", "processes": "middle.running_mean, middle.running_var follow only rank 0's"},
    ),
    "an activation by epoch": (zoo.activation_by_epoch, {"resumable": "changed model.activation"}),
    "a weight by epoch": (zoo.weight_in_a_closure, {"resumable": "Before it, beta (used by step)"}),
    "a curriculum": (
        zoo.curriculum,
        {"resumable": "The batch of step 4 differs, and then first.weight. Before it, dataset.scale"},
    ),
    "a stopper": (zoo.stopper_without_state_dict, {"resumable": "Impatient.seen has another value"}),
    "a new layer": (zoo.growing, {"resumable": "The model has changed at step 2"}),
    "time-first batches": (zoo.time_first, of_splitting("they look time-first")),
    "a carried hidden state": (zoo.carried_hidden_state, of_splitting("hidden") | {"evaluation": "model.hidden"}),
    "a running centre": (
        zoo.non_persistent_buffer,
        of_splitting("model.middle.centre"),
    ),
    "dropout by epoch": (zoo.dropout_by_epoch, {}),
    "a handler attached by hand": (zoo.attached_by_hand, {}),
    "initialising at the start": (zoo.initialised_at_the_start, {}),
    "a loader's own loop": (zoo.loader_with_its_own_loop, {}),
    "ready batches": (zoo.samples_first, {}),
    "pruning": (zoo.pruned, {}),
}


def assert_just_these_fail(found, expected):
    failed = {name: verdict.reason for name, verdict in found.items() if verdict.outcome == "failed"}
    assert failed.keys() == expected.keys(), failed
    assert all(expected[name] in reason for name, reason in failed.items()), failed
    assert "repeatable" in failed or all(verdict.outcome != "skipped" for verdict in found.values())
    assert not Path("mine").exists()


# The long test below has all of them.
LIKE_ANOTHER = {
    "a contrastive loss",
    "a sum under noise and BatchNorm",
    "a teacher that is not registered",
    "a handler attached by hand",
}
LIKE_ANOTHER |= {"a curriculum", "initialising at the start", "ready batches", "pruning"}


@pytest.mark.parametrize("fault", [each for each in FAULTS if each not in LIKE_ANOTHER])
def test_it_fails_just_the_promises_that_a_fault_breaks_and_names_the_cause(fault):
    build, expected = FAULTS[fault]
    assert_just_these_fail(dict(verdicts(build, 6, only_forks=True)), expected)


@pytest.mark.parametrize(
    "fault", [pytest.param(each, marks=[pytest.mark.long] * (each != "a curriculum")) for each in FAULTS]
)
def test_it_finds_the_same_with_a_new_interpreter(fault, capsys):
    build, expected = FAULTS[fault]
    assert_just_these_fail(found := sr.check(build), expected)
    shown = capsys.readouterr().out
    assert (found.passed, shown.count("FAILED"), "forks only" in shown) == (not expected, len(expected), False)


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda: nn.Sequential(nn.BatchNorm1d(8), nn.Dropout(0.3)), ""),
        (Warming, "Step 1 is the first to differ, in first.weight. Before it, model.middle.calls has another value."),
    ],
    ids=["sound", "counting its calls"],
)
def test_a_bitwise_run_gets_a_verdict_on_its_bits(middle, reason):
    build = building(middle, runtime=sr.Runtime(bitwise=True, micro_batch_size=3, device="cpu"))
    verdict = next(verdict for name, verdict in verdicts(build, 3, only_forks=True) if name == "bitwise")
    assert verdict.outcome == ("failed" if reason else "passed")
    assert reason in verdict.reason


def test_a_script_is_resumed_in_a_process_that_has_imported_its_modules_anew(monkeypatch):
    Path("lucky.py").write_text("import random\nSHIFT = random.SystemRandom().random()\n")
    monkeypatch.syspath_prepend(Path.cwd())

    def build():
        import lucky

        return toys.trainer(model=zoo.net()), (zoo.TRAIN[0] + lucky.SHIFT, zoo.TRAIN[1])

    build()
    assert "The batch of step 1 differs" in next(verdicts(build, 2))[1].reason


def test_a_build_function_that_cannot_be_sent_is_checked_in_forks_and_says_so():
    lock = threading.Lock()
    found = dict(verdicts(lambda: lock and zoo.dropout_by_epoch(), 2))
    assert (found["resumable"].outcome, "In forks only" in found["resumable"].reason) == ("passed", True)


def test_state_in_a_closure_is_found_and_noise_in_the_step_is_told_from_a_wrong_count():
    def build():
        seen = {"calls": 0}

        def step(model, batch):
            seen["calls"] += model.training
            return F.cross_entropy(
                model(batch[0] + torch.randn_like(batch[0]) / seen["calls"] * np.random.rand()), batch[1]
            )

        return toys.trainer(model=toys.plain_net(), step_fn=step), toys.points(40)

    found = dict(verdicts(build, 2, only_forks=True))
    assert "seen (used by step)['calls']" in found["resumable"].reason
    assert (found["micro_batch"].outcome, "draws random numbers" in found["micro_batch"].reason) == (
        "skipped",
        True,
    )
    with pytest.raises(sr.ConfigError, match="must return"):
        sr.check(toys.trainer)


@pytest.mark.long
def test_the_command_finds_an_order_that_comes_from_a_set(monkeypatch):
    Path("mine.py").write_text(
        "import torch\n"
        "def build(config):\n"
        "    x = torch.tensor([[float(word)] for word in set(map(str, range(99)))])\n"
        "    return {'model': torch.nn.Linear(1, 1), 'train': (x, x), 'loss_fn': torch.nn.MSELoss()}\n"
    )
    monkeypatch.delenv("PYTHONHASHSEED", raising=False)
    outcome = command("check", "mine.py:build", "--steps", 2)
    assert (outcome.code, outcome.out[:19]) == (1, "FAILED   Repeatable"), outcome.err
    assert "a set" in outcome.out


@pytest.mark.long
def test_the_command_checks_a_recipe_whose_model_has_attention_dropout():
    model = talkers.saved("GPT2", attn_pdrop=0.2, resid_pdrop=0.1)
    outcome = command("check", "dialogue", model, talkers.echoes(), "data.candidates=2", "--steps", 2, "--json")
    assert {each["outcome"] for each in outcome.json().values()} == {"passed"}, outcome.out
    assert not Path("runs").exists()
    assert "Did you mean" in refuse("check", "dialogue", model, "data.train=chat.jsonl")


@pytest.mark.long
def test_a_process_that_cannot_fork_sends_the_build_function_to_new_ones():
    forked, sent = (run(building(), [Trial(2, processes=2)], in_new_interpreter=each)[0] for each in (False, True))
    assert (sent.error, len(sent.steps), first_difference(forked, sent)) == (None, 2, None)
    lock = threading.Lock()
    with pytest.raises(sr.ConfigError, match="Let the function make all that it uses"):
        run(lambda: lock, [Trial(2)], in_new_interpreter=True)
