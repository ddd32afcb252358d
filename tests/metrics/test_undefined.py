"""Classes for which a metric is 0 / 0, against scikit-learn, Ignite and torchmetrics."""

import math
import re
from pathlib import Path

import ignite.metrics
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchmetrics.functional as tm
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk

from samerun import metrics as m

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

REFERENCES = {
    m.Precision: (sk.precision_score, tm.precision),
    m.Recall: (sk.recall_score, tm.recall),
    m.F1: (sk.f1_score, tm.f1_score),
    m.IoU: (sk.jaccard_score, tm.jaccard_index),
}
KINDS = st.sampled_from(list(REFERENCES))
# So few samples that most draws leave some of the five classes undefined.
FEW_LABELS = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4)), min_size=1, max_size=6)
FEW_MARKS = st.lists(st.tuples(*[st.lists(st.integers(0, 1), min_size=3, max_size=3)] * 2), min_size=1, max_size=4)
COLLAPSED = F.one_hot(torch.zeros(20, dtype=torch.long), 3).float(), torch.tensor([0] * 18 + [1, 2])


def value_of(metric, y_pred, y):
    metric.update((y_pred, y))
    return metric.compute()


def close(actual, expected, rtol=1e-12):
    np.testing.assert_allclose(actual, expected, rtol=rtol)


def test_a_collapsed_model_gets_no_credit_for_the_classes_that_it_never_predicts():
    with pytest.warns(m.UndefinedMetricWarning, match=r"class 1, 2 .*counts as 0.*zero_division=math\.nan") as caught:
        ours = value_of(m.Precision(average="macro"), *COLLAPSED)
    assert len(caught) == 1
    close([ours, value_of(ignite.metrics.Precision(average=True), *COLLAPSED)], 0.3)
    close(value_of(m.Precision(average="macro", zero_division=math.nan), *COLLAPSED), 0.9)


@given(kind=KINDS, pairs=FEW_LABELS, average=st.sampled_from([None, "macro", "micro", "weighted"]))
def test_undefined_classes_count_as_in_scikit_learn_and_torchmetrics(kind, pairs, average):
    (guesses, y), (scikit, torchmetrics) = torch.tensor(pairs).T, REFERENCES[kind]
    ours = value_of(kind(average=average), F.one_hot(guesses, 5), y)
    close(ours, scikit(y, guesses, average=average, labels=None if average else range(5)))
    close(ours, torchmetrics(guesses, y, "multiclass", num_classes=5, average=average), rtol=1e-6)


@given(kind=KINDS, pairs=FEW_MARKS, zero_division=st.sampled_from([0, 1, math.nan]))
def test_undefined_labels_and_samples_count_as_in_scikit_learn(kind, pairs, zero_division):
    y_pred, y = torch.tensor(pairs).unbind(1)
    zero_division = 0 if kind is m.IoU else zero_division  # jaccard_score takes no NaN
    for average in (None, "macro", "micro", "samples"):
        ours = value_of(kind(None, average, True, zero_division=zero_division), y_pred, y)
        close(ours, REFERENCES[kind][0](y, y_pred, average=average, zero_division=zero_division))


@given(pairs=FEW_MARKS, name=st.sampled_from(["Precision", "Recall"]))
def test_undefined_labels_and_samples_count_as_in_ignite(pairs, name):
    y_pred, y = torch.tensor(pairs).unbind(1)
    for average in (False, True, "micro", "weighted", "samples"):
        made = (getattr(each, name)(lambda output: output, average, True) for each in (m, ignite.metrics))
        close(*(value_of(metric, y_pred, y) for metric in made))


def test_a_class_that_never_occurs_is_named_in_the_same_warning():
    with pytest.warns(m.UndefinedMetricWarning, match="counts as 0.*Class 3 never occurs") as caught:
        close(value_of(m.Precision(average="macro"), F.pad(COLLAPSED[0], (0, 1)), COLLAPSED[1]), 0.3)
    assert len(caught) == 1


def test_average_precision_counts_a_missing_label_but_no_missing_class():
    scores, y = torch.rand(9, 4, generator=torch.Generator().manual_seed(0)), torch.arange(9) % 3
    by_label = value_of(m.AveragePrecision(is_multilabel=True), scores, F.one_hot(y, 4))
    close(by_label, sk.average_precision_score(F.one_hot(y, 4), scores))
    by_class = value_of(m.AveragePrecision(), scores, y)
    close(by_class, tm.average_precision(scores, y, "multiclass", num_classes=4), rtol=1e-6)


def test_the_formula_for_f1_in_the_docs_holds_for_a_collapsed_model():
    (formula,) = re.findall(r'"f1": (\(2 .*\)),', (Path(__file__).parents[2] / "docs/metrics.md").read_text())
    f1 = eval(formula, {"precision": m.Precision(), "recall": m.Recall()})
    close(value_of(f1, *COLLAPSED), sk.f1_score(COLLAPSED[1], COLLAPSED[0].argmax(1), average="macro"))


def test_a_running_average_counts_an_undefined_batch_as_0():
    running = m.RunningAverage(m.Precision(), alpha=0.5)
    assert [value_of(running, torch.tensor([guess]), torch.ones(1)) for guess in (1, 0, 1)] == [1, 0.5, 0.75]


@pytest.mark.parametrize(
    ("options", "message"), [({"zero_division": "warn"}, "0, 1 or math.nan"), ({"average": "samples"}, "is_multilabel")]
)
def test_options_that_cannot_work_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        m.Precision(**options)
