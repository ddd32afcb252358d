import pytest
import torch
import torch.nn.functional as F
import toys
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import accuracy_score

import samerun as sr
from samerun.metrics import Accuracy, Loss, NotComputableError

GENERATOR = torch.Generator().manual_seed(0)
SCORES = torch.randn(30, 4, 5, generator=GENERATOR, dtype=torch.float64)
LABELS = torch.randint(4, (30, 5), generator=GENERATOR)


def in_batches(metric, y_pred, y, size):
    for pair in zip(y_pred.split(size), y.split(size), strict=True):
        metric.update(pair)
    return metric.compute()


@given(size=st.integers(1, 30))
def test_accuracy_is_scikit_learns_in_any_batches(size):
    kept, binary = LABELS != 0, LABELS[:, 0] % 2
    expected = accuracy_score(LABELS[kept], SCORES.argmax(1)[kept])
    assert in_batches(Accuracy(ignore_index=0), SCORES, LABELS, size) == pytest.approx(expected)
    assert in_batches(Accuracy(ignore_index=0, class_dim=-1), SCORES.mT, LABELS, size) == pytest.approx(expected)
    assert in_batches(Accuracy(ignore_index=0), SCORES.argmax(1), LABELS, size) == pytest.approx(expected)
    assert in_batches(Accuracy(threshold=0), SCORES[:, :1, 0], binary, size) == accuracy_score(
        binary, SCORES[:, 0, 0] > 0
    )


@given(size=st.integers(1, 30), reduction=st.sampled_from(["mean", "sum"]))
def test_loss_is_that_of_one_big_batch(size, reduction):
    labels = LABELS.masked_fill(torch.arange(30)[:, None] % 4 == 0, -100)
    loss_fn = torch.nn.CrossEntropyLoss(torch.tensor([1, 2, 3, 4.0]).double(), reduction=reduction)
    assert in_batches(Loss(loss_fn), SCORES, labels, size) == pytest.approx(loss_fn(SCORES, labels).item(), rel=1e-12)


@pytest.mark.parametrize("metric", [Accuracy(), Loss(F.cross_entropy)])
def test_a_metric_without_samples_has_no_value(metric):
    with pytest.raises(NotComputableError):
        metric.compute()


def test_accuracy_does_not_guess_what_scores_mean():
    with pytest.raises(sr.ConfigError, match="threshold=0 for logits"):
        in_batches(Accuracy(), SCORES[:, 0, 0].sigmoid(), LABELS[:, 0] % 2, 7)
    with pytest.raises(sr.ConfigError, match="class_dim=-1"):
        Accuracy().update((SCORES.mT, LABELS))
    with pytest.raises(sr.ConfigError, match='"y_pred" and "y"'):
        Accuracy().update({"logits": SCORES})


def test_an_attached_metric_is_ready_for_handlers_that_were_added_before_it():
    engine, seen = sr.Engine(lambda engine, y: {"guess": y * (engine.state.epoch - 1), "y": y}), []
    engine.add_event_handler(sr.Events.EPOCH_COMPLETED, lambda: seen.append(engine.state.metrics["accuracy"]))
    Accuracy(output_transform=lambda output: (output["guess"], output["y"])).attach(engine, "accuracy")
    engine.run([torch.tensor([0, 1, 1]), torch.tensor([1])], max_epochs=2)
    assert seen == [0.25, 1.0]


def test_attached_to_a_trainer_it_measures_each_epoch_of_training():
    trainer, hits = toys.trainer("run", loss_fn=lambda y_pred, y: noting(y_pred, y), micro=4), []

    def noting(y_pred, y):
        hits.extend((y_pred.argmax(1) == y).tolist())
        return F.cross_entropy(y_pred, y)

    Accuracy().attach(trainer, "accuracy")
    trainer.fit(toys.Noisy(40))
    assert toys.curve("run", "train/accuracy") == [sum(hits[start : start + 40]) / 40 for start in (0, 40, 80)]
