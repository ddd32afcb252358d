"""A PyTorch trainer that gives the same run however you run it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from samerun.base.version import __version__ as __version__

if TYPE_CHECKING:
    from samerun import handlers, metrics
    from samerun.base.errors import (
        CheckpointError,
        ConfigError,
        DataError,
        NonFiniteError,
        ResumeError,
        SamerunError,
        SpikeError,
        StorageError,
        listing,
        suggestion,
    )
    from samerun.base.freezing import frozen
    from samerun.base.log_buffer import log, timer
    from samerun.base.seeds import rng, seed
    from samerun.checkpoint.manager import Checkpoints
    from samerun.config.parts import Parts
    from samerun.config.schema import Config
    from samerun.config.section import Section
    from samerun.diagnostics.check import check
    from samerun.engine.engine import Engine
    from samerun.engine.events import EventEnum, Events
    from samerun.engine.state import State
    from samerun.parallel.place import rank
    from samerun.parallel.world import rank_zero_first
    from samerun.training.batch_loss import BatchLoss
    from samerun.training.handler import Handler
    from samerun.training.options import Runtime
    from samerun.training.schedule import Schedule
    from samerun.training.supervised import create_supervised_evaluator, create_supervised_trainer
    from samerun.training.trainer import Trainer
    from samerun.training.update import Update

__all__ = [
    "BatchLoss",
    "CheckpointError",
    "Checkpoints",
    "Config",
    "ConfigError",
    "DataError",
    "Engine",
    "EventEnum",
    "Events",
    "Handler",
    "NonFiniteError",
    "Parts",
    "ResumeError",
    "Runtime",
    "SamerunError",
    "Schedule",
    "Section",
    "SpikeError",
    "State",
    "StorageError",
    "Trainer",
    "Update",
    "check",
    "create_supervised_evaluator",
    "create_supervised_trainer",
    "frozen",
    "handlers",
    "listing",
    "log",
    "metrics",
    "rank",
    "rank_zero_first",
    "rng",
    "seed",
    "suggestion",
    "timer",
]

# Names load on first use, so that `samerun --help` does not wait for torch.
_HOMES = {
    **{name: "base.errors" for name in __all__ if name.endswith("Error")},
    "listing": "base.errors",
    "suggestion": "base.errors",
    "check": "diagnostics.check",
    "log": "base.log_buffer",
    "timer": "base.log_buffer",
    "rng": "base.seeds",
    "seed": "base.seeds",
    "Engine": "engine.engine",
    "EventEnum": "engine.events",
    "Events": "engine.events",
    "State": "engine.state",
    "rank": "parallel.place",
    "rank_zero_first": "parallel.world",
    "Config": "config.schema",
    "Section": "config.section",
    "Parts": "config.parts",
    "frozen": "base.freezing",
    "Checkpoints": "checkpoint.manager",
    "BatchLoss": "training.batch_loss",
    "Handler": "training.handler",
    "Update": "training.update",
    "Runtime": "training.options",
    "Schedule": "training.schedule",
    "create_supervised_evaluator": "training.supervised",
    "create_supervised_trainer": "training.supervised",
    "Trainer": "training.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'samerun' has no attribute {name!r}")
    if name not in _HOMES:
        return import_module(f"samerun.{name}")
    globals()[name] = getattr(import_module(f"samerun.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
