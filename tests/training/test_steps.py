"""Every form of step, every shape of batch, and the modes of the model."""

import dataclasses
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from torch import nn
from torch.utils.data import DataLoader

import samerun as sr


def loss_of(model, x, y):
    return F.cross_entropy(model(x), y)


class WithSteps(nn.Sequential):
    def train_step(self, batch):
        assert self.training
        return loss_of(self, *batch)

    def test_step(self, batch):
        assert not self.training
        return {"loss": loss_of(self, *batch), "y_pred": self(batch[0]), "y": batch[1]}


class WithLoss(nn.Sequential):
    def forward(self, x, labels):
        logits = super().forward(x)
        return {"loss": F.cross_entropy(logits, labels), "logits": logits}


@pytest.mark.parametrize("form", ["tuple", "dict", "terms", "train_step", "keywords"])
def test_every_form_of_step_trains_and_evaluates_alike(form):
    x, y = toys.points(20)
    metrics, reference = {"accuracy": sr.metrics.Accuracy()}, toys.plain_net()
    expected = toys.trainer(model=reference, metrics=metrics).fit((x, y), (x, y)).metrics
    step_fn = {
        "tuple": lambda model, batch: (loss_of(model, *batch), model(batch[0]), batch[1]),
        "dict": lambda model, batch: {"loss": loss_of(model, *batch), "y_pred": model(batch[0]), "y": batch[1]},
        "terms": lambda model, batch: {
            "loss": {"one": loss_of(model, *batch)},
            "y_pred": model(batch[0]),
            "y": batch[1],
        },
    }.get(form)
    model = {"train_step": WithSteps, "keywords": WithLoss}.get(form, nn.Sequential)(*toys.plain_net())
    data = {"x": x, "labels": y} if form == "keywords" else (x, y)
    state = toys.trainer(model=model, step_fn=step_fn, metrics=metrics).fit(data, data)
    toys.assert_identical(model.state_dict(), reference.state_dict())
    assert (state.metrics["loss"], state.metrics["accuracy"]) == (expected["valid/loss"], expected["valid/accuracy"])


class Pair(NamedTuple):
    left: torch.Tensor
    right: int


@dataclasses.dataclass(frozen=True, slots=True)
class Example:
    name: str
    pair: Pair
    extra: dict
    nothing: None = None


def example(i):
    return Example(f"n{i}", Pair(torch.full((2,), float(i)), i), {"tags": (np.float32(i), f"t{i}")})


def test_nested_batches_keep_their_structure_and_their_strings():
    batches, whole = [], []
    trainer = toys.stepping(batches.append, batch_size=3, micro=2, epochs=1)
    trainer.add_event_handler(sr.Events.ITERATION_COMPLETED, lambda: whole.append(trainer.state.batch))
    trainer.fit(DataLoader([example(i) for i in range(3)]))
    assert [batch.name for batch in batches] == [["n0", "n1"], ["n2"]]
    assert batches[0].pair.left.tolist() == [[0, 0], [1, 1]]
    assert batches[0].extra["tags"][1] == ["t0", "t1"]
    assert batches[0].nothing is None
    assert (whole[0].name, whole[0].pair.right.tolist()) == (["n0", "n1", "n2"], [0, 1, 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step_fn": lambda model, batch: loss_of(model, *batch).item()}, r"float.*without \.item"),
        ({"loss_fn": nn.CrossEntropyLoss(reduction="none")}, r"shape \(8,\)"),
        ({"step_fn": lambda model, batch: {"Loss": loss_of(model, *batch)}}, 'needs a "loss"'),
        ({"step_fn": lambda model, batch: loss_of(model, *batch).detach()}, "detached"),
        ({"count_fn": lambda batch: {"typo": 3}}, "same names"),
        ({"count_fn": lambda batch: -1}, "0 or more"),
        ({"loss_fn": None}, "does not know how to get a loss"),
        ({"loss_fn": nn.CrossEntropyLoss}, "instance"),
        ({"loss_fn": F.mse_loss, "step_fn": loss_of}, "only one"),
        ({"epochs": 1, "steps": 1}, "Keep one"),
        ({"epochs": None}, "no length"),
        ({"batch_size": 0}, "at least 1"),
        ({"max_grad_norm": 0}, "above 0"),
        ({"evaluate_every": "5 minutes"}, "clock"),
        ({"evaluate_every": "5 stpes"}, "not a duration"),
        ({"metrics": {"accuracy": sr.metrics.Accuracy}}, "instance of Metric"),
        ({"handlers": [print]}, "add_event_handler"),
        ({"optimizer": torch.optim.SGD(nn.Linear(1, 1).parameters())}, "none of the model"),
        ({"runtime": sr.Runtime(device="cuda:99")}, "no device 'cuda:99'"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(sr.SamerunError, match=message):
        toys.trainer(**options).fit(toys.points(16))


def with_frozen_part():
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), toys.noisy_net())
    model[0].requires_grad_(False)
    return model


@pytest.mark.parametrize("arrives_in_eval", [True, False])
def test_dropout_is_on_and_frozen_statistics_never_change(arrives_in_eval):
    model, modes = with_frozen_part(), set()
    (model if arrives_in_eval else model[0]).eval()
    trainer = toys.trainer(model=model)
    trainer.add_event_handler(
        sr.Events.ITERATION_STARTED, lambda: modes.add((model[0][2].training, model[1][3].training))
    )
    trainer.fit(toys.Noisy(40), toys.Noisy(10))
    trainer.evaluate(toys.Noisy(10))
    assert modes == {(False, True)}
    assert (model[0][1].num_batches_tracked, model[1][1].num_batches_tracked) == (0, 15)
    assert not model[0][1].training


def test_a_layer_set_to_eval_on_purpose_stays_so_although_it_trains():
    model = toys.noisy_net()
    model[1].eval()
    toys.trainer(model=model).fit(toys.Noisy(40), toys.Noisy(10))
    assert model[1].num_batches_tracked == 0
    assert not torch.equal(model[1].weight, torch.ones(8))
