"""The keys of `lm`."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from samerun import Section
from samerun.config.schema import Optimizer, Train
from samerun.config.section import Count, ModelName, Paths
from samerun.recipes.language.config import LanguageConfig, SupervisedModel


class Data(Section):
    train: Paths = Field(default=[])
    """Files, folders or globs of text, or of JSON Lines, JSON or Parquet with a text in each record."""
    weights: list[Annotated[float, Field(gt=0)]] = Field(default=[])
    """For each entry of data.train, its share of the tokens; [] is in proportion to their sizes."""
    valid: Paths = Field(default=[])
    """The same, to evaluate on; [] holds out the end of each entry of data.train."""
    valid_fraction: float = Field(default=0.05, ge=0, lt=1)
    """The fraction to hold out; 0 for no evaluation."""
    max_length: Count | None = None
    """Tokens in a sample; null is 1024, or the model's limit if that is lower."""
    field: str = "text"
    """The key of a record's text."""
    format: Literal["text", "records"] | None = None
    """text or records; null detects it."""
    encoding: str | None = None
    """The encoding of a text file; null reads UTF-8, UTF-16, UTF-32 and Windows-1252."""
    on_error: Literal["stop", "skip"] = "stop"
    """At a bad record: stop, or skip and count it."""

    @model_validator(mode="after")
    def _require_a_weight_for_each(self) -> Self:
        if self.weights and len(self.weights) != len(self.train):
            raise ValueError(f"data.train has {len(self.train)} entries, so give as many in data.weights.")
        return self


class Model(SupervisedModel):
    _ASSEMBLY: ClassVar[tuple[str, ...]] = ("pretrained", "config", "tokenizer")

    pretrained: bool = True
    """false takes only the config of model.name, which may then be a config.json, and starts from new weights."""
    config: dict[str, Any] = Field(default={})
    """Changes to that config, as in model.config.n_layer=4."""
    tokenizer: ModelName | None = None
    """For new weights: where the tokenizer comes from, if not from model.name."""

    @model_validator(mode="after")
    def _refuse_what_needs_other_weights(self) -> Self:
        if self.pretrained and (self.config or self.tokenizer or self.name.endswith(".json")):
            raise ValueError(
                "A config or a tokenizer of your own has no pretrained weights. Add model.pretrained=false."
            )
        if not self.pretrained and self.lora.rank is not None:
            raise ValueError("LoRA adapts pretrained weights. Leave out model.lora.rank, or model.pretrained=false.")
        return self


class LmConfig(LanguageConfig):
    data: Data = Data()
    model: Model = Model()
    train: Train = Train(batch_size=8, epochs=1, lr=2e-4)
    optimizer: Optimizer = Optimizer(fused=True)

    def base_model(self) -> str | None:
        return self.model.name if self.model.pretrained else None
