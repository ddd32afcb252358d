"""Every evaluation sample counts once, in order, and leaves no trace."""

import pytest
import torch
import torch.nn.functional as F
import toys
from sklearn.metrics import accuracy_score, log_loss
from torch import nn
from torch.utils import data as tud
from torch.utils.data import DataLoader

import samerun as sr

X, Y = toys.points(23, dtype=torch.float64)
DATA = tud.TensorDataset(X, Y)


def evaluator(**options):
    model = toys.plain_net(torch.float64)
    return sr.Trainer(model, loss_fn=F.cross_entropy, metrics={"accuracy": sr.metrics.Accuracy()}, **options)


@pytest.mark.parametrize(
    "data",
    [
        DATA,
        list(DATA),
        (X.numpy(), Y.numpy()),
        DataLoader(DATA, 5, shuffle=True, drop_last=True),
        DataLoader(list(DATA), 5, num_workers=2),
        DataLoader(DATA, 5, sampler=tud.DistributedSampler(DATA, num_replicas=2, rank=0)),
        DataLoader(DATA, 5, sampler=tud.WeightedRandomSampler([1] * 23, 9)),
        DataLoader(DATA, batch_sampler=[[22, 3], list(range(20)), [21, 20, 3]]),
        DataLoader(list(zip(X.split(6), Y.split(6), strict=True)), None, shuffle=True),
    ],
)
def test_results_are_scikit_learns_whatever_the_loader_says(data):
    trainer = evaluator(batch_size=4)
    logits = trainer.model(X).detach()
    expected = {"loss": log_loss(Y, logits.softmax(1)), "accuracy": accuracy_score(Y, logits.argmax(1))}
    assert trainer.evaluate(data) == pytest.approx(expected, abs=1e-12)
    torch.testing.assert_close(trainer.predict(data), logits)


def test_a_sampler_that_picks_a_subset_is_honoured():
    trainer = evaluator()
    picked = trainer.predict(DataLoader(DATA, 2, sampler=tud.SubsetRandomSampler([9, 2, 5])))
    torch.testing.assert_close(picked, trainer.model(X[[2, 5, 9]]))


@pytest.mark.parametrize("size", [1, 3, 100])
def test_loss_is_the_token_total_over_the_token_count(size):
    rows = [
        (X[start : start + length], Y[start : start + length]) for start, length in [(0, 1), (1, 9), (10, 2), (12, 11)]
    ]

    def pad(rows):
        x, y = zip(*rows, strict=True)
        return nn.utils.rnn.pad_sequence(x, True), nn.utils.rnn.pad_sequence(y, True, -100)

    model = toys.plain_net(torch.float64)
    model.register_forward_hook(lambda module, inputs, output: output.movedim(-1, 1))
    metrics = {"again": sr.metrics.Loss(F.cross_entropy)}
    trainer = sr.Trainer(
        model, loss_fn=F.cross_entropy, metrics=metrics, runtime=sr.Runtime(eval_batch_size=size, device="cpu")
    )
    expected = F.cross_entropy(model(X), Y).item()
    assert trainer.evaluate(DataLoader(rows, collate_fn=pad)) == pytest.approx(
        {"loss": expected, "again": expected}, abs=1e-12
    )


class CountsCalls(nn.Sequential):
    def __init__(self):
        super().__init__(*toys.noisy_net())
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return super().forward(x + torch.randn(4) / self.calls)


def test_evaluating_leaves_no_trace_on_training_and_draws_the_same_each_time():
    quiet, busy, valid = (
        toys.trainer(model=CountsCalls()),
        toys.trainer(model=CountsCalls(), evaluate_every=2),
        toys.Noisy(9),
    )
    busy.add_event_handler(sr.Events.ITERATION_STARTED, lambda: (busy.evaluate(valid), busy.predict(valid)))
    quiet.fit(toys.Noisy(40))
    state = busy.fit(toys.Noisy(40), valid)
    toys.assert_identical(busy.model.state_dict(), quiet.model.state_dict())
    assert busy.evaluate(valid) == busy.evaluate(valid) == {"loss": state.metrics["valid/loss"]}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [5, 10, 15]),
        ({"evaluate_every": "2 epochs"}, [10, 15]),
        ({"evaluate_every": "40%", "evaluate_first": True}, [0, 6, 12, 15]),
        ({"evaluate_every": "0.5 epoch", "epochs": 1}, [3, 5]),
        ({"evaluate_every": "never"}, []),
        ({"epochs": 0}, [0]),
        ({"epochs": 0, "evaluate_first": True}, [0]),
    ],
)
def test_evaluations_fall_where_they_are_asked_for(options, expected):
    toys.trainer("run", **options).fit(toys.Noisy(40), toys.Noisy(9))
    assert [line["step"] for line in toys.history("run") if "valid/loss" in line] == expected


def test_named_validation_sets_have_their_own_curves_and_can_choose_the_best():
    sets, saving = {"near": toys.Noisy(9), "far": toys.Noisy(7, seed=2)}, sr.Checkpoints(best="far/accuracy")
    trainer = toys.trainer("run", metrics={"accuracy": sr.metrics.Accuracy()}, checkpoints=saving)
    state = trainer.fit(toys.Noisy(40), sets)
    assert state.metrics["near/loss"] == trainer.evaluate(sets["near"])["loss"]
    assert toys.record("run")["best"]["value"] == max(toys.curve("run", "valid/far/accuracy"))


def test_predict_needs_no_targets_and_joins_any_output():
    trainer = evaluator(batch_size=2)
    torch.testing.assert_close(trainer.predict(X), trainer.model(X))
    rows = [{"x": X[i], "id": f"row {i}"} for i in range(5)]

    def step(model, batch):
        size = len(batch["id"])
        return {"id": batch["id"], "best": model(batch["x"]).argmax(1), "ragged": torch.ones(size, size)}

    joined = trainer.predict(rows, step_fn=step)
    assert joined["id"] == [row["id"] for row in rows]
    assert joined["best"].tolist() == trainer.model(X[:5]).argmax(1).tolist()
    assert [len(row) for row in joined["ragged"]] == [2, 2, 2, 2, 1]
    with pytest.raises(sr.ConfigError, match="step_fn=lambda"):
        trainer.predict(rows)


@pytest.mark.parametrize(("data", "message"), [([], "no samples"), ((X, torch.full_like(Y, -100)), "no targets")])
def test_data_with_nothing_to_measure_is_an_error(data, message):
    with pytest.raises(sr.DataError, match=message):
        evaluator().evaluate(data)


def test_predict_goes_through_the_users_step_when_it_can():
    def step(model, batch):
        return {"loss": model(batch[0]).sum(), "y_pred": model(batch[0] - 100)}

    trainer = sr.Trainer(toys.plain_net(torch.float64), step_fn=step)
    torch.testing.assert_close(trainer.predict(DATA), trainer.model(X - 100))
