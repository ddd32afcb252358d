"""Predict classes or numbers from the columns of a table, from images or from text."""

import functools

from samerun import Parts
from samerun.readers import changes

from . import data, large_tables
from .classifier import Classifier
from .config import ClassifyConfig
from .data import Preprocessing
from .rows import Rows


def build(config: ClassifyConfig, preprocessing: Preprocessing | None = None) -> Parts:
    """Predict classes or numbers from a table, images or text. With no data given, it learns handwritten digits."""
    if preprocessing is not None:
        parts = _parts(classifier := Classifier(config, preprocessing), is_training=False)
        parts["valid"] = lambda: classifier.dataset(classifier.validation_rows())
        return parts
    cached = large_tables.encoded(config) if large_tables.is_large_table(config) else None
    (facts, found), is_large = cached or data.prepare(config), cached is not None
    parts = _parts(classifier := Classifier(config, facts["fitted"]), is_training=True)
    parts["train"] = found["train"] if is_large else classifier.dataset(found["train"], is_training=True)
    parts["valid"] = found["valid"] if is_large else classifier.dataset(found["valid"])

    @functools.cache
    def training_rows() -> Rows:
        with changes.recording():  # they have been noted
            return (data.prepare(config)[1] if is_large else found)["train"]

    parts["fingerprint"] = facts["fingerprint"]
    parts["_describe"] = lambda row: classifier.describe(training_rows(), row)
    parts["summary"] = {split: counts | classifier.summary() for split, counts in facts["counts"].items()}
    return parts


def _parts(classifier: Classifier, *, is_training: bool) -> Parts:
    parts = Parts(
        model=classifier.kind.model(classifier.heads.outputs),
        step_fn=classifier.step,
        count_fn=classifier.heads.count,
        metrics=classifier.heads.metrics(),
        handlers=[classifier.kind],
        preprocessing=classifier.fitted,
        render_fn=classifier.render,
        _classifier=classifier,
    )
    return classifier.kind.completed(parts, is_training=is_training)
