"""The parts of a pretrained pipeline, or new ones. No code that comes with a pipeline is ever run."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from samerun import ConfigError, listing
from samerun.modeling import hub
from samerun.readers import progress

from . import objective
from .config import INDEX, DiffusionConfig, Model
from .families import SUFFIXES, Family, Flux, Sdxl, StableDiffusion3

PREDICTIONS = {"noise": "epsilon", "velocity": "v_prediction"}

_ANY_FAMILY = ("scheduler", "image_encoder", "feature_extractor", "safety_checker", "tokenizer")
_TRANSFORMERS = {"SD3Transformer2DModel": StableDiffusion3, "FluxTransformer2DModel": Flux}
_KNOWN_KINDS = {
    "unet": ["UNet2DModel", "UNet2DConditionModel"],
    "transformer": list(_TRANSFORMERS),
    "vae": ["AutoencoderKL"],
}
_MAX_TOKENS = 77
_SMALLEST_SIDE, _MAX_LEVELS, _LARGEST_ATTENDED_SIDE = 4, 6, 16


@dataclass
class Pipeline:
    schedule: dict[str, Any]  # the config of a scheduler
    is_flow: bool
    family: Family = field(default_factory=Family)
    network: Any = None  # a U-Net or a transformer
    vae: Any = None
    text_encoders: list[Any] = field(default_factory=list)
    tokenizers: list[Any] = field(default_factory=list)
    image_encoder: Any = None
    image_processor: dict[str, Any] = field(default_factory=dict)  # the config of its preprocessor
    folder: Path | None = None

    @property
    def vae_scale_factor(self) -> int:
        """Pixels per latent along each side."""
        return 1 if self.vae is None else int(2 ** (len(self.vae.config.block_out_channels) - 1))


def pretrained(config: DiffusionConfig) -> Pipeline:
    options, name, diffusers = config.model, str(config.model.name), hub.import_optional("diffusers")
    diffusers.utils.logging.disable_progress_bar()
    frozen = getattr(torch, options.dtype)
    with hub.loading("model.name", name, options.revision), progress.doing(f"Loading {name}"):
        folder = Path(name if Path(name).exists() else _downloaded(name, options.revision))
        if not (folder / INDEX).exists():
            raise ConfigError(
                f"{name} has no {INDEX}, so it is not a whole pipeline. For a run, make one with samerun export."
            )
        index = json.loads((folder / INDEX).read_bytes())
        kinds = {part: each[1] for part, each in index.items() if isinstance(each, list) and each[0]}
        family = _family_of(name, index, kinds)

        def part(kind: Any, key: str, dtype: torch.dtype) -> Any:
            return kind.from_pretrained(folder / key, dtype=dtype, use_safetensors=True) if key in kinds else None

        schedule = json.loads((folder / "scheduler" / "scheduler_config.json").read_bytes())
        objective.check_scheduler(name, kinds["scheduler"], schedule)
        pipeline = Pipeline(schedule, objective.is_flow(kinds["scheduler"], schedule), family, folder=folder)
        _choose_prediction(pipeline, options)
        dtype = torch.float32 if config.trains == "network" else frozen
        pipeline.network = part(getattr(diffusers, kinds[family.network]), family.network, dtype)
        pipeline.vae = part(diffusers.AutoencoderKL, "vae", torch.float32)
        objective.check_network(name, family, pipeline.network.config, pipeline.vae and pipeline.vae.config)
        for suffix in (suffix for suffix in SUFFIXES if f"text_encoder{suffix}" in kinds):
            key, tokenizer = f"text_encoder{suffix}", str(folder / f"tokenizer{suffix}")
            has_projection = type(family) is not Family and kinds[key] == "CLIPTextModelWithProjection"
            _add_text_encoder(pipeline, str(folder / key), tokenizer, options.dtype, has_projection=has_projection)
            if key in family.t5_tokens:
                pipeline.tokenizers[-1].model_max_length = family.t5_tokens[key]
        if _uses_images(pipeline, options, "image_encoder" in kinds):
            clip_vision = hub.import_optional("transformers").CLIPVisionModelWithProjection
            pipeline.image_encoder = part(clip_vision, "image_encoder", frozen)
            steps = folder / "feature_extractor" / "preprocessor_config.json"
            pipeline.image_processor = json.loads(steps.read_bytes()) if steps.exists() else {}
    return pipeline


def _family_of(name: str, index: dict[str, Any], kinds: dict[str, str]) -> Family:
    """`kinds` has the class of each part."""
    if kinds.get("transformer") in _TRANSFORMERS:
        family = _TRANSFORMERS[kinds["transformer"]]()
    else:
        family = Sdxl(index) if "text_encoder_2" in kinds else Family()
    required = ("scheduler", family.network, *family.required)
    known = (*required, *family.optional, *_ANY_FAMILY, *(f"tokenizer{suffix}" for suffix in SUFFIXES))
    odd = [
        f"{key}: {kind}" for key, kind in kinds.items() if key not in known or kind not in _KNOWN_KINDS.get(key, [kind])
    ]
    if odd := odd or [f"no {part}" for part in required if part not in kinds]:
        raise ConfigError(
            f"{name} is a {index.get('_class_name')}, with parts that this recipe does not train ({listing(odd)}). It "
            "takes a U-Net on pixels, Stable Diffusion 1, 2 and 3, SDXL without its refiner, and Flux."
        )
    return family


def _choose_prediction(pipeline: Pipeline, options: Model) -> None:
    if options.prediction is not None and pipeline.is_flow != (options.prediction == "flow"):
        own = "by flow matching" if pipeline.is_flow else "as a DDPM"
        raise ConfigError(
            f"{options.name} was trained {own}, and model.prediction={options.prediction} would ruin it. Leave it out."
        )
    if not pipeline.is_flow and pipeline.family.network == "transformer":
        raise ConfigError(f"{pipeline.family.name} needs a flow scheduler, and {options.name} has none. Restore it.")
    if not pipeline.is_flow:
        own = pipeline.schedule.get("prediction_type", "epsilon")
        pipeline.schedule["prediction_type"] = own if options.prediction is None else PREDICTIONS[options.prediction]


def new(options: Model) -> Pipeline:
    """Without its U-Net, which depends on the data."""
    if options.prediction == "flow":
        pipeline = Pipeline({}, is_flow=True)
    else:
        prediction = PREDICTIONS[options.prediction or "velocity"]
        # Only v-prediction can start from pure noise, where predicting the noise says nothing about the image.
        spacing = "trailing" if prediction == "v_prediction" else "leading"
        schedule = {"beta_schedule": "squaredcos_cap_v2", "prediction_type": prediction, "timestep_spacing": spacing}
        pipeline = Pipeline(schedule, is_flow=False)
    if (name := options.text_encoder) is not None:
        with hub.loading("model.text_encoder", name, options.revision), progress.doing(f"Loading {name}"):
            _add_text_encoder(pipeline, name, name, options.dtype, options.revision)
    return pipeline


def new_unet(options: Model, pipeline: Pipeline, channels: int, size: Sequence[int], classes: int) -> Any:
    """It has one extra class embedding, for the unconditional case."""
    diffusers, widths = hub.import_optional("diffusers"), options.channels or _default_widths(size)
    attends = [
        0 < level < len(widths) - 1 and max(size) >> level <= _LARGEST_ATTENDED_SIDE for level in range(len(widths))
    ]
    shared = {
        "sample_size": size[0] if size[0] == size[1] else list(size),
        "in_channels": channels,
        "out_channels": channels,
        "block_out_channels": widths,
        "layers_per_block": options.layers,
        "norm_num_groups": 8,
        "num_class_embeds": classes + 1 if classes else None,
    }
    kind, prefix, own = diffusers.UNet2DModel, "Attn", dict[str, Any](attention_head_dim=None)
    if pipeline.text_encoders:
        kind, prefix = diffusers.UNet2DConditionModel, "CrossAttn"
        own = {"attention_head_dim": 4, "cross_attention_dim": pipeline.text_encoders[0].config.hidden_size}
    down = [f"{prefix * each}DownBlock2D" for each in attends]
    up = [each.replace("Down", "Up") for each in down[::-1]]
    return kind(down_block_types=down, up_block_types=up, **shared | own)


def _default_widths(size: Sequence[int]) -> list[int]:
    """As many levels as the sides can be halved."""
    levels = 1
    while levels < _MAX_LEVELS and all(side % 2**levels == 0 and side >> levels >= _SMALLEST_SIDE for side in size):
        levels += 1
    narrowest = 32 if max(size) <= 32 else 64
    return [narrowest * times for times in (1, 2, 2, 4, 4, 8)[:levels]]


def has_image_input(unet: Any) -> bool:
    """Whether the U-Net has a separate input for an image embedding, besides cross-attention."""
    return any("image" in (unet.config.get(key) or "") for key in ("addition_embed_type", "encoder_hid_dim_type"))


def _uses_images(pipeline: Pipeline, options: Model, has_encoder: bool) -> bool:
    is_conditional = "cross_attention_dim" in pipeline.network.config
    is_needed = has_image_input(pipeline.network) or (is_conditional and not pipeline.text_encoders)
    is_used = is_needed if options.use_image_encoder is None else options.use_image_encoder
    if is_used and not (has_encoder and is_conditional):
        raise ConfigError(
            f"{options.name} has no image encoder that its U-Net could be conditioned on. Name a whole pipeline."
        )
    if is_needed and not is_used:
        raise ConfigError(
            f"The U-Net of {options.name} cannot run without an image. Leave model.use_image_encoder out."
        )
    return is_used


def _add_text_encoder(
    pipeline: Pipeline,
    name: str,
    tokenizer_name: str,
    dtype: str,
    revision: str | None = None,
    has_projection: bool = False,
) -> None:
    is_clip = hub.config_of(name, revision).model_type.startswith("clip")
    kind = "CLIPTextModel" + "WithProjection" * has_projection if is_clip else "AutoModelForTextEncoding"
    encoder, missing = hub.load_with_new_weights(kind, name, dtype, revision)
    # Many checkpoints have no pooler, whose output is not used.
    hub.refuse_new_weights(encoder, name, [key for key in missing if not key.startswith("pooler.")])
    tokenizer = hub.tokenizer("the text encoder", tokenizer_name, revision)
    limit = min(hub.max_positions(encoder) or _MAX_TOKENS, _MAX_TOKENS)
    tokenizer.model_max_length = min(tokenizer.model_max_length, limit)
    pipeline.text_encoders.append(encoder)
    pipeline.tokenizers.append(tokenizer)


def _downloaded(name: str, revision: str | None) -> str:
    from huggingface_hub import snapshot_download

    weights = ["*/model.safetensors", "*/diffusion_pytorch_model.safetensors", "*/*model-*-of-*.safetensors"]
    patterns = [INDEX, "*/*.json", "*/*.txt", "*/*.model", *weights]
    return snapshot_download(name, revision=revision, allow_patterns=patterns)
