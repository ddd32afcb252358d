"""The optimizer that a config describes, or those that its recipe has made."""

import inspect
import logging
from typing import Any

import torch

from samerun.base.errors import ConfigError
from samerun.config.parts import Parts
from samerun.config.schema import Config
from samerun.training.optimizers import by_name

logger = logging.getLogger(__name__)

_CLASSES: dict[str, Any] = {"adamw": torch.optim.AdamW, "adam": torch.optim.Adam, "sgd": torch.optim.SGD}


def of_recipe(config: Config, parts: Parts) -> Any:
    if (own := parts.get("optimizer")) is None:
        return _CLASSES[config.optimizer.name](parts["model"].parameters(), **options_of(config))
    _warn_of_unused_keys(config, own)
    return own


def options_of(config: Config) -> dict[str, Any]:
    options = {key: value for key, value in config.optimizer if key != "name" and value is not None}
    accepted = inspect.signature(_CLASSES[config.optimizer.name]).parameters
    if unknown := [key for key in options if key not in accepted]:
        raise ConfigError(
            f"optimizer.{unknown[0]} is not an option of {config.optimizer.name}. "
            "Leave it out, or change optimizer.name."
        )
    return {"lr": config.train.lr, **options}


def _warn_of_unused_keys(config: Config, own: Any) -> None:
    """Of each key that the user has changed, and whose value none of the recipe's optimizers has."""
    groups = [
        {"name": type(optimizer).__name__.lower(), **options}
        for optimizer in by_name(own).values()
        for options in (optimizer.defaults, *optimizer.param_groups)
    ]
    for section, key in [("train", "lr"), *(("optimizer", key) for key, _ in config.optimizer)]:
        value, default = config[section][key], type(config[section]).model_fields[key].default
        if value != default and all(group.get(key) != value for group in groups):
            logger.warning(
                "The recipe makes its own optimizers, and none of them has %s=%s. If it should, read config.%s in "
                "the recipe.",
                *(f"{section}.{key}", value, f"{section}.{key}"),
            )
