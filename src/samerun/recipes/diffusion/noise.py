"""The two noise processes, DDPM and flow matching: what the network is given, what it predicts, and how to sample.

A timestep index runs from the least noise to the most.
"""

import itertools
from collections.abc import Callable
from statistics import NormalDist
from typing import Any

import numpy as np
import torch
from torch import nn

from samerun.modeling.hub import import_optional

Predict = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # of noisy images and their times
Noised = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # noisy images, their times, and the target

_DDIM_DEFAULTS: dict[str, Any] = {"timestep_spacing": "leading", "steps_offset": 0, "set_alpha_to_one": True}
_LEAST_ALPHA = 2.0**-12  # in place of 0, at zero terminal SNR, as in diffusers' Euler scheduler


def alphas_cumprod(schedule: dict[str, Any]) -> torch.Tensor:
    """As in diffusers' training scripts, which read the config of any scheduler as DDPM's."""
    return torch.as_tensor(import_optional("diffusers").DDPMScheduler.from_config(schedule).alphas_cumprod)


def timestep_index(quantile: float, schedule: dict[str, Any], is_flow: bool) -> int:
    """Uniform for DDPM. For flow matching it is logit-normal, as in Stable Diffusion 3, which favours the middle."""
    if is_flow and quantile > 0:
        quantile = 1 / (1 + np.exp(-NormalDist().inv_cdf(quantile)))
    return int(quantile * schedule.get("num_train_timesteps", 1000))


class Ddpm(nn.Module):
    alphas_cumprod: torch.Tensor

    def __init__(self, schedule: dict[str, Any], is_on_pixels: bool) -> None:
        super().__init__()
        self._schedule, self._is_on_pixels = _DDIM_DEFAULTS | schedule, is_on_pixels
        self.register_buffer("alphas_cumprod", alphas_cumprod(schedule), persistent=False)
        self._final_alpha_cumprod = 1.0 if self._schedule["set_alpha_to_one"] else float(self.alphas_cumprod[0])

    def noised(self, clean: torch.Tensor, noise: torch.Tensor, indices: torch.Tensor) -> Noised:
        alpha_bar = self.alphas_cumprod[indices][:, None, None, None]
        alpha, sigma = alpha_bar.sqrt(), (1 - alpha_bar).sqrt()
        targets = {"epsilon": noise, "v_prediction": alpha * noise - sigma * clean, "sample": clean}
        return alpha * clean + sigma * noise, indices, targets[self._schedule["prediction_type"]]

    def sample(self, predict: Predict, latents: torch.Tensor, count: int) -> torch.Tensor:
        """DDIM. diffusers' own is inexact unless the steps divide 1,000."""
        steps = self._timesteps(count)
        for time, next_time in itertools.zip_longest(steps, steps[1:]):
            prediction = predict(latents, torch.full([len(latents)], time, device=latents.device))
            latents = self._step(latents, prediction, time, next_time)
        return latents

    def _timesteps(self, count: int) -> list[int]:
        total = len(self.alphas_cumprod)
        if self._schedule["timestep_spacing"] == "leading":
            return [min(at * total // count + self._schedule["steps_offset"], total - 1) for at in range(count)][::-1]
        return [total - 1 - at * total // count for at in range(count)]

    def _step(self, noisy: torch.Tensor, prediction: torch.Tensor, time: int, next_time: int | None) -> torch.Tensor:
        alpha, sigma = self.alphas_cumprod[time].sqrt(), (1 - self.alphas_cumprod[time]).sqrt()
        if self._schedule["prediction_type"] == "epsilon":
            clean, noise = (noisy - sigma * prediction) / alpha.where(alpha > 0, _LEAST_ALPHA), prediction
        elif self._schedule["prediction_type"] == "sample":
            clean, noise = prediction, (noisy - alpha * prediction) / sigma
        else:
            clean, noise = alpha * noisy - sigma * prediction, alpha * prediction + sigma * noisy
        alpha_bar: Any = self._final_alpha_cumprod if next_time is None else self.alphas_cumprod[next_time]
        clean = clean.clamp(-1, 1) if self._is_on_pixels else clean
        return torch.as_tensor(alpha_bar**0.5 * clean + (1 - alpha_bar) ** 0.5 * noise)


class Flow(nn.Module):
    """Rectified flow: the network predicts the direction of the straight line from an image to its noise."""

    sigmas: torch.Tensor

    def __init__(self, schedule: dict[str, Any], has_even_steps: bool) -> None:
        """With `has_even_steps`, the noise levels of sampling are 1, 1 - 1/steps and so on, before they are shifted."""
        super().__init__()
        own = {"shift": schedule.get("flow_shift", 1.0)} if schedule.get("use_flow_sigmas") else {}
        self._schedule = schedule | own
        self._has_even_steps = has_even_steps
        self.register_buffer("sigmas", self._scheduler().sigmas.flip(0), persistent=False)

    def noised(self, clean: torch.Tensor, noise: torch.Tensor, indices: torch.Tensor) -> Noised:
        sigma = self.sigmas[indices][:, None, None, None]
        return (1 - sigma) * clean + sigma * noise, sigma.flatten() * len(self.sigmas), noise - clean

    def sample(self, predict: Predict, latents: torch.Tensor, count: int) -> torch.Tensor:
        """Euler's method."""
        scheduler, even = self._scheduler(), np.linspace(1, 1 / count, count) if self._has_even_steps else None
        scheduler.set_timesteps(count, sigmas=even, mu=_dynamic_shift(scheduler.config, latents[0, 0].numel() // 4))
        for time, change in zip(scheduler.timesteps.tolist(), scheduler.sigmas.diff().tolist(), strict=True):
            latents = latents + change * predict(latents, torch.full([len(latents)], time, device=latents.device))
        return latents

    def _scheduler(self) -> Any:
        return import_optional("diffusers").FlowMatchEulerDiscreteScheduler.from_config(self._schedule)


def _dynamic_shift(config: Any, patches: int) -> float | None:
    """A larger image spends more of its steps at high noise."""
    if not config.use_dynamic_shifting:
        return None
    share = (patches - config.base_image_seq_len) / (config.max_image_seq_len - config.base_image_seq_len)
    return float(config.base_shift + share * (config.max_shift - config.base_shift))
