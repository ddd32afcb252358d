"""The `README.md` of an export, in the form that the Hugging Face hub shows as a model card."""

import json
import re
import shlex
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from samerun.base import nested
from samerun.base.dotted import dotted, spelled
from samerun.base.errors import ConfigError
from samerun.config import loading
from samerun.config.schema import Config
from samerun.experiments.trained import TrainedRun
from samerun.tracking.history import evaluation_at

# Where a run is kept and who watches it decide nothing, and may name private servers.
_LEFT_OUT = ("run_dir", "checkpoints.mirror", "trackers.", "handlers.time_limit", "runtime.log_level")


def model_card(run: TrainedRun, is_adapter: bool) -> str:
    record, settings = run.folder.read_record(), _settings(run.saved_config)
    base = run.saved_config.base_model()
    is_on_hub = base is not None and not Path(base).is_absolute()
    relation = {"base_model": base, "base_model_relation": "adapter" if is_adapter else "finetune"}
    header = (relation if is_on_hub else {}) | {"tags": ["samerun", str(run.config.recipe)]}
    origin = f"from the base model {_code(_portable(base))}" if base else "from new weights, with no base model"
    if start := run.saved_config.train.init_from:
        origin = f"on from the weights in {_code(_portable(str(start)))}" + f", which are {origin}" * bool(base)
    versions = ", ".join(f"{name} {number}" for name, number in record.get("versions", {}).items())
    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# {'An adapter' if is_adapter else 'A model'} trained with the recipe {_code(run.config.recipe)}",
        f"It was trained {origin}. These are the weights after step {run.step}.",
        "## Data",
        _data(record, run.parts.get("preprocessing")),
        "## Metrics",
        _metrics(run),
        "## Repeating the run",
        _block(_command(run.saved_config, run.recipe_name, record)),
        f"It ran with {versions or 'unknown versions'}. The command needs the same files at the same paths.",
        *_changes(record),
        "## Settings",
        _table(["Key", "Value"], [(key, spelled(value)) for key, value in settings.items() if value not in (None, [])]),
    ]
    return "\n\n".join(sections) + "\n"


def _data(record: Mapping[str, Any], preprocessing: Any) -> str:
    """Without the examples of each change, which quote the data."""
    data, known = record.get("data", {}), record.get("settings", {})
    lines = [
        f"Training: {data.get('train') or known.get('data_length', 'unknown') + ' examples'}",
        f"Validation: {data.get('valid') or known.get('valid_length', 'none')}",
        *(f"Fingerprint of the content: {_code(known[key])}" for key in known if key == "data.content"),
        *(_code(re.sub(r"(: [\d,]+) \(.*", r"\1", change, flags=re.DOTALL)) for change in data.get("changes", ())),
    ]
    for target, scale in preprocessing.get("scales", {}).items() if isinstance(preprocessing, dict) else ():
        lines.append(f"The model's output for {_code(target)} is (value - {scale['mean']!r}) / {scale['std']!r}")
    return "\n".join(f"- {line}" for line in lines)


def _metrics(run: TrainedRun) -> str:
    measured = evaluation_at(run.folder.history, run.step)
    is_single = {name: not re.search(r"/\d+/\d+$", name) for name in measured}  # not an entry of a matrix
    rows = [(name, f"{x:.6g}") for name, x in measured.items() if isinstance(x, int | float) and is_single[name]]
    return _table(["Validation metric", "Value"], rows) if rows else "These weights were not evaluated."


def _command(config: Config, recipe: str, record: Mapping[str, Any]) -> str:
    """Each setting is left out if the config is the same without it."""
    schema, wanted = type(config), _settings(config)

    def gives_the_same(words: Iterable[str]) -> bool:
        with suppress(ConfigError):
            values = loading.apply_overrides({"recipe": config.recipe}, list(words), schema)
            return _settings(loading.validate(values, schema)) == wanted
        return False

    words = [_override(key, value, schema) for key, value in wanted.items() if key != "recipe"]
    for word in reversed(list(words)):
        if gives_the_same(others := [each for each in words if each != word]):
            words = others
    processes = record["starts"][-1]["layout"].get("processes", 1) if record.get("starts") else 1
    words = [word.replace("${", "\\${") for word in words] + [f"--procs={processes}"] * (processes > 1)
    return shlex.join(["samerun", "train", recipe, *words])


def _override(key: str, value: Any, schema: type[Config]) -> str:
    """A text that would be read as something else, such as a number, is quoted."""
    with suppress(ConfigError):
        if _flat(loading.apply_overrides({}, [word := f"{key}={spelled(value)}"], schema)) == {key: value}:
            return word
    return f"{key}={json.dumps(value, ensure_ascii=False)}"


def _changes(record: Mapping[str, Any]) -> list[str]:
    starts = record.get("starts", ())
    rows = [(start["step"], name, *pair) for start in starts for name, pair in start.get("changes", {}).items()]
    note = "Settings were changed during the run. The command has only the last, so it gives other weights."
    return [note, _table(["After step", "Setting", "Was", "Became"], rows)] if rows else []


def _settings(config: Config) -> dict[str, Any]:
    values = nested.map_leaves(_portable, config.model_dump(mode="json"))
    return {key: value for key, value in _flat(values).items() if not key.startswith(_LEFT_OUT)}


def _flat(values: Mapping[str, Any]) -> dict[str, Any]:
    """A dict whose keys are no plain names, such as labels, cannot be given key by key."""
    return dotted(values, lambda section: bool(section) and all(str(name).isidentifier() for name in section))


def _portable(value: Any) -> Any:
    """A path within the working directory is relative to it."""
    return value.removeprefix(f"{Path.cwd()}/") if isinstance(value, str) else value


def _table(head: list[str], rows: Iterable[Iterable[Any]]) -> str:
    cells = ([_code(cell).replace("|", "\\|") for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *cells))


def _code(value: Any) -> str:
    """Users' text goes in as code, so that it is never read as Markdown or HTML."""
    text = " ".join(str(value).splitlines())
    return f"{_fence(text, 1)} {text} {_fence(text, 1)}" if "`" in text or not text else f"`{text}`"


def _block(command: str) -> str:
    return f"{_fence(command, 3)}sh\n{command}\n{_fence(command, 3)}"


def _fence(text: str, least: int) -> str:
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
