"""The `optimizer` section: a class of torch.optim by name, with that class's own options."""

import inspect
from typing import Annotated, Any, Self

import torch
from pydantic import ConfigDict, Field, field_validator, model_validator

from samerun.base.errors import suggestion
from samerun.config.section import Fraction, Names, Section

CLASSES: dict[str, Any] = {
    name.lower(): kind
    for name, kind in sorted(vars(torch.optim).items())
    if isinstance(kind, type) and issubclass(kind, torch.optim.Optimizer) and kind is not torch.optim.Optimizer
}
BIASES_AND_NORMS = ["bias", "norm"]

Beta = Annotated[float, Field(ge=0, lt=1)]


class Optimizer(Section):
    """Any other key is an option of the class, as in optimizer.amsgrad=true."""

    model_config = ConfigDict(extra="allow")

    name: str = "adamw"
    """A class of torch.optim, whose other options are keys too. muon leaves all but hidden matrices to AdamW."""
    weight_decay: float = Field(default=0.01, ge=0)
    """Applies to every parameter that no_decay does not name."""
    no_decay: Names | bool | None = None
    """Parts of the names of parameters without weight decay, or false for none; null is [bias, norm]."""
    betas: tuple[Beta, Beta] | None = None
    """For Adam and its kin; null is torch's default."""
    eps: Annotated[float, Field(gt=0)] | tuple[float | None, float] | None = None
    """null is torch's default."""
    momentum: Fraction | None = None
    """For sgd, rmsprop and muon; null is torch's default."""
    fused: bool | None = None
    """Use torch's fused kernel, which is faster on a large model; null is torch's default."""

    @field_validator("name")
    @classmethod
    def _require_a_class(cls, name: str) -> str:
        if name.lower() not in CLASSES:
            raise ValueError(f"It cannot be {name!r}. {suggestion(name, CLASSES)}")
        return name.lower()

    @field_validator("no_decay")
    @classmethod
    def _as_names(cls, value: Any) -> Any:
        return BIASES_AND_NORMS * value if isinstance(value, bool) else value

    @model_validator(mode="after")
    def _require_known_options(self) -> Self:
        known = options_of(self.name) | (options_of("adamw") if self.name == "muon" else {})
        for key, value in (self.model_extra or {}).items():
            if key in ("lr", "learning_rate"):
                raise ValueError(f"There is no key optimizer.{key}. Did you mean train.lr?")
            if key not in known:
                hint = suggestion(key, dict.fromkeys(["name", "no_decay", *known]))
                raise ValueError(f"There is no key optimizer.{key}, since {self.name} has no such option. {hint}")
            if isinstance(known[key], bool) and not isinstance(value, bool):
                raise ValueError(f"optimizer.{key} is true or false, and cannot be {value!r}.")
        return self


def options_of(name: str) -> dict[str, Any]:
    """Those of the class, with their defaults."""
    parameters = inspect.signature(CLASSES[name]).parameters
    return {key: each.default for key, each in parameters.items() if key not in ("params", "lr")}
