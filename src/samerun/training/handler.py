"""The base class of handlers that hold state or take part in a trainer's fixed phases."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from samerun.base.errors import ConfigError


class Handler:
    """The base class of handlers. Each method is one phase, and must give the same answer on every rank.

    A subclass may set `lr_factor`, which multiplies every learning rate, and `key`, which tells two handlers of one
    class apart in a checkpoint. It may also define:

    - `state_dict()` and `load_state_dict(state)`: its state in the checkpoint.
    - `state_template()`: for sharded state, its `state_dict` with a DTensor wherever a rank reads only its own part.
    - `resume_settings()`: a dict of values that may not change on resume unless the change is accepted.
    - `write_beside_weights(folder)`: adds files to `best/` and `model/`. It is also tried once before training.
    """

    key = ""  # tells handlers of one class apart in a checkpoint. Without it, their order does.
    lr_factor = 1.0  # multiplies every learning rate

    def attach(self, trainer: Any) -> None:
        """Called once. An override calls `super().attach(trainer)`, and may add event handlers."""
        if not trainer.keeps_history:
            raise ConfigError(f"{type(self).__name__} works on a Trainer, and this is a plain Engine.")
        trainer.parts.add_handler(self, self.key)

    def before_fit(self, trainer: Any) -> None:
        """Before a checkpoint is read or anything is written. It is the place to refuse what cannot work."""

    def before_update(self, trainer: Any) -> None:
        """After `ITERATION_STARTED`."""

    def skips_batch(self, trainer: Any) -> bool:
        """Whether this iteration is to pass without an update."""
        return False

    def before_backward(self, trainer: Any) -> None:
        """Before each `backward` of the update, of which an `update_fn` may have several."""

    def before_step(self, trainer: Any, names: list[str]) -> None:
        """The optimizers of these names are about to step. The gradients are whole, and not yet checked or clipped."""

    def skips_non_finite(self, trainer: Any, names: list[str]) -> bool:
        """Whether the run may go on without the step of these optimizers, whose loss or gradient is not finite."""
        return False

    def checkpoint_steps(self) -> list[int]:
        """The steps that must have a checkpoint, which is kept for as long as they are named here."""
        return []

    def rolls_back_to(self, trainer: Any, loss: float | None) -> int | None:
        """After every update: one of the `checkpoint_steps`, if the run is to go on from there instead."""
        return None

    def after_update(self, trainer: Any) -> None:
        """After an update in which an optimizer has stepped."""

    def evaluation_weights(self) -> dict[nn.Parameter, torch.Tensor]:
        """The values that are evaluated and exported in the place of these parameters."""
        return {}

    def after_evaluation(self, trainer: Any) -> None:
        """Before `EVALUATION_COMPLETED`."""

    def decide(self, trainer: Any, metrics: Mapping[str, Any]) -> None:
        """After each evaluation but the one that closes a run."""

    def after_fit(self, trainer: Any) -> None:
        """Before `COMPLETED` or `INTERRUPT`."""
