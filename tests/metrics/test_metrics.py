"""Metrics against scikit-learn, Ignite and torchmetrics."""

import collections
import functools
import math
from typing import ClassVar

import ignite.engine
import ignite.metrics
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics
import toys
from hypothesis import given
from hypothesis import strategies as st
from ranks import on_ranks
from sklearn import metrics as sk

import samerun as sr
from samerun import metrics as m
from samerun.base import nested
from samerun.checkpoint.codec import Snapshot
from samerun.engine.metric_collection import StepOutput
from samerun.parallel.layout import Layout
from samerun.parallel.world import join

GENERATOR = torch.Generator().manual_seed(0)
SCORES = torch.randn(30, 4, 5, generator=GENERATOR, dtype=torch.float64)
LABELS = torch.randint(4, (30, 5), generator=GENERATOR)
PADDED = LABELS.masked_fill(torch.arange(5) > torch.arange(30)[:, None] % 6 - 1, -100)
FLAT_SCORES, FLAT_LABELS = SCORES.mT[PADDED != -100], PADDED[PADDED != -100]
MULTI_SCORES, MULTI_LABELS = SCORES[:, :, 0], LABELS[:, :4] % 2
BINARY_SCORES, BINARY_LABELS = SCORES[:, 0, 0], LABELS[:, 0] % 2

OVERLAPS = {
    m.Precision: sk.precision_score,
    m.Recall: sk.recall_score,
    m.F1: sk.f1_score,
    m.Dice: sk.f1_score,
    m.IoU: sk.jaccard_score,
}
RANKINGS = {m.RocAuc: sk.roc_auc_score, m.AveragePrecision: sk.average_precision_score}
AVERAGES = st.sampled_from([None, "macro", "micro", "weighted"])
SIZES = st.integers(1, 30)


def in_batches(metric, y_pred, y, size=7):
    for pair in zip(y_pred.split(size), y.split(size), strict=True):
        metric.update(pair)
    return metric.compute()


def close(actual, expected):
    np.testing.assert_allclose(np.asarray(actual), np.asarray(expected), rtol=1e-12, strict=np.ndim(expected) > 0)


@given(size=SIZES)
def test_accuracies_and_confusion_are_scikit_learns(size):
    guesses = FLAT_SCORES.argmax(1)
    for metric, y_pred in [
        (m.Accuracy(), SCORES),
        (m.Accuracy(class_dim=-1), SCORES.mT),
        (m.Accuracy(), SCORES.argmax(1)),
    ]:
        close(in_batches(metric, y_pred, PADDED, size), sk.accuracy_score(FLAT_LABELS, guesses))
    close(in_batches(m.TopKAccuracy(2), SCORES, PADDED, size), sk.top_k_accuracy_score(FLAT_LABELS, FLAT_SCORES, k=2))
    close(in_batches(m.ConfusionMatrix(), SCORES, PADDED, size), sk.confusion_matrix(FLAT_LABELS, guesses))
    binary = in_batches(m.Accuracy(threshold=0), BINARY_SCORES[:, None], BINARY_LABELS, size)
    close(binary, sk.accuracy_score(BINARY_LABELS, BINARY_SCORES > 0))
    for kind, reference in [(m.Accuracy, sk.accuracy_score), (m.ConfusionMatrix, sk.multilabel_confusion_matrix)]:
        ours = in_batches(kind(threshold=0, is_multilabel=True), MULTI_SCORES, MULTI_LABELS, size)
        close(ours, reference(MULTI_LABELS, MULTI_SCORES > 0))


@pytest.mark.parametrize("kind", OVERLAPS)
@given(size=SIZES, average=AVERAGES)
def test_overlaps_are_scikit_learns(kind, size, average):
    reference = functools.partial(OVERLAPS[kind], average=average)
    expected = reference(FLAT_LABELS, FLAT_SCORES.argmax(1))
    close(in_batches(kind(average=average), SCORES, PADDED, size), expected)
    close(
        in_batches(kind(average=average, num_classes=4, ignore_index=156), SCORES.argmax(1), PADDED.byte(), size),
        expected,
    )
    multi = kind(average=average, is_multilabel=True, threshold=0)
    close(in_batches(multi, MULTI_SCORES, MULTI_LABELS, size), reference(MULTI_LABELS, MULTI_SCORES > 0))
    binary = in_batches(kind(threshold=0.5), BINARY_SCORES.sigmoid(), BINARY_LABELS.float(), size)
    close(binary, OVERLAPS[kind](BINARY_LABELS, BINARY_SCORES > 0))


@pytest.mark.parametrize("kind", RANKINGS)
@given(size=SIZES, average=AVERAGES)
def test_rankings_are_scikit_learns(kind, size, average):
    reference, one_hot = functools.partial(RANKINGS[kind], average=average), F.one_hot(FLAT_LABELS)
    close(in_batches(kind(average=average), SCORES, PADDED, size), reference(one_hot, FLAT_SCORES))
    close(
        in_batches(kind(average=average, softmax=True), SCORES, PADDED, size),
        reference(one_hot, FLAT_SCORES.softmax(1)),
    )
    multi = in_batches(kind(average=average, is_multilabel=True), MULTI_SCORES, MULTI_LABELS, size)
    close(multi, reference(MULTI_LABELS, MULTI_SCORES))


@given(size=SIZES, reduction=st.sampled_from(["mean", "sum"]))
def test_means_are_those_of_one_big_batch(size, reduction):
    loss_fn = torch.nn.CrossEntropyLoss(torch.tensor([1, 2, 3, 4.0]).double(), reduction=reduction)
    close(in_batches(m.Loss(loss_fn), SCORES, PADDED, size), loss_fn(SCORES, PADDED))
    close(in_batches(m.Perplexity(), SCORES, PADDED, size), math.exp(sk.log_loss(FLAT_LABELS, FLAT_SCORES.softmax(1))))
    close(
        in_batches(m.MeanSquaredError(), MULTI_SCORES, MULTI_LABELS, size),
        sk.mean_squared_error(MULTI_LABELS, MULTI_SCORES),
    )
    absolute = in_batches(m.MeanAbsoluteError(), BINARY_SCORES[:, None], BINARY_LABELS, size)
    close(absolute, sk.mean_absolute_error(BINARY_LABELS, BINARY_SCORES))
    engine = sr.Engine(lambda engine, batch: batch)
    m.Average().attach(engine, "rows")
    m.Average(lambda batch: batch.mean()).attach(engine, "all")
    results = engine.run(MULTI_SCORES.split(size)).metrics
    close([*results["rows"], results["all"]], [*MULTI_SCORES.mean(0), MULTI_SCORES.mean()])


@pytest.mark.parametrize(("size", "shift"), [(1, 0), (30, 0), (30, 100)])
def test_auc_ranks_the_raw_scores_whatever_their_range_and_batches(size, shift):
    scores = BINARY_SCORES.clamp(-2, 2)
    close(in_batches(m.RocAuc(), scores + shift, BINARY_LABELS, size), sk.roc_auc_score(BINARY_LABELS, scores))


@pytest.mark.parametrize("kind", [m.RocAuc, m.AveragePrecision, m.Recall])
def test_with_zero_division_nan_a_class_that_never_appears_is_undefined_and_not_invented(kind):
    labels, kind = LABELS[:, 0] % 3, kind if kind is m.RocAuc else functools.partial(kind, zero_division=math.nan)
    with pytest.warns(m.UndefinedMetricWarning, match="class 3"):
        values = in_batches(kind(average=None), MULTI_SCORES, labels, 1)
    assert values.isnan().tolist() == [False, False, False, True]
    with pytest.warns(m.UndefinedMetricWarning, match="left out of the average"):
        close(in_batches(kind(average="macro"), MULTI_SCORES, labels), values[:3].mean())
    with pytest.warns(m.UndefinedMetricWarning):
        assert math.isnan(in_batches(kind(), BINARY_LABELS, BINARY_LABELS * 0))


COUNTING = [m.Accuracy, m.TopKAccuracy, m.ConfusionMatrix, *OVERLAPS, m.Perplexity, lambda: m.Loss(F.cross_entropy)]


@pytest.mark.parametrize("make", COUNTING)
def test_counting_metrics_hold_constant_memory_and_never_read_a_value_from_the_device(make):
    def held(batches):
        metric = make()
        for _ in range(batches):  # a meta tensor has no values, so any read of one raises
            metric.update((SCORES.to("meta"), PADDED.to("meta")))
        return [getattr(leaf, "shape", None) for leaf in nested.leaves(vars(metric))]

    assert held(1) == held(20)


def test_exact_auc_keeps_only_detached_scores_and_labels():
    metric, wide = m.RocAuc(), torch.randn(30, 1000, requires_grad=True)
    metric.update((wide[:, 0], BINARY_LABELS))
    (kept,) = vars(metric)["_scores"]
    assert (kept.requires_grad, kept.untyped_storage().nbytes()) == (False, 30 * 4)


@pytest.mark.parametrize("make", [*COUNTING, *RANKINGS, lambda: m.RunningAverage(m.Accuracy()), lambda: 1 - m.F1()])
def test_no_value_before_a_sample_and_the_same_value_after_a_reload(make):
    first, second = make(), make()
    with pytest.raises(m.NotComputableError):
        first.compute()
    first.update((SCORES[:10], PADDED[:10]))
    second.load_state_dict(Snapshot.of({"state": first.state_dict()}).section("state"))
    close(in_batches(second, SCORES[10:], PADDED[10:]), in_batches(first, SCORES[10:], PADDED[10:]))


@pytest.mark.parametrize(
    ("metric", "y_pred", "y", "message"),
    [
        (m.Accuracy(), BINARY_SCORES.sigmoid(), BINARY_LABELS, "threshold=0 for logits"),
        (m.Accuracy(), SCORES.mT, LABELS, "class_dim=-1"),
        (m.Accuracy(), SCORES, LABELS + 1, "ignore_index"),
        (m.F1(), LABELS, LABELS, "num_classes"),
        (m.RocAuc(), BINARY_SCORES, LABELS[:, 0], "from 0 to 1"),
        (m.MeanSquaredError(), MULTI_SCORES, BINARY_LABELS, r"shape \(7, 4\) and y of shape \(7,\)"),
        (m.EpochMetric(max), SCORES, BINARY_LABELS, r"y_pred has shape \(7, 4, 5\)"),
        (m.EpochMetric(max), BINARY_LABELS, SCORES, r"y has shape \(7, 4, 5\)"),
    ],
)
def test_input_that_would_need_a_guess_is_refused(metric, y_pred, y, message):
    with pytest.raises(ValueError, match=message):
        in_batches(metric, y_pred, y)


def test_epoch_metric_keeps_copies_and_computes_once_on_everything():
    calls, y_pred = [], torch.zeros(3, 1, requires_grad=True)
    metric = m.EpochMetric(lambda *pair: calls.append(pair) or 7, check_compute_fn=False)
    for start in (0, 3):
        y_pred.data += 1
        metric.update((y_pred, torch.arange(start, start + 3)))
    assert (metric.compute(), metric.compute()) == (7, 7)
    assert [[each.tolist() for each in pair] for pair in calls] == [[[1, 1, 1, 2, 2, 2], [0, 1, 2, 3, 4, 5]]]
    assert not calls[0][0].requires_grad
    with pytest.raises(ValueError, match=r"y has dtype torch\.float32, but had torch\.int64"):
        metric.update((y_pred, torch.zeros(3)))
    with pytest.raises(TypeError, match="compute_fn"):
        m.EpochMetric(3)


def test_epoch_metric_warns_if_the_first_batch_fails_and_goes_on():
    with pytest.warns(m.EpochMetricWarning) as caught:
        assert in_batches(m.EpochMetric(lambda y_pred, y: y[20].item()), BINARY_SCORES, LABELS[:, 0]) == LABELS[20, 0]
    assert len(caught) == 1


def test_attached_metrics_and_their_arithmetic_give_ignites_values():
    results = []
    for engines, metrics in ((sr, m), (ignite.engine, ignite.metrics)):
        engine, running = engines.Engine(lambda engine, batch: batch), []
        precision, recall = metrics.Precision(average=False), metrics.Recall(average=False)
        attached = {
            "precision": precision,
            "f1": (2 * precision * recall / (precision + recall)).mean(),
            "one": recall[1] ** 2,
            "error": 1 - metrics.Accuracy(),
            "top": metrics.MetricsLambda(max, metrics.Accuracy(), 0.1),
            "loss": metrics.Loss(F.cross_entropy),
            "confusion": metrics.ConfusionMatrix(4),
            "whole": metrics.EpochMetric(lambda y_pred, y: (y_pred[:, 0] * y).sum().item()),
            "running": metrics.RunningAverage(metrics.Accuracy(), alpha=0.6),
        }
        for name, metric in attached.items():
            metric.attach(engine, name)
        engine.add_event_handler(
            engines.Events.ITERATION_COMPLETED, lambda e, to=running: to.append(e.state.metrics["running"])
        )
        state = engine.run(list(zip(MULTI_SCORES.split(7), LABELS[:, 0].split(7), strict=True)), max_epochs=2)
        results.append([running, *(state.metrics[name] for name in attached)])
    for ours, theirs in zip(*results, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-6)


def test_an_attached_metric_is_ready_for_earlier_handlers_and_can_be_detached():
    engine, seen = sr.Engine(lambda engine, y: {"guess": y * (engine.state.epoch - 1), "y": y}), []
    engine.add_event_handler(sr.Events.EPOCH_COMPLETED, lambda: seen.append(engine.state.metrics.pop("accuracy", None)))
    metric = m.Accuracy(output_transform=lambda output: (output["guess"], output["y"]))
    metric.attach(engine, "accuracy")
    engine.add_event_handler(sr.Events.EPOCH_STARTED(once=3), metric.detach)
    engine.run([torch.tensor([0, 1, 1]), torch.tensor([1])], max_epochs=3)
    assert seen == [0.25, 1.0, None]


def test_attached_to_a_trainer_it_measures_training_whatever_the_micro_batch():
    trainer, hits = toys.trainer("run", loss_fn=lambda y_pred, y: noting(y_pred, y), micro=3), []

    def noting(y_pred, y):
        hits.extend((y_pred.argmax(1) == y).tolist())
        return F.cross_entropy(y_pred, y)

    m.Accuracy().attach(trainer, "accuracy")
    m.RunningAverage(alpha=0.5).attach(trainer, "smooth")
    trainer.fit(toys.Noisy(38))
    assert toys.curve("run", "train/accuracy") == [sum(hits[start : start + 38]) / 38 for start in (0, 38, 76)]
    losses = toys.curve("run", "train/loss")
    smooth = functools.reduce(lambda value, loss: (value + loss) / 2, losses)
    assert toys.curve("run", "train/smooth")[-1] == pytest.approx(smooth)
    assert toys.curve("run", "train/epoch_loss")[0] == pytest.approx(np.average(losses[:5], weights=[8, 8, 8, 8, 6]))


def test_arrays_and_dicts_are_logged_by_entry_and_an_entry_can_drive_decisions():
    metrics = {"ap": m.AveragePrecision(average=None), "own": m.EpochMetric(lambda y_pred, y: {"most": y.max()})}
    handlers = [sr.handlers.EarlyStopping("own/most", mode="max", patience=2), sr.handlers.ReduceOnPlateau("ap/2")]
    trainer = toys.trainer("run", metrics=metrics, handlers=handlers, epochs=9, checkpoints=sr.Checkpoints(best="ap/1"))
    state = trainer.fit(toys.Noisy(40), toys.Noisy(30))
    assert (state.epoch, toys.curve("run", "valid/own/most")) == (3, [2, 2, 2])
    assert toys.curve("run", "valid/ap/1")[-1] == state.metrics["ap"][1]
    assert toys.record("run")["best"]["value"] == max(toys.curve("run", "valid/ap/1"))


def test_torchmetrics_and_functions_are_taken_as_they_are():
    x, y = toys.points(23)
    metrics = {
        "f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro"),
        "set": torchmetrics.MetricCollection({"auc": torchmetrics.AUROC("multiclass", num_classes=3)}),
        "mine": lambda batch, output: {"x": batch[0].mean(), "top": output["y_pred"].max(1).values.mean().item()},
    }
    trainer = toys.trainer(model=toys.plain_net(), metrics=metrics)
    trainer.evaluate((x + 1, y))
    results, logits = trainer.evaluate((x, y)), trainer.predict(x)
    assert results["f1"] == pytest.approx(sk.f1_score(y, logits.argmax(1), average="macro"))
    assert results["set/auc"] == pytest.approx(sk.roc_auc_score(y, logits.softmax(1), multi_class="ovr"))
    assert results["mine"] == pytest.approx({"x": x.mean().item(), "top": logits.max(1).values.mean().item()})
    assert "top" in toys.trainer(metrics=metrics["mine"]).evaluate((x, y))


class Mine(m.Metric):
    def reset(self):
        self.inner, self.by_label = m.Accuracy(), collections.defaultdict(int)

    def update(self, output):
        self.inner.update(output)
        for label in output[1].tolist():
            self.by_label[label] += 1

    def compute(self):
        return {"accuracy": self.inner.compute(), "zeros": self.by_label[0], "never": self.by_label[9]}


@pytest.mark.long
def test_training_metrics_of_every_kind_survive_a_resume_in_mid_epoch():
    def make(run_dir):
        trainer, options = toys.trainer(run_dir), {"task": "multiclass", "num_classes": 3, "average": "macro"}
        collection = torchmetrics.MetricCollection(
            [kind(**options) for kind in (torchmetrics.Precision, torchmetrics.Recall)]
        )
        kinds = [
            Mine(),
            m.RocAuc(),
            m.RunningAverage(),
            collection,
            torchmetrics.AUROC(**options),
            lambda batch, out: batch[0].mean(),
        ]
        for number, metric in enumerate(kinds):
            m.as_metric(metric).attach(trainer, f"m{number}")
        return trainer

    make("whole").fit(toys.Noisy(40))
    for step in (3, 5, 9, 15):
        toys.paused_at(make("cut"), step).fit(toys.Noisy(40))
    make("cut").fit(toys.Noisy(40))
    toys.assert_same_run("whole", "cut")
    assert len(toys.curve("cut", "train/m3/MulticlassRecall")) == 3


class Extremes(m.Metric):
    merge: ClassVar = {"count": "sum", "peak": "max", "labels": lambda one, other: one | other}

    def reset(self):
        self.count, self.peak, self.labels = 0, -math.inf, set()

    def update(self, output):
        self.count, self.peak = self.count + len(output[1]), max(self.peak, output[0].max().item())
        self.labels |= set(output[1].tolist())

    def compute(self):
        return [self.count, self.peak, len(self.labels)]


def test_ranks_with_5_2_and_0_samples_merge_to_the_single_process_value():
    def values(rows, layout=None):
        metrics = [m.RocAuc(), m.F1(threshold=0), Extremes(), m.EpochMetric(lambda y_pred, y: y_pred.tolist())]
        for metric in metrics:
            for row in rows:
                metric.observe(StepOutput((BINARY_SCORES[[row]], BINARY_LABELS[[row]]), position=row))
            if layout:
                metric.synchronize(layout)
        return [metric.compute() for metric in metrics if layout is None or layout.rank == 2]

    def work():
        return values([[0, 2, 3, 5, 6], [1, 4], []][sr.rank()], Layout.of(join(), "cpu", False, None, 1))

    assert on_ranks(3, work)[2] == values(range(7))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", OVERLAPS)
@pytest.mark.parametrize("average", ["macro", "micro"])
def test_an_ignored_class_is_left_out_of_averages(kind, average):
    kept = LABELS != 0
    expected = OVERLAPS[kind](LABELS[kept], SCORES.argmax(1)[kept], labels=[1, 2, 3], average=average)
    close(in_batches(kind(average=average, ignore_index=0), SCORES, LABELS), expected)


@pytest.mark.parametrize("kind", [m.Accuracy, m.TopKAccuracy, m.F1, *RANKINGS])
def test_nan_scores_do_not_pass_for_predictions(kind):
    with pytest.warns(m.UndefinedMetricWarning):
        assert math.isnan(in_batches(kind(), SCORES * math.nan, LABELS))


def test_a_running_average_recovers_from_an_undefined_batch_but_shows_a_nan_loss():
    ones, losses = torch.ones(4), m.RunningAverage()
    precision = m.Precision(zero_division=math.nan)
    assert in_batches(m.RunningAverage(precision, alpha=0.5), torch.tensor([0, 1, 0, 1]), ones, 1) == 1
    for loss in (1.0, math.nan, 1.0):
        losses.update(loss)
    assert math.isnan(losses.compute())


def test_loss_takes_any_prediction_and_further_arguments():
    metric = m.Loss(lambda y_pred, y, scale: F.mse_loss(y_pred["mean"], y) * scale)
    metric.update(({"mean": torch.ones(3)}, torch.zeros(3), {"scale": 2}))
    assert metric.compute() == 2
