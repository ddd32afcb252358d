"""The keys of `classify`."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PlainSerializer, PositiveFloat, model_validator

from samerun import Config, Section
from samerun.config.schema import Lora, Train, automatic_precision
from samerun.config.section import Count, Fraction, ImageSize, InputPath, ModelName, Names, Switches
from samerun.modeling.augment import Augment

BUILT_IN = ("mlp", "cnn")
TEXT_MODEL = "distilbert/distilbert-base-uncased"

Weight = Annotated[float, Field(ge=0)]


class Data(Switches):
    train: InputPath | None = None
    """A table, a data set, or a folder of images for each class; null is scikit-learn's digits."""
    target: Annotated[Names, PlainSerializer(lambda names: names[0] if len(names) == 1 else names)] = Field(default=[])
    """The column to predict, or several; -1 is the last one."""
    task: Literal["classification", "regression"] | None = None
    """regression predicts numbers; null is classification, and refuses a target that looks like measurements."""
    valid: InputPath | None = None
    """The same as data.train, to evaluate on; null holds out part of it."""
    valid_fraction: float = Field(default=0.1, ge=0, lt=1)
    """The fraction to hold out, of each class or range of values; 0 for no evaluation."""
    folds: int | None = Field(default=None, ge=2)
    """Split the data into this many folds for cross-validation, and hold out data.fold."""
    fold: Annotated[int, Field(ge=0)] | Literal["all"] | None = None
    """From 0, or all, which trains each in turn; null is all."""
    ignore: Names = Field(default=[])
    """Columns to leave out."""
    numeric: Names = Field(default=[])
    """Columns to take as numbers, whatever they look like."""
    categorical: Names = Field(default=[])
    """Columns to take as categories, whatever they look like."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark; null works it out."""
    encoding: str | None = None
    """The encoding of a text file; null reads UTF-8, UTF-16, UTF-32 and Windows-1252."""
    text: str | None = None
    """The column of texts to learn from."""
    text_pair: str | None = None
    """A second column of texts, such as the hypothesis to a premise."""
    max_length: Count | None = None
    """Tokens kept of each text or pair; null is 512, or the model's limit if that is lower."""
    image: str | None = None
    """The column that names each row's image file; null looks for one."""
    image_root: InputPath | None = None
    """The folder that those names are relative to; null is the table's."""
    image_shape: list[Count] | None = Field(default=None, min_length=2, max_length=3)
    """If each row is the pixels of an image: its height, its width, and any channels first or last."""
    image_size: ImageSize = None
    """What images are resized to; null is a pretrained model's own size, or else the median size, at most 64."""
    augment: Augment | None = Augment()
    on_error: Literal["stop", "skip"] = "stop"
    """At a broken image or record of JSON: stop, or skip and count it."""

    @model_validator(mode="after")
    def _require_one_way_to_split(self) -> Self:
        if self.folds is None and self.fold is not None:
            raise ValueError("data.fold needs the number of folds. Add it, as in data.folds=5.")
        if self.folds is not None and isinstance(self.fold, int) and self.fold >= self.folds:
            raise ValueError(f"The folds are numbered from 0, so data.fold can be at most {self.folds - 1}.")
        if self.text_pair is not None and self.text is None:
            raise ValueError("data.text_pair is the second of two texts. Name the first, with data.text=COLUMN.")
        if sum(each is not None for each in (self.text, self.image, self.image_shape)) > 1:
            raise ValueError("A model learns from one kind of input. Keep one of data.text, .image and .image_shape.")
        return self


class Model(Section):
    name: ModelName | None = None
    """mlp, cnn, or a Hugging Face model; null is mlp for a table (a pair, in regression), cnn, or DistilBERT."""
    revision: str | None = None
    """A branch, tag or commit of a model on the hub; null is main."""
    # Left out while it is off, since the name of an older run's folder is a hash of the keys without it.
    lora: Lora = Field(default=Lora(), exclude_if=lambda lora: lora.rank is None)
    hidden: list[Count] = Field(default=[128, 128])
    """For mlp: the width of each hidden layer; [] is logistic regression."""
    width: Count = 16
    """For cnn: the channels of its first layer, which double at each halving of the image."""
    dropout: float = Field(default=0.2, ge=0, lt=1)
    """For mlp and cnn: after each hidden layer."""
    class_weights: Literal["balanced"] | dict[str, PositiveFloat | dict[str, PositiveFloat]] | None = None
    """balanced, or a weight per label; with several targets, such a mapping per target."""
    label_smoothing: Fraction = 0.0
    """The fraction of each label that is spread over all classes."""
    score_weights: dict[str, Weight] = Field(default={})
    """With several targets: the weight of each one's recall in the score, if not 1."""


class ClassifyConfig(Config):
    _FORMER_DEFAULTS: ClassVar[dict[str, Any]] = Config._FORMER_DEFAULTS | {"data": {"task": "classification"}}

    data: Data = Data()
    model: Model = Model()
    train: Train = Train(epochs=30, lr=3e-3)

    @property
    def is_pretrained(self) -> bool:
        return self.data.text is not None if self.model.name is None else self.model.name not in BUILT_IN

    @property
    def is_regression(self) -> bool:
        return self.data.task == "regression"

    @model_validator(mode="after")
    def _refuse_keys_for_classes(self) -> Self:
        for key in ("class_weights", "label_smoothing", "score_weights") if self.is_regression else ():
            if self.model[key]:
                raise ValueError(f"model.{key} is for classes, and data.task is regression. Leave it out.")
        return self

    @model_validator(mode="after")
    def _require_a_pretrained_model(self) -> Self:
        for key, value in (("model.revision", self.model.revision), ("model.lora", self.model.lora.rank)):
            if value is not None and not self.is_pretrained:
                raise ValueError(f"{key} is for a pretrained model. Name one in model.name, or leave {key} out.")
        return self

    def dependent_defaults(self) -> dict[str, Any]:
        # Moving or scaling an image keeps its class, but may change a measurement.
        own: dict[str, Any] = {"data": {"augment": None}} if self.is_regression else {}
        if not self.is_pretrained:
            is_pair = self.is_regression and not (self.model.name or self.data.image or self.data.image_shape)
            return own | ({"model": {"dropout": 0.45}} if is_pair else {})
        lr = 5e-5 if self.model.lora.rank is None else 5e-4
        return own | automatic_precision() | {"train": {"batch_size": 16, "epochs": 3, "lr": lr}}

    def base_model(self) -> str | None:
        return self.model.name or TEXT_MODEL if self.is_pretrained else None

    def folds(self) -> list[Self]:
        if self.data.folds is None or isinstance(self.data.fold, int):
            return []
        return [self.changed("data", fold=fold) for fold in range(self.data.folds)]

    def for_weights(self, path: Path) -> Self:
        """A complete export opens without the base model."""
        return self.changed("model", name=str(path), revision=None) if (path / "config.json").exists() else self
