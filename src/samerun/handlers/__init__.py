"""Handlers and trackers. Give them to `Trainer(handlers=[...])`, or call their `attach(engine)`."""

from samerun.handlers.checkpoint import Checkpoint
from samerun.handlers.decisions import EarlyStopping, ReduceOnPlateau
from samerun.handlers.ema import Ema
from samerun.handlers.freeze import Freeze
from samerun.handlers.guards import SkipNonFinite, TerminateOnNan, TimeLimit
from samerun.handlers.learning_rate import LearningRate
from samerun.handlers.log_samples import LogSamples
from samerun.handlers.profile import Profile
from samerun.handlers.progress_bar import ProgressBar
from samerun.handlers.rollback import RollBackOnSpike
from samerun.tracking.board import TensorBoard
from samerun.tracking.mlflow import MLflow
from samerun.tracking.tracker import Tracker
from samerun.tracking.weights_and_biases import WandB

__all__ = [
    "Checkpoint",
    "EarlyStopping",
    "Ema",
    "Freeze",
    "LearningRate",
    "LogSamples",
    "MLflow",
    "Profile",
    "ProgressBar",
    "ReduceOnPlateau",
    "RollBackOnSpike",
    "SkipNonFinite",
    "TensorBoard",
    "TerminateOnNan",
    "TimeLimit",
    "Tracker",
    "WandB",
]
