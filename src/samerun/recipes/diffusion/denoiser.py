"""All the networks as one module: its loss, and drawing with it."""

import itertools
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import nn

from samerun import ConfigError, timer
from samerun.modeling.hub import library
from samerun.modeling.lora import add_lora

from .config import DiffusionConfig, Sampling
from .pipeline import Pipeline, takes_images_apart

Batch = dict[str, torch.Tensor]

_ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
_CONTROL_WIDTHS = (16, 32, 96, 256)


class Denoiser(nn.Module):
    """Images run from -1 to 1. A batch has whichever of `label`, `tokens`, `reference` and `control` are in use."""

    signal_shares: torch.Tensor

    def __init__(self, pipeline: Pipeline, config: DiffusionConfig) -> None:
        super().__init__()
        # In the order in which they run, which is that in which a sharded model is gathered.
        self.vae, self.text_encoder, self.image_encoder = pipeline.vae, pipeline.text_encoder, pipeline.image_encoder
        self.controlnet = _controlnet_for(pipeline) if config.trains == "controlnet" else None
        self.unet = pipeline.unet
        self._unet_dtype = self.unet.dtype
        scheduler = library("diffusers").DDIMScheduler.from_config(pipeline.schedule)
        self._schedule, self._last_share = dict(scheduler.config), float(scheduler.final_alpha_cumprod)
        self.register_buffer("signal_shares", scheduler.alphas_cumprod, persistent=False)
        _require_fit_for_images(pipeline)
        self.requires_grad_(False)
        (self.controlnet or self.unet).requires_grad_(True)
        self.lora = add_lora(self.unet, config.model.lora, _ATTENTION) if config.trains == "lora" else None

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for part in filter(None, (self.vae, self.text_encoder, self.image_encoder, self.controlnet and self.unet)):
            part.eval()
        return self

    def loss(self, batch: Batch) -> torch.Tensor:
        clean, noise, times = batch["image"], batch["noise"], batch["time"]
        if self.vae is not None:
            with timer("vae"), torch.no_grad():
                spread = self.vae.encode(clean).latent_dist
                clean = (spread.mean + spread.std * batch["vae_noise"]) * self.vae.config.scaling_factor
        share = self.signal_shares[times][:, None, None, None]
        signal, spoil = share.sqrt(), (1 - share).sqrt()
        guess = self(signal * clean + spoil * noise, times, self._conditions(batch, batch["is_conditioned"]))
        is_noise = self._schedule["prediction_type"] == "epsilon"
        return F.mse_loss(guess, noise if is_noise else signal * noise - spoil * clean)

    def draw(self, batch: Batch, sampling: Sampling) -> torch.Tensor:
        """From `batch["noise"]` to images of bytes, by DDIM. diffusers' own is off unless the steps divide 1,000."""
        latents, steps = batch["noise"], self._timesteps(sampling.steps)
        everything = latents.new_ones(len(latents), dtype=torch.bool)
        is_guided = sampling.guidance != 1 and batch.keys() & {"label", "tokens", "reference"}
        given, withheld = (
            self._conditions(batch, everything),
            self._conditions(batch, ~everything) if is_guided else None,
        )
        for time, following in itertools.zip_longest(steps, steps[1:]):
            times = torch.full([len(latents)], time, device=latents.device)
            guess = self(latents, times, given)
            if withheld is not None:
                guess = self(latents, times, withheld).lerp(guess, sampling.guidance)
            latents = self._less_noisy(latents, guess, time, following)
        if self.vae is not None:
            with timer("vae"):
                latents = self.vae.decode(latents / self.vae.config.scaling_factor).sample
        return ((latents.float() + 1) * 127.5).round().clamp(0, 255).byte()

    def forward(self, noisy: torch.Tensor, times: torch.Tensor, conditions: dict[str, Any]) -> torch.Tensor:
        options = {key: value for key, value in conditions.items() if key != "control"}
        if self.controlnet is not None:
            with timer("controlnet"):
                own = options | {"encoder_hidden_states": options["encoder_hidden_states"].float()}
                down, middle = self.controlnet(
                    noisy, times, controlnet_cond=conditions["control"], return_dict=False, **own
                )
            options["down_block_additional_residuals"] = [each.to(self._unet_dtype) for each in down]
            options["mid_block_additional_residual"] = middle.to(self._unet_dtype)
        return torch.as_tensor(self.unet(noisy.to(self._unet_dtype), times, **options).sample.float())

    @torch.no_grad()
    def _conditions(self, batch: Batch, is_given: torch.Tensor) -> dict[str, Any]:
        """What is withheld becomes the last class, an empty caption, or an encoding of zeros."""
        found: dict[str, Any] = {"control": batch.get("control")}
        sequences = []
        if "label" in batch:
            found["class_labels"] = batch["label"].where(is_given, self.unet.config.num_class_embeds - 1)
        if self.text_encoder is not None:
            tokens, mask = batch["tokens"].where(is_given[:, None, None], batch["no_tokens"]).unbind(1)
            is_clip = self.text_encoder.config.model_type.startswith("clip")  # Stable Diffusion gives it no mask
            with timer("text_encoder"):
                sequences.append(self.text_encoder(tokens, attention_mask=None if is_clip else mask)[0])
        if self.image_encoder is not None:
            with timer("image_encoder"):
                encoding = self.image_encoder(batch["reference"]).image_embeds * is_given[:, None]
            if takes_images_apart(self.unet):
                found["added_cond_kwargs"] = {"image_embeds": encoding.to(self._unet_dtype)}
            else:
                sequences.append(encoding[:, None])
        return found | ({"encoder_hidden_states": torch.cat(sequences, 1).to(self._unet_dtype)} if sequences else {})

    def _timesteps(self, count: int) -> list[int]:
        total = len(self.signal_shares)
        if self._schedule["timestep_spacing"] == "leading":
            return [min(at * total // count + self._schedule["steps_offset"], total - 1) for at in range(count)][::-1]
        return [total - 1 - at * total // count for at in range(count)]

    def _less_noisy(self, noisy: torch.Tensor, guess: torch.Tensor, time: int, following: int | None) -> torch.Tensor:
        signal, spoil = self.signal_shares[time].sqrt(), (1 - self.signal_shares[time]).sqrt()
        if self._schedule["prediction_type"] == "epsilon":
            clean, noise = (noisy - spoil * guess) / signal, guess
        else:
            clean, noise = signal * noisy - spoil * guess, signal * guess + spoil * noisy
        share: Any = self._last_share if following is None else self.signal_shares[following]
        return torch.as_tensor(
            share**0.5 * (clean.clamp(-1, 1) if self.vae is None else clean) + (1 - share) ** 0.5 * noise
        )


def _controlnet_for(pipeline: Pipeline) -> Any:
    """It halves the conditioning image as often as the VAE does the image."""
    if "cross_attention_dim" not in pipeline.unet.config:
        raise ConfigError(
            "A ControlNet needs a pipeline whose U-Net takes a text or an image, as Stable Diffusion's does."
        )
    levels = pipeline.shrinkage.bit_length()
    widths = (*_CONTROL_WIDTHS, *_CONTROL_WIDTHS[-1:] * levels)[:levels]
    return library("diffusers").ControlNetModel.from_unet(pipeline.unet, conditioning_embedding_out_channels=widths)


def _require_fit_for_images(pipeline: Pipeline) -> None:
    if pipeline.image_encoder is not None and not takes_images_apart(pipeline.unet):
        unet = pipeline.unet.config
        made, taken = pipeline.image_encoder.config.projection_dim, unet.encoder_hid_dim or unet.cross_attention_dim
        if made != taken:
            raise ConfigError(
                f"The image encoder gives {made} numbers, and the U-Net attends to {taken}. "
                "Leave model.use_image_encoder out."
            )
