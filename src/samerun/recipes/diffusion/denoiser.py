"""All networks of the pipeline as one module, with the training loss and DDIM sampling."""

import itertools
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import nn

from samerun import ConfigError, timer
from samerun.modeling.hub import import_optional
from samerun.modeling.lora import add_lora

from .config import DiffusionConfig, Sampling
from .objective import alphas_cumprod
from .pipeline import Pipeline, has_image_input

Batch = dict[str, torch.Tensor]

_ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
_DDIM_DEFAULTS: dict[str, Any] = {"timestep_spacing": "leading", "steps_offset": 0, "set_alpha_to_one": True}
_LEAST_ALPHA = 2.0**-12  # in place of 0, at zero terminal SNR, as in diffusers' Euler scheduler
_CONTROL_WIDTHS = (16, 32, 96, 256)


class Denoiser(nn.Module):
    """Images run from -1 to 1. A batch has whichever of `label`, `tokens`, `reference` and `control` are in use."""

    alphas_cumprod: torch.Tensor

    def __init__(self, pipeline: Pipeline, config: DiffusionConfig) -> None:
        super().__init__()
        # Registered in execution order, which is the order in which a sharded model is gathered.
        self.vae, self.text_encoder, self.image_encoder = pipeline.vae, pipeline.text_encoder, pipeline.image_encoder
        self.controlnet = _controlnet_for(pipeline) if config.trains == "controlnet" else None
        self.unet = pipeline.unet
        self._unet_dtype = self.unet.dtype
        self._schedule = _DDIM_DEFAULTS | pipeline.schedule
        self.register_buffer("alphas_cumprod", alphas_cumprod(pipeline.schedule), persistent=False)
        self._final_alpha_cumprod = 1.0 if self._schedule["set_alpha_to_one"] else float(self.alphas_cumprod[0])
        _check_image_encoder(pipeline)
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
                posterior = self.vae.encode(clean).latent_dist
                clean = (posterior.mean + posterior.std * batch["vae_noise"]) * self.vae.config.scaling_factor
        alpha_bar = self.alphas_cumprod[times][:, None, None, None]
        alpha, sigma = alpha_bar.sqrt(), (1 - alpha_bar).sqrt()
        prediction = self(alpha * clean + sigma * noise, times, self._conditions(batch, batch["is_conditioned"]))
        targets = {"epsilon": noise, "v_prediction": alpha * noise - sigma * clean, "sample": clean}
        return F.mse_loss(prediction, targets[self._schedule["prediction_type"]])

    def generate(self, batch: Batch, sampling: Sampling) -> torch.Tensor:
        """DDIM from `batch["noise"]` to uint8 images. diffusers' own is inexact unless the steps divide 1,000."""
        latents, steps = batch["noise"], self._timesteps(sampling.steps)
        everything = latents.new_ones(len(latents), dtype=torch.bool)
        is_guided = sampling.guidance != 1 and batch.keys() & {"label", "tokens", "reference"}
        conditional = self._conditions(batch, everything)
        unconditional = self._conditions(batch, ~everything) if is_guided else None
        for time, next_time in itertools.zip_longest(steps, steps[1:]):
            times = torch.full([len(latents)], time, device=latents.device)
            prediction = self(latents, times, conditional)
            if unconditional is not None:
                prediction = self(latents, times, unconditional).lerp(prediction, sampling.guidance)
            latents = self._ddim_step(latents, prediction, time, next_time)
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
        """A dropped condition becomes the last class, an empty caption, or a zero embedding."""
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
            if has_image_input(self.unet):
                found["added_cond_kwargs"] = {"image_embeds": encoding.to(self._unet_dtype)}
            else:
                sequences.append(encoding[:, None])
        return found | ({"encoder_hidden_states": torch.cat(sequences, 1).to(self._unet_dtype)} if sequences else {})

    def _timesteps(self, count: int) -> list[int]:
        total = len(self.alphas_cumprod)
        if self._schedule["timestep_spacing"] == "leading":
            return [min(at * total // count + self._schedule["steps_offset"], total - 1) for at in range(count)][::-1]
        return [total - 1 - at * total // count for at in range(count)]

    def _ddim_step(
        self, noisy: torch.Tensor, prediction: torch.Tensor, time: int, next_time: int | None
    ) -> torch.Tensor:
        alpha, sigma = self.alphas_cumprod[time].sqrt(), (1 - self.alphas_cumprod[time]).sqrt()
        if self._schedule["prediction_type"] == "epsilon":
            clean, noise = (noisy - sigma * prediction) / alpha.where(alpha > 0, _LEAST_ALPHA), prediction
        elif self._schedule["prediction_type"] == "sample":
            clean, noise = prediction, (noisy - alpha * prediction) / sigma
        else:
            clean, noise = alpha * noisy - sigma * prediction, alpha * prediction + sigma * noisy
        alpha_bar: Any = self._final_alpha_cumprod if next_time is None else self.alphas_cumprod[next_time]
        clean = clean.clamp(-1, 1) if self.vae is None else clean
        return torch.as_tensor(alpha_bar**0.5 * clean + (1 - alpha_bar) ** 0.5 * noise)


def _controlnet_for(pipeline: Pipeline) -> Any:
    """It downsamples the conditioning image by the same factor as the VAE."""
    if "cross_attention_dim" not in pipeline.unet.config:
        raise ConfigError(
            "A ControlNet needs a pipeline whose U-Net takes a text or an image, as Stable Diffusion's does."
        )
    levels = pipeline.vae_scale_factor.bit_length()
    widths = (*_CONTROL_WIDTHS, *_CONTROL_WIDTHS[-1:] * levels)[:levels]
    controlnet = import_optional("diffusers").ControlNetModel
    return controlnet.from_unet(pipeline.unet, conditioning_embedding_out_channels=widths)


def _check_image_encoder(pipeline: Pipeline) -> None:
    if pipeline.image_encoder is not None and not has_image_input(pipeline.unet):
        unet = pipeline.unet.config
        made, taken = pipeline.image_encoder.config.projection_dim, unet.encoder_hid_dim or unet.cross_attention_dim
        if made != taken:
            raise ConfigError(
                f"The image encoder gives {made} numbers, and the U-Net attends to {taken}. "
                "Leave model.use_image_encoder out."
            )
