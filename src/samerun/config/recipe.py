"""Finding a recipe by its name, and calling it."""

import importlib
import inspect
import sys
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from samerun.base.errors import ConfigError, suggestion
from samerun.config.parts import Parts
from samerun.config.schema import Config

_NAMES = ("classify", "segment", "diffusion", "dialogue", "lm", "preference", "grpo")
BUILT_IN = {name: f"samerun.recipes.{name}:build" for name in _NAMES}


@dataclass(frozen=True)
class Recipe:
    name: str
    build: Callable[..., Any]

    @classmethod
    def load(cls, name: str, beside: Path = Path()) -> "Recipe":
        """Import `name`: a built-in, `module:function` or `file.py:function`."""
        if not all(BUILT_IN.get(name, name).rpartition(":")):
            raise ConfigError(
                f"{name!r} is neither a recipe nor a config file. {suggestion(name, BUILT_IN)} "
                "A recipe of your own is written as my_module:build."
            )
        if name in BUILT_IN:
            return cls(name, importlib.import_module(BUILT_IN[name].removesuffix(":build")).build)
        return cls(name, import_function(name, "recipe", beside))

    @property
    def schema(self) -> type[Config]:
        """The class that `build`'s first parameter is annotated with, if that is a `Config`."""
        first = next(iter(inspect.signature(self.build).parameters), None)
        if first is None:
            raise ConfigError(f"The recipe {self.name} must take the config as its first argument.")
        try:
            kind = typing.get_type_hints(self.build).get(first)
        except (NameError, TypeError):
            kind = None
        return kind if isinstance(kind, type) and issubclass(kind, Config) else Config

    def parts(self, config: Config, preprocessing: Any = None) -> Parts:
        wants_it = preprocessing is not None and len(inspect.signature(self.build).parameters) > 1
        parts = self.build(config, preprocessing) if wants_it else self.build(config)
        if not isinstance(parts, Mapping) or "model" not in parts:
            raise ConfigError(
                f"The recipe {self.name} must return sr.Parts(model=..., train=..., ...) or a dict with those "
                f"keys, and returned a {type(parts).__name__} with no model."
            )
        for key in parts:
            if key not in Parts.__annotations__:
                public = [name for name in Parts.__annotations__ if not name.startswith("_")]
                raise ConfigError(f"The recipe {self.name} returned {key!r}. {suggestion(key, public)}")
        return cast(Parts, parts)


def import_function(name: str, kind: str, beside: Path = Path()) -> Any:
    """A user's `module:function` or `file.py:function`. `kind` says what it is for."""
    given, _, function = name.rpartition(":")
    module_name = _make_importable(given, beside)
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise  # the module was found, and one of its own imports was not
        raise ConfigError(
            f"Cannot find the module {module_name!r} of the {kind} {name!r}. Put it in the working "
            f"directory or beside the config, or give its path, as in folder/{module_name}.py:{function}."
        ) from None
    if not callable(getattr(module, function, None)):
        functions = [key for key, value in vars(module).items() if inspect.isfunction(value)]
        raise ConfigError(f"{module_name} has no function {function!r}. {suggestion(function, functions)}")
    return getattr(module, function)


def _make_importable(module: str, beside: Path) -> str:
    if module.endswith(".py"):
        file = Path(module) if Path(module).exists() else beside / module
        sys.path.insert(0, str(file.parent.absolute()))
        return file.stem
    sys.path[:0] = [str(beside.absolute()), str(Path.cwd())]
    return module.lstrip(".")
