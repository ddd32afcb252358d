"""The keys of `grpo`."""

import re
from typing import Annotated, Any, ClassVar, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from samerun import Section
from samerun.config.schema import Checkpoints, Train
from samerun.config.section import Count, ModelName
from samerun.recipes.language.config import PostTrainingConfig, PromptData, Sampling


def _as_list(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


class Method(Section):
    reward: Annotated[list[ModelName], BeforeValidator(_as_list)] = Field(default=[])
    """exact_match, regex, a reward model or its run, my_module:function, or a list of them, which are added up."""
    answer: str = "answer"
    """For exact_match: the field with the right answer, or with a list of them."""
    pattern: str | None = None
    """For regex: what a reply must contain. If it has a group, exact_match compares only that part of a reply."""
    generations: int = Field(default=8, ge=2)
    """Replies that are sampled for each prompt in training."""
    valid_generations: Count = 1
    """The same, in evaluation."""
    beta: float = Field(default=0.0, ge=0)
    """The weight of the KL divergence from the model that the run starts from."""

    @field_validator("pattern")
    @classmethod
    def _require_valid_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"It is no regular expression: {error}.") from None
        return pattern


class GrpoConfig(PostTrainingConfig):
    _EXPERIMENT: ClassVar[tuple[str, ...]] = ("method", "sampling")

    data: PromptData = PromptData()
    method: Method = Method()
    sampling: Sampling = Sampling(temperature=1.0)
    train: Train = Train(batch_size=8, epochs=1, lr=1e-6)
    checkpoints: Checkpoints = Checkpoints(best="reward")

    @model_validator(mode="after")
    def _refuse_to_watch_the_loss(self) -> Self:
        if self.handlers.roll_back_on_spike is not None:
            raise ValueError(
                "GRPO's loss jitters around 0 and says nothing of progress, so handlers.roll_back_on_spike would see "
                "spikes in a sound run. Leave it out."
            )
        return self

    def dependent_defaults(self) -> dict[str, Any]:
        return super().dependent_defaults() | {"train": {"lr": 1e-6 if self.model.lora.rank is None else 2e-5}}

    def code_named(self) -> dict[str, list[str]]:
        return {"method.reward": self.method.reward} if any(map(is_function, self.method.reward)) else {}


def is_function(reward: str) -> bool:
    return re.fullmatch(r".+:\w+", reward) is not None
