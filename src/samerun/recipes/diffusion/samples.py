"""The tensors of a sample. Noise is drawn per sample, so it does not depend on the micro-batch or the layout."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import torch

from samerun import DataError, rng, suggestion
from samerun.readers import changes, progress
from samerun.readers.images import reading
from samerun.readers.images.scan import ImageScan
from samerun.readers.splits import keyed_generator

from .config import DiffusionConfig
from .families import SUFFIXES, Batch
from .images import ImageSet
from .noise import timestep_index
from .pipeline import Pipeline

_GOLDEN = (math.sqrt(5) - 1) / 2
_CLIP_MEAN, _CLIP_STD = [0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]


class Preprocessing(TypedDict):
    condition: str
    classes: list[str]
    channels: int
    image_size: list[int]
    training_data: str  # its fingerprint
    valid_fraction: float


class Request(NamedTuple):
    """The conditions of an image to generate."""

    prompt: str = ""
    reference: tuple[ImageSet, int] | None = None  # the image whose embedding is a condition
    control: Path | None = None


class Conditioner:
    def __init__(self, pipeline: Pipeline, fitted: Preprocessing) -> None:
        self.fitted = fitted
        self.size = height, width = fitted["image_size"][0], fitted["image_size"][1]
        factor = pipeline.vae_scale_factor
        channels = pipeline.network.config.in_channels // pipeline.family.pixels_in_a_token
        self.latent_shape = channels, height // factor, width // factor
        self.has_vae = pipeline.vae is not None
        self.takes_sizes = pipeline.family.takes_sizes
        self.timestep_index = functools.partial(timestep_index, schedule=pipeline.schedule, is_flow=pipeline.is_flow)
        self.reference_side = pipeline.image_encoder and pipeline.image_encoder.config.image_size
        self._mean = torch.tensor(pipeline.image_processor.get("image_mean", _CLIP_MEAN))[:, None, None]
        self._std = torch.tensor(pipeline.image_processor.get("image_std", _CLIP_STD))[:, None, None]
        self._tokenizers = pipeline.tokenizers

    def __call__(self, request: Request) -> Batch:
        found = {}
        if self.fitted["condition"] == "class":
            found["label"] = torch.tensor(self.label_of(request.prompt))
        for suffix, tokenizer in zip(SUFFIXES, self._tokenizers, strict=False):
            tokens = tokenizer([request.prompt, ""], padding="max_length", truncation=True, return_tensors="pt")
            both = torch.stack([tokens.input_ids, tokens.attention_mask], dim=1)
            found[f"tokens{suffix}"], found[f"no_tokens{suffix}"] = both
        if self.takes_sizes:
            found["sizes"] = torch.tensor([*self.size, 0, 0, *self.size], dtype=torch.float32)
        if self.reference_side and request.reference is not None:
            image_set, row = request.reference
            found["reference"] = (image_set.load(row, 3, (self.reference_side,) * 2) - self._mean) / self._std
        if request.control is not None:
            found["control"] = reading.load(request.control, 3, self.size, crop=True)
        return found

    def note_cut(self, prompts: Sequence[str], what: str, place: Callable[[int], str]) -> None:
        """`place` names the prompt with that index."""
        for limit, tokenizer in {each.model_max_length: each for each in self._tokenizers}.items():
            is_cut = functools.cache(functools.partial(_is_cut, tokenizer))
            counted = progress.counted(prompts, f"Measuring {what}", what, len(prompts))
            if cut := [at for at, prompt in enumerate(counted) if is_cut(prompt)]:
                changes.note(f"{what} cut to the text encoder's {limit} tokens", place(cut[0]), len(cut))

    def label_of(self, name: str) -> int:
        if name not in (classes := self.fitted["classes"]):
            raise DataError(f"The model has not learned a class {name!r}. {suggestion(name, classes)}")
        return classes.index(name)


def _is_cut(tokenizer: Any, prompt: str) -> bool:
    limit = tokenizer.model_max_length
    return bool(len(tokenizer(prompt, truncation=True, max_length=limit + 1).input_ids) > limit)


class Samples:
    def __init__(
        self, image_set: ImageSet, conditioner: Conditioner, config: DiffusionConfig, is_training: bool
    ) -> None:
        self._image_set = image_set
        self._prompts = image_set.prompts(conditioner.fitted["condition"], config.data.caption)
        self._conditioner = conditioner
        self._config = config
        self._is_training = is_training
        for name in dict.fromkeys(self._prompts) if conditioner.fitted["condition"] == "class" else ():
            conditioner.label_of(name)
        self._note_changes()

    def _note_changes(self) -> None:
        images, fitted, data = self._image_set, self._conditioner.fitted, self._config.data
        images.note_fitting(fitted["channels"], self._conditioner.size)
        self._conditioner.note_cut(self._prompts, "captions", images.place)
        has_caption = list(map(bool, images.captions))
        if fitted["condition"] == "caption":
            images.note("images whose caption is empty", [not prompt for prompt in self._prompts])
            is_named = [data.caption is None and images.captions.count(None) == len(images)] * len(images)
            images.note("images captioned with their folder's name, since none has a caption", is_named)
            images.note("captions replaced by data.caption", has_caption if data.caption is not None else [])
        elif data.condition is None:
            images.note("captions not used, since the model reads no text (see model.text_encoder)", has_caption)
        else:
            images.note(f"captions not used, since data.condition={data.condition}", has_caption)
        if fitted["condition"] == "none" and data.condition is None and len(set(images.classes) - {""}) > 1:
            images.note("images whose class is not used, since the model takes none", list(map(bool, images.classes)))

    def __len__(self) -> int:
        return len(self._image_set)

    def describe(self, row: int) -> str:
        images = self._image_set.images
        return f"{images.paths[row] if isinstance(images, ImageScan) else ''} {self._prompts[row]}".strip()

    def request(self, row: int) -> Request:
        controls = self._image_set.controls
        return Request(self._prompts[row], (self._image_set, row), Path(controls.paths[row]) if controls else None)

    def __getitem__(self, row: int) -> Batch:
        """In evaluation the timesteps are spread evenly, so that a small set gives a fair loss."""
        own, (when, drop, flip) = self._conditioner, rng().random(3)
        sample = own(self.request(row)) | {"image": 2 * self._image_set.load(row, own.fitted["channels"], own.size) - 1}
        if self._is_training and self._config.data.flip and flip < 0.5:
            sample |= {key: sample[key].flip(2) for key in ("image", "control", "reference") if key in sample}
        if own.takes_sizes:
            sample["sizes"][:4] = torch.tensor(self._image_set.size_and_crop(row, own.size))
        sample["time"] = torch.tensor(own.timestep_index(when if self._is_training else (0.5 + row * _GOLDEN) % 1))
        is_dropped = self._is_training and drop < self._config.model.drop_condition
        sample["is_conditioned"] = torch.tensor(not is_dropped)
        return sample | {key: torch.randn(own.latent_shape) for key in ["noise", *["vae_noise"] * own.has_vae]}


@dataclass(frozen=True)
class InitialNoise:
    """`count` initial noises for each request. Each depends only on `seed` and its index."""

    requests: list[Request]
    conditioner: Conditioner
    count: int
    seed: int
    first: int = 0  # the index of the first request

    def __len__(self) -> int:
        return len(self.requests) * self.count

    def __getitem__(self, index: int) -> Batch:
        request, copy = divmod(index, self.count)
        generator = keyed_generator(self.seed, "canvas", self.first + request, copy)
        noise = torch.tensor(generator.standard_normal(self.conditioner.latent_shape), dtype=torch.float32)
        return self.conditioner(self.requests[request]) | {"noise": noise}
