"""The keys that every recipe for a language model has."""

import datetime
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from samerun import Config, Section
from samerun.config.schema import Lora, Optimizer, automatic_precision
from samerun.config.section import Count, Fraction, ModelName, Paths, model_folder
from samerun.readers.conversations.types import Role


class ChatData(Section):
    train: Paths = Field(default=[])
    """Files, folders, globs or data sets."""
    valid: Paths = Field(default=[])
    """The same, to evaluate on; [] takes the file's own split, or holds out some of data.train."""
    valid_fraction: float = Field(default=0.1, ge=0, lt=1)
    """The fraction to hold out; 0 for no evaluation."""
    max_length: Count | None = None
    """Tokens in a prompt and its reply; null is 1024, or the model's limit if that is lower."""
    max_history: int | None = Field(default=None, ge=1)
    """Turns before a reply, not exchanges; null is all that fit."""
    encoding: str | None = None
    """The encoding of a text file; null reads UTF-8, UTF-16, UTF-32 and Windows-1252."""
    roles: dict[str, Role] = Field(default={})
    """Maps a speaker to user, assistant, system or drop."""
    on_error: Literal["stop", "skip"] = "stop"
    """At a bad record: stop, or skip and count it."""
    on_unshown: Literal["stop", "drop"] | None = None
    """At reasoning or a tool's part that the chat template cannot show: stop, or drop and count it; null stops."""
    use_chat_template: bool | None = None
    """null uses the model's own, but for plain texts only if the model's run was trained with it."""
    date: datetime.date = datetime.date(2025, 1, 1)
    """The date that a chat template gets as today's."""


class Sampling(Section):
    max_tokens: Count = 256
    """The longest reply."""
    temperature: float = Field(default=0.0, ge=0)
    """Divides the logits; 0 takes the likeliest token."""
    top_p: Fraction = 1.0
    """Sample from the likeliest tokens that together have this probability."""
    top_k: int = Field(default=0, ge=0)
    """Sample from this many of the likeliest tokens; 0 is all."""
    seed: int | None = Field(default=None, ge=0)
    """Seeds the replies; null is train.seed."""


class LanguageModel(Section):
    # The keys that assemble a model from parts. They are reset when a complete export is opened.
    _ASSEMBLY: ClassVar[tuple[str, ...]] = ()

    name: ModelName = "distilbert/distilgpt2"
    """A model's name on the Hugging Face hub, its folder, or the run that trained it."""
    revision: str | None = None
    """A branch, tag or commit of model.name on the hub; null is main."""
    lora: Lora = Lora()
    dtype: Literal["float32", "bfloat16", "float16"] = "float32"
    """Of the frozen weights under LoRA: float32, bfloat16 or float16. Trained weights are always float32."""
    quantize: Literal["4bit"] | None = None
    """4bit holds the frozen weights under LoRA in four bits (QLoRA), through bitsandbytes."""
    router_weight: float | None = Field(default=None, ge=0)
    """For a mixture of experts: the weight of the loss that balances their load; null is that in its config."""

    @model_validator(mode="after")
    def _refuse_training_in_few_bits(self) -> Self:
        if self.dtype != "float32" and self.lora.rank is None:
            raise ValueError(
                "model.dtype is for frozen weights, and here all of them train. "
                "Set model.lora.rank, or use runtime.mixed_precision=bf16 instead."
            )
        if self.quantize and self.lora.rank is None:
            raise ValueError("Quantized weights cannot train. Add adapters, as in model.lora.rank=8.")
        return self


class ChatModel(LanguageModel):
    _ASSEMBLY: ClassVar[tuple[str, ...]] = ("chat_template",)

    chat_template: ModelName | None = None
    """A Jinja file, or a model whose template to use; null is the tokenizer's own."""


class SupervisedModel(LanguageModel):
    """For the recipes that learn given tokens."""

    label_smoothing: Fraction = 0.0
    """The fraction of each target that is spread over all tokens. Perplexity is measured without it."""
    teacher: ModelName | None = None
    """A model with the same vocabulary, or its run, whose predictions are learned (distillation)."""
    teacher_weight: Fraction | None = None
    """The teacher's share of the loss, with the rest on the data's own tokens; null is 1."""
    teacher_temperature: float | None = Field(default=None, gt=0)
    """Softens both models' predictions; null is 1."""

    @model_validator(mode="after")
    def _require_teacher(self) -> Self:
        if self.teacher is None and (self.teacher_weight, self.teacher_temperature) != (None, None):
            raise ValueError("There is no teacher. Name one in model.teacher.")
        return self


class LanguageConfig(Config):
    @model_validator(mode="after")
    def _refuse_two_kinds_of_half(self) -> Self:
        clashes = {"float16": ("bf16", "auto"), "bfloat16": ("fp16",)}
        if self.runtime.mixed_precision in clashes.get(self.model.dtype, ()):
            raise ValueError("model.dtype and runtime.mixed_precision name different half precisions. Choose one.")
        return self

    @model_validator(mode="after")
    def _refuse_to_split_quantized_weights(self) -> Self:
        runtime = self.runtime
        if self.model.quantize and (runtime.shard or runtime.shard_size or runtime.tensor_parallel > 1):
            raise ValueError(
                "Quantized weights cannot be split over processes. Leave out runtime.shard, runtime.shard_size and "
                "runtime.tensor_parallel, so that each process has the whole model."
            )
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


class PromptData(ChatData):
    field: str | None = None
    """The key of a record's prompt; null looks for prompt, messages, conversations, instruction, question and text."""


class PostTrainingConfig(LanguageConfig):
    model: ChatModel = ChatModel()
    optimizer: Optimizer = Optimizer(fused=True, weight_decay=0.0)

    @model_validator(mode="after")
    def _start_from_a_whole_model(self) -> Self:
        """The model that a run starts from is also its reference, and brings its tokenizer and its encoding."""
        if (start := self.train.init_from) is not None:
            self.model.name, self.model.revision, self.train.init_from = model_folder(start), None, None
        return self
