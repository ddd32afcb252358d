"""The short cuts around an optimizer's step change nothing that can be seen."""

import pytest
import torch
import torch.nn.functional as F
import toys
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.data import DataLoader

import samerun as sr
from samerun.parallel.placement import _move_state_to_its_parameters

DATA = toys.points(40)


@pytest.mark.parametrize("kind", ["AdamW", "Adam", "SGD", "RMSprop", "Adagrad", "Adafactor"])
def test_torchs_optimizers_give_the_bits_of_a_plain_loop(kind):
    batches = list(zip(*(column.split(8) for column in DATA), strict=True))
    ours, theirs = toys.plain_net(), toys.plain_net()
    optimizer, plain = (getattr(torch.optim, kind)(model.parameters(), lr=0.05) for model in (ours, theirs))
    toys.trainer(None, ours, optimizer, batch_size=None, epochs=1, max_grad_norm=0.1).fit(DataLoader(batches, None))
    for x, y in batches:
        plain.zero_grad()
        F.cross_entropy(theirs(x), y).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.1)
        plain.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "register",
    [
        torch.optim.AdamW.register_step_pre_hook,
        torch.optim.AdamW.register_step_post_hook,
        lambda optimizer, hook: register_optimizer_step_pre_hook(hook),
        lambda optimizer, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_hooks_run_and_what_they_draw_does_not_depend_on_the_micro_batch(register):
    def drawn(micro):
        subject, numbers = toys.trainer(micro=micro, steps=3), []
        with register(subject.optimizer, lambda *_: numbers.append(torch.rand(()).item())):
            subject.fit(DATA)
        return numbers

    assert drawn(8) == drawn(3)
    assert len(set(drawn(8))) == 3


def test_what_an_optimizer_of_ones_own_and_a_metric_draw_does_not_depend_on_the_micro_batch():
    def drawn(micro):
        model, numbers = toys.noisy_net(), []

        class Shaky(torch.optim.SGD):
            def step(self):
                numbers.append(torch.rand(()).item())

        toys.trainer(None, model, Shaky(model.parameters()), micro=micro, steps=1).fit(DATA)
        subject = toys.trainer(micro=micro, steps=1)
        sr.metrics.Average(lambda output: numbers.append(torch.rand(()).item()) or 0.0).attach(subject, "nothing")
        subject.fit(DATA)
        return numbers[:2]

    by_optimizer, by_metric = drawn(8)
    assert drawn(3) == [by_optimizer, by_metric]


def test_the_profiler_sees_the_step():
    with torch.profiler.profile() as profile:
        toys.trainer(steps=2).fit(DATA)
    assert [event.name for event in profile.events()].count("Optimizer.step#AdamW.step") == 2


def test_state_that_an_optimizer_has_made_already_follows_its_parameters_to_their_device():
    model = toys.plain_net()
    optimizer = torch.optim.Adagrad(model.parameters())
    for parameter in model.parameters():  # as `model.cuda()` does, with a device that is always there
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(parameter.to("meta")))
    _move_state_to_its_parameters(optimizer)
    assert {(each["sum"].device.type, each["step"].device.type) for each in optimizer.state.values()} == {
        ("meta", "cpu")
    }
