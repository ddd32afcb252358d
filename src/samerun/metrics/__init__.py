"""Metrics. Each works alone, attached to an `Engine`, or given to a `Trainer`."""

from samerun.base.errors import NotComputableError
from samerun.engine.usage import (
    BatchFiltered,
    BatchWise,
    EpochWise,
    RunningBatchWise,
    RunningEpochWise,
    SingleEpochRunningBatchWise,
)
from samerun.metrics.adapters import as_metric
from samerun.metrics.counting import F1, Accuracy, ConfusionMatrix, Dice, IoU, Precision, Recall, TopKAccuracy
from samerun.metrics.epoch import EpochMetric, EpochMetricWarning
from samerun.metrics.means import Average, Loss, MeanAbsoluteError, MeanSquaredError, Perplexity, RunningAverage
from samerun.metrics.metric import Metric, MetricsLambda
from samerun.metrics.per_class import UndefinedMetricWarning
from samerun.metrics.ranking import AveragePrecision, RocAuc

__all__ = [
    "F1",
    "Accuracy",
    "Average",
    "AveragePrecision",
    "BatchFiltered",
    "BatchWise",
    "ConfusionMatrix",
    "Dice",
    "EpochMetric",
    "EpochMetricWarning",
    "EpochWise",
    "IoU",
    "Loss",
    "MeanAbsoluteError",
    "MeanSquaredError",
    "Metric",
    "MetricsLambda",
    "NotComputableError",
    "Perplexity",
    "Precision",
    "Recall",
    "RocAuc",
    "RunningAverage",
    "RunningBatchWise",
    "RunningEpochWise",
    "SingleEpochRunningBatchWise",
    "TopKAccuracy",
    "UndefinedMetricWarning",
    "as_metric",
]
