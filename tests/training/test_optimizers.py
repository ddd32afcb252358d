"""Several optimizers on one loss, and optimizers with modes, closures or state of their own."""

import copy

import pytest
import torch
import torch.nn.functional as F
import toys
from ranks import on_each_layout, runtime
from torch import nn
from torch.optim import SGD, AdamW, Optimizer
from torch.optim.lr_scheduler import StepLR
from torch.utils.data import DataLoader, TensorDataset

import samerun as sr

X, Y = toys.points(16, dtype=torch.float64)
LOADER = DataLoader(TensorDataset(X, Y), 8)


def pair(model, lr=0.1):
    return {"body": AdamW(model[0].parameters(), lr=lr), "head": SGD(model[2].parameters(), lr=0.2, momentum=0.9)}


def trainer(make, run=None, **options):
    model = toys.plain_net(torch.float64)
    optimizer = make(model)
    options = {name: value(optimizer) if callable(value) else value for name, value in options.items()}
    return toys.trainer(run, model, optimizer, **options)


def test_each_optimizer_has_its_own_schedule_and_clipping_also_through_a_pause():
    def make(run):
        def schedule(optimizers):
            return {"body": sr.Schedule(warmup=3), "head": StepLR(optimizers["head"], 2, 0.5)}

        return trainer(pair, run, schedule=schedule, max_grad_norm={"head": 0.1})

    toys.paused_at(make("run"), 2).fit(LOADER)
    make("run").fit(LOADER)
    model = toys.plain_net(torch.float64)
    body, head = pair(model).values()
    for step, (x, y) in enumerate([*LOADER] * 3):
        body.param_groups[0]["lr"], head.param_groups[0]["lr"] = 0.1 * min((step + 1) / 3, 1), 0.2 * 0.5 ** (step // 2)
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model[2].parameters(), 0.1)
        body.step()
        head.step()
    torch.testing.assert_close(toys.weights("run"), model.state_dict(), rtol=0, atol=1e-12)


def test_a_changed_or_another_optimizer_is_refused_on_resume_unless_accepted():
    toys.paused_at(trainer(pair, "run"), 2).fit(LOADER)
    with pytest.raises(sr.ResumeError, match=r"optimizer.body.lr: was 0.1, is now 0.3(.|\n)*\['lr'\]"):
        trainer(lambda model: pair(model, 0.3), "run").fit(LOADER)
    toys.paused_at(trainer(lambda model: pair(model, 0.3), "run"), 4).fit(LOADER, accept_changes=["lr"])
    assert toys.curve("run", "lr/body") == [0.1, 0.1, 0.3, 0.3]
    with pytest.raises(sr.ResumeError, match=r"optimizer.head.class: was SGD, is now absent"):
        trainer(lambda model: SGD(model.parameters(), lr=0.1), "run").fit(LOADER)
    trainer(lambda model: SGD(model.parameters(), lr=0.05), "run").fit(LOADER, accept_changes=["optimizer"])
    assert toys.curve("run", "lr")[4:] == [0.05, 0.05]


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda model: [SGD(model.parameters()), SGD(model[2].parameters())], {}, "'0' and '1' both hold 2.weight"),
        (pair, {"schedule": {"haed": sr.Schedule()}}, "schedule names 'haed'.*Did you mean 'head'"),
        (pair, {"max_grad_norm": {"head": 0}}, "must be above 0"),
        (pair, {"schedule": lambda optimizers: StepLR(optimizers["head"], 1)}, "give schedule as a dict"),
        (lambda model: [SGD(model.parameters()), "adamw"], {}, "a list or a dict of them"),
        (lambda model: torch.optim.LBFGS(model.parameters()), {}, "LBFGS needs a closure"),
    ],
)
def test_optimizers_that_cannot_work_are_refused(make, options, message):
    with pytest.raises(sr.ConfigError, match=message):
        trainer(make, **options).fit(LOADER)


class Wrapper(Optimizer):
    """As people write one around Muon and AdamW."""

    def __init__(self, model):
        self.inner = list(pair(model).values())
        super().__init__([group for each in self.inner for group in each.param_groups], {})

    def step(self):
        for each in self.inner:
            each.step()


class SavingWrapper(Wrapper):
    def state_dict(self):
        return {"inner": [each.state_dict() for each in self.inner]}

    def load_state_dict(self, saved):
        for each, state in zip(self.inner, saved["inner"], strict=True):
            each.load_state_dict(state)


class WholeWrapper(SavingWrapper):
    def load_state_dict(self, saved):
        super().load_state_dict(saved)
        self.param_groups = [group for each in self.inner for group in each.param_groups]  # torch has made new ones


class Counting(SGD):
    def __init__(self, model, matters=True):
        super().__init__(model.parameters(), lr=0.1)
        self.calls, self.matters = 0, matters

    def step(self):
        self.calls += 1
        for parameter in self.param_groups[0]["params"] if self.matters else ():
            parameter.grad /= self.calls
        super().step()


@pytest.mark.parametrize("kind", [Wrapper, SavingWrapper, Counting])
def test_an_optimizer_that_its_state_dict_does_not_restore_is_refused_before_training(kind):
    subject = trainer(kind, "run")
    with pytest.raises(sr.ConfigError, match=rf"state_dict of {kind.__name__} does not restore it.*\[muon, adamw\]"):
        subject.fit(LOADER)
    toys.assert_identical(subject.model.state_dict(), toys.plain_net(torch.float64).state_dict())


@pytest.mark.parametrize("make", [WholeWrapper, lambda model: Counting(model, matters=False)])
def test_one_that_is_restored_resumes_exactly_and_is_untouched_by_the_trial(make):
    options = {"schedule": sr.Schedule("cosine")}
    (whole := trainer(make, "whole", **options)).fit(LOADER)
    toys.paused_at(trainer(make, "cut", **options), 3).fit(LOADER)
    trainer(make, "cut", **options).fit(LOADER)
    toys.assert_same_run("cut", "whole")
    assert getattr(whole.optimizer, "calls", 6) == 6


class ScheduleFree(Optimizer):
    """Trains between an average and a fast iterate. Like the real one, it moves the weights by a `lerp` that rounds."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.5, "count": 0, "is_training": False})

    def _switch(self, is_training, weight):
        group = self.param_groups[0]
        for parameter in group["params"] if group["is_training"] != is_training else ():
            if "fast" in self.state[parameter]:
                parameter.detach().lerp_(self.state[parameter]["fast"], weight)
        group["is_training"] = is_training

    def train(self):
        self._switch(True, 0.1)

    def eval(self):
        self._switch(False, 1 - 1 / 0.9)

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            assert group["is_training"]
            group["count"] += 1
            for parameter in group["params"]:
                fast = self.state[parameter].setdefault("fast", parameter.clone())
                parameter.lerp_(fast, 1 / group["count"])
                parameter.add_(parameter.grad, alpha=group["lr"] * (0.9 * (1 - 1 / group["count"]) - 1))
                fast.sub_(parameter.grad, alpha=group["lr"])


def test_a_schedule_free_optimizer_is_evaluated_and_exported_at_its_average_and_resumes_exactly():
    def work(layout):
        options = {"runtime": runtime(layout), "checkpoints": sr.Checkpoints(every=1, best="loss")}
        (whole := trainer(ScheduleFree, layout, **options)).fit(LOADER, LOADER)
        toys.paused_at(trainer(ScheduleFree, f"{layout}-cut", **options), 3).fit(LOADER, LOADER)
        trainer(ScheduleFree, f"{layout}-cut", **options).fit(LOADER, LOADER)
        trainer(ScheduleFree, f"{layout}-unwatched", runtime=runtime(layout)).fit(LOADER)
        return whole.model(X).detach()

    model = toys.plain_net(torch.float64)
    optimizer = ScheduleFree(model)
    optimizer.train()
    for x, y in [*LOADER] * 3:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
    trained_at = copy.deepcopy(model)
    optimizer.eval()
    assert (trained_at(X) - model(X)).abs().max() > 1e-3
    for layout, outputs in on_each_layout(work, ["one", "fsdp2"]).items():
        toys.assert_same_run(f"{layout}-cut", layout)
        toys.assert_identical(toys.weights(f"{layout}-unwatched"), toys.weights(layout))
        torch.testing.assert_close(toys.weights(layout), model.state_dict(), rtol=0, atol=1e-10)
        torch.testing.assert_close(outputs[0], model(X), rtol=0, atol=1e-10)
        assert toys.curve(layout, "valid/loss")[-1] == pytest.approx(F.cross_entropy(model(X), Y).item(), abs=1e-10)


def test_a_wrapper_is_refused_under_sharding_which_would_cut_its_optimizers_off():
    def work(layout):
        with pytest.raises(sr.ConfigError, match="WholeWrapper wraps other optimizers") as raised:
            trainer(WholeWrapper, runtime=runtime(layout))
        return str(raised.value)

    assert all("[muon, adamw]" in message for message in on_each_layout(work, ["fsdp2"])["fsdp2"])
