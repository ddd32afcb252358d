"""The update is that of a hand-written loop, however the batch is split."""

import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
import toys
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samerun as sr

F64 = torch.float64


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.tags, self.score = nn.Linear(4, 6), nn.Linear(6, 5), nn.Linear(6, 1)

    def forward(self, x):
        hidden = self.trunk(x).tanh()
        return self.tags(hidden), self.score(hidden.mean(1)).squeeze(1)


def ragged(count):
    """Sequences with from 0 to 7 targets, of which every third also has a score."""
    generator = torch.Generator().manual_seed(1)
    tags = torch.randint(5, (count, 7), generator=generator)
    tags[torch.arange(7) >= (torch.arange(count)[:, None] * 5 + 1) % 8] = -100
    return TensorDataset(
        torch.randn(count, 7, 4, generator=generator, dtype=F64),
        tags,
        torch.randn(count, generator=generator, dtype=F64),
        torch.arange(count) % 3 == 0,
    )


def two_terms(model, batch):
    x, tags, score, has_score = batch
    logits, guess = model(x)
    terms = {
        "tags": F.cross_entropy(logits.transpose(1, 2), tags),
        "score": F.mse_loss(guess[has_score], score[has_score]),
    }
    return {"loss": terms}


def two_counts(batch):
    return {"tags": (batch[1] != -100).sum(), "score": batch[3].sum()}


def by_hand(model, loader, loss_of, epochs=2, clip=None):
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=0.01), []
    for _ in range(epochs):
        for batch in loader:
            optimizer.zero_grad()
            loss = loss_of(model, batch)
            if loss is None:
                continue
            loss.backward()
            if clip:
                nn.utils.clip_grad_norm_(model.parameters(), clip)
            optimizer.step()
            losses.append(loss.item())
    return losses


def defined_terms(model, batch):
    terms = [term for term in two_terms(model, batch)["loss"].values() if not term.isnan()]
    return sum(terms) if terms else None


def assert_within_1e12(model, reference):
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=1e-12)


def check_ragged(count, batch_size, micro, run_dir=None):
    sr.seed(0)
    model, loader = TwoHeads().double(), DataLoader(ragged(count), batch_size=batch_size)
    reference = copy.deepcopy(model)
    expected = by_hand(reference, loader, defined_terms, clip=0.3)
    options = {"step_fn": two_terms, "count_fn": two_counts, "batch_size": None, "max_grad_norm": 0.3}
    toys.trainer(run_dir, model, micro=micro, epochs=2, **options).fit(loader)
    assert_within_1e12(model, reference)
    return expected


@pytest.mark.parametrize("micro", [1, 2, 3, None])
def test_ragged_targets_and_two_terms_match_a_hand_written_loop(micro):
    expected = check_ragged(21, 8, micro, "run")
    assert toys.curve("run", "train/loss") == pytest.approx(expected, abs=1e-12)
    terms = zip(toys.curve("run", "train/loss/tags"), toys.curve("run", "train/loss/score"), strict=True)
    assert [sum(pair) for pair in terms] == pytest.approx(expected, abs=1e-12)


@given(count=st.integers(1, 20), batch_size=st.integers(1, 9), micro=st.integers(1, 10))
def test_any_split_of_any_batch_gives_the_same_update(count, batch_size, micro):
    check_ragged(count, batch_size, micro)


class Summed(nn.Module):
    def __init__(self, *shapes):
        super().__init__()
        self.parts = nn.ParameterList(torch.ones(shape, dtype=F64) for shape in shapes)

    def forward(self, x):
        whole, *pieces = (each.view(-1) for each in self.parts)
        return (x * (whole + (torch.cat(pieces) if len(pieces) > 1 else pieces[0]))).sum(1)


@pytest.mark.parametrize("shapes", [[(2, 3), (6,)], [(6,), (2, 2), (2,)]])
@pytest.mark.parametrize("micro", [1, None])
def test_parameters_that_autograd_gives_one_gradient_tensor_are_each_updated_once(shapes, micro):
    sr.seed(0)
    x, y = torch.randn(4, 6, dtype=F64), torch.randn(4, dtype=F64)
    model = Summed(*shapes)
    gradient = 2 * (model(x) - y).detach() @ x / 4
    expected = 1 - 0.5 * gradient / (2**0.5 * gradient.norm() + 1e-6)
    options = {"loss_fn": nn.MSELoss(), "batch_size": 4, "steps": 1, "max_grad_norm": 0.5, "run_dir": None}
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    sr.Trainer(model, optimizer, runtime=sr.Runtime(micro_batch_size=micro, device="cpu"), **options).fit((x, y))
    torch.testing.assert_close(nn.utils.parameters_to_vector(model.parameters()), expected.repeat(2))


CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0], dtype=F64)


@pytest.mark.parametrize(
    ("loss_fn", "targets"),
    [
        (nn.CrossEntropyLoss(), "padded"),
        (F.cross_entropy, "padded"),
        (nn.CrossEntropyLoss(ignore_index=2), "labels"),
        (functools.partial(F.cross_entropy, ignore_index=0, weight=CLASS_WEIGHTS), "labels"),
        (nn.CrossEntropyLoss(weight=CLASS_WEIGHTS, label_smoothing=0.1), "padded"),
        (nn.CrossEntropyLoss(weight=CLASS_WEIGHTS), "soft"),
        (nn.CrossEntropyLoss(reduction="sum"), "padded"),
        (nn.NLLLoss(weight=CLASS_WEIGHTS), "padded"),
        (nn.MSELoss(), "soft"),
        (nn.MSELoss(reduction="sum"), "soft"),
        (nn.BCEWithLogitsLoss(weight=CLASS_WEIGHTS), "soft"),
        (nn.KLDivLoss(reduction="batchmean"), "soft"),
        (lambda y_pred, y: (y_pred - y).abs().sum(1).mean(), "soft"),
    ],
)
def test_torch_losses_are_divided_by_their_true_denominator(loss_fn, targets):
    x, y = toys.points(19, dtype=F64)
    y = {"labels": y, "padded": y.masked_fill(torch.arange(19) % 8 > 4, -100), "soft": x[:, :3].softmax(1)}[targets]
    loader, model, reference = DataLoader(TensorDataset(x, y), batch_size=8), toys.plain_net(F64), toys.plain_net(F64)
    expected = by_hand(reference, loader, lambda net, batch: loss_fn(net(batch[0]), batch[1]))
    trainer = toys.trainer("run", model, loss_fn=loss_fn, micro=3, epochs=2)
    trainer.fit(loader)
    assert_within_1e12(model, reference)
    assert toys.curve("run", "train/loss") == pytest.approx(expected, abs=1e-12)
    assert trainer.evaluate(loader)["loss"] == pytest.approx(loss_fn(model(x), y).item(), abs=1e-12)


def test_an_unsplit_batch_gives_the_very_bits_of_a_hand_written_loop():
    loader, model, reference = (
        DataLoader(TensorDataset(*toys.points(20)), batch_size=8),
        toys.plain_net(),
        toys.plain_net(),
    )
    by_hand(reference, loader, lambda net, batch: F.cross_entropy(net(batch[0]), batch[1]), clip=0.2)
    toys.trainer(model=model, epochs=2, max_grad_norm=0.2).fit(loader)
    toys.assert_identical(model.state_dict(), reference.state_dict())


def test_the_short_last_window_is_a_full_update_and_counts_once():
    data, model, reference = TensorDataset(*toys.points(20, dtype=F64)), toys.plain_net(F64), toys.plain_net(F64)
    toys.trainer("run", model, micro=2, epochs=1, schedule=sr.Schedule("linear")).fit(DataLoader(data))
    optimizer = torch.optim.AdamW(reference.parameters())
    for rows, rate in [(slice(0, 8), 0.01), (slice(8, 16), 0.02 / 3), (slice(16, 20), 0.01 / 3)]:
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        F.cross_entropy(reference(data[rows][0]), data[rows][1]).backward()
        optimizer.step()
    assert toys.curve("run", "step") == [1, 2, 3]
    assert_within_1e12(model, reference)


def test_a_parameter_that_nothing_reached_is_not_decayed():
    model = TwoHeads().double()
    x, tags, score, has_score = ragged(8).tensors
    before = model.score.weight.clone()
    toys.trainer(model=model, step_fn=two_terms, count_fn=two_counts, micro=3).fit((x, tags, score, has_score & False))
    assert model.score.weight.grad is None
    toys.assert_identical(model.score.weight, before)


def test_ignored_labels_that_nothing_counts_warn_once_and_only_in_a_split_batch(recwarn):
    def step(model, batch):
        return F.cross_entropy(model(batch[0])[0].transpose(1, 2), batch[1], reduction="sum") / len(batch[0])

    for micro, warnings in [(None, 0), (4, 1)]:
        toys.trainer(model=TwoHeads().double(), step_fn=step, micro=micro).fit(ragged(16))
        assert sum("count_fn" in str(warning.message) for warning in recwarn) == warnings


def test_a_batch_without_targets_is_skipped_and_data_without_any_is_an_error():
    x, y = toys.points(16)
    y[:8] = -100
    toys.trainer("run", epochs=1).fit(DataLoader(TensorDataset(x, y)))
    assert [line.get("train/skipped") for line in toys.history("run")] == [1, None]
    assert toys.weights("run")["1.num_batches_tracked"] == 1
    with pytest.raises(sr.DataError, match="no targets"):
        toys.trainer().fit((x, torch.full_like(y, -100)))


def test_sparse_gradients_are_clipped_and_resume():
    def make(run_dir):
        sr.seed(0)
        model = nn.Embedding(10, 3, sparse=True)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        return toys.trainer(run_dir, model, optimizer, max_grad_norm=0.01)

    data = (torch.arange(40) % 10, torch.arange(40) % 3)
    make("whole").fit(data)
    toys.paused_at(make("cut"), 4).fit(data)
    make("cut").fit(data)
    toys.assert_same_run("whole", "cut")
    assert min(toys.curve("whole", "train/grad_norm")) > 0.01
    moved = toys.weights("whole")["weight"] - make(None).model.weight
    assert 0 < moved.norm() <= 15 * 0.1 * 0.01 / (1 - 0.9)  # steps * lr * max_grad_norm / (1 - momentum)


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_nan_is_logged_and_named_and_the_last_good_state_is_saved(fault):
    x, y = toys.points(40)
    loader = DataLoader(TensorDataset(x, y))
    toys.trainer("whole", micro=4, every="never").fit(loader)
    good = toys.paused_at(toys.trainer(micro=4), 2)
    good.fit(loader)

    poisoned, trainer = x.clone(), toys.trainer("run", micro=4, every="never")
    if fault == "loss":
        poisoned[21, 0] = math.nan
    else:
        trainer.model[0].weight.register_hook(lambda grad: grad * (math.inf if trainer.state.iteration == 3 else 1))
    with pytest.raises(sr.NonFiniteError, match=r"at step 3.*accept_changes") as raised:
        trainer.fit(DataLoader(TensorDataset(poisoned, y)))

    assert raised.value.samples == list(range(20, 24) if fault == "loss" else range(16, 24))
    assert not math.isfinite(toys.history("run")[-1]["train/loss" if fault == "loss" else "train/grad_norm"])
    assert (toys.saved_steps("run"), toys.record("run")["status"]) == ([2], "failed")
    toys.assert_identical(trainer.model.state_dict(), good.model.state_dict())
    toys.trainer("run", micro=4, every="never").fit(loader)
    toys.assert_same_run("run", "whole")


def half(precision):
    return sr.Runtime(mixed_precision=precision, device="cpu", micro_batch_size=4)


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_mixed_precision_computes_in_half_learns_and_resumes(precision, dtype):
    seen, data = set(), toys.Noisy(40)
    whole = toys.trainer("whole", lr=0.05, runtime=half(precision))
    whole.model[0].register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    whole.fit(data, data)
    toys.paused_at(toys.trainer("cut", lr=0.05, runtime=half(precision)), 7).fit(data, data)
    toys.trainer("cut", lr=0.05, runtime=half(precision)).fit(data, data)
    toys.assert_same_run("whole", "cut")
    assert seen == {dtype}
    assert toys.curve("whole", "valid/loss")[-1] < toys.curve("whole", "valid/loss")[0]


def test_fp16_overflow_skips_the_update_but_not_the_schedule(caplog):
    trainer, states = toys.trainer("run", steps=5, runtime=half("fp16"), schedule=sr.Schedule(warmup=5)), {}
    trainer.model.register_forward_hook(lambda module, inputs, output: output / 64)  # no overflow of its own
    trainer.model[0].weight.register_hook(lambda grad: grad * (math.inf if trainer.state.iteration == 3 else 1))

    @trainer.on(sr.Events.ITERATION_COMPLETED)
    def remember():
        states[trainer.state.iteration] = copy.deepcopy(
            [trainer.model.state_dict(), trainer.optimizer.state_dict()["state"]]
        )

    trainer.fit(toys.Noisy(40))
    toys.assert_identical(states[3], states[2])
    assert not torch.equal(states[4][0]["0.weight"], states[3][0]["0.weight"])
    assert [line.get("train/skipped") for line in toys.history("run")] == [None, None, 1, None, None]
    assert toys.curve("run", "lr") == pytest.approx([0.002, 0.004, 0.006, 0.008, 0.01])
    assert "step 3 is skipped: overflow" in caplog.text


def test_fp16_that_never_stops_overflowing_is_an_error():
    trainer = toys.trainer(steps=100, runtime=half("fp16"))
    trainer.model[0].weight.register_hook(lambda grad: grad * math.inf)
    with pytest.raises(sr.NonFiniteError):
        trainer.fit(toys.Noisy(40))


def test_batch_norm_on_a_single_sample_that_is_left_over_is_explained():
    with pytest.raises(ValueError, match="leave no single sample over"):
        toys.trainer().fit(toys.points(9))
