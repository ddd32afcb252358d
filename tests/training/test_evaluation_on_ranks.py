"""Every evaluation sample counts once, in dataset order, on any layout."""

import numpy as np
import pytest
import torch
import torchmetrics
import toys
from ranks import LAYOUTS, on_each_layout, on_ranks, runtime
from sklearn import metrics as reference
from torch import nn

import samerun as sr

# Evaluating exchanges no gradients, so one size of each route is enough.
CHOSEN = [layout for layout in LAYOUTS if layout not in ("sum3", "ddp2", "tensor2-ddp2")]
SIZES = [101, 7, 1]

pytestmark = [pytest.mark.xdist_group("evaluation"), pytest.mark.filterwarnings("ignore::UserWarning")]


def classifier():
    sr.seed(3)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 3)).double()


def evaluator(layout, **options):
    plan = {"tensor_plan": {"0": "colwise", "2": "rowwise"}} if "tensor" in layout else {}
    options = {"loss_fn": None if "step_fn" in options else nn.CrossEntropyLoss(), "batch_size": 4} | options
    return sr.Trainer(classifier(), runtime=runtime(layout, **plan), **options)


def points(count):
    return toys.points(count, dtype=torch.float64)


class Stream:
    def __iter__(self):
        return zip(*points(101), strict=True)


def until_large(model, batch):
    """Like generating text: each batch calls the model as often as it needs to."""
    x, calls = batch[0], 0
    while x.abs().sum() < 100:
        x, calls = 2 * x + model(x).sum(1, keepdim=True), calls + 1
    return {"x": x, "calls": [f"{calls} calls"] * len(x), "noise": torch.rand(len(x))}


def measure(layout):
    metrics = {
        "accuracy": sr.metrics.Accuracy(),
        "f1": sr.metrics.F1(average="micro"),
        "auc": sr.metrics.RocAuc(lambda output: (output["y_pred"][:, 0], output["y"] == 0)),
        "labels": sr.metrics.EpochMetric(lambda y_pred, y: y.tolist()),
        "theirs/accuracy": torchmetrics.Accuracy("multiclass", num_classes=3),
        "theirs/in_order": sr.metrics.as_metric(torchmetrics.CatMetric(), lambda output: output["y"].double()),
        "mean": lambda batch, output: output["y_pred"].mean(),
    }
    trainer = evaluator(layout, metrics=metrics)
    found = {count: (trainer.evaluate(points(count)), trainer.predict(points(count)[0])) for count in SIZES}
    batches = torch.utils.data.DataLoader(list(zip(*(each.split(9) for each in points(101)), strict=True)), None)
    found["batches"] = trainer.evaluate(batches), trainer.predict(batches)
    found["generated"] = trainer.predict(points(21), until_large)
    found["called"] = trainer.model(points(3)[0]).detach() + 0
    found["stream"] = trainer.evaluate(Stream()), trainer.predict(Stream())
    found["read by one rank"] = metrics["auc"].compute() if sr.rank() == 0 else None
    return found


@pytest.fixture(scope="module")
def measured():
    return on_each_layout(measure, CHOSEN)


@pytest.mark.parametrize("layout", CHOSEN)
@pytest.mark.parametrize("data", [*SIZES, "stream", "batches"])
def test_every_rank_gets_the_values_of_scikit_learn_and_the_predictions_in_order(measured, layout, data):
    x, y = points(data if data in SIZES else 101)
    logits = classifier()(x).detach()
    accuracy = reference.accuracy_score(y, logits.argmax(1))
    expected = {
        "loss": reference.log_loss(y, logits.softmax(1), labels=[0, 1, 2]),
        "accuracy": accuracy,
        "f1": reference.f1_score(y, logits.argmax(1), average="micro"),
        "auc": reference.roc_auc_score(y == 0, logits[:, 0]),
        "theirs/accuracy": float(np.float32(accuracy)),
        "mean": logits.mean().item(),
    }
    for results, predictions in (on_rank[data] for on_rank in measured[layout]):
        assert {name: results[name] for name in expected} == pytest.approx(expected, abs=1e-12, nan_ok=True)
        assert results["labels"] == np.atleast_1d(results["theirs/in_order"]).tolist() == y.tolist()
        torch.testing.assert_close(predictions, logits, rtol=0, atol=1e-12)


@pytest.mark.parametrize("layout", [layout for layout in CHOSEN if layout != "one"])
def test_ranks_may_call_the_model_unequally_often_and_draw_what_one_process_draws(measured, layout):
    alone = dict(measured["one"][0]["generated"])
    calls = alone.pop("calls")
    assert len(set(calls)) > 1
    for on_rank in measured[layout]:
        assert on_rank["generated"]["calls"] == calls
        torch.testing.assert_close({name: on_rank["generated"][name] for name in alone}, alone, rtol=0, atol=1e-10)


@pytest.mark.parametrize("layout", CHOSEN)
def test_afterwards_the_model_can_be_called_and_one_rank_can_read_a_metric(measured, layout):
    torch.testing.assert_close(measured[layout][-1]["called"], classifier()(points(3)[0]))
    assert measured[layout][0]["read by one rank"] == measured[layout][0]["stream"][0]["auc"]


@pytest.mark.parametrize("layout", ["sum2", "ddp2", "fsdp2"])
def test_rank_zeros_buffers_are_the_ones_evaluated_and_saved(layout):
    x, y = toys.points(8)

    def work():
        sr.seed(0)
        model = nn.Sequential(nn.BatchNorm1d(4, momentum=1.0), nn.Linear(4, 3))
        trainer = toys.trainer("run", model, runtime=runtime(layout, eval_batch_size=1), epochs=1)
        trainer.fit(torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y)))
        model[0].running_mean += sr.rank()
        return trainer.predict(x)

    predictions = on_ranks(2, work)
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 3)).eval()
    model.load_state_dict(toys.weights("run"))
    torch.testing.assert_close(model[0].running_mean, x[:4].mean(0))
    torch.testing.assert_close(predictions, [model(x)] * 2)


def test_a_metric_that_cannot_be_merged_is_refused_before_any_work():
    class Count(sr.metrics.Metric):
        def reset(self):
            self.count = 0

        def update(self, output):
            self.count += 1

        def compute(self):
            return self.count

    def work():
        with pytest.raises(sr.ConfigError, match="Count does not say how to join its state"):
            evaluator("ddp2", metrics={"count": Count()})
        with pytest.raises(sr.ConfigError, match="depends on the order"):
            evaluator("ddp2", metrics={"loss": sr.metrics.RunningAverage()})

    on_ranks(2, work)
