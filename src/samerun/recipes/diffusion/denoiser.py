"""All networks of the pipeline as one module, with the training loss and sampling."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import nn

from samerun import ConfigError, timer
from samerun.modeling.hub import import_optional
from samerun.modeling.lora import add_lora

from .config import DiffusionConfig, Sampling
from .families import SUFFIXES, Batch, Family, Flux, Inputs, Text
from .noise import Ddpm, Flow
from .pipeline import Pipeline, has_image_input

_ATTENTION = ["to_q", "to_k", "to_v", "to_out.0"]
_CONTROL_WIDTHS = (16, 32, 96, 256)


class Denoiser(nn.Module):
    """Images run from -1 to 1. A batch has whichever of `label`, `tokens`, `reference` and `control` are in use."""

    def __init__(self, pipeline: Pipeline, config: DiffusionConfig) -> None:
        super().__init__()
        # Registered in execution order, which is the order in which a sharded model is gathered.
        self.vae = pipeline.vae
        self._suffixes = SUFFIXES[: len(pipeline.text_encoders)]
        for suffix, encoder in zip(self._suffixes, pipeline.text_encoders, strict=True):
            self.add_module(f"text_encoder{suffix}", encoder)
        self.image_encoder = pipeline.image_encoder
        self.controlnet = _controlnet_for(pipeline) if config.trains == "controlnet" else None
        self._family, self._dtype = pipeline.family, pipeline.network.dtype
        self.add_module(self._family.network, pipeline.network)
        if pipeline.is_flow:
            self.process: Ddpm | Flow = Flow(pipeline.schedule, has_even_steps=isinstance(self._family, Flux))
        else:
            self.process = Ddpm(pipeline.schedule, is_on_pixels=self.vae is None)
        self._latent_shift = (self.vae.config.shift_factor or 0.0) if self._family.network == "transformer" else 0.0
        _check_image_encoder(pipeline)
        self.requires_grad_(False)
        (self.controlnet or self.network).requires_grad_(True)
        self.lora = add_lora(self.network, config.model.lora, _ATTENTION) if config.trains == "lora" else None

    @property
    def network(self) -> Any:
        """The U-Net or the transformer."""
        return getattr(self, self._family.network)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for part in self.children():
            part.train(mode and part in (self.controlnet or self.network, self.process))
        return self

    def loss(self, batch: Batch) -> torch.Tensor:
        clean = batch["image"]
        if self.vae is not None:
            with timer("vae"), torch.no_grad():
                posterior = self.vae.encode(clean).latent_dist
                clean = posterior.mean + posterior.std * batch["vae_noise"]
                clean = (clean - self._latent_shift) * self.vae.config.scaling_factor
        noisy, times, target = self.process.noised(clean, batch["noise"], batch["time"])
        return F.mse_loss(self(noisy, times, self._conditions(batch, batch["is_conditioned"])), target)

    def generate(self, batch: Batch, sampling: Sampling) -> torch.Tensor:
        """From `batch["noise"]` to uint8 images."""
        everything = batch["noise"].new_ones(len(batch["noise"]), dtype=torch.bool)
        conditional, unconditional = self._conditions(batch, everything), None
        if self._family.takes_guidance:
            conditional["guidance"] = sampling.guidance
        elif sampling.guidance != 1 and batch.keys() & {"label", "tokens", "reference"}:
            unconditional = self._conditions(batch, ~everything)

        def predict(noisy: torch.Tensor, times: torch.Tensor) -> Any:
            guided = self(noisy, times, conditional)
            return (
                guided if unconditional is None else self(noisy, times, unconditional).lerp(guided, sampling.guidance)
            )

        latents = self.process.sample(predict, batch["noise"], sampling.steps)
        if self.vae is not None:
            with timer("vae"):
                latents = self.vae.decode(latents / self.vae.config.scaling_factor + self._latent_shift).sample
        return ((latents.float() + 1) * 127.5).round().clamp(0, 255).byte()

    def forward(self, noisy: torch.Tensor, times: torch.Tensor, conditions: Inputs) -> torch.Tensor:
        options = {key: value for key, value in conditions.items() if key != "control"}
        if self.controlnet is not None:
            with timer("controlnet"):
                own = options | {"encoder_hidden_states": options["encoder_hidden_states"].float()}
                down, middle = self.controlnet(
                    noisy, times, controlnet_cond=conditions["control"], return_dict=False, **own
                )
            options["down_block_additional_residuals"] = [each.to(self._dtype) for each in down]
            options["mid_block_additional_residual"] = middle.to(self._dtype)
        return torch.as_tensor(self._family.predict(self.network, noisy.to(self._dtype), times, options).float())

    @torch.no_grad()
    def _conditions(self, batch: Batch, is_given: torch.Tensor) -> Inputs:
        """A dropped condition becomes the last class, an empty caption, or a zero embedding."""
        found: Inputs = {"control": batch.get("control")}
        if "label" in batch:
            found["class_labels"] = batch["label"].where(is_given, self.network.config.num_class_embeds - 1)
        if texts := [self._text(suffix, batch, is_given) for suffix in self._suffixes]:
            with timer("text_encoder"):
                found |= self._family.encode(texts, self.network, batch, is_given)
        if self.image_encoder is not None:
            with timer("image_encoder"):
                encoding = self.image_encoder(batch["reference"]).image_embeds * is_given[:, None]
            if has_image_input(self.network):
                found.setdefault("added_cond_kwargs", {})["image_embeds"] = encoding.to(self._dtype)
            else:
                sequences = [found["encoder_hidden_states"]] if texts else []
                found["encoder_hidden_states"] = torch.cat([*sequences, encoding[:, None]], 1)
        encoded = found.keys() & {"encoder_hidden_states", "pooled_projections"}
        return found | {key: found[key].to(self._dtype) for key in encoded}

    def _text(self, suffix: str, batch: Batch, is_given: torch.Tensor) -> Text:
        tokens = batch[f"tokens{suffix}"].where(is_given[:, None, None], batch[f"no_tokens{suffix}"])
        return Text(getattr(self, f"text_encoder{suffix}"), *tokens.unbind(1))


def _controlnet_for(pipeline: Pipeline) -> Any:
    """It downsamples the conditioning image by the same factor as the VAE."""
    if type(pipeline.family) is not Family:
        raise ConfigError(f"A ControlNet is trained for Stable Diffusion 1 and 2, and not for {pipeline.family.name}.")
    if "cross_attention_dim" not in pipeline.network.config:
        raise ConfigError(
            "A ControlNet needs a pipeline whose U-Net takes a text or an image, as Stable Diffusion's does."
        )
    levels = pipeline.vae_scale_factor.bit_length()
    widths = (*_CONTROL_WIDTHS, *_CONTROL_WIDTHS[-1:] * levels)[:levels]
    controlnet = import_optional("diffusers").ControlNetModel
    return controlnet.from_unet(pipeline.network, conditioning_embedding_out_channels=widths)


def _check_image_encoder(pipeline: Pipeline) -> None:
    if pipeline.image_encoder is not None and not has_image_input(pipeline.network):
        unet = pipeline.network.config
        made, taken = pipeline.image_encoder.config.projection_dim, unet.encoder_hid_dim or unet.cross_attention_dim
        if made != taken:
            raise ConfigError(
                f"The image encoder gives {made} numbers, and the U-Net attends to {taken}. "
                "Leave model.use_image_encoder out."
            )
