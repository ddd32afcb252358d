"""The base class of config sections, and the types of their keys."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic.fields import FieldInfo

from samerun.base.durations import Duration
from samerun.base.errors import ConfigError
from samerun.readers.datasets import is_on_hub, parts_of
from samerun.tracking.folder import RunFolder


class Section(BaseModel):
    """A group of keys with types and defaults. The string under a key is its help text."""

    model_config = ConfigDict(
        extra="forbid",
        validate_default=True,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        protected_namespaces=(),
    )

    def __getitem__(self, key: str) -> Any:
        return getattr(self, key)

    @field_validator("*", mode="before")
    @classmethod
    def _refuse_bool_for_other_types(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and {bool, Any}.isdisjoint([kind, *get_args(kind)]):
            raise ValueError(f"It cannot be {value}. If that is meant as text, such as no, put it in quotes.")
        return value


class Switches(Section):
    """Its subsections can be set to true, which turns them on with their defaults, or to false."""

    @model_validator(mode="before")
    @classmethod
    def _true_means_defaults(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        is_switch = {name: section_of(field) is not None for name, field in cls.model_fields.items()}
        return {
            name: ({} if value else None) if isinstance(value, bool) and is_switch.get(name) else value
            for name, value in values.items()
        }


class MissingKeyError(ConfigError, AttributeError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class UntypedSection(Mapping[str, Any]):
    """A section with no schema. It records which keys are read, so that a typo can be reported."""

    def __init__(self, name: str, values: Mapping[str, Any]) -> None:
        self._name = name
        self._values = dict(values)
        self._asked: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self._asked.add(key)
        if key not in self._values:
            raise MissingKeyError(
                f"The recipe needs {self._name}.{key}, and the config has {list(self._values) or 'nothing'} "
                f"under {self._name}. Add {self._name}.{key}=VALUE."
            )
        value = self._values[key]
        return UntypedSection(f"{self._name}.{key}", value) if isinstance(value, dict) else value

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):
            raise AttributeError(key)
        return self[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def keys_read(section: UntypedSection) -> set[str]:
    """Not a method, which would hide a user's key of the same name."""
    return section._asked


def _find_file(path: Path, info: ValidationInfo) -> Path:
    """Looks in the working directory, then beside the config. A local path becomes absolute, to work from anywhere."""
    path = path.expanduser()
    beside_config: Path = (info.context or {}).get("folder", Path()) / path
    if parts_of(beside_config)[0].exists() and not parts_of(path)[0].exists():
        return beside_config.absolute()
    return path if is_on_hub(path) else path.absolute()


def _find_model(name: str, info: ValidationInfo) -> str:
    """Resolves a local folder, or a run to its best or final model. A name on the Hugging Face hub stays."""
    path = _find_file(Path(name), info)
    return model_folder(path) if name and path.exists() else name


def model_folder(path: Path) -> str:
    if not (path.is_dir() and (run := RunFolder(path.resolve())).holds_run):
        return str(path)
    if run.is_live or not (exports := [each for each in (run.best, run.final) if each.is_dir()]):
        raise ValueError(f"The run {path} has not finished. Let it finish, or name a samerun export of it.")
    return str(exports[0])


def duration(*, clock: bool = False, zero: bool = False, never: bool = False) -> AfterValidator:
    def check(value: str | int) -> str | int:
        if not (never and value == "never"):
            Duration.parse(value, "It", clock=clock, zero=zero)
        return value

    return AfterValidator(check)


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [name.strip() for name in value.split(",")]
    return [] if value is None else [value] if isinstance(value, int) else value


def untyped_section(name: str) -> Any:
    def wrap(values: Any) -> UntypedSection:
        if not isinstance(values, Mapping):
            raise ValueError(f"It must hold keys, as in {name}.KEY=VALUE.")
        return UntypedSection(name, values)

    return Field(default_factory=dict), AfterValidator(wrap), PlainSerializer(lambda section: section._values)


def section_of(field: FieldInfo) -> type[BaseModel] | None:
    """The section that a field holds, or may hold."""
    kinds = get_args(field.annotation) if type(None) in get_args(field.annotation) else [field.annotation]
    return next((kind for kind in kinds if isinstance(kind, type) and issubclass(kind, BaseModel)), None)


Period = Annotated[int | str, duration(zero=True)]
InputPath = Annotated[Path, AfterValidator(_find_file)]
Paths = Annotated[
    list[InputPath], BeforeValidator(lambda value: value if isinstance(value, list) else [value] * bool(value))
]
ModelName = Annotated[str, AfterValidator(_find_model)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
Count = Annotated[int, Field(ge=1)]
ImageSize = Annotated[
    tuple[Count, Count] | None, BeforeValidator(lambda value: (value, value) if type(value) is int else value)
]
Fraction = Annotated[float, Field(ge=0, le=1)]
