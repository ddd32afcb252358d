"""The keys of a config class: listing them, and saying what is wrong with the ones that were given."""

import logging
from collections.abc import Collection
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from samerun.base.errors import ConfigError, closest, listing
from samerun.config.schema import Config
from samerun.config.section import OpenSection, asked_for, section_of

logger = logging.getLogger(__name__)

# What other trainers call our keys.
_ELSEWHERE = {
    "learning_rate": "train.lr",
    "max_epochs": "train.epochs",
    "num_epochs": "train.epochs",
    "num_train_epochs": "train.epochs",
    "max_steps": "train.steps",
    "scheduler": "train.schedule",
    "warmup_steps": "train.warmup",
    "gradient_clip_val": "train.max_grad_norm",
    "gradient_accumulation_steps": "runtime.micro_batch_size",
    "precision": "runtime.mixed_precision",
    "output_dir": "run_dir",
    "label": "data.target",
}


def keys_of(section: type[BaseModel], prefix: str = "") -> dict[str, FieldInfo]:
    """Every key that takes a value, by its dotted name."""
    found: dict[str, FieldInfo] = {}
    for name, field in section.model_fields.items():
        if inner := section_of(field):
            found |= keys_of(inner, f"{prefix}{name}.")
        else:
            found[prefix + name] = field
    return found


def explain(error: ValidationError, schema: type[Config]) -> ConfigError:
    keys, problems = keys_of(schema), dict[str, str]()
    for each in error.errors():
        path, value = [str(part) for part in each["loc"]], each["input"]
        name = ".".join(path)
        if each["type"] == "extra_forbidden":
            problems[name] = _unknown(name, value, keys)
        elif each["type"] == "model_type":
            inside = [key for key in keys if key.startswith(f"{name}.")]
            problems[name] = f"{name} is a section, and cannot be {value!r}. Set one of its keys: {listing(inside)}."
        else:  # of a value that may have several types, the first complaint will do
            name = next((key for key in keys if f"{name}.".startswith(f"{key}.")), name)
            problems.setdefault(name, _invalid(name, each, keys.get(name)))
    return ConfigError("\n".join(problems.values()))


def require_all_read(config: Config) -> None:
    """After a recipe with untyped sections is built: a key that it never asked for is probably a mistake."""
    known = keys_of(type(config))
    for name, section in config:
        if not isinstance(section, OpenSection):
            continue
        asked = asked_for(section)
        for key in sorted(set(section) - asked):
            if meant := _meant(f"{name}.{key}", [*known, *(f"{name}.{other}" for other in asked)]):
                raise ConfigError(f"The recipe does not read {name}.{key}. Did you mean {meant}?")
            logger.warning("The recipe did not read %s.%s while it was built.", name, key)


def _unknown(name: str, value: Any, keys: Collection[str]) -> str:
    section = name.rpartition(".")[0]
    meant = _meant(name, keys)
    if meant is None and isinstance(value, dict) and value:
        inner, inner_value = next(iter(value.items()))
        return _unknown(f"{name}.{inner}", inner_value, keys)
    if meant is not None:
        return f"There is no key {name}. Did you mean {meant}?"
    beside = [key.removeprefix(f"{section}.") for key in keys if key.startswith(f"{section}.")]
    if beside:
        return f"There is no key {name}. The keys under {section} are: {listing(beside, most=30)}."
    return f"There is no key {name}. A config has: {listing(dict.fromkeys(key.partition('.')[0] for key in keys))}."


def _meant(name: str, keys: Collection[str]) -> str | None:
    """The same name in another section, else a close one in this section, else a close one anywhere."""
    section, _, leaf = name.rpartition(".")
    if _ELSEWHERE.get(leaf) in keys:
        return _ELSEWHERE[leaf]
    places: dict[str, dict[str, None]] = {}  # of keys and of sections, by the last part of their names
    for words in (key.split(".") for key in keys):
        for depth, word in enumerate(words, 1):
            places.setdefault(word, {})[".".join(words[:depth])] = None
    beside = {word: path for word in places if (path := f"{section}.{word}".lstrip(".")) in places[word]}
    if leaf not in places and (match := closest(leaf, beside)):
        return beside[match]
    match = closest(leaf, places)
    return " or ".join(places[match]) if match else None


def _invalid(name: str, error: Any, field: FieldInfo | None) -> str:
    about = f" Its help says: {field.description}" if field is not None and field.description else ""
    if error["type"] == "missing" and len(error["loc"]) == name.count(".") + 1:
        return f"{name} has no default, so add {name}=VALUE.{about}"
    if error["type"] == "value_error":
        reason = str(error["ctx"]["error"])
        return name + reason.removeprefix("It") if reason.startswith("It ") else f"{name}: {reason}".lstrip(": ")
    return f"{name} cannot be {error['input']!r}: {error['msg'].replace('Input', 'it', 1)}.{about}"
