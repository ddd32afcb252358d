"""Teach a model to draw images like those in a folder."""

import logging
from typing import Any, cast

import numpy as np

from samerun import ConfigError, Parts
from samerun.modeling import lora
from samerun.readers import splits
from samerun.readers.images.reading import refuse_parts_for_classes, within

from . import pipeline
from .config import DiffusionConfig
from .denoiser import Denoiser
from .drawing import Artist, SampleGrid
from .export import Format
from .pictures import Pictures
from .pipeline import Pipeline
from .samples import Conditioner, Preprocessing, Samples

logger = logging.getLogger(__name__)

_LONGEST_SIDE = 32


def build(config: DiffusionConfig, preprocessing: Preprocessing | None = None) -> Parts:
    """Teach a model to draw images like those in a folder. With no data given, it learns handwritten digits."""
    whole = _training_pictures(config) if preprocessing is None else None
    found = pipeline.new(config.model) if config.model.name is None else pipeline.pretrained(config)
    fitted = preprocessing or _fit(cast(Pictures, whole), found, config)
    if config.data.image_size not in (None, tuple(fitted["image_size"])):
        raise ConfigError(f"This run has learned images of {fitted['image_size']}, so leave data.image_size out.")
    if found.unet is None:
        height, width = fitted["image_size"]
        found.unet = pipeline.new_unet(config.model, found, fitted["channels"], (height, width), len(fitted["classes"]))
    model, conditioner = Denoiser(found, config), Conditioner(found, fitted)
    handlers: list[Any] = []
    if source := config.model.name or config.model.text_encoder:
        handlers.append(lora.Reference(model, source, cast(dict[str, Any], fitted)))
    artist = Artist(config, conditioner)

    def evaluated(pictures: Pictures) -> Samples | None:
        return Samples(pictures, conditioner, config, is_training=False) if len(pictures) else None

    parts = Parts(
        model=model,
        step_fn=lambda model, batch: model.loss(batch),
        handlers=handlers,
        preprocessing=fitted,
        predict_fn=artist.predict,
        weight_format=Format(model, found),
        _needs_no_data=True,
    )
    if whole is None:
        parts["valid"] = lambda: evaluated(_validation(None, fitted, config))
        return parts
    valid = _validation(whole, fitted, config)
    parts["train"] = Samples(whole.take(_split(whole, fitted, config)[0]), conditioner, config, is_training=True)
    parts["valid"], parts["_describe"] = evaluated(valid), parts["train"].describe
    if parts["valid"] is not None:
        handlers.append(SampleGrid(artist, artist.grid_requests(parts["valid"])))
    parts["fingerprint"] = whole.fingerprint() + valid.fingerprint()
    facts = {key: value for key, value in fitted.items() if key in ("condition", "classes", "channels", "image_size")}
    skipped = valid.skipped if config.data.valid else 0
    parts["summary"] = {"train": {"skipped": whole.skipped, **facts}, "valid": {"skipped": skipped, **facts}}
    return parts


def _training_pictures(config: DiffusionConfig) -> Pictures:
    data = config.data
    if data.train is None and data.control is not None:
        raise ConfigError("data.control holds conditioning images. Name the images that they lead to in data.train.")
    return Pictures.digits() if data.train is None else Pictures.in_folder(data.train, data.control, config)


def _fit(pictures: Pictures, found: Pipeline, config: DiffusionConfig) -> Preprocessing:
    (channels, usual), unet = pictures.form(), found.unet
    if unet is None:
        multiple = 2 ** (len(config.model.channels) - 1) if config.model.channels else 1
        own = [_rounded(side, max(multiple, 4)) for side in within(usual, _LONGEST_SIDE)]
    else:
        channels = (found.vae or unet).config.in_channels
        multiple = found.shrinkage * 2 ** (len(unet.config.block_out_channels) - 1)
        own = (np.resize(unet.config.sample_size or 64, 2) * found.shrinkage).tolist()
    sides = list(config.data.image_size or own)
    if any(side % multiple for side in sides):
        raise ConfigError(f"data.image_size is {sides}, and this model needs multiples of {multiple}. Change it.")
    condition = _condition(pictures, found, config)
    classes = sorted(set(pictures.prompts("class", None))) if condition == "class" else []
    if config.data.train is not None and config.data.condition is None:
        refuse_parts_for_classes(config.data.train, pictures.classes)
    if unet is not None and (unet.config.num_class_embeds or 1) != len(classes) + 1:
        known = (unet.config.num_class_embeds or 1) - 1
        raise ConfigError(
            f"{config.model.name} knows {known} classes, and the data has {len(classes)}. Check data.condition."
        )
    return Preprocessing(
        condition=condition,
        classes=classes,
        channels=channels,
        image_size=sides,
        training_data=pictures.fingerprint(),
        valid_fraction=0.0 if config.data.valid else config.data.valid_fraction,
    )


def _rounded(side: int, multiple: int) -> int:
    return max(1, round(side / multiple)) * multiple


def _condition(pictures: Pictures, found: Pipeline, config: DiffusionConfig) -> str:
    data, reads_text = config.data, found.text_encoder is not None
    if not reads_text and (data.condition == "caption" or data.caption is not None):
        raise ConfigError("This model cannot read captions. Name a pipeline in model.name, or a model.text_encoder.")
    if reads_text and data.condition == "class":
        raise ConfigError("This model reads text. Leave data.condition out, and folder names serve as captions.")
    if data.condition is not None or reads_text:
        return data.condition or "caption"
    if any(pictures.captions):
        logger.warning(
            "The captions are not used, since this model reads no text. model.text_encoder gives it a reader."
        )
    takes_classes = found.unet is None or found.unet.config.num_class_embeds
    return "class" if takes_classes and len(set(filter(None, pictures.classes))) > 1 else "none"


def _split(whole: Pictures, fitted: Preprocessing, config: DiffusionConfig) -> splits.Split:
    if fitted["valid_fraction"] and 0 < len(fitted["classes"]) < len(whole):
        labels = np.unique(whole.classes, return_inverse=True)[1]
        return splits.stratified_split(labels, fitted["valid_fraction"], config.train.seed)
    return splits.random_split(len(whole), fitted["valid_fraction"], config.train.seed)


def _validation(whole: Pictures | None, fitted: Preprocessing, config: DiffusionConfig) -> Pictures:
    """`data.valid`, or else the very images that training held out."""
    data = config.data
    if data.valid is not None:
        if (data.control is None) != (data.valid_control is None):
            raise ConfigError("data.valid needs conditioning images in data.valid_control just if data.train has some.")
        return Pictures.in_folder(data.valid, data.valid_control, config)
    whole = whole or _training_pictures(config)
    splits.require_unchanged(
        [whole.fingerprint(), data.valid_fraction], [fitted["training_data"], fitted["valid_fraction"]]
    )
    return whole.take(_split(whole, fitted, config)[1])
