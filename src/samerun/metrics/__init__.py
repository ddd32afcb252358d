"""Metrics. Each works alone, attached to an `Engine`, or given to a `Trainer`."""

from samerun.base.errors import NotComputableError
from samerun.metrics.accuracy import Accuracy
from samerun.metrics.loss import Loss
from samerun.metrics.metric import Metric

__all__ = ["Accuracy", "Loss", "Metric", "NotComputableError"]
