"""`sr.Handler`, as a user subclasses it."""

import itertools

import pytest
import torch
import toys
from ranks import on_each_layout, runtime

import samerun as sr

TRAIN, VALID = toys.Noisy(40), toys.Noisy(11, seed=1)


def test_the_phases_come_in_the_documented_order_among_the_events():
    seen = []
    methods = [name for name, each in vars(sr.Handler).items() if callable(each) and name != "attach"]
    phases = set(methods) - {"evaluation_weights", "checkpoint_steps"}  # these are asked whenever needed

    def noting(name):
        return lambda self, *arguments: seen.append(name) or getattr(sr.Handler, name)(self, *arguments)

    subject = toys.trainer(
        "run", steps=1, evaluate_every=1, handlers=[type("Spy", (sr.Handler,), {n: noting(n) for n in phases})()]
    )
    for name in ("STARTED", "ITERATION_STARTED", "ITERATION_COMPLETED", "EVALUATION_COMPLETED", "COMPLETED"):
        subject.add_event_handler(sr.Events[name], lambda engine, name: seen.append(name), name)
    subject.fit(TRAIN, VALID)
    assert " ".join(seen) == (
        "before_fit STARTED ITERATION_STARTED before_update skips_batch before_backward before_step "
        "rolls_back_to after_update ITERATION_COMPLETED after_evaluation "
        "EVALUATION_COMPLETED decide after_fit COMPLETED"
    )


class HalveOnRise(sr.Handler):
    def before_fit(self, trainer):
        self.watch, self.last = trainer.watch("loss", None, "HalveOnRise"), None

    def decide(self, trainer, metrics):
        value = self.watch.read(metrics)
        self.lr_factor *= 1 if self.watch.improves(value, self.last) else 0.5
        self.last = value

    def state_dict(self):
        return {"last": self.last, "lr_factor": self.lr_factor}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_its_state_and_its_decisions_go_through_a_kill():
    def make(run):
        return toys.trainer(run, lr=0.5, evaluate_every=1, handlers=[HalveOnRise()])

    make("whole").fit(TRAIN, VALID)
    toys.fit_until_killed(lambda: make("cut"), 11, TRAIN, VALID)
    make("cut").fit(TRAIN, VALID)
    toys.assert_same_run("cut", "whole")
    losses, rates = toys.curve("whole", "valid/loss"), toys.curve("whole", "lr")
    rises = [sum(b >= a for a, b in itertools.pairwise(losses[:step])) for step in range(15)]
    assert rises[9] > 0
    assert rates == [0.5 * 0.5**count for count in rises]


class ClipByValue(sr.Handler):
    def before_step(self, trainer, names):
        for parameter in trainer.model.parameters():
            parameter.grad.clamp_(-0.05, 0.05)
        self.samples = sorted(each for own in trainer.gather(trainer.state.samples) for each in own)


def test_it_changes_the_gradient_of_the_whole_batch_on_every_layout():
    x, y = toys.points(9, dtype=torch.float64)
    expected = toys.plain_net(torch.float64)
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.5)
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(expected(x), y).backward()
        torch.nn.utils.clip_grad_value_(expected.parameters(), 0.05)
        optimizer.step()

    def work(layout):
        model, handler = toys.plain_net(torch.float64), ClipByValue()
        options = {"batch_size": 9, "handlers": [handler], "runtime": runtime(layout, micro_batch_size=2)}
        toys.trainer(layout, model, torch.optim.SGD(model.parameters(), lr=0.5), **options).fit((x, y))
        return handler.samples

    for layout, by_rank in on_each_layout(work, ["one", "ddp2", "fsdp2"]).items():
        assert all(samples == list(range(9)) for samples in by_rank)
        torch.testing.assert_close(toys.weights(layout), dict(expected.state_dict()), rtol=0, atol=1e-12)


def test_it_is_refused_on_a_plain_engine():
    with pytest.raises(sr.ConfigError, match="ClipByValue works on a Trainer"):
        ClipByValue().attach(sr.Engine(print))
