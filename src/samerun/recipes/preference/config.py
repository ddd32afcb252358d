"""The keys of `preference`."""

from typing import Any, ClassVar, Literal

from pydantic import Field

from samerun import Section
from samerun.config.schema import Train
from samerun.recipes.language.config import ChatData, PostTrainingConfig


class Method(Section):
    loss: Literal["dpo", "ipo", "simpo", "kto", "reward"] = "dpo"
    """dpo, ipo, simpo, kto (which also takes replies with a label), or reward to train a reward model."""
    beta: float = Field(default=0.1, gt=0)
    """The higher it is, the closer the model stays to its reference. For simpo the default is 2."""
    gamma: float = Field(default=0.5, ge=0)
    """For simpo: the margin by which the chosen reply should win."""
    undesirable_weight: float = Field(default=1.0, gt=0)
    """For kto: the weight of a bad reply, where that of a good one is 1."""

    @property
    def has_reference(self) -> bool:
        return self.loss in ("dpo", "ipo", "kto")


class PreferenceConfig(PostTrainingConfig):
    _EXPERIMENT: ClassVar[tuple[str, ...]] = ("method",)

    data: ChatData = ChatData()
    method: Method = Method()
    train: Train = Train(batch_size=8, epochs=1, lr=1e-6)

    def dependent_defaults(self) -> dict[str, Any]:
        """A reward model has a new layer to learn. The other losses only nudge a model that is trained already."""
        lr = 1e-5 if self.method.loss == "reward" else 1e-6
        own = {"train": {"lr": lr if self.model.lora.rank is None else round(20 * lr, 9)}}
        return super().dependent_defaults() | own | ({"method": {"beta": 2.0}} if self.method.loss == "simpo" else {})
