"""The identity of an experiment: the settings that decide its result, with files identified by their content."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from samerun.base import nested
from samerun.checkpoint.finding import locate_weights
from samerun.checkpoint.sealed import sha256
from samerun.config.schema import Config
from samerun.readers.datasets import parts_of

_HASHED_KEYS: Any = {
    "train": True,
    "optimizer": True,
    "checkpoints": {"best", "mode"},
    # The other handlers only observe, so they do not change the experiment.
    "handlers": {"early_stopping", "reduce_on_plateau", "ema", "skip_non_finite", "roll_back_on_spike", "freeze"},
}


def recipe_settings(config: Config, fingerprint: str | None) -> dict[str, Any]:
    """The keys under `data`, `model` and the like, with each path replaced by a hash of its content."""
    values = config.model_dump(mode="json")
    identify = _content_hash if fingerprint is None else lambda path: "a file"
    data = nested.map_leaves(lambda value: identify(Path(value)) if _is_path(value) else value, values["data"])
    data |= {"content": fingerprint} if fingerprint else {}
    others = {name: nested.map_leaves(_model_hash, values[name]) for name in ("model", *config._EXPERIMENT)}
    return {"recipe": _short_name(config.recipe), **_dotted({"data": data, **others})}


def run_name(config: Config, settings: dict[str, Any]) -> str:
    """The name of the automatic run folder. `settings` is the result of `recipe_settings`."""
    shared = _dotted(config.model_dump(mode="json", include=_HASHED_KEYS))
    if config.train.init_from is not None:
        shared["train.init_from"] = _content_hash(locate_weights(config.train.init_from))
    return f"{_short_name(config.recipe)}-{json_hash(without_unset(shared | settings))[:8]}"


def without_unset(settings: dict[str, Any]) -> dict[str, Any]:
    """So that a key added in a later version renames no folder. For `no_decay`, an empty list is not the default."""
    return {
        key: value
        for key, value in settings.items()
        if value is not None and (value != [] or key == "optimizer.no_decay")
    }


def command(config: Config) -> dict[str, Any]:
    """The keys that name the automatic run folder, with paths as they were given."""
    own = dict.fromkeys(("data", "model", *config._EXPERIMENT), True)
    return _dotted(config.model_dump(mode="json", include=_HASHED_KEYS | own))


def _dotted(sections: dict[str, Any]) -> dict[str, Any]:
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


def _short_name(recipe: str) -> str:
    module, _, function = recipe.rpartition(":")
    words = [Path(module).name.removesuffix(".py"), "" if function == "build" else function]
    return re.sub(r"[^\w.]+", "-", " ".join(words).strip())


def _is_path(value: Any) -> bool:
    with suppress(OSError, ValueError):  # the text is too long or otherwise not a valid path
        return isinstance(value, str) and value.strip("./~ ") != "" and parts_of(Path(value))[0].exists()
    return False


def _model_hash(value: Any) -> Any:
    """A model's folder may move between starts, but its weights and config may not change."""
    if not (_is_path(value) and Path(value).is_absolute()):
        return value
    return _content_hash(Path(value), ["*.safetensors", "*/*.safetensors", "config.json", "*/config.json"])


def _content_hash(path: Path, patterns: Sequence[str] = ("**/*",)) -> str:
    if not path.is_dir():
        return f"content {sha256(path)[:16]}" if path.is_file() else str(path)
    files = (file for pattern in patterns for file in path.glob(pattern) if file.is_file())
    return f"content {json_hash({file.relative_to(path).as_posix(): sha256(file) for file in files})[:16]}"


def json_hash(values: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
