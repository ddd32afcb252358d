"""Describing an experiment before it runs: a recipe's keys, and the data it would see."""

import inspect
import json
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from samerun.base.dotted import dotted
from samerun.base.errors import ConfigError, listing
from samerun.cli.output import rows
from samerun.config.keys import keys_of
from samerun.config.loading import find_recipe
from samerun.config.schema import Config
from samerun.data.spec import describe
from samerun.experiments.experiment import Experiment, size_of
from samerun.modeling import quantized
from samerun.readers import changes


def recipe_help(source: str) -> str:
    recipe, values, _ = find_recipe(source)
    fields, given = keys_of(recipe.schema), {key: _format_value(value) for key, value in _flat(values).items()}
    defaults, known = defaults_of(recipe.schema), _section_defaults(recipe.schema)
    on: dict[str, str] = {}
    off: dict[str, str] = {}
    for key, field in fields.items():
        if key in ("data", "model"):  # untyped sections, whose keys only a config file can tell
            on |= {f"{name}={value}": "" for name, value in given.items() if name.startswith(f"{key}.")}
        elif key != "recipe":
            is_off = key not in given and known.get(key.rpartition(".")[0], "") is None
            (off if is_off else on)[f"{key}={given.get(key, defaults[key])}"] = field.description or ""
    about = (inspect.getdoc(recipe.build) or "").partition("\n")[0]
    return (
        f"\n{recipe.name}: {about}\n\nKeys, with their defaults:\n{rows(on, '  ')}\n\n"
        f"Off until one of their keys is set, or as in handlers.ema=true:\n{rows(off, '  ')}"
    )


def defaults_of(schema: type[Config]) -> dict[str, str]:
    """By key, as a command line spells them."""
    known = _section_defaults(schema)
    return {
        key: "(needed)"
        if field.is_required()
        else _format_value(known.get(key, field.get_default(call_default_factory=True)))
        for key, field in keys_of(schema).items()
    }


def _section_defaults(schema: type[Config]) -> dict[str, Any]:
    defaults = {name: field.get_default(call_default_factory=True) for name, field in schema.model_fields.items()}
    return _flat({name: each.model_dump() if isinstance(each, BaseModel) else each for name, each in defaults.items()})


def example(experiment: Experiment, index: int) -> str:
    train = describe(experiment.train)
    if train.is_stream:
        raise ConfigError("The training data is a stream, whose examples have no numbers. Leave --example out.")
    if index >= len(train.dataset):
        raise ConfigError(f"--example is {index}, and the examples are numbered from 0 to {len(train.dataset) - 1}.")
    return experiment.parts.get("_describe", lambda at: repr(train.dataset[at]))(index)


def format_summary(experiment: Experiment, summary: Mapping[str, Mapping[str, Any]]) -> str:
    shown = {split: size_of(facts) for split, facts in summary.items()}
    for name, value in summary["train"].items():
        if name not in ("examples", "skipped", "target_tokens", "shown", "changes"):
            shown[name.replace("_", " ")] = _format_fact(value)
    model = experiment.parts["model"]
    total = sum(map(quantized.size_of, model.parameters()))
    trained = sum(p.numel() for p in model.parameters() if p.requires_grad)
    of_which = f", of which {trained:,} train" if trained < total else ""
    shown["model"] = f"{type(model).__name__} with {total:,} parameters{of_which}"
    shown["run folder"] = str(experiment.folder().path)
    changed = "\n".join(map(changes.describe, experiment.changes))
    return "\n\n".join([rows(shown), *filter(None, [changed]), *summary["train"].get("shown", ())])


def _format_fact(value: Any) -> str:
    if isinstance(value, Mapping):
        value = [f"{name} ({_format_fact(item)})" for name, item in value.items()]
    return (listing(value, most=30) or "none") if isinstance(value, list) else str(value)


def _format_value(value: Any) -> str:
    plain = to_jsonable_python(value, fallback=str)
    text = plain if isinstance(plain, str) else json.dumps(plain, separators=(",", ":"))
    return f'"{text}"' if " " in text else text


def _flat(values: Mapping[str, Any]) -> dict[str, Any]:
    return dotted(values, lambda section: True)
