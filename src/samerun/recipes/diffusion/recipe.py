"""Train a model to generate images like those in a folder."""

from typing import Any, cast

import numpy as np

from samerun import ConfigError, Parts
from samerun.modeling import lora
from samerun.readers import splits
from samerun.readers.images.reading import fit_within, refuse_splits_as_classes

from . import pipeline
from .config import DiffusionConfig
from .denoiser import Denoiser
from .export import PipelineFormat
from .generation import ImageGenerator, SampleGrid
from .images import ImageSet
from .pipeline import Pipeline
from .samples import Conditioner, Preprocessing, Samples

_LONGEST_SIDE = 32


def build(config: DiffusionConfig, preprocessing: Preprocessing | None = None) -> Parts:
    """Train a model to generate images like those in a folder. With no data given, it learns handwritten digits."""
    whole = _training_images(config) if preprocessing is None else None
    networks = pipeline.new(config.model) if config.model.name is None else pipeline.pretrained(config)
    fitted = preprocessing or _fit(cast(ImageSet, whole), networks, config)
    if config.data.image_size not in (None, tuple(fitted["image_size"])):
        raise ConfigError(f"This run has learned images of {fitted['image_size']}, so leave data.image_size out.")
    if networks.network is None:
        shape = fitted["channels"], fitted["image_size"], len(fitted["classes"])
        networks.network = pipeline.new_unet(config.model, networks, *shape)
    model, conditioner = Denoiser(networks, config), Conditioner(networks, fitted)
    handlers: list[Any] = []
    if source := config.model.name or config.model.text_encoder:
        handlers.append(lora.Reference(model, source, cast(dict[str, Any], fitted)))
    generator = ImageGenerator(config, conditioner)

    def evaluated(image_set: ImageSet) -> Samples | None:
        return Samples(image_set, conditioner, config, is_training=False) if len(image_set) else None

    parts = Parts(
        model=model,
        step_fn=lambda model, batch: model.loss(batch),
        handlers=handlers,
        preprocessing=fitted,
        predict_fn=generator.predict,
        weight_format=PipelineFormat(model, networks),
        _needs_no_data=True,
    )
    if whole is None:
        parts["valid"] = lambda: evaluated(_validation(None, fitted, config))
        return parts
    valid = _validation(whole, fitted, config)
    parts["train"] = Samples(whole.take(_split(whole, fitted, config)[0]), conditioner, config, is_training=True)
    parts["valid"], parts["_describe"] = evaluated(valid), parts["train"].describe
    if parts["valid"] is not None:
        handlers.append(SampleGrid(generator, generator.grid_requests(parts["valid"])))
    parts["fingerprint"] = whole.fingerprint() + valid.fingerprint()
    facts = {key: value for key, value in fitted.items() if key in ("condition", "classes", "channels", "image_size")}
    skipped = valid.skipped if config.data.valid else 0
    parts["summary"] = {"train": {"skipped": whole.skipped, **facts}, "valid": {"skipped": skipped, **facts}}
    return parts


def _training_images(config: DiffusionConfig) -> ImageSet:
    data = config.data
    if data.train is None and data.control is not None:
        raise ConfigError("data.control holds conditioning images. Name the images that they lead to in data.train.")
    return ImageSet.digits() if data.train is None else ImageSet.in_folder(data.train, data.control, config)


def _fit(image_set: ImageSet, networks: Pipeline, config: DiffusionConfig) -> Preprocessing:
    (channels, usual), network = image_set.image_shape(), networks.network
    if network is None:
        multiple = 2 ** (len(config.model.channels) - 1) if config.model.channels else 1
        step = max(multiple, 4)
        own = [max(1, round(side / step)) * step for side in fit_within(usual, _LONGEST_SIDE)]
    else:
        channels = (networks.vae or network).config.in_channels
        side, multiple = networks.family.latents(network.config)
        multiple *= networks.vae_scale_factor
        own = (np.resize(side, 2) * networks.vae_scale_factor).tolist()
    sides = list(config.data.image_size or own)
    if any(side % multiple for side in sides):
        raise ConfigError(f"data.image_size is {sides}, and this model needs multiples of {multiple}. Change it.")
    condition = _condition(image_set, networks, config)
    classes = sorted(set(image_set.prompts("class", None))) if condition == "class" else []
    if config.data.train is not None and config.data.condition is None:
        refuse_splits_as_classes(config.data.train, image_set.classes)
    if network is not None and (known := (network.config.get("num_class_embeds") or 1) - 1) != len(classes):
        raise ConfigError(
            f"{config.model.name} knows {known} classes, and the data has {len(classes)}. Check data.condition."
        )
    return Preprocessing(
        condition=condition,
        classes=classes,
        channels=channels,
        image_size=sides,
        training_data=image_set.fingerprint(),
        valid_fraction=0.0 if config.data.valid else config.data.valid_fraction,
    )


def _condition(image_set: ImageSet, networks: Pipeline, config: DiffusionConfig) -> str:
    data, reads_text = config.data, bool(networks.text_encoders)
    if not reads_text and (data.condition == "caption" or data.caption is not None):
        raise ConfigError("This model cannot read captions. Name a pipeline in model.name, or a model.text_encoder.")
    if reads_text and data.condition == "class":
        raise ConfigError("This model reads text. Leave data.condition out, and folder names serve as captions.")
    if data.condition is not None or reads_text:
        return data.condition or "caption"
    takes_classes = networks.network is None or networks.network.config.num_class_embeds
    return "class" if takes_classes and len(set(filter(None, image_set.classes))) > 1 else "none"


def _split(whole: ImageSet, fitted: Preprocessing, config: DiffusionConfig) -> splits.Split:
    if fitted["valid_fraction"] and 0 < len(fitted["classes"]) < len(whole):
        labels = np.unique(whole.classes, return_inverse=True)[1]
        return splits.stratified_split(labels, fitted["valid_fraction"], config.train.seed)
    return splits.random_split(len(whole), fitted["valid_fraction"], config.train.seed)


def _validation(whole: ImageSet | None, fitted: Preprocessing, config: DiffusionConfig) -> ImageSet:
    """`data.valid`, or else exactly the images that training held out."""
    data = config.data
    if data.valid is not None:
        if (data.control is None) != (data.valid_control is None):
            raise ConfigError("data.valid needs data.valid_control if, and only if, data.train has data.control.")
        return ImageSet.in_folder(data.valid, data.valid_control, config, "validation")
    whole = whole or _training_images(config)
    now = [whole.fingerprint(), data.valid_fraction]
    splits.require_unchanged(now, [fitted["training_data"], fitted["valid_fraction"]])
    return whole.take(_split(whole, fitted, config)[1])
