"""The keys that every recipe for a language model has."""

from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from samerun import Config, Section
from samerun.config.schema import Lora, automatic_precision
from samerun.config.section import Fraction, ModelName


class LanguageModel(Section):
    # The keys that assemble a model from parts. They are reset when a complete export is opened.
    _ASSEMBLY: ClassVar[tuple[str, ...]] = ()

    name: ModelName = "distilbert/distilgpt2"
    """A model's name on the Hugging Face hub, or its folder."""
    revision: str | None = None
    """A branch, tag or commit of model.name on the hub; null is main."""
    lora: Lora = Lora()
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """Of the frozen weights under LoRA: float32, bfloat16 or float16. Trained weights are always float32."""
    label_smoothing: Fraction = 0.0
    """The fraction of each target that is spread over all tokens. Perplexity is measured without it."""

    @model_validator(mode="after")
    def _refuse_training_in_half(self) -> Self:
        if self.dtype != "float32" and self.lora.rank is None:
            raise ValueError(
                "model.dtype is for frozen weights, and here all of them train. "
                "Set model.lora.rank, or use runtime.mixed_precision=bf16 instead."
            )
        return self


class LanguageConfig(Config):
    @model_validator(mode="after")
    def _refuse_two_kinds_of_half(self) -> Self:
        clashes = {"float16": ("bf16", "auto"), "bfloat16": ("fp16",)}
        if self.runtime.mixed_precision in clashes.get(self.model.dtype, ()):
            raise ValueError("model.dtype and runtime.mixed_precision name different half precisions. Choose one.")
        return self

    def dependent_defaults(self) -> dict[str, Any]:
        """Adapters and new weights both need a higher learning rate than pretrained weights do."""
        is_new = self.model.lora.rank is not None or not getattr(self.model, "pretrained", True)
        return automatic_precision(self.model.dtype) | ({"train": {"lr": 5e-4}} if is_new else {})

    def for_weights(self, path: Path) -> Self:
        """A complete export opens without the base model."""
        model: Any = self.model
        if model.lora.rank is not None or not (path / "config.json").exists():
            return self
        defaults = {key: type(model).model_fields[key].get_default() for key in model._ASSEMBLY}
        return self.changed("model", name=str(path), revision=None, **defaults)
