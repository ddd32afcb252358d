"""The keys of `dialogue`."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from samerun import Section
from samerun.config.schema import Optimizer, Train
from samerun.config.section import Count, ModelName, Names, Paths
from samerun.readers.conversations.types import Format
from samerun.recipes.language.config import ChatData, ChatModel, LanguageConfig, SupervisedModel


class Columns(Section):
    conversation: Names = Field(default=[])
    """For a table: the columns that say which conversation a turn is in; [] guesses."""
    speaker: Names = Field(default=[])
    """The columns that say who speaks."""
    text: Names = Field(default=[])
    """The columns that say what is said."""
    order: Names = Field(default=[])
    """The columns to sort turns by; [] guesses, or keeps the order of the file."""


class Data(ChatData):
    format: Format | None = None
    """personachat, parlai, messages, sharegpt, alpaca, completions, dailydialog, table, irc, tree; null detects it."""
    columns: Columns = Columns()
    reply_as: Names = Field(default=[])
    """The speakers whose replies are learned; [] is the assistant or, where there is none, everybody."""
    subreddits: Names = Field(default=[])
    """For comment trees: the subreddits to read; [] is all."""
    replies: Literal["all", "op", "not_op"] = "all"
    """For comment trees: learn all replies, those of the post's author, or those of the others."""
    use_chat_template: bool | None = None
    """null uses one, but not for plain prompts and completions, or for single exchanges if the model has none."""
    train: Paths = Field(default=[])
    """Files, folders, globs or data sets of conversations; [] is a slice of the chitchat-dataset package."""
    max_speakers: Count = 8
    """Speakers in an example that get a token of their own. The rest share one."""
    candidates: Count = 1
    """Replies to choose among in training. Above 1, a second head learns to pick the true one."""
    word_f1: bool = False
    """Also generate every validation reply, and compare its words with the true one's."""
    max_reply_tokens: Count = 100
    """The longest reply that is generated in evaluation."""


class Model(SupervisedModel, ChatModel):
    _ASSEMBLY: ClassVar[tuple[str, ...]] = ("decoder", "chat_template")

    decoder: ModelName | None = None
    """A causal model such as GPT-2, to put after model.name as its decoder."""
    lm_weight: float = Field(default=1.0, ge=0)
    """The weight of the language modelling loss, if there are candidates."""
    choice_weight: float = Field(default=1.0, ge=0)
    """The weight of the loss for choosing among the candidates."""

    @model_validator(mode="after")
    def _refuse_to_freeze_new_layers(self) -> Self:
        if self.decoder is not None and self.lora.rank is not None:
            raise ValueError("The layers that join model.decoder to its encoder are new, so leave model.lora.rank out.")
        return self


class DialogueConfig(LanguageConfig):
    _FORMER_DEFAULTS: ClassVar[dict[str, dict[str, Any]]] = LanguageConfig._FORMER_DEFAULTS | {
        "data": {"on_unshown": "drop", "use_chat_template": True}
    }

    data: Data = Data()
    model: Model = Model()
    train: Train = Train(batch_size=8, epochs=2, lr=1e-4)
    optimizer: Optimizer = Optimizer(fused=True)
