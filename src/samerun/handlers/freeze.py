"""Freezing parts of the model for a part of the run."""

import logging
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from samerun.base.durations import Duration
from samerun.base.errors import ConfigError, listing, suggestion
from samerun.base.freezing import frozen_modules
from samerun.base.modules import own_name, unwrap
from samerun.engine.state import State
from samerun.training.handler import Handler
from samerun.training.trainer import Trainer

logger = logging.getLogger(__name__)


class Freeze(Handler):
    """From `at` until `until`, `modules` get no gradients and are in eval mode. After that, all of them train.

    `modules` are modules, or their names, which may have wildcards: `"encoder.layers.[0-5]"`.
    """

    def __init__(
        self, modules: str | nn.Module | Sequence[str | nn.Module], *, at: str | int = 0, until: str | int | None = None
    ) -> None:
        self._wanted = [modules] if isinstance(modules, str | nn.Module) else list(modules)
        self._at = Duration.parse(at, "Freeze's at", zero=True)
        self._until = None if until is None else Duration.parse(until, "Freeze's until")
        self._is_frozen = False

    def attach(self, trainer: Trainer) -> None:
        if not isinstance(trainer, Trainer):
            super().attach(trainer)  # which refuses it
        named = {own_name(name): module for name, module in unwrap(trainer.model).named_modules()}
        self._modules: dict[str, nn.Module] = {}
        for wanted in self._wanted:
            is_name = isinstance(wanted, str)
            found = {
                name: each
                for name, each in named.items()
                if each is wanted or (is_name and fnmatchcase(name, str(wanted)))
            }
            if not found:
                hint = (
                    suggestion(wanted, [name for name in named if name])
                    if isinstance(wanted, str)
                    else "Pass a part of it."
                )
                raise ConfigError(f"Freeze names {wanted!r}, which is not in the model. {hint}")
            self._modules |= found
        self.key = listing(self._modules, most=3)
        super().attach(trainer)

    def before_fit(self, trainer: Trainer) -> None:
        held = {
            id(each) for one in trainer.optimizers.values() for group in one.param_groups for each in group["params"]
        }
        outside = [
            name for name, module in self._modules.items() if any(id(p) not in held for p in module.parameters())
        ]
        if self._until is not None and outside:
            raise ConfigError(
                f"Freeze would unfreeze {listing(outside)}, whose parameters the optimizer does not hold. "
                "Build the optimizer from all of model.parameters()."
            )

    def before_update(self, trainer: Trainer) -> None:
        state = trainer.state
        should_be = _has_passed(self._at, state) and not (self._until and _has_passed(self._until, state))
        if should_be != self._is_frozen:
            self._is_frozen = should_be
            logger.info("%s %s from step %d on.", self.key, "is frozen" if should_be else "trains", state.iteration)
            self._set_trainable(not should_be)
        # At every update: another Freeze may have thawed a larger part, or a handler called model.train().
        for each in trainer.handlers:
            if (
                isinstance(each, Freeze)
                and each._is_frozen
                and any(module.training for module in each._modules.values())
            ):
                each._set_trainable(False)

    def before_backward(self, trainer: Trainer) -> None:
        if self._is_frozen and trainer.update_fn is not None:  # which may switch requires_grad for a whole network
            self._set_trainable(False)

    def _set_trainable(self, trainable: bool) -> None:
        for module in self._modules.values():
            module.train(trainable)
            marked = {each for part in frozen_modules(module).values() for each in part.parameters()}
            for parameter in (each for each in module.parameters() if each not in marked):
                parameter.requires_grad = trainable and (parameter.is_floating_point() or parameter.is_complex())

    def resume_settings(self) -> dict[str, Any]:
        return {f"Freeze.span ({self.key})": f"from {self._at} until {self._until or 'the end'}"}

    def state_dict(self) -> dict[str, Any]:
        return {"is_frozen": self._is_frozen}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._is_frozen = saved["is_frozen"]


def _has_passed(point: Duration, state: State) -> bool:
    if point.unit == "epochs" and point.amount.denominator == 1:
        return state.epoch > point.amount
    return state.iteration > point.in_steps(state.epoch_length, state.planned_steps())
