"""Listing the keys of a config class, and explaining mistakes in the keys that a user gave."""

import logging
from collections.abc import Collection
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from samerun.base.errors import ConfigError, closest, listing
from samerun.config.schema import Config
from samerun.config.section import UntypedSection, keys_read, section_of

logger = logging.getLogger(__name__)

# What other trainers call our keys.
_ALIASES = {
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
        else:  # a union type gives one error per member, and the first is enough
            name = next((key for key in keys if f"{name}.".startswith(f"{key}.")), name)
            problems.setdefault(name, _invalid(name, each, keys.get(name)))
    return ConfigError("\n".join(problems.values()))


def require_all_read(config: Config) -> None:
    """Call it after `build`: a key in an untyped section that the recipe never read is probably a typo."""
    known = keys_of(type(config))
    for name, section in config:
        if not isinstance(section, UntypedSection):
            continue
        asked = keys_read(section)
        for key in sorted(set(section) - asked):
            if likely := _likely_key(f"{name}.{key}", [*known, *(f"{name}.{other}" for other in asked)]):
                raise ConfigError(f"The recipe does not read {name}.{key}. Did you mean {likely}?")
            logger.warning("The recipe did not read %s.%s while it was built.", name, key)


def _unknown(name: str, value: Any, keys: Collection[str]) -> str:
    section = name.rpartition(".")[0]
    likely = _likely_key(name, keys)
    if likely is None and isinstance(value, dict) and value:
        inner, inner_value = next(iter(value.items()))
        return _unknown(f"{name}.{inner}", inner_value, keys)
    if likely is not None:
        return f"There is no key {name}. Did you mean {likely}?"
    siblings = [key.removeprefix(f"{section}.") for key in keys if key.startswith(f"{section}.")]
    if siblings:
        return f"There is no key {name}. The keys under {section} are: {listing(siblings, most=30)}."
    return f"There is no key {name}. A config has: {listing(dict.fromkeys(key.partition('.')[0] for key in keys))}."


def _likely_key(name: str, keys: Collection[str]) -> str | None:
    """Prefers the same name in another section, then a similar name in this section, then one anywhere."""
    section, _, leaf = name.rpartition(".")
    if _ALIASES.get(leaf) in keys:
        return _ALIASES[leaf]
    full_names: dict[str, dict[str, None]] = {}  # full names of keys and sections, by their last component
    for words in (key.split(".") for key in keys):
        for depth, word in enumerate(words, 1):
            full_names.setdefault(word, {})[".".join(words[:depth])] = None
    siblings = {word: path for word in full_names if (path := f"{section}.{word}".lstrip(".")) in full_names[word]}
    if leaf not in full_names and (match := closest(leaf, siblings)):
        return siblings[match]
    match = closest(leaf, full_names)
    return " or ".join(full_names[match]) if match else None


def _invalid(name: str, error: Any, field: FieldInfo | None) -> str:
    about = f" Its help says: {field.description}" if field is not None and field.description else ""
    if error["type"] == "missing" and len(error["loc"]) == name.count(".") + 1:
        return f"{name} has no default, so add {name}=VALUE.{about}"
    if error["type"] == "value_error":
        reason = str(error["ctx"]["error"])
        if name == "optimizer":  # its keys depend on its class, and its own check names them
            return reason
        return name + reason.removeprefix("It") if reason.startswith("It ") else f"{name}: {reason}".lstrip(": ")
    return f"{name} cannot be {error['input']!r}: {error['msg'].replace('Input', 'it', 1)}.{about}"
