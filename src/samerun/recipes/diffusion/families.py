"""How each family of pipelines encodes a caption and calls its network, as that family's pipeline in diffusers does."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F

Batch = dict[str, torch.Tensor]
Inputs = dict[str, Any]  # keyword arguments of the network

SUFFIXES = ("", "_2", "_3")  # of a pipeline's text encoders and tokenizers

_FLUX_TRAINING_GUIDANCE = 3.5  # as in diffusers' training scripts


class Text(NamedTuple):
    encoder: Any
    tokens: torch.Tensor
    mask: torch.Tensor


class Family:
    """A U-Net with at most one text encoder: Stable Diffusion 1 and 2, pipelines on pixels, and new models."""

    name = "Stable Diffusion"
    network = "unet"  # its folder in the pipeline
    required: tuple[str, ...] = ()
    optional: tuple[str, ...] = ("vae", "text_encoder")
    t5_tokens: ClassVar[dict[str, int]] = {}  # by text encoder, since such a pipeline pads to a length of its own
    pixels_in_a_token = 1  # if the pipeline packs them before the network
    takes_sizes = False
    takes_guidance = False  # as an input of the network, in the place of classifier-free guidance

    def encode(self, texts: Sequence[Text], network: Any, batch: Batch, is_given: torch.Tensor) -> Inputs:
        """Where a caption is not given, its tokens are those of the empty one."""
        encoder, tokens, mask = texts[0]
        is_clip = encoder.config.model_type.startswith("clip")  # Stable Diffusion gives it no mask
        return {"encoder_hidden_states": encoder(tokens, attention_mask=None if is_clip else mask)[0]}

    def predict(self, network: Any, noisy: torch.Tensor, times: torch.Tensor, inputs: Inputs) -> Any:
        return network(noisy, times, **inputs).sample

    def latents(self, config: Any) -> tuple[int, int]:
        """The side of the network's own latent images, and what any side must be a multiple of."""
        return config.sample_size or 64, 2 ** (len(config.block_out_channels) - 1)


class Sdxl(Family):
    name = "SDXL"
    required, optional = ("vae", "text_encoder", "text_encoder_2"), ()
    takes_sizes = True

    def __init__(self, index: dict[str, Any]) -> None:
        self._zeros_for_no_caption = index.get("force_zeros_for_empty_prompt", True)

    def encode(self, texts: Sequence[Text], network: Any, batch: Batch, is_given: torch.Tensor) -> Inputs:
        sequence, outputs = _of_two_clips(texts)
        pooled = next(each[0] for each in outputs if each[0].ndim == 2)
        if self._zeros_for_no_caption:
            sequence, pooled = sequence * is_given[:, None, None], pooled * is_given[:, None]
        # The sizes stay in float32, since half precision cannot hold every whole number of pixels.
        added = {"text_embeds": pooled, "time_ids": batch["sizes"]}
        return {"encoder_hidden_states": sequence, "added_cond_kwargs": added}


class StableDiffusion3(Family):
    name = "Stable Diffusion 3"
    network = "transformer"
    required, optional = ("vae", "text_encoder", "text_encoder_2"), ("text_encoder_3",)
    t5_tokens: ClassVar[dict[str, int]] = {"text_encoder_3": 256}

    def encode(self, texts: Sequence[Text], network: Any, batch: Batch, is_given: torch.Tensor) -> Inputs:
        (clip, outputs), width = _of_two_clips(texts), network.config.joint_attention_dim
        absent = len(clip), self.t5_tokens["text_encoder_3"], width
        t5 = texts[2].encoder(texts[2].tokens)[0] if len(texts) > 2 else clip.new_zeros(absent)
        sequence = torch.cat([F.pad(clip, (0, width - clip.shape[2])), t5], 1)
        return {"encoder_hidden_states": sequence, "pooled_projections": torch.cat([each[0] for each in outputs], 1)}

    def predict(self, network: Any, noisy: torch.Tensor, times: torch.Tensor, inputs: Inputs) -> Any:
        return network(noisy, timestep=times, **inputs).sample

    def latents(self, config: Any) -> tuple[int, int]:
        return config.sample_size, config.patch_size


class Flux(Family):
    name = "Flux"
    network = "transformer"
    required, optional = ("vae", "text_encoder", "text_encoder_2"), ()
    t5_tokens: ClassVar[dict[str, int]] = {"text_encoder_2": 512}
    pixels_in_a_token = 4
    takes_guidance = True

    def encode(self, texts: Sequence[Text], network: Any, batch: Batch, is_given: torch.Tensor) -> Inputs:
        clip, t5 = (text.encoder(text.tokens) for text in texts)
        return {"encoder_hidden_states": t5[0], "pooled_projections": clip.pooler_output}

    def predict(self, network: Any, noisy: torch.Tensor, times: torch.Tensor, inputs: Inputs) -> Any:
        """The network takes a sequence of 2 by 2 patches, each with its row and column."""
        patches, inputs = F.pixel_unshuffle(noisy, 2), dict(inputs)
        axes = (torch.arange(side, device=noisy.device, dtype=torch.float32) for side in (1, *patches.shape[2:]))
        scale = torch.full_like(times, inputs.pop("guidance", _FLUX_TRAINING_GUIDANCE))
        predicted = network(
            patches.flatten(2).mT,
            timestep=times / 1000,
            guidance=scale if network.config.guidance_embeds else None,
            img_ids=torch.cartesian_prod(*axes),
            txt_ids=times.new_zeros(inputs["encoder_hidden_states"].shape[1], 3),
            **inputs,
        ).sample
        return F.pixel_shuffle(predicted.mT.reshape(patches.shape), 2)

    def latents(self, config: Any) -> tuple[int, int]:
        return 128, 2


def _of_two_clips(texts: Sequence[Text]) -> tuple[torch.Tensor, list[Any]]:
    """The last hidden states but one, side by side, and the whole outputs."""
    outputs = [text.encoder(text.tokens, output_hidden_states=True) for text in texts[:2]]
    return torch.cat([each.hidden_states[-2] for each in outputs], 2), outputs
