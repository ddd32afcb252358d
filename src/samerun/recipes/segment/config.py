"""The keys of `segment`."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from samerun import Config, Section
from samerun.config.schema import Runtime, Train
from samerun.config.section import Count, InputPath, Switches
from samerun.modeling.augment import Augment

from .storms import NAMES


def _as_text(value: object) -> object:
    """A colour may be given as [224, 224, 192]."""
    is_colour = isinstance(value, list) and len(value) == 3 and all(each in range(256) for each in value)
    return f"#{bytes(value).hex()}" if isinstance(value, list) and is_colour else value


MaskValue = Annotated[str | int | None, BeforeValidator(_as_text)]


class Data(Switches):
    train: InputPath | None = None
    """A folder of images, or .npz arrays of signals on the globe; null is generated storms."""
    masks: InputPath | None = None
    """The folder with a mask for each image, under the same name."""
    valid: InputPath | None = None
    """The same as data.train, to evaluate on; null holds out part of it."""
    valid_masks: InputPath | None = None
    """The masks of data.valid."""
    valid_fraction: float = Field(default=0.1, ge=0, lt=1)
    """The fraction to hold out; 0 for no evaluation."""
    ignore_value: MaskValue = None
    """A value or colour in the masks that is not a class, and is left out of the loss and metrics."""
    background: MaskValue = None
    """The class that mean_ap leaves out; null is the lowest value that is not negative."""
    class_names: dict[str, str] = Field(default={})
    """Maps a mask value to the name used in its metrics."""
    threshold: int | None = Field(default=None, ge=1, le=255)
    """For blurred or JPEG masks: grey levels from this one up become 255, and the rest 0."""
    crop: Count = 64
    """The side of the random square that training takes from an image."""
    max_side: Count = 1024
    """A larger image is shrunk to this for the model. Its mask is still predicted at full size."""
    # Rotating or zooming moves the edges of a mask by up to half a pixel, which spoils thin structures.
    augment: Augment | None = Augment(shift=0, zoom=0, rotate=0, flip="horizontal")
    level: int | None = Field(default=None, ge=0, le=8)
    """The icosahedral level that a latitude-longitude grid is resampled to; null matches the data."""
    on_error: Literal["stop", "skip"] = "stop"
    """At a broken image: stop, or skip and count it."""


class Model(Section):
    name: Literal["unet", "sphere"] | None = None
    """unet or sphere; null goes by the data."""
    depth: Count = 3
    """Levels of resolution."""
    width: Count = 16
    """Channels at the finest level. They double at each coarser one."""
    kernel_size: Count = 3
    """For unet: the kernel's side. For sphere: the number of Chebyshev terms, which reach one hop fewer."""
    dice_weight: float = Field(default=1.0, ge=0)
    """The weight of the Dice loss, which is added to the cross-entropy."""


class SegmentConfig(Config):
    data: Data = Data()
    model: Model = Model()
    train: Train = Train(batch_size=4, epochs=80, lr=1e-2, evaluate_every="5%")
    runtime: Runtime = Runtime(eval_batch_size=1)  # a whole image's logits can take gigabytes

    def dependent_defaults(self) -> dict[str, Any]:
        return {"data": {"class_names": NAMES}, "train": {"epochs": 20}} if self.data.train is None else {}
