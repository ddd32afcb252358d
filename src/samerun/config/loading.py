"""Loading a validated config from a recipe name or a file plus `key=value` overrides, and saving it as YAML."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel, ValidationError

from samerun.base import nested
from samerun.base.errors import ConfigError
from samerun.config import keys
from samerun.config.recipe import BUILT_IN, Recipe
from samerun.config.schema import Config
from samerun.config.section import section_of
from samerun.readers import text

_MAX_BYTES, _MAX_DEPTH, _MAX_VALUES = 1 << 20, 32, 10_000
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


def find_recipe(source: str, overrides: Sequence[str] = ()) -> tuple[Recipe, dict[str, Any], Path]:
    """The recipe, the config's values and its folder. `source` is a recipe's name or a config file."""
    path = Path(source).expanduser()
    if source in BUILT_IN or not (path.suffix.lower() in _CONFIG_SUFFIXES or path.exists()):
        values, folder = {"recipe": source}, Path()
    elif path.is_dir():
        raise ConfigError(f"{source} is a folder. To repeat a run, name its config: {path / 'config.yaml'}.")
    else:
        values, folder = read_config(path), path.parent
    named = [value for key, value in map(_split, overrides) if key == "recipe"]
    name = named[-1] if named else values.get("recipe")
    if not isinstance(name, str):
        raise ConfigError(f"{source} names no recipe. Add a line such as 'recipe: classify'.")
    return Recipe.load(name, folder), values, folder


def load_config(source: str, overrides: Sequence[str]) -> tuple[Recipe, Config]:
    recipe, values, folder = find_recipe(source, overrides)
    try:
        linked = OmegaConf.create(apply_overrides(values, overrides, recipe.schema))
        resolved = OmegaConf.to_container(linked, resolve=True)
    except OmegaConfBaseException as error:
        raise _bad_reference(error) from None
    return recipe, validate(resolved, recipe.schema, folder)


def read_config(path: Path) -> dict[str, Any]:
    """The file's keys as plain data. References such as `${train.seed}` are left as they are."""
    # Text copied from a web page often has no-break spaces.
    with text.opened(path) as file:
        if len(raw := file.read(_MAX_BYTES + 1)) > _MAX_BYTES:
            raise _not_a_config(path, "has over 1 MB, which is too large for a config")
    content = text.decode(raw, path).replace("\u00a0", " ")
    try:
        if path.suffix.lower() == ".json":
            values = _bounded(json.loads(content, object_pairs_hook=lambda pairs: _unique_keys(pairs, path)), path)
        elif isinstance(_bounded(yaml.safe_load(content), path), dict):  # safe_load also refuses object tags
            values = OmegaConf.to_container(OmegaConf.create(content))
        else:
            values = None
    except json.JSONDecodeError as error:
        raise ConfigError(f"{path}, line {error.lineno}, is not valid JSON: {error.msg}.") from None
    except ConfigError:
        raise
    except OmegaConfBaseException as error:
        raise _bad_reference(error) from None
    except (yaml.YAMLError, ValueError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        place = f"{path}, line {mark.line + 1}," if mark else str(path)
        fix = " Indent with spaces, not tabs." if "\\t" in str(problem) else ""
        raise ConfigError(f"{place} is not valid YAML: {problem}.{fix}") from None
    except RecursionError:
        raise ConfigError(f"{path} is nested too deeply to be a config.") from None
    if not isinstance(values, dict):
        raise _not_a_config(path, "is not a config, which has keys such as 'recipe: classify'")
    config: dict[str, Any] = {}
    for key, value in values.items():
        if value is not None or key == "run_dir":  # a section whose keys are all commented out is null
            _assign(config, str(key), value)
    return config


def _bounded(values: Any, path: Path) -> Any:
    """Limits size and depth: a few lines of YAML aliases can expand to billions of values."""
    level, count = [values], 0
    for _ in range(_MAX_DEPTH + 1):
        containers = [each for each in level if isinstance(each, dict | list)]
        if (count := count + sum(map(len, containers))) > _MAX_VALUES:
            raise ConfigError(f"{path} stands for over {_MAX_VALUES:,} values. Keep data in a file of its own.")
        if not (level := [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]):
            return values
    raise RecursionError


def _not_a_config(path: Path, problem: str) -> ConfigError:
    return ConfigError(
        f"{path} {problem}. To train on a table: samerun train classify data.train={path} data.target=COLUMN"
    )


def apply_overrides(values: dict[str, Any], overrides: Sequence[str], schema: type[Config]) -> dict[str, Any]:
    fields = keys.keys_of(schema)
    for key, written in map(_split, overrides):
        kind = fields[key].annotation if key in fields else None
        is_text = not written.startswith("[") if kind == list[str] else key in fields and _takes_only_text(kind)
        # String keys are not parsed as YAML, so that a column called 007 or no keeps its name.
        _assign(values, key, written if is_text and written not in ("null", "") else _parse_value(key, written))
    return values


def validate(values: Any, schema: type[Config], folder: Path = Path()) -> Config:
    try:
        config = schema.model_validate(_with_defaults(values, schema), context={"folder": folder})
        if dependent := {name: own | values.get(name, {}) for name, own in config.dependent_defaults().items()}:
            return schema.model_validate(_with_defaults(values | dependent, schema), context={"folder": folder})
        return config
    except ValidationError as error:
        raise keys.explain(error, schema) from None


def _with_defaults(values: Any, schema: type[BaseModel]) -> Any:
    """Fills in a recipe's section defaults, such as `train = Train(lr=...)`, around the keys that a user set."""
    if not isinstance(values, dict):
        return values
    filled = dict(values)
    for name, field in schema.model_fields.items():
        given = values.get(name, {})
        is_off = field.default is None and name not in values
        if (section := section_of(field)) and isinstance(given, dict) and not is_off:
            chosen = field.default.model_dump(exclude_unset=True) if isinstance(field.default, BaseModel) else {}
            filled[name] = _with_defaults(chosen | given, section)
    return filled


def to_yaml(config: Config) -> str:
    return OmegaConf.to_yaml(_map_text(config.model_dump(mode="json"), "${", "\\${"))


def read_saved_config(path: Path) -> dict[str, Any]:
    """Reads what `to_yaml` wrote. References are not resolved, since a run's files are only data."""
    return dict(_map_text(read_config(path), "\\${", "${"))


def with_former_defaults(saved: dict[str, Any], schema: type[Config]) -> dict[str, Any]:
    """A saved config has every key of its version, so one that it lacks gets the value that was built in then."""
    return saved | {name: former | saved.get(name, {}) for name, former in schema._FORMER_DEFAULTS.items()}


def _map_text(values: Any, old: str, new: str) -> Any:
    return nested.map_leaves(lambda leaf: leaf.replace(old, new) if isinstance(leaf, str) else leaf, values)


def _split(override: str) -> tuple[str, str]:
    key, equals, value = override.partition("=")
    if not (equals and key.strip()):
        raise ConfigError(f"{override!r} is not a setting. Write key=value with no spaces, as in train.lr=0.01.")
    return key.strip(), value


def _parse_value(key: str, written: str) -> Any:
    try:
        holder: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={written}"]))
    except (yaml.YAMLError, OmegaConfBaseException):
        if written.startswith(("[", "{", "'", '"')):
            raise ConfigError(f"Cannot read the value in {key}={written}. Check its brackets and quotes.") from None
        return written
    return holder["value"]


def _assign(values: dict[str, Any], dotted: str, value: Any) -> None:
    """Set a key. A dict is merged into the section that is there."""
    name, _, rest = dotted.partition(".")
    if not rest and not (isinstance(value, dict) and isinstance(values.get(name), dict)):
        values[name] = value
        return
    if not isinstance(values.get(name), dict):
        values[name] = {}
    for key, inner in [(rest, value)] if rest else value.items():
        _assign(values[name], str(key), inner)


def _takes_only_text(kind: Any) -> bool:
    options = [getattr(option, "__origin__", option) for option in get_args(kind) or [kind]]
    return getattr(kind, "__origin__", None) is not list and all(each in (str, Path, type(None)) for each in options)


def _unique_keys(pairs: list[tuple[str, Any]], path: Path) -> dict[str, Any]:
    names = [name for name, _ in pairs]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise ConfigError(f"{path} has the key {repeated[0]!r} twice. Keep one.")
    return dict(pairs)


def _bad_reference(error: OmegaConfBaseException) -> ConfigError:
    reason = str(error).splitlines()[0]
    return ConfigError(f"Cannot work out {error.full_key}: {reason}. For the characters themselves, write \\${{.")
