"""The keys of `dialogue`."""

import datetime
from typing import Annotated

from pydantic import BeforeValidator, Field

from samerun.recipes.config import Config, Optimizer, Train
from samerun.recipes.conversations.types import Reading
from samerun.recipes.section import Count, InputPath, Section

Paths = Annotated[
    list[InputPath], BeforeValidator(lambda value: value if isinstance(value, list) else [value] * bool(value))
]


class Data(Reading):
    train: Paths = Field(default=[])
    """Files, folders or globs of conversations; [] is a slice of the chitchat-dataset package."""
    valid: Paths = Field(default=[])
    """The same, to evaluate on; [] takes the file's own part, or holds out some conversations."""
    valid_fraction: float = Field(default=0.1, ge=0, lt=1)
    """The share of conversations to hold out; 0 for no evaluation."""
    max_length: Count | None = None
    """Tokens in a prompt and its reply; null is 1024, or the model's limit if that is lower."""
    max_history: int | None = Field(default=None, ge=1)
    """Turns before a reply, not exchanges; null is all that fit."""
    max_speakers: Count = 8
    """Speakers in an example that get a token of their own. The rest share one."""
    candidates: Count = 1
    """Replies to choose among in training. Above 1, a second head learns to pick the true one."""
    date: datetime.date = datetime.date(2025, 1, 1)
    """What a chat template takes for today."""


class Model(Section):
    name: str = "distilbert/distilgpt2"
    """A causal language model: its name on the Hugging Face hub, or its folder."""
    lm_weight: float = Field(default=1.0, ge=0)
    """Of the language loss, if there are candidates."""
    choice_weight: float = Field(default=1.0, ge=0)
    """Of the loss for choosing among the candidates."""


class DialogueConfig(Config):
    data: Data = Data()
    model: Model = Model()
    train: Train = Train(batch_size=8, epochs=2, lr=1e-4)
    optimizer: Optimizer = Optimizer(fused=True)
