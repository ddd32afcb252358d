"""An exponential moving average of the weights."""

from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from samerun.base import torch_compat
from samerun.base.errors import ConfigError
from samerun.base.log_buffer import timer
from samerun.base.modules import own_parameters
from samerun.base.scalars import to_floats
from samerun.parallel import shards
from samerun.training.handler import Handler
from samerun.training.trainer import Trainer


class Ema(Handler):
    """Evaluation, `best/` and `model/` use the average, with the model's own buffers. Training does not.

    It starts from the first weights, and moves `1 - decay` of the way to the live ones after each update.

    After `fit` the model holds the live weights. If you then load others, those are evaluated as they are.
    """

    def __init__(self, decay: float = 0.999) -> None:
        if not 0 <= decay < 1:
            raise ConfigError(f"decay must be at least 0 and below 1, not {decay!r}.")
        self._decay = decay
        self._averages: dict[str, torch.Tensor] = {}
        self._sums_after_fit: list[float] | None = None

    def attach(self, trainer: Trainer) -> None:
        super().attach(trainer)
        if any(isinstance(each, Ema) and each is not self for each in trainer.handlers):
            raise ConfigError("This Trainer has an Ema already, and can evaluate only one average.")
        self._parameters = own_parameters(trainer.model)

    def before_fit(self, trainer: Trainer) -> None:
        self._sums_after_fit = None

    def after_fit(self, trainer: Trainer) -> None:
        self._sums_after_fit = self._sums()

    def before_backward(self, trainer: Trainer) -> None:
        # A frozen parameter is its own average, and gets a copy only when it starts to train.
        for name, parameter in self._parameters.items():
            if parameter.requires_grad and name not in self._averages and not is_lazy(parameter):
                precise = torch.promote_types(parameter.dtype, torch.float32)  # small steps would vanish in half
                self._averages[name] = parameter.detach().to(precise, copy=True)

    def after_update(self, trainer: Trainer) -> None:
        with timer("ema"):
            if live := self._live_parts():
                averages = [shards.local(each) for each in self._averages.values()]
                torch_compat.foreach_lerp_(averages, live, 1 - self._decay)

    def evaluation_weights(self) -> dict[nn.Parameter, torch.Tensor]:
        if self._sums_after_fit is not None and self._sums_after_fit != self._sums():
            return {}  # the user has loaded other weights since training, such as the best, and means those
        return {self._parameters[name]: average for name, average in self._averages.items()}

    def resume_settings(self) -> dict[str, Any]:
        return {"Ema.decay": self._decay}

    def state_dict(self) -> dict[str, Any]:
        return dict(self._averages)

    def state_template(self) -> dict[str, Any]:
        return self._parameters

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._averages = {
            name: shards.placed_like(parameter, saved[name])
            for name, parameter in self._parameters.items()
            if name in saved and saved[name].shape == parameter.shape
        }

    def _sums(self) -> list[float]:
        return to_floats([part.abs().sum(dtype=part.real.dtype) for part in self._live_parts()])

    def _live_parts(self) -> list[torch.Tensor]:
        return [shards.local(self._parameters[name]).detach().to(each.dtype) for name, each in self._averages.items()]
