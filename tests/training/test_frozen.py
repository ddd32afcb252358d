"""`sr.frozen`: a teacher stays as it is, and out of the checkpoints."""

import copy

import pytest
import torch
import torch.nn.functional as F
import toys
import transformers
from ranks import on_layout, runtime
from safetensors import safe_open
from torch import nn

import samerun as sr

DATA = toys.points(16)


def teacher_of(seed):
    sr.seed(seed)
    return sr.frozen(nn.Sequential(nn.Linear(4, 50), nn.BatchNorm1d(50), nn.Dropout(0.5), nn.Linear(50, 3)))


def inside(run, seed=1, **options):
    model = nn.ModuleDict({"teacher": teacher_of(seed), "student": toys.plain_net()})

    def step(model, batch):
        return F.mse_loss(model["student"](batch[0]), model["teacher"](batch[0]))

    return toys.trainer(run, model, step_fn=step, **options)


def in_a_closure(run, seed=1):
    teacher = teacher_of(seed)
    return toys.trainer(
        run, toys.plain_net(), step_fn=lambda model, batch: F.mse_loss(model(batch[0]), teacher(batch[0]))
    )


class Imitation:
    def __init__(self, teachers):
        self.teachers = teachers

    def __call__(self, model, batch):
        return sum(F.mse_loss(model(batch[0]), teacher(batch[0])) for teacher in self.teachers)


def in_a_list_of_a_callable(run, seed=1):
    return toys.trainer(run, toys.plain_net(), step_fn=Imitation([teacher_of(0), teacher_of(seed)]))


class Perceptual(nn.Module):
    def __init__(self, teacher):
        super().__init__()
        self.teacher, self.weight = teacher, nn.Buffer(torch.ones(()))

    def forward(self, logits, y):
        return self.weight * self.teacher(F.pad(logits, (0, 1))).square().mean()


def in_the_loss(run, seed=1):
    return toys.trainer(run, loss_fn=Perceptual(teacher_of(seed)), model=toys.plain_net())


def registered(run, seed=1):
    subject = toys.trainer(run, toys.plain_net())
    subject.register("teacher", teacher_of(seed))
    return subject


@pytest.mark.parametrize("make", [inside, in_a_closure, in_a_list_of_a_callable, in_the_loss, registered])
def test_it_is_left_out_of_checkpoints_and_another_one_is_refused_on_resume(make):
    toys.paused_at(make("cut"), 2).fit(DATA)
    with safe_open(toys.checkpoint("cut", 2) / "tensors-00000.safetensors", "pt") as file:
        shapes = [file.get_slice(name).get_shape() for name in file.keys()]  # noqa: SIM118
    assert [8, 4] in shapes
    assert not any(50 in shape for shape in shapes)
    with pytest.raises(sr.ResumeError, match=r"frozen_weights\.(loss_fn\.)?teacher(s\[1\])?: was"):
        make("cut", seed=2).fit(DATA)
    make("cut").fit(DATA)
    make("whole").fit(DATA)
    toys.assert_same_run("cut", "whole")


def test_a_run_with_a_sharded_teacher_goes_on_with_a_whole_one():
    on_layout("fsdp2", lambda: toys.paused_at(inside("run", runtime=runtime("fsdp2")), 2).fit(DATA).iteration)
    inside("run").fit(DATA)
    inside("whole").fit(DATA)
    torch.testing.assert_close(toys.weights("run"), toys.weights("whole"))
    assert {name.split(".")[0] for name in toys.weights("run")} == {"student"}


def test_a_transformers_teacher_stays_in_eval_mode_whatever_is_called_on_the_model():
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=1, vocab_size=10, bos_token_id=0, eos_token_id=0)
    student = transformers.GPT2LMHeadModel(config).eval()
    model = nn.ModuleDict({"teacher": sr.frozen(transformers.GPT2LMHeadModel(config)), "student": student})
    before, modes = copy.deepcopy(model["teacher"].state_dict()), set()

    def step(model, ids):
        modes.update((name, each.training) for name in model for each in model[name].modules())
        return F.mse_loss(model["student"](ids).logits, model["teacher"](ids).logits)

    def update(u):
        model.train().requires_grad_(True)
        u.backward(step)
        u.step()

    toys.trainer(model=model, step_fn=step, update_fn=update, epochs=1).fit(torch.randint(10, (16, 5)))
    assert modes == {("teacher", False), ("student", True)}
    toys.assert_identical(model["teacher"].state_dict(), before)


def test_a_frozen_module_that_something_changes_is_reported_before_it_is_lost():
    subject = inside("run")
    toys.at_step(subject, 1, lambda: subject.model["teacher"][0].weight.data.mul_(0.99))
    with pytest.raises(sr.ConfigError, match="By step 2 something has changed teacher"):
        subject.fit(DATA)
    assert toys.saved_steps("run") == []


def test_weights_load_with_or_without_the_teacher():
    inside("first").fit(DATA)
    second = inside(None, epochs=0)
    second.fit(DATA, init_from="first")
    toys.assert_identical(second.model["student"][0].weight.detach(), toys.weights("first")["student.0.weight"])
