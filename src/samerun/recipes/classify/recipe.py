"""Predict labels from the columns of a table, from images or from text."""

import functools

from samerun import Parts

from . import data
from .classifier import Classifier
from .config import ClassifyConfig
from .data import Preprocessing


def build(config: ClassifyConfig, preprocessing: Preprocessing | None = None) -> Parts:
    """Predict labels from a table, images or text. With no data given, it learns handwritten digits."""
    train, valid, fitted = data.prepare(config) if preprocessing is None else (None, None, preprocessing)
    classifier = Classifier(config, fitted)
    parts = Parts(
        model=classifier.kind.model(classifier.heads.outputs),
        step_fn=classifier.step,
        count_fn=classifier.heads.count,
        metrics=classifier.heads.metrics(),
        handlers=[classifier.kind],
        preprocessing=fitted,
        render_fn=classifier.render,
        _classifier=classifier,
    )
    parts = classifier.kind.completed(parts, is_training=preprocessing is None)
    if train is None or valid is None:
        parts["valid"] = lambda: classifier.dataset(classifier.validation_rows())
        return parts
    parts["train"], parts["valid"] = classifier.dataset(train, is_training=True), classifier.dataset(valid)
    parts["fingerprint"] = fitted["training_data"] + (valid.fingerprint() if config.data.valid else "")
    parts["_describe"] = functools.partial(classifier.describe, train)
    parts["summary"] = {"train": classifier.summary(train), "valid": classifier.summary(valid)}
    return parts
