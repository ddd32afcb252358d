"""`BatchLoss`: a loss over the whole batch, in the memory of one micro-batch."""

import copy
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import toys
from ranks import on_each_layout, runtime
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import samerun as sr
from samerun.base import seeds

X, Y = toys.points(16, dtype=torch.float64)
LOADER = DataLoader(TensorDataset(X, Y), 7)


def embed(model, batch):
    return {"features": model(batch[0]), "labels": batch[1], "names": [f"{x:.2f}" for x in batch[0][:, 0]]}


def spread(model, outputs):
    """No sum over samples or pairs of micro-batches gives this."""
    features = outputs["features"]
    same = outputs["labels"][:, None] == outputs["labels"]
    assert len(outputs["names"]) == len(features)
    return -((features @ features.T).log_softmax(1) * same).mean() + features.var(0, correction=0).mean()


def trainer(run=None, model=None, step_fn=None, **options):
    model = toys.plain_net(torch.float64) if model is None else model
    step_fn = step_fn or sr.BatchLoss(embed, spread)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    return toys.trainer(run, model, optimizer, step_fn=step_fn, **{"batch_size": 7, "epochs": 1} | options)


def test_with_dropout_and_batch_norm_it_equals_one_graph_over_the_same_micro_batches():
    model = toys.noisy_net().double()
    plain = copy.deepcopy(model)
    trainer(model=model, micro=4, batch_size=8, steps=1, epochs=None).fit(DataLoader(TensorDataset(X, Y), 8))
    parts = []
    for number in range(2):
        seeds.reseed((0, "step", 1, number))
        parts.append(plain(X[4 * number : 4 * number + 4]))
    spread(plain, {"features": torch.cat(parts), "labels": Y[:8], "names": [""] * 8}).backward()
    torch.optim.SGD(plain.parameters(), lr=0.1).step()
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=1e-12)


def test_the_model_never_sees_more_than_a_micro_batch_and_logs_once():
    def watched(model, batch):
        sizes.append(len(batch[0]))
        sr.log("with_gradients", float(torch.is_grad_enabled()))
        return embed(model, batch)

    sizes = []
    trainer("run", step_fn=sr.BatchLoss(watched, spread), micro=3).fit(LOADER, LOADER)
    assert max(sizes) == 3
    assert toys.curve("run", "with_gradients") == [1.0] * 3


def test_evaluation_sees_batch_size_samples_at_a_time_on_any_layout():
    def work(layout):
        sizes = [{}, {"micro_batch_size": 2}, {"eval_batch_size": 3}, {"eval_batch_size": 16}]
        return [trainer(runtime=runtime(layout, **each)).evaluate((X, Y))["loss"] for each in sizes]

    model = toys.plain_net(torch.float64)
    wanted = sum(spread(model, embed(model, batch)).item() * len(batch[1]) for batch in LOADER) / 16
    for by_rank in on_each_layout(work, ["one", "ddp2", "fsdp2"]).values():
        assert by_rank[-1] == pytest.approx([wanted] * 4, abs=1e-12)


def test_predict_gives_the_outputs_of_forward_fn():
    subject = trainer(micro=3)
    torch.testing.assert_close(subject.predict((X, Y))["features"], subject.model(X))


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_under_mixed_precision_the_split_gradient_is_near_the_whole_one(precision):
    def gradient(**options):
        step = sr.BatchLoss(embed, lambda *each: 0.05 * spread(*each).float())  # small enough not to overflow in fp16
        subject = trainer(None, toys.plain_net(), step, runtime=sr.Runtime(device="cpu", **options))
        subject.fit(DataLoader(TensorDataset(X.float(), Y), 7))
        return subject.model[0].weight - toys.plain_net()[0].weight

    whole = gradient()
    assert (gradient(mixed_precision=precision, micro_batch_size=2) - whole).norm() < 0.05 * whole.norm()


def test_it_works_in_an_update_fn_beside_another_loss():
    def plain(model, batch):
        return F.cross_entropy(model(batch[0]), batch[1])

    def update(u):
        u.backward(plain)
        u.backward(sr.BatchLoss(embed, spread))
        u.step()

    trainer("split", update_fn=update, micro=2).fit(LOADER)
    trainer("whole", step_fn=lambda model, batch: plain(model, batch) + spread(model, embed(model, batch))).fit(LOADER)
    torch.testing.assert_close(toys.weights("split"), toys.weights("whole"), rtol=0, atol=1e-12)


def test_a_forward_fn_that_does_not_repeat_is_warned_about():
    own = torch.Generator().manual_seed(0)

    def noisy(model, batch):
        return embed(model, [batch[0] + torch.randn(batch[0].shape, generator=own), batch[1]])

    for run, forward_fn in (("noisy", noisy), ("plain", embed)):
        trainer(run, step_fn=sr.BatchLoss(forward_fn, spread), micro=3).fit(LOADER)
        assert ("the outputs differ" in Path(run, "train.log").read_text()) == (run == "noisy")


@pytest.mark.parametrize("micro", [None, 3])
def test_an_output_without_a_row_for_each_sample_is_refused_on_any_split(micro):
    step = sr.BatchLoss(lambda model, batch: (model(batch[0]), model[0].bias.sum()), spread)
    with pytest.raises(sr.ConfigError, match="Read parameters, such as a temperature, off the model in loss_fn"):
        trainer(step_fn=step, micro=micro).fit(LOADER)


def test_outputs_that_cannot_be_joined_and_a_batch_loss_as_loss_fn_are_refused():
    step = sr.BatchLoss(lambda model, batch: model(batch[0])[:, : len(batch[0])], spread)
    with pytest.raises(sr.ConfigError, match="cannot be joined"):
        trainer(step_fn=step, micro=3).fit(LOADER)
    with pytest.raises(sr.ConfigError, match="Pass it as step_fn"):
        sr.Trainer(nn.Linear(1, 1), loss_fn=step)
