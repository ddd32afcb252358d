"""The base of handlers that take part in a trainer's fixed phases."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from samerun.base.errors import ConfigError
from samerun.engine.engine import Engine

if TYPE_CHECKING:
    from samerun.training.setup import Job


class Handler:
    """Each method is one phase, and does nothing here. What `state_dict` returns is in every checkpoint."""

    rate_factor = 1.0

    def attach(self, engine: Engine) -> None:
        if not engine.keeps_history:
            raise ConfigError(f"{type(self).__name__} works on a Trainer, and this is a plain Engine.")
        engine.parts.add_handler(self)

    def prepare(self, job: "Job") -> None:
        """Before anything is read or written: refuse what cannot work."""

    def before_update(self, engine: Engine) -> None:
        pass

    def skips_non_finite(self) -> bool:
        """Whether the run may go on past an update that was not finite."""
        return False

    def skips_batch(self, engine: Engine) -> bool:
        """Whether this step is to pass without an update."""
        return False

    def anchors(self) -> list[int]:
        """The steps that must have a checkpoint, which stays for as long as they are named here."""
        return []

    def goes_back_to(self, engine: Engine, loss: float | None) -> int | None:
        """After every step: one of the `anchors`, if the run is to go on from there instead."""
        return None

    def after_update(self, engine: Engine) -> None:
        """After an update that was applied."""

    def evaluation_weights(self) -> dict[nn.Parameter, torch.Tensor]:
        """What is evaluated and exported in the place of these parameters."""
        return {}

    def after_evaluation(self, engine: Engine) -> None:
        pass

    def decide(self, engine: Engine, metrics: Mapping[str, Any]) -> None:
        """After each evaluation but the one that closes a run."""


def evaluation_weights(engine: Engine) -> dict[nn.Parameter, torch.Tensor]:
    handlers = engine.parts.of_kind(Handler)
    return {live: value.to(live.dtype) for each in handlers for live, value in each.evaluation_weights().items()}
