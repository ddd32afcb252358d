"""The examples of a GAN, Muon, a contrastive loss and distillation, beside plain loops and through a kill."""

import copy
import runpy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import toys
from processes import KILLED, kill_self
from ranks import LAYOUTS, Ranks, on_each_layout, on_layout, runtime
from torch import nn
from torch.utils.data import DataLoader, Subset

import samerun as sr
from samerun.base import seeds

NAMES = ("gan", "muon", "contrastive", "distillation")
EXAMPLES = {name: runpy.run_path(Path(__file__).parents[2] / "examples" / f"{name}.py") for name in NAMES}
# Two epochs of 7, 7 and 2 samples. The last batch leaves ranks idle.
SAMPLES, BATCH, STEPS = 16, 7, 6


@pytest.fixture(autouse=True)
def _in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def build(name, dropout=0.0, **options):
    trainer, data = EXAMPLES[name]["build"](dropout, **{"batch_size": BATCH, "epochs": 2, "schedule": None} | options)
    samples = list(zip(*data, strict=True)) if isinstance(data, tuple) else list(data)
    return trainer, DataLoader(Subset(samples, range(SAMPLES)), BATCH)


def descend(loss, optimizers, max_norm=None):
    parameters = [each for optimizer in optimizers for each in optimizer.param_groups[0]["params"]]
    for parameter, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
        parameter.grad = gradient
    if max_norm:
        nn.utils.clip_grad_norm_(parameters, max_norm)
    for optimizer in optimizers:
        optimizer.step()
    return loss.item()


def gan(model, optimizers, step, real):
    generator, critic = model["generator"], model["critic"]
    seeds.reseed((0, "update_fn", step, 0))
    noise = torch.randn(len(real), 4)
    (slope,) = torch.autograd.grad(critic(real.requires_grad_()).sum(), real, create_graph=True)
    loss = F.softplus(-critic(real)).mean() + F.softplus(critic(generator(noise))).mean()
    total = descend(loss + 0.05 * slope.square().sum() / len(real), [optimizers["critic"]])
    if step % 2 == 0:
        total += descend(F.softplus(-critic(generator(noise))).mean(), [optimizers["generator"]])
    return total


def muon(model, optimizers, step, batch):
    return descend(F.cross_entropy(model(batch[0]), batch[1]), optimizers.values(), max_norm=1.0)


def contrastive(model, optimizers, step, batch):
    logits = F.normalize(model.images(batch[0])) @ F.normalize(model.texts(batch[1])).T * model.log_scale.exp()
    return descend(-(logits.log_softmax(0) + logits.log_softmax(1)).diag().mean() / 2, optimizers.values())


def distillation(model, optimizers, step, x):
    wanted, predicted = (model["teacher"].eval()(x) * 5).softmax(1), (model["student"](x) / 2).softmax(1)
    return descend(4 * (wanted * (wanted / predicted).log()).sum(1).mean(), optimizers.values())


def by_hand(name):
    trainer, loader = build(name, run_dir=None)
    model, optimizers, start = trainer.model, dict(trainer.optimizers), copy.deepcopy(trainer.model.state_dict())
    losses = [globals()[name](model, optimizers, step, batch) for step, batch in enumerate([*loader, *loader], 1)]
    weights = {key: value for key, value in model.state_dict().items() if not key.startswith("teacher")}
    assert not any(torch.equal(value, start[key]) for key, value in weights.items())
    return weights, losses


@pytest.mark.long
def test_each_example_matches_a_plain_loop_on_every_layout_and_micro_batch():
    layouts, sizes = ["one", "ddp2", "ddp3", "fsdp2", "fsdp3"], (2, 5)

    def work(layout):
        for name in NAMES:
            for size in sizes:
                options = runtime(layout, micro_batch_size=size, progress=False)
                trainer, loader = build(name, runtime=options, run_dir=f"{name}-{layout}-{size}")
                trainer.fit(loader)

    on_each_layout(work, layouts)
    for name in NAMES:
        weights, losses = by_hand(name)
        for run in (f"{name}-{layout}-{size}" for layout in layouts for size in sizes):
            torch.testing.assert_close(
                toys.weights(run), weights, rtol=0, atol=1e-10, msg=lambda text, run=run: run + text
            )
            assert toys.curve(run, "train/loss") == pytest.approx(losses, rel=0, abs=1e-10), run


@pytest.mark.parametrize(
    "layout", ["one", "fsdp2", *(pytest.param(each, marks=pytest.mark.long) for each in ("ddp2", "fsdp3"))]
)
@pytest.mark.parametrize("name", NAMES)
def test_each_example_resumes_to_the_same_bits_with_dropout(name, layout):
    def fit(run, kill_at=None):
        options = {"runtime": runtime(layout, micro_batch_size=2), "schedule": sr.Schedule("cosine", warmup=2)}
        more = {"checkpoints": sr.Checkpoints(every=2), "handlers": [sr.handlers.Ema(0.5)]}
        trainer, loader = build(name, 0.3, run_dir=run, **options, **more)
        if kill_at:
            toys.at_step(trainer, kill_at, lambda: (toys.wait_for_the_disk(), trainer.gather(None), kill_self()))
        steps = toys.iterations(trainer)
        trainer.fit(loader)
        return steps

    outcomes = Ranks(LAYOUTS[layout][0], lambda: (fit("whole"), fit("cut", kill_at=3))).wait()
    assert KILLED in [outcome.code for outcome in outcomes], outcomes[0].err
    assert on_layout(layout, lambda: fit("cut"))[0] == list(range(3, STEPS + 1))
    toys.assert_same_run("cut", "whole")


@pytest.mark.parametrize(
    "name", [name if name == "gan" else pytest.param(name, marks=pytest.mark.long) for name in NAMES]
)
def test_check_passes_each_example(name):
    verdicts = sr.check(lambda: build(name, 0.1, runtime=sr.Runtime(device="cpu")), steps=4)
    if name == "gan":  # it has no step to evaluate with
        assert verdicts.pop("evaluation").outcome == "skipped"
    assert {verdict.outcome for verdict in verdicts.values()} == {"passed"}, verdicts
