"""`update_fn`: what backward, step and map do on any layout, and the mistakes that are caught."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import toys
from ranks import Ranks, on_each_layout, runtime
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samerun as sr

X, Y = toys.points(16, dtype=torch.float64)
LOADER = DataLoader(TensorDataset(X, Y), 7)


def loss(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def one_net(update_fn, run=None, lr=0.1, **options):
    model = toys.plain_net(torch.float64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr)
    return toys.trainer(
        run, model, optimizer, update_fn=update_fn, step_fn=loss, **{"batch_size": 7, "epochs": 2} | options
    )


def two_nets(update_fn, run=None, dtype=torch.float64, **options):
    sr.seed(0)
    model = nn.ModuleDict({name: nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)) for name in "ab"}).to(dtype)
    optimizers = {name: torch.optim.SGD(part.parameters(), lr=0.1, momentum=0.9) for name, part in model.items()}
    settings = {"batch_size": 7, "epochs": 2, "checkpoints": sr.Checkpoints(every=2)}
    return sr.Trainer(model, optimizers, update_fn=update_fn, run_dir=run, **settings | options)


def loss_of(name, spoil=1.0):
    return lambda model, batch: loss(model[name], batch) * spoil


def in_turn(spoils=lambda step, name: False):
    def update(u):
        for name in "ab":
            u.backward(loss_of(name, torch.nan if spoils(u.iteration, name) else 1.0))
            u.step(name)

    return update


def test_backward_and_step_are_the_default_update_to_the_bit():
    def step(model, batch):
        return {"loss": loss(model, batch), "y_pred": batch[0][:, :3], "y": batch[1]}

    for run, update_fn in (("default", None), ("written", lambda u: (u.backward(step), u.step()))):
        subject = toys.trainer(run, step_fn=step, update_fn=update_fn, micro=4, max_grad_norm=0.5)
        sr.metrics.Accuracy().attach(subject, "accuracy")
        subject.fit(toys.Noisy(40), toys.Noisy(9))
    toys.assert_same_run("default", "written")


def test_map_counts_and_added_gradients_match_a_plain_loop_on_every_layout():
    def weighted(model, batch):
        terms = F.cross_entropy(model(batch["x"]), batch["y"], reduction="none") * batch["weight"]
        return {"loss": {"hard": terms.sum() / batch["weight"].sum()}}

    def score(model, batch):
        sr.log("first", batch[0][:, 0].mean())
        return {"wrong": 1 - model(batch[0]).softmax(1).amax(1), "names": [str(int(y)) for y in batch[1]]}

    def update(u):
        found = u.map(score)
        x, y = u.batch
        assert found["names"] == [str(int(each)) for each in y]
        hardest = found["wrong"].argsort(descending=True)[:5]
        batch = {"x": x[hardest], "y": y[hardest], "weight": found["wrong"][hardest]}
        first = u.backward(weighted, batch=batch, count_fn=lambda batch: {"hard": batch["weight"].sum()})
        second = u.backward(loss)
        returned.append((first["hard"], first["loss/hard"], second["loss"]))
        u.step()

    def work(layout):
        returned.clear()
        one_net(update, layout, runtime=runtime(layout, micro_batch_size=2), max_grad_norm=0.3).fit(LOADER)
        return list(returned)

    returned, wanted, model = [], [], toys.plain_net(torch.float64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    for x, y in [*LOADER, *LOADER]:
        wrong, hardest = (1 - model(x).softmax(1).amax(1)).detach().sort(descending=True)
        hard = (F.cross_entropy(model(x), y, reduction="none")[hardest[:5]] * wrong[:5]).sum() / wrong[:5].sum()
        wanted += [hard.item(), hard.item(), loss(model, (x, y)).item()]
        optimizer.zero_grad()
        (hard + loss(model, (x, y))).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.3)
        optimizer.step()
    for layout, by_rank in on_each_layout(work, ["one", "ddp2", "ddp3", "fsdp2", "fsdp3"]).items():
        assert all(each == by_rank[0] for each in by_rank)
        assert [value for each in by_rank[0] for value in each] == pytest.approx(wanted, abs=1e-10)
        assert toys.curve(layout, "first") == pytest.approx([x[:, 0].mean().item() for x, _ in LOADER] * 2)
        torch.testing.assert_close(toys.weights(layout), model.state_dict(), rtol=0, atol=1e-10)


def test_gradients_without_a_step_go_on_into_the_next_iteration_and_through_a_checkpoint():
    def update(u):
        u.backward(loss)
        if u.iteration % 3 == 0:
            u.step()

    def work(layout):
        one_net(update, f"{layout}-whole", runtime=runtime(layout)).fit(LOADER)
        toys.paused_at(one_net(update, layout, runtime=runtime(layout)), 2).fit(LOADER)
        one_net(update, layout, runtime=runtime(layout)).fit(LOADER)

    model = toys.plain_net(torch.float64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
    for _ in range(2):
        sum(loss(model, batch) for batch in LOADER).backward()
        optimizer.step()
        optimizer.zero_grad()
    for layout in on_each_layout(work, ["one", "ddp2", "fsdp2"]):
        toys.assert_same_run(layout, f"{layout}-whole")
        torch.testing.assert_close(toys.weights(layout), model.state_dict(), rtol=0, atol=1e-10)


def test_each_call_has_a_random_stream_of_its_own_and_none_depends_on_the_rank():
    def work(layout):
        drawn = []

        def update(u):
            for _ in range(2):
                drawn.extend([torch.rand(()).item(), *u.map(lambda model, batch: torch.rand(len(batch[0]))).tolist()])
            u.backward(loss)
            u.step()
            drawn.append(sr.rng().random())

        one_net(update, runtime=runtime(layout, micro_batch_size=3)).fit(LOADER)
        return drawn

    found = on_each_layout(work, ["one", "ddp2"])
    assert found["ddp2"] == found["one"] * 2
    assert len(set(found["one"][0])) == len(found["one"][0]) == 2 * (2 * 16 + 3 * 3)


def test_the_whole_batch_is_collated_together_on_any_layout():
    def pad(samples):
        return nn.utils.rnn.pad_sequence(samples, batch_first=True)

    def work(layout):
        batches = []

        def update(u):
            batches.append(u.batch)
            u.backward(lambda model, batch: model(batch[:, :1].expand(-1, 4)).mean())
            u.step()

        one_net(update, runtime=runtime(layout, micro_batch_size=2), epochs=1).fit(loader)
        return batches

    loader = DataLoader([torch.ones(1 + n % 5, dtype=torch.float64) * n for n in range(10)], 7, collate_fn=pad)
    for by_rank in on_each_layout(work, ["one", "ddp2"]).values():
        for batches in by_rank:
            toys.assert_identical(batches, list(loader))


def test_switching_requires_grad_between_the_steps_works_on_every_layout():
    def update(u):
        for name, other in ("ab", "ba"):
            model[name].requires_grad_(True)
            model[other].requires_grad_(False)
            u.backward(lambda model, batch: loss(lambda x: model["a"](x) * model["b"](x), batch))
            u.step(name)

    def work(layout):
        nonlocal model
        model = nn.ModuleDict({name: toys.plain_net(torch.float64) for name in "ab"})
        optimizers = {name: torch.optim.AdamW(part.parameters(), lr=0.1) for name, part in model.items()}
        sr.Trainer(model, optimizers, update_fn=update, epochs=2, runtime=runtime(layout), run_dir=layout).fit(LOADER)

    model = None
    on_each_layout(work, ["one", "ddp2", "fsdp2"])
    for layout in ("ddp2", "fsdp2"):
        torch.testing.assert_close(toys.weights(layout), toys.weights("one"), rtol=0, atol=1e-10)


def test_losses_norms_and_learning_rates_are_logged_by_optimizer():
    def update(u):
        values = []
        for _ in range(2):
            values.append(u.backward(loss_of("a"))["loss"])
            u.step("a")
        assert all(parameter.grad is None for parameter in subject.model.parameters())
        wanted.append(sum(values) / 2)
        if u.iteration % 2 == 0:
            u.backward(loss_of("b"))
            u.step("b")

    wanted = []
    subject = two_nets(update, "run", schedule={"b": sr.Schedule(warmup=4)}, max_grad_norm={"a": 1e-3})
    before = copy.deepcopy(subject.model)
    subject.fit(LOADER)
    assert toys.curve("run", "train/loss/a") == wanted
    assert [line["step"] for line in toys.history("run") if "train/grad_norm/b" in line] == [2, 4, 6]
    assert toys.curve("run", "lr/a") == [0.1] * 6
    assert toys.curve("run", "lr/b") == pytest.approx([0.025, 0.05, 0.075, 0.1, 0.1, 0.1])
    moved = {name: (subject.model[name][0].weight - before[name][0].weight).norm() for name in "ab"}
    assert moved["a"] < 0.01 < moved["b"]


def test_a_nan_before_any_step_saves_the_state_before_and_one_after_a_step_saves_nothing():
    for name, saved in (("a", [2, 3]), ("b", [2])):
        with pytest.raises(sr.NonFiniteError, match="half-done" if name == "b" else "as it was at step 3") as raised:
            two_nets(in_turn(lambda *at, name=name: at == (4, name)), name).fit(LOADER)
        assert (raised.value.step, raised.value.samples) == (4, list(range(7)))
        assert toys.saved_steps(name) == saved
        two_nets(in_turn(), name).fit(LOADER)
    two_nets(in_turn(), "whole").fit(LOADER)
    toys.assert_same_run("a", "whole")
    toys.assert_same_run("b", "whole")


def test_skip_non_finite_skips_only_the_step_of_that_optimizer_and_still_has_a_limit():
    def without(u):
        for name in "a" if u.iteration == 4 else "ab":
            u.backward(loss_of(name))
            u.step(name)

    two_nets(in_turn(lambda *at: at == (4, "b")), "skipped", handlers=[sr.handlers.SkipNonFinite()]).fit(LOADER)
    two_nets(without, "without").fit(LOADER)
    toys.assert_identical(toys.weights("skipped"), toys.weights("without"))
    assert toys.curve("skipped", "train/skipped") == [1]
    with pytest.raises(sr.NonFiniteError, match="at step 3"):
        two_nets(in_turn(lambda _, name: name == "b"), handlers=[sr.handlers.SkipNonFinite(2)]).fit(LOADER)


def test_a_rollback_undoes_the_half_done_update_of_every_optimizer():
    def skipping(u):
        return None if u.iteration in (5, 6) else in_turn()(u)

    handler = sr.handlers.RollBackOnSpike(every=2)
    two_nets(in_turn(lambda *at: at == (6, "b")), "rolled", handlers=[handler], epochs=3).fit(LOADER)
    two_nets(skipping, "skipping", epochs=3).fit(LOADER)
    toys.assert_identical(toys.weights("rolled"), toys.weights("skipping"))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_reaches_every_call_and_stays_near_full_precision(precision):
    def update(u):
        types.add(u.map(lambda model, batch: model["a"][0](batch[0])).dtype)
        for name in "ab":
            u.backward(loss_of(name, 0.01))
            u.backward(loss_of(name, 0.01))
            u.step(name)

    loader, moved = DataLoader(TensorDataset(X.float(), Y), 8), {}
    for each in (None, precision):
        types = set()
        subject = two_nets(
            update, dtype=torch.float32, batch_size=8, runtime=sr.Runtime(mixed_precision=each, device="cpu")
        )
        start = subject.model["b"][0].weight.clone()
        subject.fit(loader)
        moved[each] = subject.model["b"][0].weight - start
    assert types == {torch.bfloat16 if precision == "bf16" else torch.float16}
    assert (moved[precision] - moved[None]).norm() < 0.05 * moved[None].norm()


def test_running_out_of_memory_repeats_only_that_call():
    def fussy(model, batch):
        if len(batch[0]) > 2:
            raise torch.OutOfMemoryError("out of memory")
        return loss(model, batch)

    def update(step_fn):
        return lambda u: (u.backward(loss), u.step(), u.backward(loss), u.backward(step_fn), u.step())

    one_net(update(fussy), "auto", micro="auto").fit(LOADER)
    one_net(update(loss), "whole").fit(LOADER)
    torch.testing.assert_close(toys.weights("auto"), toys.weights("whole"), rtol=0, atol=1e-10)


def test_find_lr_sweeps_every_optimizer_and_leaves_no_trace():
    subject = two_nets(in_turn(), "swept")
    assert subject.find_lr(LOADER, start=1e-3, steps=30).suggestion > 1e-3
    subject.fit(LOADER)
    two_nets(in_turn(), "plain").fit(LOADER)
    toys.assert_same_run("swept", "plain")


@pytest.mark.parametrize(
    ("update_fn", "message"),
    [
        (
            lambda u: (u.backward(loss_of("a")), u.step("A")),
            "names 'A', which is no optimizer's name. Did you mean 'a'",
        ),
        (lambda u: u.step("a"), r"u.step\('a'\) at step 1 has no u.backward before it"),
        (lambda u: (u.backward(loss_of("a")), u.step("a"), u.step("b")), "name them in one u.step"),
        (lambda u: u.backward(loss_of("a")), "never called u.step"),
        (lambda u: u.backward(torch.zeros(())), "takes a function of"),
        (lambda u: u.map(loss_of("a")), r"returned \[\(\)\] for 7 samples"),
        (lambda u: u.backward(loss_of("a"), batch=(X, Y[:3])), r"parts with \[3, 16\] rows"),
    ],
)
def test_a_mistake_is_named(update_fn, message):
    with pytest.raises(sr.ConfigError, match=message):
        two_nets(update_fn).fit(LOADER)


def test_validation_data_without_a_step_to_evaluate_with_is_refused_before_training():
    with pytest.raises(sr.ConfigError, match="nothing to evaluate with"):
        two_nets(lambda u: pytest.fail("It has trained.")).fit(LOADER, LOADER)


def test_a_step_whose_optimizer_got_no_gradient_is_reported():
    def update(u):
        for name in "ab":
            u.backward(loss_of("a"))
            u.step(name)

    two_nets(update, "run").fit(LOADER)
    assert "The step of b at step 1 is skipped: no gradient" in Path("run/train.log").read_text()


BRANCHES = {
    "a step": (lambda u: (u.backward(loss), sr.rank() and u.step()), "the end of update_fn, and rank 1 at u.step()"),
    "a pass": (
        lambda u: (sr.rank() and u.map(lambda _, batch: batch), u.backward(loss)),
        "u.backward(loss), and rank 1 at u.map",
    ),
    "a batch": (lambda u: u.backward(loss, batch=(X[sr.rank() :], Y[sr.rank() :])), "on 16 samples, and rank 1"),
}


@pytest.mark.parametrize("layout", ["ddp2", "fsdp2"])
def test_ranks_that_take_different_branches_are_told_so_on_every_rank(layout):
    def work():
        messages = []
        for update_fn, _ in BRANCHES.values():
            with pytest.raises(sr.ConfigError, match="different branches of update_fn at step 1") as raised:
                one_net(update_fn, runtime=runtime(layout)).fit(LOADER)
            messages.append(str(raised.value))
        return messages

    for messages in Ranks(2, work).results():
        assert [wanted in message for message, (_, wanted) in zip(messages, BRANCHES.values(), strict=True)] == [
            True
        ] * 3
