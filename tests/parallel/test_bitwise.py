"""Under `bitwise=True` every layout gives the bits of one process."""

import copy
import functools
import os
import runpy
from pathlib import Path

import awkward
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
import toys
from awkward import LAYOUTS, assert_same_bits, runtime, sentences
from hypothesis import given, settings
from hypothesis import strategies as st
from processes import KILLED, kill_self
from ranks import Ranks, on_ranks
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samerun as sr
from samerun.config.schema import Lora
from samerun.modeling.lora import add_lora

TRAIN, VALID = sentences(20), sentences(11, seed=1)  # batches of 9, 9 and 2, so that ranks idle
EXAMPLES = Path(__file__).parents[2] / "examples"


def everything(layout, run):
    handlers = [
        sr.handlers.Ema(0.8),
        sr.handlers.Freeze("blocks.2", until=2),
        sr.handlers.ReduceOnPlateau(patience=0, threshold=0.2, factor=0.5),
        sr.handlers.EarlyStopping(patience=2, min_delta=10),
    ]
    options = {"epochs": 9, "evaluate_every": 2, "schedule": sr.Schedule("cosine", warmup=2), "handlers": handlers}
    state = awkward.trainer(runtime(layout, recompute=layout in ("shards2", "replicas4")), run, **options).fit(
        TRAIN, VALID
    )
    assert state.iteration == 6


def in_bf16(layout, run):
    awkward.trainer(runtime(layout, mixed_precision="bf16"), run, epochs=1).fit(TRAIN, VALID)


def in_fp16(layout, run):
    awkward.trainer(runtime(layout, mixed_precision="fp16"), run).fit(TRAIN, VALID)
    assert sr.rank() or 0 < toys.curve(run, "train/skipped")[-1] < 6


def with_optimizer(optimizer, dtype=torch.float32, **options):
    def train(layout, run):
        net = awkward.model(width=24).to(dtype)
        awkward.trainer(runtime(layout), run, net, optimizer, epochs=1, **options).fit(TRAIN, VALID)

    return train


class Normalised(torch.optim.Optimizer):
    """It sums over all gradients, and counts its steps in the group."""

    def __init__(self, model):
        super().__init__(model.parameters(), {"lr": 0.1, "steps": 0})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        group["steps"] += 1
        reached = [each for each in group["params"] if each.grad is not None]
        total = sum(each.grad.abs().sum() for each in reached)
        momenta = [self.state[each].setdefault("momentum", torch.zeros_like(each)) for each in reached]
        torch._foreach_add_(momenta, [each.grad / float(total) for each in reached])
        torch._foreach_add_(reached, momenta, alpha=-group["lr"] / group["steps"])


def with_hooks(layout, run):
    """A handler clips, a hook of a fused optimizer counts its calls, and a norm outside the model is registered."""

    class Clipping(sr.Handler):
        def before_step(self, trainer, names):
            nn.utils.clip_grad_norm_(trainer.model.parameters(), 0.1)

    def step(model, batch):
        return outside(model(batch[0]).flatten(0, 1)).tanh().square().mean()

    outside, options = nn.BatchNorm1d(awkward.WORDS, affine=False), {"count_fn": None, "metrics": None, "epochs": 1}
    fused = functools.partial(awkward.adamw, fused=True)
    trainer = awkward.trainer(runtime(layout), run, None, fused, step_fn=step, handlers=[Clipping()], **options)
    trainer.register("outside", outside)
    trainer.optimizer.register_step_post_hook(
        lambda each, *_: each.param_groups[0].update(eps=each.param_groups[0]["eps"] * 10)
    )
    trainer.add_event_handler(sr.Events.ITERATION_COMPLETED, lambda: sr.log("outside", outside.running_mean.sum()))
    trainer.fit(TRAIN, VALID)


def sparse_rows(layout, run):
    net = awkward.model()
    net.embed = nn.Embedding(awkward.WORDS, 9, sparse=True)
    awkward.trainer(runtime(layout), run, net, lambda net: torch.optim.SGD(net.parameters(), 0.1)).fit(TRAIN, VALID)


def lora(layout, run):
    net = awkward.model()
    add_lora(net, Lora(rank=2, dropout=0.1), ["up", "down"])
    awkward.trainer(runtime(layout), run, net, epochs=1).fit(TRAIN, VALID)


def images(layout, run):
    """With weights in another memory format, a norm that only some micro-batches refine, and InstanceNorm."""

    def step(model, x):
        features = model[2](model[1](model[0](x)))
        return (model[3](features) if x[0, 0, 0, 0] > 0 else features).square().mean()

    sr.seed(0)
    refined = nn.utils.parametrizations.spectral_norm(nn.Conv2d(5, 5, 3))
    layers = nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.InstanceNorm2d(5, track_running_stats=True), refined
    net, x = nn.Sequential(*layers).to(memory_format=torch.channels_last), torch.randn(20, 3, 7, 7)
    awkward.trainer(runtime(layout), run, net, step_fn=step, count_fn=None, metrics=None).fit(x, x[:5])


def own_update(layout, run):
    """It maps in training mode, adds up two passes, carries gradients over, clips by hand, and draws noise."""

    def update(u):
        guesses = u.map(lambda model, batch: model(batch[0]).argmax(2))
        u.backward(awkward.step)
        u.backward(awkward.step, batch=(u.batch[0], guesses, u.batch[2]))
        if u.iteration % 2 == 0:
            reached = [each for each in net.parameters() if each.grad is not None]
            nn.utils.clip_grad_norm_(reached, 0.3)
            for each in reached:
                each.grad += torch.randn_like(each.grad) * each.grad.abs().mean()
            u.step()
            with torch.no_grad():
                net.blocks[0].up.weight.copy_(F.normalize(net.blocks[0].up.weight, dim=0).sigmoid())
            net.blocks[2].down.reset_parameters()

    net = awkward.model()
    awkward.trainer(runtime(layout), run, net, update_fn=update).fit(TRAIN, VALID)


def batch_loss(layout, run):
    def over_the_batch(model, rows):
        return F.cross_entropy(rows @ rows.roll(1, 1).T * model.temperature / 100, torch.arange(len(rows)))

    step = sr.BatchLoss(lambda model, batch: model(batch[0]).mean(1), over_the_batch)
    awkward.trainer(runtime(layout), run, step_fn=step, count_fn=None, metrics=None).fit(TRAIN, VALID)


def other_metrics(layout, run):
    def pair(output):
        return output["y_pred"][:, 0].flatten(), output["y_pred"][:, 1].flatten()

    net = awkward.model()
    metrics = {
        "pearson": sr.metrics.as_metric(torchmetrics.PearsonCorrCoef(), pair),
        "spearman": sr.metrics.as_metric(torchmetrics.SpearmanCorrCoef(), pair),
        "function": lambda batch, output: {"again": net(batch[0]).mean(), "drawn": torch.rand(())},
        "derived": sr.metrics.MeanSquaredError(pair) ** 0.5 + sr.metrics.F1(average="micro"),
    }
    awkward.trainer(runtime(layout, eval_batch_size=1), run, net, metrics=metrics, epochs=1).fit(TRAIN, VALID)


def whole_batches(layout, run):
    """So the step may change buffers. This layer does that in evaluation too."""
    net = awkward.model()
    net.blocks[0].drop = torch.ao.quantization.FakeQuantize()
    awkward.trainer(runtime(layout, micro=9, eval_batch_size=2), run, net, epochs=1).fit(TRAIN, VALID)


def example(name):
    def train(layout, run):
        options = {"batch_size": 7, "epochs": 1, "runtime": runtime(layout), "run_dir": run}
        trainer, data = runpy.run_path(EXAMPLES / f"{name}.py")["build"](0.2, **options)
        trainer.fit((list(zip(*data, strict=True)) if isinstance(data, tuple) else list(data))[:23])

    return train


SCENARIOS = {
    **{each.__name__: each for each in (everything, in_bf16, in_fp16, sparse_rows, lora, images)},
    **{each.__name__: each for each in (own_update, with_hooks, batch_loss, other_metrics, whole_batches)},
    "fused": with_optimizer(lambda net: torch.optim.SGD(net.parameters(), 0.1, 0.9, fused=True), max_grad_norm=None),
    "bf16 weights": with_optimizer(lambda net: torch.optim.SGD(net.parameters(), 0.1, 0.9), torch.bfloat16),
    "own optimizer": with_optimizer(Normalised),
    **{name: example(name) for name in ("gan", "muon", "contrastive")},
}
OPTIMIZERS = {"gan": ("optimizer.critic", "optimizer.generator"), "muon": ("optimizer.0", "optimizer.1")}
QUICK = ["replicas3", "shards2"]


def train_scenarios(layout):
    for name, train in SCENARIOS.items():
        train(layout, f"{name}/{layout}")


@pytest.fixture(scope="module", params=[QUICK, sorted(LAYOUTS.keys() - QUICK)])
def runs(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bitwise")
    os.chdir(folder)
    for layout in ("one", *request.param):
        on_ranks(LAYOUTS[layout][0], functools.partial(train_scenarios, layout))
    return folder, request.param


@pytest.mark.long
@pytest.mark.xdist_group("bitwise")
@pytest.mark.parametrize("name", SCENARIOS)
def test_every_layout_gives_the_bits_of_one_process(runs, name):
    folder, layouts = runs
    for layout in layouts:
        assert_same_bits(folder / name / layout, folder / name / "one", OPTIMIZERS.get(name, ("optimizer",)))


def test_without_bitwise_the_same_comparison_finds_a_difference():
    for layout in ("one", "replicas3"):
        options = runtime(layout, bitwise=False)
        on_ranks(LAYOUTS[layout][0], lambda: awkward.trainer(options, layout).fit(TRAIN, VALID) and None)  # noqa: B023
    one, three = awkward.bits_of("one"), awkward.bits_of("replicas3")
    assert all(one[name] != three[name] for name in ("history", "weights", "optimizer", "fingerprint"))


@pytest.mark.parametrize("layout", ["replicas3", "hybrid4"])
def test_the_bits_are_those_of_a_plain_loop_that_accumulates(layout):
    def loss_fn(logits, labels):
        return F.cross_entropy(logits.mT, labels)

    words = TRAIN[0]
    net = awkward.model(dropout=0.0)
    plain = copy.deepcopy(net)
    optimizer, norms = awkward.adamw(plain), []
    for batch in words.split(9) * 2:
        optimizer.zero_grad()
        for micro in batch.split(2):
            (loss_fn(plain(micro), micro.roll(1, 1)) * (len(micro) / len(batch))).backward()
        held = [each for group in optimizer.param_groups for each in group["params"]]
        norms.append(nn.utils.clip_grad_norm_(held, 0.5).item())
        optimizer.step()

    def fit():
        options = {"batch_size": 9, "epochs": 2, "max_grad_norm": 0.5, "runtime": runtime(layout), "run_dir": "run"}
        trainer = sr.Trainer(net, awkward.adamw(net), loss_fn=loss_fn, **options)
        trainer.fit(DataLoader(TensorDataset(words, words.roll(1, 1))))

    on_ranks(LAYOUTS[layout][0], fit)
    assert toys.curve("run", "train/grad_norm") == norms
    saved = toys.weights("run")
    assert "blocks.0.norm.running_var" in saved
    toys.assert_identical(saved, {name: plain.state_dict()[name] for name in saved})


cases = given(
    sizes=st.fixed_dictionaries(
        {
            "samples": st.integers(5, 30),
            "batch": st.integers(2, 13),
            "micro": st.integers(1, 4),
            "width": st.integers(1, 40),
            "bucket": st.sampled_from([1, 700, 1 << 22]),
        }
    ),
    layouts=st.lists(st.sampled_from(sorted(LAYOUTS)), min_size=2, max_size=3),
    kills=st.lists(st.integers(1, 7), min_size=2, max_size=2).map(sorted),
    event=st.sampled_from([sr.Events.ITERATION_STARTED, sr.Events.ITERATION_COMPLETED]),
)


def assert_no_bit_differs(folder, sizes, layouts, kills, event):
    """Each layout but the last is killed on its last rank, and the next one goes on."""
    train, valid = sentences(sizes["samples"]), sentences(sizes["samples"] // 2, seed=1)

    def fit(layout, run, kill_at=None):
        options = {"batch_size": sizes["batch"], "epochs": None, "steps": 7, "evaluate_every": 3}
        net = awkward.model(sizes["width"])
        trainer = awkward.trainer(runtime(layout, sizes["micro"], sizes["bucket"]), folder / run, net, **options)
        if kill_at and sr.rank() == LAYOUTS[layout][0] - 1:
            toys.at_step(trainer, kill_at, kill_self, event)
        trainer.fit(train, valid)

    on_ranks(1, lambda: fit("one", "whole"))
    for layout, step in zip(layouts[:-1], kills, strict=False):
        assert Ranks(LAYOUTS[layout][0], functools.partial(fit, layout, "cut", step)).wait()[-1].code == KILLED
    on_ranks(LAYOUTS[layouts[-1]][0], lambda: fit(layouts[-1], "cut"))
    assert_same_bits(folder / "cut", folder / "whole")
    assert all(each["result"] == "exactly" for each in toys.record(folder / "cut").get("verified", []))


@settings(max_examples=4)
@cases
def test_no_bit_differs_for_random_sizes_layouts_and_kills(tmp_path_factory, sizes, layouts, kills, event):
    assert_no_bit_differs(tmp_path_factory.mktemp("case"), sizes, layouts, kills, event)


@pytest.mark.long
@settings(max_examples=60)
@cases
def test_no_bit_differs_for_many_more(tmp_path_factory, sizes, layouts, kills, event):
    assert_no_bit_differs(tmp_path_factory.mktemp("case"), sizes, layouts, kills, event)
