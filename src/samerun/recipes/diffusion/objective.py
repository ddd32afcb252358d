"""Refusing a pipeline that the recipe's losses would ruin: DDPM's with a fixed variance, and flow matching."""

import inspect
import warnings
from typing import Any

import torch

from samerun import ConfigError
from samerun.modeling.hub import import_optional

from .families import Family
from .noise import alphas_cumprod

_TARGETS = ("epsilon", "v_prediction", "sample")
_FLOW_SCHEDULERS = ("FlowMatchEulerDiscreteScheduler", "FlowMatchHeunDiscreteScheduler")
_MAY_BE_FLOW = [
    f"{name}Scheduler"
    for name in ("DEISMultistep", "DPMSolverMultistep", "DPMSolverSinglestep", "SASolver", "UniPCMultistep")
]
_STAND_INS = {"DPMSolverSDEScheduler": "HeunDiscreteScheduler"}  # it needs torchsde, and adds the same noise
_PROBE_STEPS = 10
_TOLERANCE = 0.01  # schedulers round their timesteps, or interpolate between them


def is_flow(kind: str, schedule: dict[str, Any]) -> bool:
    """`schedule` is the config of the scheduler, whose class is called `kind`."""
    is_set_to_flow = schedule.get("use_flow_sigmas") and schedule.get("prediction_type") == "flow_prediction"
    return kind in _FLOW_SCHEDULERS or (kind in _MAY_BE_FLOW and bool(is_set_to_flow))


def check_scheduler(name: str, kind: str, schedule: dict[str, Any]) -> None:
    if is_flow(kind, schedule):
        problem = "runs its time backwards (invert_sigmas)" if schedule.get("invert_sigmas") else None
    else:
        problem = _ddpm_problem(kind, schedule)
    if problem:
        raise ConfigError(
            f"The scheduler of {name}, {kind}, {problem}. This recipe trains DDPM's objective and flow matching, which "
            "would ruin a model that was trained on another. Name another pipeline or, if you know that it was trained "
            "on one of these, save it with that DDPMScheduler or FlowMatchEulerDiscreteScheduler."
        )


def _ddpm_problem(kind: str, schedule: dict[str, Any]) -> str | None:
    scheduler = getattr(import_optional("diffusers").schedulers, _STAND_INS.get(kind, kind), None)
    if scheduler is None:
        return "is not a class of the installed diffusers"
    if "original_inference_steps" in inspect.signature(scheduler.__init__).parameters:
        return "is for a model that was distilled to take few steps"
    if "DDPMScheduler" not in getattr(scheduler, "_compatibles", ()):
        return "is not one that diffusers can swap for DDPM's (EDM, VE and the like)"
    if schedule.get("use_flow_sigmas"):
        return "has the noise levels of flow matching, but not its prediction_type"
    if (target := schedule.get("prediction_type", "epsilon")) not in _TARGETS:
        return f"has prediction_type={target!r}"
    try:
        with warnings.catch_warnings(action="ignore"):
            # Every other step of a second-order sampler lies between its noise levels.
            is_alike = any(_adds_the_same_noise(scheduler, schedule, offset) for offset in (0, 1))
    except Exception as error:  # each scheduler has its own ways to fail
        return f"has settings that cannot be run as DDPM's ({str(error).rstrip('.')})"
    return None if is_alike else "is set to other noise levels or timesteps than its betas give"


def _adds_the_same_noise(kind: Any, schedule: dict[str, Any], offset: int) -> bool:
    """Whether the U-Net's input halfway through sampling is mixed as in training, whatever option might change it."""
    trained, scheduler = alphas_cumprod(schedule), kind.from_config(schedule)
    scheduler.set_timesteps(_PROBE_STEPS)
    time = scheduler.timesteps[len(scheduler.timesteps) // 2 + offset]
    clean, noise = torch.eye(2).view(2, 1, 1, 1, 2)  # so that their mixture holds the weight of each
    given = scheduler.scale_model_input(scheduler.add_noise(clean, noise, time[None]), time).flatten()
    near = trained[(time.round().long() + torch.tensor([-1, 1])).clamp(0, len(trained) - 1)]
    low, high = torch.stack([near, 1 - near]).sqrt().aminmax(dim=1)
    return bool(((low - _TOLERANCE <= given) & (given <= high + _TOLERANCE)).all())


def check_network(name: str, family: Family, network: dict[str, Any], vae: dict[str, Any] | None) -> None:
    """Takes the configs. The network must need no more than the recipe gives it, and predict only the target."""
    channels = network["in_channels"], network["out_channels"] or network["in_channels"]
    taken, made = (each // family.pixels_in_a_token for each in channels)
    noisy, colours = (vae["latent_channels"], vae["in_channels"]) if vae else (min(taken, made),) * 2
    fed = (None, "text", "image", "text_image", *["text_time"] * family.takes_sizes)
    unfed = {key: kind for key in ("class_embed_type", "addition_embed_type") if (kind := network.get(key)) not in fed}
    if taken != noisy:
        problem = (
            f"takes {taken} channels, and a noisy image has {noisy}. The recipe has nothing to put in the others, "
            "such as the mask for inpainting, a depth map, or an image to edit or upscale"
        )
    elif made != noisy:
        variance = ", so it has learned a variance, for which the recipe has no loss" * (made == 2 * noisy)
        problem = f"predicts {made} channels for the {noisy} that it takes{variance}"
    elif colours not in (1, 3):
        problem = f"is for data with {colours} channels, and images are read as grey or RGB"
    elif network.get("time_cond_proj_dim"):
        problem = "takes the guidance scale as an input, so it was distilled, which training would undo"
    elif network.get("time_embedding_type") == "fourier" and "cross_attention_dim" not in network:
        problem = "takes a noise level instead of a timestep, as score models (VE) do"
    elif vae and vae.get("latents_mean") and family.takes_sizes:
        problem = "works on latents that are normalised by channel (latents_mean), which the recipe does not do"
    elif unfed:
        problem = "needs a further input that the recipe does not have ({}={})".format(*unfed.popitem())
    else:
        return
    raise ConfigError(
        f"The {family.network.replace('unet', 'U-Net')} of {name} {problem}. Name another pipeline in model.name."
    )
