"""SDXL, Stable Diffusion 3, Flux and flow matching from scratch, against diffusers' own formulas and pipelines."""

import json
import shutil
from pathlib import Path

import diffusers
import numpy as np
import pictures
import pytest
import scipy.stats
import talkers
import torch
import torch.nn.functional as F
from diffusers.training_utils import compute_density_for_timestep_sampling
from pictures import assert_same_picture, first_noise
from PIL import Image
from processes import refuse, succeed
from tiny_recipes import saved_family

from samerun.data.collate import collate
from samerun.recipes.diffusion.noise import timestep_index

FEW = ["sampling.steps=4", "sampling.count=1"]
NEW = ["model.prediction=flow", "data.image_size=8", "model.channels=[8,16]", *FEW]
CAPTIONS = ["blue", "", "red"]


def three_samples(*words):
    """The model, and a batch whose second caption is dropped."""
    experiment = talkers.experiment(pictures.class_folders(each=3), "data.valid_fraction=0", *words, recipe="diffusion")
    batch = collate([experiment.train[at] for at in (0, 4, 8)]) | {"is_conditioned": torch.tensor([True, False, True])}
    return experiment.parts["model"].train(), batch


def latents_of(stock, batch):
    spread, config = stock.vae.encode(batch["image"]).latent_dist, stock.vae.config
    return (spread.mean + spread.std * batch["vae_noise"] - (config.shift_factor or 0)) * config.scaling_factor


def flow_inputs(scheduler, clean, batch):
    """diffusers counts its timesteps from the most noise."""
    times = scheduler.timesteps[999 - batch["time"]]
    return scheduler.scale_noise(clean, times, batch["noise"]), times


def test_the_loss_of_sdxl_is_that_of_diffusers():
    model, batch = three_samples(saved_family("SDXL"), "data.image_size=16", "model.lora.rank=2")
    stock = diffusers.DiffusionPipeline.from_pretrained("base")
    text, no_text, pooled, no_pooled = stock.encode_prompt(CAPTIONS, device="cpu")
    text[1], pooled[1] = no_text[1], no_pooled[1]
    heights = [Image.open(f"photos/{name}.png").height for name in ("blue/blue0", "green/green1", "red/red2")]
    widths = [Image.open(f"photos/{name}.png").width for name in ("blue/blue0", "green/green1", "red/red2")]
    crops = [(round((height - 16) / 2), round((width - 16) / 2)) for height, width in zip(heights, widths, strict=True)]
    assert any(map(any, crops))
    sizes = torch.tensor([[*size, *crop, 16, 16] for *size, crop in zip(heights, widths, crops, strict=True)])
    noisy = stock.scheduler.add_noise(latents_of(stock, batch), batch["noise"], batch["time"])
    guess = stock.unet(noisy, batch["time"], text, added_cond_kwargs={"text_embeds": pooled, "time_ids": sizes}).sample
    torch.testing.assert_close(model.loss(batch), F.mse_loss(guess, batch["noise"]), rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", ["SD3", "SD3 without T5"])
def test_the_loss_of_stable_diffusion_3_is_that_of_diffusers(name):
    model, batch = three_samples(saved_family(name))
    stock = diffusers.DiffusionPipeline.from_pretrained(
        "base", **{"text_encoder_3": None, "tokenizer_3": None} if "without" in name else {}
    )
    text, _, pooled, _ = stock.encode_prompt(CAPTIONS, None, None, "cpu", do_classifier_free_guidance=False)
    noisy, times = flow_inputs(stock.scheduler, clean := latents_of(stock, batch), batch)
    guess = stock.transformer(noisy, text, pooled, times).sample
    torch.testing.assert_close(model.loss(batch), F.mse_loss(guess, batch["noise"] - clean), rtol=1e-6, atol=0)


def test_the_loss_of_flux_is_that_of_diffusers():
    model, batch = three_samples(saved_family("Flux"), "data.image_size=[16,24]")
    stock = diffusers.DiffusionPipeline.from_pretrained("base")
    text, pooled, text_ids = stock.encode_prompt(CAPTIONS, device="cpu")
    noisy, times = flow_inputs(stock.scheduler, clean := latents_of(stock, batch), batch)
    image_ids = stock._prepare_latent_image_ids(3, 4, 6, "cpu", torch.float32)
    packed = stock._pack_latents(noisy, *noisy.shape)
    guess = stock.transformer(packed, text, pooled, times / 1000, image_ids, text_ids, torch.full([3], 3.5)).sample
    guess = stock._unpack_latents(guess, 16, 24, stock.vae_scale_factor)
    torch.testing.assert_close(model.loss(batch), F.mse_loss(guess, batch["noise"] - clean), rtol=1e-6, atol=0)


def test_the_flow_loss_of_a_new_u_net_is_that_of_diffusers():
    model, batch = three_samples(*NEW, "data.condition=none")
    noisy, times = flow_inputs(diffusers.FlowMatchEulerDiscreteScheduler(), batch["image"], batch)
    expected = F.mse_loss(model.unet(noisy, times).sample, batch["noise"] - batch["image"])
    torch.testing.assert_close(model.loss(batch), expected, rtol=1e-6, atol=0)


def test_flow_timesteps_are_spread_as_in_diffusers():
    theirs = compute_density_for_timestep_sampling("logit_normal", 20_000, 0, 1, generator=torch.manual_seed(0))
    ours = [timestep_index(each, {}, is_flow=True) for each in np.linspace(0, 1, 5000, endpoint=False)]
    assert scipy.stats.ks_2samp(ours, (theirs * 1000).long()).statistic < 0.015


@pytest.mark.parametrize(
    ("name", "lora"),
    [
        ("SDXL", 2),
        *(pytest.param(*each, marks=pytest.mark.long) for each in [("SD3", 2), ("Flux", 2), ("SD3", "null")]),
    ],
)
def test_plain_diffusers_draws_what_predict_does(name, lora):
    words = [pictures.class_folders(each=3), saved_family(name), "data.image_size=16", f"model.lora.rank={lora}"]
    succeed(
        "train", "diffusion", *words, *FEW, "train.steps=3", "train.lr=0.02", "run_dir=run", "checkpoints.best=null"
    )
    succeed("predict", "run", "sampling.prompts=say red", "sampling.guidance=3", "--out", "drawn")

    def assert_drawn_by(pipeline):
        latents = first_noise(4, 8, 8)
        latents = pipeline._pack_latents(latents, *latents.shape) if name == "Flux" else latents
        options = {"height": 16, "width": 16, "num_inference_steps": 4, "guidance_scale": 3, "output_type": "np"}
        assert_same_picture("drawn/00000-000.png", pipeline("say red", latents=latents, **options).images[0])

    stock = diffusers.DiffusionPipeline.from_pretrained("base")
    with pytest.raises(AssertionError):
        assert_drawn_by(stock)
    if lora != "null":
        succeed("export", "run", "--out", "adapter", "--adapter")
        stock.load_lora_weights("adapter")
        assert_drawn_by(stock)
    succeed("export", "run", "--out", "whole")
    shutil.rmtree("base")
    assert_drawn_by(diffusers.DiffusionPipeline.from_pretrained("whole"))


def test_a_new_flow_model_is_a_pipeline_that_diffusers_samples_and_that_trains_on():
    words = ["train", "diffusion", pictures.class_folders(each=3), "data.condition=none", "train.steps=2"]
    succeed(*words, *NEW, "run_dir=run")
    succeed("predict", "run", "--out", "drawn", "--weights", "final")
    stock, latents = diffusers.DiffusionPipeline.from_pretrained("run/model"), first_noise(3, 8, 8)
    assert stock(num_inference_steps=2).images[0].size == (8, 8)
    stock.scheduler.set_timesteps(4)
    for time in stock.scheduler.timesteps:
        latents = stock.scheduler.step(stock.unet(latents, time).sample.detach(), time, latents).prev_sample
    assert_same_picture("drawn/00000-000.png", (latents[0].permute(1, 2, 0) / 2 + 0.5).clamp(0, 1).numpy())
    assert talkers.experiment(*words[2:], "model.name=run", recipe="diffusion").parts["model"].process.sigmas[-1] == 1


@pytest.mark.long
@pytest.mark.parametrize("name", ["new", "SDXL", "SD3", "Flux"])
def test_a_run_is_the_same_however_it_is_run(name, monkeypatch):
    own = NEW if name == "new" else [saved_family(name), "data.image_size=16", "model.lora.rank=2", *FEW]
    pictures.assert_same_however_it_is_run(["diffusion", pictures.class_folders(each=4), *own], monkeypatch)


@pytest.mark.long
@pytest.mark.parametrize("name", ["SDXL", "SD3", "Flux"])
def test_frozen_weights_in_bfloat16_give_nearly_the_same_loss(name):
    words = saved_family(name), "data.image_size=16", "model.lora.rank=2"
    (model, batch), (half, _) = three_samples(*words), three_samples(*words, "model.dtype=bfloat16")
    assert half.loss(batch).item() == pytest.approx(model.loss(batch).item(), rel=0.01)


def test_what_these_families_cannot_do_is_refused():
    words = ["train", "diffusion", pictures.class_folders(each=1), saved_family("SDXL")]
    shutil.copytree("photos", "outlines")
    assert "and not for SDXL" in refuse(*words, "data.control=outlines")
    assert "was trained as a DDPM" in refuse(*words, "model.prediction=flow")
    index = Path("base/model_index.json")
    index.write_text(json.dumps(json.loads(index.read_text()) | {"text_encoder": [None, None]}))
    assert "SDXL without its refiner" in refuse(*words)
