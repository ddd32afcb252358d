"""Predict labels from the columns of a table, from images or from text."""

import functools

from samerun.recipes.classify import data
from samerun.recipes.classify.classifier import Classifier
from samerun.recipes.classify.config import ClassifyConfig
from samerun.recipes.classify.data import Preprocessing
from samerun.recipes.parts import Parts


def build(config: ClassifyConfig, preprocessing: Preprocessing | None = None) -> Parts:
    """Predict labels from a table, images or text. With no data given, it learns handwritten digits."""
    if preprocessing is not None:
        classifier = Classifier(config, preprocessing)
        parts = _parts(classifier)
        parts["valid"] = lambda: classifier.dataset(data.validation_rows(config, preprocessing))
        return parts
    train, valid, fitted = data.prepare(config)
    classifier = Classifier(config, fitted)
    parts = _parts(classifier)
    parts["train"], parts["valid"] = classifier.dataset(train, is_training=True), classifier.dataset(valid)
    parts["fingerprint"] = fitted["training_data"] + (valid.fingerprint() if config.data.valid else "")
    parts["_describe"] = functools.partial(classifier.describe, train)
    parts["summary"] = {"train": classifier.summary(train), "valid": classifier.summary(valid)}
    return parts


def _parts(classifier: Classifier) -> Parts:
    return Parts(
        model=classifier.kind.model(classifier.heads.outputs),
        step_fn=classifier.step,
        count_fn=classifier.heads.count,
        metrics=classifier.heads.metrics(),
        handlers=[classifier.kind],
        preprocessing=classifier.fitted,
        render_fn=classifier.render,
        _classifier=classifier,
    )
