"""The keys of `diffusion`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from samerun import Config, Section
from samerun.config.handlers import Ema, Handlers
from samerun.config.schema import Lora, Train, automatic_precision
from samerun.config.section import Count, Fraction, ImageSize, InputPath, ModelName

INDEX = "model_index.json"


class Data(Section):
    train: InputPath | None = None
    """A folder of images, perhaps with captions or classes, or a data set; null is scikit-learn's digits."""
    valid: InputPath | None = None
    """The same, to evaluate on; null holds out part of data.train."""
    valid_fraction: float = Field(default=0.1, ge=0, lt=1)
    """The fraction to hold out; 0 for no evaluation and no sample grids."""
    condition: Literal["none", "class", "caption"] | None = None
    """none, class or caption; null is captions for a model that reads text, and else any classes."""
    caption: str | None = None
    """One caption for all images."""
    control: InputPath | None = None
    """A folder with a conditioning image for each image, under the same name. It trains a ControlNet."""
    valid_control: InputPath | None = None
    """The conditioning images of data.valid."""
    image_size: ImageSize = None
    """What images are resized and cropped to; null is a pipeline's own size, or else the median size, at most 32."""
    flip: bool = False
    """Flip half of the images horizontally."""
    on_error: Literal["stop", "skip"] = "stop"
    """At a broken image: stop, or skip and count it."""


class Model(Section):
    name: ModelName | None = None
    """A diffusers pipeline, on the Hugging Face hub or in a folder; null starts from new weights."""
    revision: str | None = None
    """The branch, tag or commit of model.name or model.text_encoder on the hub; null is main."""
    channels: list[Count] = Field(default=[])
    """For a new U-Net: the width at each level, in multiples of 8; [] goes by the size of the images."""
    layers: Count = 1
    """For a new U-Net: the residual blocks at each level."""
    text_encoder: ModelName | None = None
    """For a new U-Net to learn from captions: a pretrained CLIP, T5 or BERT."""
    use_image_encoder: bool | None = None
    """Condition on the pipeline's image embedding; null does so only if the U-Net requires it."""
    lora: Lora = Lora()
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """Of the frozen encoders and a frozen U-Net or transformer. The VAE and trained weights are always float32."""
    prediction: Literal["noise", "velocity", "flow"] | None = None
    """noise or velocity for a DDPM, or flow for flow matching; null is a pipeline's own, or else velocity."""
    drop_condition: Fraction = 0.1
    """The fraction of samples trained without their condition, which classifier-free guidance needs."""


class Sampling(Section):
    steps: int = Field(default=25, ge=1, le=999)
    """Steps of DDIM or, for flow matching, of Euler's method."""
    guidance: float = Field(default=2.0, ge=0)
    """The classifier-free guidance scale; 1 is no guidance. Flux is meant for 3.5."""
    count: Count = 8
    """Images for each class, caption or conditioning image."""
    prompts: Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)] = Field(
        default=[]
    )
    """The classes or captions to generate; [] is the classes, or the first captions of the validation set."""
    seed: int = Field(default=0, ge=0)
    """Seeds the initial noise."""


class DiffusionConfig(Config):
    data: Data = Data()
    model: Model = Model()
    sampling: Sampling = Sampling()
    train: Train = Train(epochs=40, lr=2e-3, evaluate_every="20%")
    handlers: Handlers = Handlers(ema=Ema(decay=0.99))

    @model_validator(mode="after")
    def _refuse_what_does_not_go_together(self) -> Self:
        model, has_control = self.model, self.data.control is not None
        if model.name is None and (has_control or model.lora.rank is not None or model.use_image_encoder):
            raise ValueError(
                "LoRA, a ControlNet and an image encoder need a pretrained pipeline. Name it in model.name."
            )
        if model.name is not None and (model.channels or model.text_encoder is not None):
            raise ValueError(
                "A pipeline brings its own U-Net and encoders. Leave out model.channels and .text_encoder."
            )
        if model.revision is not None and model.name is None and model.text_encoder is None:
            raise ValueError("model.revision is that of a model on the hub. Name one in model.name.")
        if has_control and model.lora.rank is not None:
            raise ValueError("A run trains either adapters or a ControlNet. Keep model.lora.rank or data.control.")
        if any(width % 8 for width in model.channels):
            raise ValueError("Each of model.channels must be a multiple of 8.")
        return self

    @property
    def trains(self) -> Literal["network", "lora", "controlnet"]:
        return "controlnet" if self.data.control is not None else "network" if self.model.lora.rank is None else "lora"

    def dependent_defaults(self) -> dict[str, Any]:
        if self.model.name is not None:
            train = {"batch_size": 4, "epochs": 10, "lr": 1e-4 if self.trains == "lora" else 1e-5}
            own = {"train": train, "sampling": {"guidance": 7.5, "count": 2}, "handlers": {"ema": None}}
            return automatic_precision(self.model.dtype) | own
        return {} if self.data.train is None else {"train": {"batch_size": 16, "epochs": 100, "lr": 1e-3}}

    def for_weights(self, path: Path) -> Self:
        """A complete exported pipeline opens without the base pipeline."""
        is_whole = self.model.name is not None and self.trains == "network" and (path / INDEX).exists()
        return self.changed("model", name=str(path), revision=None) if is_whole else self
