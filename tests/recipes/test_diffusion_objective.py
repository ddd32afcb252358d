"""Every kind of scheduler and U-Net is trained with the objective that diffusers samples it by, or is refused."""

import inspect
import json
import warnings
from pathlib import Path

import diffusers
import numpy as np
import pictures
import pytest
import torch
from processes import refuse
from tiny_recipes import saved_pipeline

import samerun as sr
from samerun.config.loading import load_config
from samerun.recipes import diffusion

SCHEDULERS = [name for name in dir(diffusers.schedulers) if name.endswith("Scheduler")]
TRAINED = [
    *("DDIM", "DDIMParallel", "DDPM", "DDPMParallel", "DEISMultistep", "DPMSolverMultistep", "DPMSolverSinglestep"),
    *("EulerAncestralDiscrete", "EulerDiscrete", "HeunDiscrete", "KDPM2AncestralDiscrete", "KDPM2Discrete"),
    *("LMSDiscrete", "PNDM", "SASolver", "UniPCMultistep"),
]
NOT_SAMPLED_HERE = ["DPMSolverMultistepInverse", "DPMSolverSDE"]  # one runs backwards, and one needs torchsde
AS_FLOW = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "flow_shift": 3.0}
FLOW = ["FlowMatchEulerDiscrete", "FlowMatchHeunDiscrete"]
CLEAN = torch.linspace(-0.8, 0.8, 16).view(1, 1, 4, 4)


@pytest.fixture(autouse=True)
def quiet_schedulers():
    with warnings.catch_warnings(action="ignore"):
        yield


def save_pixel_pipeline(**options):
    blocks = {"down_block_types": ["DownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    options = {"in_channels": 1, "out_channels": 1, "norm_num_groups": 4, "layers_per_block": 1, **blocks, **options}
    diffusers.DDPMPipeline(diffusers.UNet2DModel(4, **options), diffusers.DDPMScheduler()).save_pretrained("base")
    pictures.class_folders(each=1)


def edit(path, **values):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | values))


def set_scheduler(name, **options):
    """With every default written out, as `save_pretrained` does. Some classes cannot be made without more."""
    edit("base/model_index.json", scheduler=["diffusers", name])
    kind = getattr(diffusers.schedulers, name, object)
    given = inspect.signature(kind.__init__).parameters.items()
    defaults = {key: each.default for key, each in given if each.default is not each.empty}
    Path("base/scheduler/scheduler_config.json").write_text(json.dumps({"_class_name": name, **defaults, **options}))


def built(*words):
    config = load_config("diffusion", ["data.train=photos", "model.name=base", "data.valid_fraction=0", *words])[1]
    return diffusion.build(config)["model"], config


def assert_trains_what_its_scheduler_samples(name, **options):
    """A U-Net that is perfect for one image has no loss, and both samplers draw that image with it."""
    set_scheduler(name, set_alpha_to_one=True, **options)  # or else the last step leaves some noise
    scheduler, (model, config) = getattr(diffusers, name).from_pretrained("base/scheduler"), built()
    shares, target = scheduler.alphas_cumprod.double(), scheduler.config.prediction_type

    def perfect(noisy, times, conditions=None):
        share = torch.tensor(np.interp(times, np.arange(len(shares)), shares)).view(-1, 1, 1, 1)
        noise = (noisy - share.sqrt() * CLEAN) / (1 - share).sqrt()
        velocity = share.sqrt() * noise - (1 - share).sqrt() * CLEAN
        return {"epsilon": noise, "v_prediction": velocity, "sample": CLEAN.expand_as(noise)}[target].float()

    sr.seed(0)
    model.forward, times = perfect, torch.arange(len(shares))
    noise = torch.randn(len(times), 1, 4, 4)
    assert model.loss({"image": CLEAN.expand_as(noise), "noise": noise, "time": times, "is_conditioned": None}) < 1e-8
    drawn = model.generate({"noise": noise[:1]}, config.sampling) / 127.5 - 1
    torch.testing.assert_close(drawn, CLEAN, rtol=0, atol=0.01)
    scheduler.set_timesteps(50)
    latents = noise[:1] * scheduler.init_noise_sigma
    for time in scheduler.timesteps:
        prediction = perfect(scheduler.scale_model_input(latents, time), time)
        latents = scheduler.step(prediction, time, latents).prev_sample
    torch.testing.assert_close(latents, CLEAN, rtol=0, atol=0.1)  # some stop one step short of no noise


@pytest.mark.parametrize("name", TRAINED)
def test_a_scheduler_for_ddpms_is_trained_with_its_own_objective(name):
    save_pixel_pipeline()
    for target in ("epsilon", "v_prediction"):
        assert_trains_what_its_scheduler_samples(f"{name}Scheduler", prediction_type=target)


@pytest.mark.parametrize("target", ["epsilon", "v_prediction", "sample"])
def test_any_beta_schedule_is_trained_with_any_prediction_type(target):
    save_pixel_pipeline()
    for options in [
        *({"beta_schedule": each} for each in ("linear", "scaled_linear", "squaredcos_cap_v2", "sigmoid", "laplace")),
        {"trained_betas": np.geomspace(1e-4, 0.3, 100).tolist(), "num_train_timesteps": 100},
        {"rescale_betas_zero_snr": True, "timestep_spacing": "leading" if target == "epsilon" else "trailing"},
    ]:
        assert_trains_what_its_scheduler_samples("DDPMScheduler", prediction_type=target, **options)


def test_noise_prediction_can_be_sampled_from_zero_terminal_snr():
    save_pixel_pipeline()
    options = {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"}
    assert_trains_what_its_scheduler_samples("EulerDiscreteScheduler", **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((f"{name}Scheduler", {"shift": 3.0}) for name in FLOW),
        *((name, AS_FLOW) for name in ("DPMSolverMultistepScheduler", "UniPCMultistepScheduler")),
    ],
)
def test_a_flow_scheduler_is_trained_with_its_own_objective(name, options):
    save_pixel_pipeline()
    set_scheduler(name, **options)
    scheduler, (model, config) = getattr(diffusers, name).from_pretrained("base/scheduler"), built()
    seen = []

    def perfect(noisy, times, conditions=None):
        seen.append(times)
        return (noisy - CLEAN) / (times.view(-1, 1, 1, 1) / 1000)

    model.forward, noise = perfect, torch.randn(1000, 1, 4, 4)
    batch = {"image": CLEAN.expand_as(noise), "noise": noise, "time": torch.arange(1000), "is_conditioned": None}
    assert model.loss(batch) < 1e-8
    assert seen[0][499] == pytest.approx(750)  # halfway, shifted by 3
    drawn = model.generate({"noise": noise[:1]}, config.sampling) / 127.5 - 1
    torch.testing.assert_close(drawn, CLEAN, rtol=0, atol=0.01)
    scheduler.set_timesteps(50)
    latents = noise[:1]
    for time in scheduler.timesteps:
        latents = scheduler.step(perfect(latents, time), time, latents).prev_sample
    torch.testing.assert_close(latents, CLEAN, rtol=0, atol=0.01)
    with pytest.raises(sr.ConfigError, match="was trained by flow matching"):
        built("model.prediction=noise")


def test_every_other_scheduler_of_diffusers_and_an_unknown_one_is_refused():
    save_pixel_pipeline()
    reasons = {"LCMScheduler": "distilled", "TCDScheduler": "distilled", "NewScheduler": "not a class of the installed"}
    others = {*SCHEDULERS, *reasons} - {f"{name}Scheduler" for name in TRAINED + NOT_SAMPLED_HERE + FLOW}
    assert {"FlowMatchLCMScheduler", "EDMEulerScheduler", "ScoreSdeVeScheduler"} < others
    for name in others:
        set_scheduler(name)
        reason = "other noise levels" if "CogVideoX" in name else reasons.get(name, "can swap for DDPM's")
        with pytest.raises(sr.ConfigError, match=f"base, {name}, .*{reason}"):
            built("model.prediction=velocity")


def test_a_scheduler_whose_library_is_missing_is_still_trained():
    save_pixel_pipeline()
    set_scheduler("DPMSolverSDEScheduler", beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
    expected = torch.cumprod(1 - torch.linspace(0.00085**0.5, 0.012**0.5, 1000) ** 2, 0)
    torch.testing.assert_close(built()[0].process.alphas_cumprod, expected)


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("SASolverScheduler", {"use_flow_sigmas": True}, "but not its prediction_type"),
        ("FlowMatchEulerDiscreteScheduler", {"invert_sigmas": True}, "runs its time backwards"),
        ("UniPCMultistepScheduler", {"prediction_type": "flow_prediction"}, "prediction_type='flow_prediction'"),
        ("EulerDiscreteScheduler", {"timestep_type": "continuous", "prediction_type": "v_prediction"}, "timesteps"),
        ("HeunDiscreteScheduler", {"beta_schedule": "exp"}, "exp is not implemented"),
    ],
)
def test_a_setting_that_changes_the_objective_is_refused(name, options, reason):
    save_pixel_pipeline()
    set_scheduler(name, **options)
    with pytest.raises(sr.ConfigError, match=reason):
        built()


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"out_channels": 2}, "has learned a variance"),
        ({"in_channels": 2}, "takes 2 channels, and a noisy image has 1"),
        ({"in_channels": 4, "out_channels": 4}, "data with 4 channels"),
        ({"time_embedding_type": "fourier"}, "noise level instead of a timestep"),
        ({"class_embed_type": "timestep"}, "class_embed_type=timestep"),
    ],
)
def test_a_u_net_on_pixels_with_other_inputs_or_outputs_is_refused(options, reason):
    save_pixel_pipeline(**options)
    with pytest.raises(sr.ConfigError, match=reason):
        built()


def test_inpainting_a_distilled_u_net_and_another_vae_are_refused_before_a_run_is_made():
    words = ["train", "diffusion", pictures.class_folders(each=1), saved_pipeline()]
    own = diffusers.UNet2DConditionModel.load_config("base/unet")
    for options, reason in [
        ({"in_channels": 9}, "takes 9 channels, and a noisy image has 4"),
        ({"out_channels": 8}, "has learned a variance"),
        ({"time_cond_proj_dim": 8}, "was distilled"),
    ]:
        diffusers.UNet2DConditionModel.from_config(own | options).save_pretrained("base/unet")
        assert reason in refuse(*words)
    edit("base/model_index.json", vae=["diffusers", "AutoencoderTiny"])
    assert "(vae: AutoencoderTiny)" in refuse(*words)
    assert not Path("runs").exists()
