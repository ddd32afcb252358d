"""What real programs do between the calls of an `update_fn`. Each also runs as a plain loop, which is the reference."""

import copy

import pytest
import torch
import torch.nn.functional as F
import toys
from ranks import Ranks, on_each_layout, runtime
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samerun as sr

X, Y = toys.points(15, dtype=torch.float64)
LOADER = DataLoader(TensorDataset(X, Y), 7)  # the last batch leaves a rank idle


def loss(model, batch):
    return F.cross_entropy(model["net"](batch[0]), batch[1])


def two_nets(wrap=lambda layer: layer):
    sr.seed(0)
    nets = [nn.Sequential(wrap(nn.Linear(4, 8).double()), nn.Tanh(), nn.Linear(8, 3).double()) for _ in range(2)]
    return nn.ModuleDict({"net": nets[0], "teacher": nets[1].requires_grad_(False).eval()})


def trainer(model, update_fn, run=None, **options):
    optimizer = torch.optim.SGD(model["net"].parameters(), lr=0.3)
    return sr.Trainer(model, optimizer, update_fn=update_fn, run_dir=run, **{"epochs": 2} | options)


class PlainUpdate:
    def __init__(self, model, batch):
        self.model, self.batch = model, batch

    def backward(self, step_fn, batch=None):
        step_fn(self.model, self.batch if batch is None else batch).backward()

    def map(self, fn):
        return fn(self.model, self.batch).detach()

    def step(self):
        torch.optim.SGD(self.model["net"].parameters(), lr=0.3).step()
        self.model.zero_grad()


def mixing_gradients(model):
    def update(u):
        u.backward(loss)
        first = [each.grad for each in model["net"].parameters()]
        model.zero_grad()
        u.backward(lambda model, batch: model["net"](batch[0]).square().mean())
        for parameter, gradient in zip(model["net"].parameters(), first, strict=True):
            parameter.grad = 0.3 * parameter.grad + gradient
        u.step()

    return update


def sharpness_aware(model):
    parameters = list(model["net"].parameters())

    def update(u):
        u.backward(loss)
        norm = sum(each.grad.norm().item() ** 2 for each in parameters) ** 0.5
        shifts = [0.05 / norm * each.grad for each in parameters]
        for parameter, shift in zip(parameters, shifts, strict=True):
            parameter.data = parameter.data + shift
        model.zero_grad()
        u.backward(loss)
        with torch.no_grad():
            for parameter, shift in zip(parameters, shifts, strict=True):
                parameter.sub_(shift)
        u.step()

    return update


def momentum_teacher(model):
    pairs = list(zip(model["teacher"].parameters(), model["net"].parameters(), strict=True))

    def update(u):
        for slow, fast in pairs:
            slow.data = 0.9 * slow.data + 0.1 * fast.data
        u.backward(lambda model, batch: loss(model, batch) + F.mse_loss(*(net(batch[0]) for net in model.values())))
        u.step()

    return update


def weight_penalty(model):
    def update(u):
        u.backward(loss)
        (0.01 * sum(each.square().sum() for each in model["net"].parameters())).backward()
        u.step()

    return update


def adversarial(model):
    def attack(model, batch):
        with torch.enable_grad():
            x = batch[0].clone().requires_grad_()
            loss(model, (x, batch[1])).backward()
        return x + 0.1 * x.grad.sign()

    def update(u):
        harder = u.map(attack)
        if isinstance(u, PlainUpdate):
            model.zero_grad()
        u.backward(loss, batch=(harder, u.batch[1]))
        u.step()

    return update


def editing_the_batch(model):
    def update(u):
        before = copy.deepcopy(u.batch) if isinstance(u, PlainUpdate) else None
        u.backward(lambda model, batch: loss(model, (batch[0].div_(2), batch[1])))
        u.backward(loss, batch=before or u.batch)
        u.step()

    return update


def listed_samples(model):
    def update(u):
        u.backward(lambda model, rows: model["net"](torch.stack(rows)).square().mean(), batch=list(u.batch[0]))
        u.step()

    return update


def ordinary(model):
    return lambda u: (u.map(lambda model, batch: model["net"](batch[0])), u.backward(loss), u.step())


PROGRAMS = {
    **{each.__name__: (each, two_nets) for each in (mixing_gradients, sharpness_aware, momentum_teacher)},
    **{each.__name__: (each, two_nets) for each in (weight_penalty, adversarial, editing_the_batch, listed_samples)},
    "spectral_norm": (ordinary, lambda: two_nets(nn.utils.parametrizations.spectral_norm)),
    "old_spectral_norm": (ordinary, lambda: two_nets(nn.utils.spectral_norm)),
}


@pytest.fixture(scope="module")
def _trained():
    def work(layout):
        found = {}
        for name, (program, build) in PROGRAMS.items():
            model = build()
            micro = None if layout == "one" else 2
            try:
                trainer(model, program(model), runtime=runtime(layout, micro_batch_size=micro)).fit(LOADER)
            except sr.ConfigError as error:
                found[name] = str(error)
                continue
            state = model.state_dict()
            found[name] = {
                key: each.full_tensor() if hasattr(each, "full_tensor") else each for key, each in state.items()
            }
        return found

    return on_each_layout(work, ["one", "sum2", "ddp2", "fsdp2"])


@pytest.mark.long
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_gives_the_weights_of_the_plain_loop_on_every_rank_of_every_layout(name, request):
    program, build = PROGRAMS[name]
    update = program(model := build())
    for batch in [*LOADER, *LOADER]:
        update(PlainUpdate(model, batch))
    for layout, by_rank in request.getfixturevalue("_trained").items():
        for found in by_rank:
            assert not isinstance(found[name], str), (layout, found[name])
            torch.testing.assert_close(found[name], dict(model.state_dict()), rtol=0, atol=1e-10, msg=layout)


def test_spectral_norm_does_not_depend_on_the_micro_batch_in_the_default_update():
    models = [two_nets(nn.utils.parametrizations.spectral_norm) for _ in range(2)]
    for model, micro in zip(models, (None, 3), strict=True):
        trainer(model, None, step_fn=loss, runtime=sr.Runtime(micro_batch_size=micro)).fit(LOADER)
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=1e-12)


def test_a_norm_of_sharded_weights_on_only_one_rank_is_an_error_and_no_hang():
    def work():
        def update(u):
            u.backward(loss)
            if sr.rank() == 0:
                model["net"][0].weight.grad.norm()
            u.step()

        model = two_nets()
        trainer(model, update, runtime=runtime("fsdp2")).fit(LOADER)

    outcomes = Ranks(2, work).wait(30)
    assert "rank 0 is at a sum over sharded tensors" in "".join(each.err for each in outcomes)


def test_a_list_that_could_be_samples_or_columns_is_refused():
    with pytest.raises(sr.ConfigError, match="could hold 3 or 4 samples"):
        trainer(two_nets(), lambda u: u.backward(loss, batch=list(u.batch[0][:3]))).fit(LOADER)


@pytest.mark.parametrize("state", ["a teacher", "a registered object"])
def test_a_nan_after_update_fn_has_changed_its_own_state_saves_nothing(state):
    def make(run, **options):
        def update(u):
            with torch.no_grad():
                (model["teacher"][0].weight if state == "a teacher" else queue.weight).mul_(0.9)
            u.backward(lambda model, batch: loss(model, batch) * (torch.nan if u.iteration == 4 else 1))
            u.step()

        model, queue = two_nets(), nn.Linear(1, 1)
        subject = trainer(model, update, run, checkpoints=sr.Checkpoints(every=2), **options)
        if state != "a teacher":
            subject.register("queue", queue)
        return subject

    with pytest.raises(sr.NonFiniteError, match="update_fn may have changed its state"):
        make("cut").fit(LOADER)
    assert toys.saved_steps("cut") == [2]
    for run in ("cut", "whole"):
        make(run, handlers=[sr.handlers.SkipNonFinite()]).fit(LOADER)
    toys.assert_same_run("cut", "whole")


def test_an_fp16_overflow_that_spoils_a_later_loss_lowers_the_scale():
    def update(u):
        u.backward(lambda model, batch: 1e3 * loss(model, batch))
        norm = model["net"][0].weight.grad.norm()
        u.backward(lambda model, batch: loss(model, batch) * (norm / norm))
        u.step()

    model = two_nets().float()
    options = {"batch_size": 15, "epochs": 20, "runtime": sr.Runtime(mixed_precision="fp16", device="cpu")}
    trainer(model, update, "run", max_grad_norm=1.0, **options).fit((X.float(), Y))
    assert 0 < toys.curve("run", "train/skipped")[-1] < 20


def toggling(model):
    def update(u):
        model["net"].requires_grad_(True)
        u.backward(loss)
        u.step()
        model["net"].requires_grad_(False)

    return update


def test_ema_and_freeze_hold_when_update_fn_switches_requires_grad():
    def run(name, program):
        model, handlers = two_nets(), [sr.handlers.Ema(0.5), sr.handlers.Freeze("net.0")]
        model["net"].requires_grad_(program is ordinary)
        trainer(model, program(model), name, handlers=handlers).fit(LOADER)
        return toys.weights(name)

    toys.assert_identical(found := run("toggling", toggling), run("ordinary", ordinary))
    toys.assert_identical(found["net.0.weight"], two_nets()["net"][0].weight.detach())


def test_rollback_ignores_an_occasional_term_and_still_finds_a_spike():
    def update(u):
        u.backward(lambda model, batch: loss(model, batch) + 1e3 * (u.iteration == 40))
        if u.iteration % 16 == 1:
            u.backward(lambda model, batch: {"loss": {"lazy": loss(model, batch) + 100}})
        u.step()

    options = {"batch_size": 15, "epochs": 50, "handlers": [sr.handlers.RollBackOnSpike(every=10)]}
    trainer(two_nets(), update, "run", **options).fit((X, Y))
    assert set(toys.curve("run", "rollback/spike_step")) == {40}
    assert len(toys.curve("run", "train/loss/lazy")) == 4


def test_skip_non_finite_reaches_its_limit_for_an_optimizer_that_steps_only_now_and_then():
    def update(u):
        for name in ["net", "teacher"][: 1 + u.iteration % 2]:
            u.backward(lambda model, batch, name=name: model[name](batch[0]).mean() / (name == "net"))
            u.step(name)

    model = two_nets().requires_grad_(True)
    optimizers = {name: torch.optim.SGD(net.parameters(), lr=0.1) for name, net in model.items()}
    with pytest.raises(sr.NonFiniteError, match="at step 5"):
        sr.Trainer(model, optimizers, update_fn=update, epochs=4, handlers=[sr.handlers.SkipNonFinite(2)]).fit(LOADER)


@pytest.mark.parametrize("is_registered", [False, True])
def test_a_module_that_trains_outside_the_model_is_reported_if_its_buffers_would_be_lost(is_registered, caplog):
    model, critic = two_nets(), nn.utils.spectral_norm(nn.Linear(3, 1).double())
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model["net"], critic)]
    subject = sr.Trainer(model, optimizers, step_fn=lambda model, batch: critic(model["net"](batch[0])).mean(), steps=1)
    if is_registered:
        subject.register("critic", critic)
    subject.fit(LOADER)
    assert ("critic trains outside the model" in caplog.text) != is_registered


def test_a_batch_loss_inside_another_step_is_refused_and_outside_a_trainer_is_a_function():
    spread = sr.BatchLoss(lambda model, batch: model["net"](batch[0]), lambda model, outputs: outputs.var())
    model = two_nets()
    assert spread(model, (X, Y)) == model["net"](X).var()
    with pytest.raises(sr.ConfigError, match="would then see only one micro-batch"):
        trainer(model, None, step_fn=lambda model, batch: 0.5 * spread(model, batch)).fit(LOADER)
