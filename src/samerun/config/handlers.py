"""The `handlers` and `trackers` of a config. Each is off until one of its keys is set, or it is set to true."""

from typing import Literal

from pydantic import Field

from samerun.config.section import Count, Names, Period, Section, Switches


class Monitor(Section):
    metric: str = "loss"
    """The validation metric to monitor."""
    mode: Literal["min", "max"] | None = None
    """min or max; null takes it from the metric."""


class EarlyStopping(Monitor):
    patience: Count = 5
    """Evaluations without improvement before the run finishes."""
    min_delta: float = Field(default=0.0, ge=0)
    """The smallest improvement that counts."""


class ReduceOnPlateau(Monitor):
    factor: float = Field(default=0.1, gt=0, lt=1)
    """What each reduction multiplies the learning rate by."""
    patience: int = Field(default=10, ge=0)
    """Evaluations without improvement that are tolerated before a reduction."""
    threshold: float = Field(default=1e-4, ge=0)
    """The smallest improvement that counts, as a fraction of the best value."""
    cooldown: int = Field(default=0, ge=0)
    """Evaluations after a reduction that are not counted."""
    min_factor: float = Field(default=1e-8, gt=0, lt=1)
    """The lower limit of all reductions multiplied together."""


class Ema(Section):
    decay: float = Field(default=0.999, ge=0, lt=1)
    """Evaluate and export a moving average of the weights."""


class SkipNonFinite(Section):
    limit: Count = 3
    """Updates in a row that may be skipped for a NaN or an infinity."""


class RollBackOnSpike(Section):
    every: Count = 100
    """Steps between the checkpoints that the run may go back to."""
    window: int = Field(default=50, ge=10)
    """How many recent updates a loss is compared with."""
    threshold: float = Field(default=8.0, gt=0)
    """Standard deviations above their mean at which a loss is a spike."""
    tries: Count = 4
    """Rollbacks in a row before the run gives up."""


class TimeLimit(Section):
    limit: str
    """Pause after this long, such as 4 hours."""


class Freeze(Section):
    modules: Names
    """Names of submodules; they may have wildcards."""
    at: Period = 0
    """When they are frozen."""
    until: Period | None = None
    """When they train again; null is never."""


class LogSamples(Section):
    count: Count = 4
    """Validation samples to show at each evaluation."""


class Profile(Section):
    skip: int = Field(default=5, ge=0)
    """Steps before the trace starts."""
    steps: Count = 3
    """Steps to trace into profile/."""


class Handlers(Switches):
    early_stopping: EarlyStopping | None = None
    reduce_on_plateau: ReduceOnPlateau | None = None
    ema: Ema | None = None
    skip_non_finite: SkipNonFinite | None = None
    roll_back_on_spike: RollBackOnSpike | None = None
    freeze: Freeze | None = None
    time_limit: TimeLimit | None = None
    log_samples: LogSamples | None = None
    profile: Profile | None = None


class WandB(Section):
    project: str | None = None
    """The project in Weights & Biases."""
    entity: str | None = None
    """The team or user that owns it."""
    name: str | None = None
    """The run's name there; null is that of its folder."""
    group: str | None = None
    """A group to list it in."""
    tags: Names = Field(default=[])
    """Tags to give it."""
    mode: Literal["online", "offline"] | None = None
    """online or offline; null leaves it to wandb's own settings."""


class MLflow(Section):
    tracking_uri: str | None = None
    """The server, such as http://localhost:5000; null is MLFLOW_TRACKING_URI."""
    experiment: str | None = None
    """The experiment to list the run in; null is MLFLOW_EXPERIMENT_NAME, or else the default one."""
    name: str | None = None
    """The run's name there; null is that of its folder."""
    tags: dict[str, str] = Field(default={})
    """Tags to give it, as in trackers.mlflow.tags.team=vision."""


class Trackers(Switches):
    tensorboard: bool = True
    """Write tensorboard/."""
    wandb: WandB | None = None
    mlflow: MLflow | None = None
