"""The same program with Ignite's metrics and with ours."""

import ignite.engine
import ignite.metrics
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from hypothesis import given
from hypothesis import strategies as st
from ranks import on_ranks

import samerun as sr
from samerun import metrics as m

GENERATOR = torch.Generator().manual_seed(0)
SCORES = torch.randn(24, 3, 2, generator=GENERATOR, dtype=torch.float64)
LABELS = torch.randint(3, (24, 2), generator=GENERATOR)
USAGES = ["EpochWise", "BatchWise", "RunningBatchWise", "SingleEpochRunningBatchWise", "RunningEpochWise"]


def assert_same_as_ignite(attach, size=5, step=lambda engine, batch: batch):
    """`attach(metrics, engine)` attaches one as "it". Its value is compared after each iteration and epoch."""
    traces = []
    for engines, metrics in ((sr, m), (ignite.engine, ignite.metrics)):
        engine, seen = engines.Engine(step), []
        attach(metrics, engine)
        events = engines.Events.ITERATION_COMPLETED | engines.Events.EPOCH_COMPLETED
        engine.add_event_handler(events, lambda engine, seen=seen: seen.append(engine.state.metrics.get("it")))
        engine.run(list(zip(SCORES.split(size), LABELS.split(size), strict=True)), max_epochs=3, epoch_length=4)
        traces.append(seen)
    assert [each is None for each in traces[0]] == [each is None for each in traces[1]]
    np.testing.assert_allclose(*([each for each in seen if each is not None] for seen in traces), rtol=1e-6)


def usage_of(metrics, name, **options):
    return getattr(m if metrics is m else metrics.metric, name)(**options)


MAKERS = [
    lambda metrics: metrics.Accuracy(),
    lambda metrics: 1 - metrics.Loss(F.cross_entropy),
    lambda metrics: metrics.RunningAverage(metrics.Accuracy(), 0.5),
    lambda metrics: metrics.RunningAverage(None, 0.5, lambda output: output[0].mean()),
]


@pytest.mark.parametrize("name", USAGES)
@pytest.mark.parametrize("make", MAKERS)
def test_each_usage_reports_what_ignites_does(name, make):
    assert_same_as_ignite(lambda metrics, e: make(metrics).attach(e, "it", usage_of(metrics, name)))
    assert_same_as_ignite(lambda metrics, e: make(metrics).attach(e, "it", usage=getattr(m, name).usage_name))


@given(every=st.integers(1, 4), size=st.integers(1, 24))
def test_a_filtered_metric_sees_the_batches_that_ignites_sees(every, size):
    def attach(metrics, engine):
        metrics.Accuracy().attach(engine, "it", usage_of(metrics, "BatchFiltered", every=every))

    assert_same_as_ignite(attach, size)


@pytest.mark.filterwarnings("ignore:`epoch_bound` is deprecated")
@pytest.mark.parametrize("is_bound", [False, True])
def test_a_running_average_is_bound_to_epochs_as_in_ignite(is_bound):
    assert_same_as_ignite(
        lambda metrics, e: metrics.RunningAverage(metrics.Accuracy(), 0.5, None, is_bound).attach(e, "it", "batch_wise")
    )


@pytest.mark.parametrize(
    "make",
    [
        lambda metrics: metrics.ConfusionMatrix(3, "samples"),
        lambda metrics: metrics.ConfusionMatrix(3, "recall", lambda output: (output[0], output[1] % 2)),
        lambda metrics: metrics.ConfusionMatrix(3, average="precision"),
        lambda metrics: metrics.ConfusionMatrix(3).diag().sum() % 7,
        lambda metrics: metrics.Recall(average=False).pow(2).mean().item(),
        lambda metrics: metrics.Loss(F.cross_entropy, lambda output: output, lambda y: int(y.sum())),
        lambda metrics: metrics.Loss(
            F.cross_entropy, lambda out: {"y_pred": out[0], "y": out[1], "criterion_kwargs": {"label_smoothing": 0.5}}
        ),
    ],
)
def test_ignites_options_give_its_values(make):
    assert_same_as_ignite(lambda metrics, engine: make(metrics).attach(engine, "it"))


def test_a_metric_written_for_ignite_gets_its_keys_and_its_device():
    def attach(metrics, engine):
        class Total(metrics.Metric):
            required_output_keys = ("weight", "y")

            def reset(self):
                self.total = torch.zeros((), device=self._device)

            def update(self, output):
                self.total += output[0] * output[1].sum()

            def compute(self):
                return self.total.item()

        Total().attach(engine, "it")

    assert_same_as_ignite(attach, step=lambda engine, batch: {"y_pred": batch[0], "y": batch[1], "weight": 2})


def test_a_confusion_matrix_still_takes_a_transform_second():
    metric = m.ConfusionMatrix(2, lambda output: (1 - output, output))
    engine = sr.create_supervised_evaluator(torch.nn.Identity(), {"it": metric}, output_transform=lambda x, y, _: y)
    assert engine.run([(None, torch.ones(3))]).metrics["it"].tolist() == [[0, 0], [3, 0]]


def test_a_usage_belongs_to_one_attachment():
    metric, (one, other) = m.Accuracy(), (sr.Engine(lambda engine, batch: batch) for _ in range(2))
    metric.attach(one, "it", "batch_wise")
    metric.attach(other, "it")
    with pytest.raises(sr.ConfigError, match="one for each usage"):
        (1 - metric).attach(one, "error")
    with pytest.raises(sr.ConfigError, match="Did you mean 'batch_wise'"):
        metric.attach(one, "it", "batchwise")
    for engine in (one, other):
        metric.detach(engine, m.BatchWise())
    assert (metric.is_attached(one), metric.is_attached(other, "epoch_wise")) == (False, True)


def test_usages_on_a_trainer_give_the_same_curves_after_a_resume_on_two_processes():
    def fit(run_dir, pause=None):
        trainer = toys.trainer(run_dir, toys.plain_net(), micro=4, epochs=2)
        for name in USAGES:
            m.Accuracy().attach(trainer, name, getattr(m, name)())
        m.RunningAverage(m.Accuracy(), 0.5).attach(trainer, "by_epoch", "running_epoch_wise")
        m.Accuracy().attach(trainer, "filtered", m.BatchFiltered(every=2))
        (toys.paused_at(trainer, pause) if pause else trainer).fit(toys.points(40))

    fit("whole")
    fit("cut", 2)
    on_ranks(2, lambda: fit("cut", 8))
    fit("cut")
    curves = {name: toys.curve("whole", f"train/{name}") for name in (*USAGES, "by_epoch", "filtered")}
    assert {name: toys.curve("cut", f"train/{name}") for name in curves} == curves
    batches = np.array(curves["BatchWise"])
    assert curves["RunningBatchWise"] == pytest.approx(batches.cumsum() / np.arange(1, 11))
    assert curves["filtered"] == pytest.approx([batches[1:5:2].mean(), batches[5::2].mean()])
    assert curves["by_epoch"] == pytest.approx([batches[:5].mean(), batches.mean()])


def test_columns_that_ignite_would_average_are_not_pooled_in_silence():
    pair, theirs = (SCORES[:, 0], LABELS % 2), ignite.metrics.ROC_AUC()
    with pytest.warns(UserWarning, match="is_multilabel=True"):
        m.RocAuc().update(pair)
    for metric in (ours := m.RocAuc(is_multilabel=True), theirs):
        metric.update(pair)
    assert ours.compute() == pytest.approx(theirs.compute(), rel=1e-12)
