"""The typed keys that every recipe has. A recipe subclasses `Config` to type its `data` and `model`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    ValidationInfo,
    field_validator,
)

from samerun.base.durations import Duration
from samerun.base.errors import ConfigError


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
    def _refuse_yes_for_one(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and {bool, Any}.isdisjoint([kind, *get_args(kind)]):
            raise ValueError(f"It cannot be {value}. If that is meant as text, such as no, put it in quotes.")
        return value


class MissingKeyError(ConfigError, AttributeError, KeyError):
    def __str__(self) -> str:
        return str(self.args[0])


class OpenSection(Mapping[str, Any]):
    """The keys of a recipe that has not typed them. It notes what is asked for, so that a typo shows."""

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
        return OpenSection(f"{self._name}.{key}", value) if isinstance(value, dict) else value

    def __getattr__(self, key: str) -> Any:
        if key.startswith("_"):
            raise AttributeError(key)
        return self[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


def asked_for(section: OpenSection) -> set[str]:
    """A function, because a method's name would hide the user's key of the same name."""
    return section._asked


def _find_file(path: Path, info: ValidationInfo) -> Path:
    """Relative to the working directory, else to the config file. Absolute, so that it works from anywhere."""
    path = path.expanduser()
    beside_config = (info.context or {}).get("folder", Path()) / path
    return (beside_config if beside_config.exists() and not path.exists() else path).absolute()


def _duration(*, clock: bool = False, zero: bool = False, never: bool = False) -> AfterValidator:
    def check(value: str | int) -> str | int:
        if not (never and value == "never"):
            Duration.parse(value, "It", clock=clock, zero=zero)
        return value

    return AfterValidator(check)


def _as_list(value: Any) -> Any:
    if isinstance(value, str):
        return [name.strip() for name in value.split(",")]
    return [] if value is None else [value] if isinstance(value, int) else value


def _open(name: str) -> Any:
    def wrap(values: Any) -> OpenSection:
        if not isinstance(values, Mapping):
            raise ValueError(f"It must hold keys, as in {name}.KEY=VALUE.")
        return OpenSection(name, values)

    return Field(default_factory=dict), AfterValidator(wrap), PlainSerializer(lambda section: section._values)


InputPath = Annotated[Path, AfterValidator(_find_file)]
Names = Annotated[list[str], BeforeValidator(_as_list)]
Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, le=1)]


class Train(Section):
    batch_size: Count = 64
    """Samples in one update, however they are split."""
    epochs: int = Field(default=10, ge=0)
    """The length of the run. 0 only evaluates."""
    steps: int | None = Field(default=None, ge=0)
    """The length in updates. It overrides epochs."""
    epoch_length: Count | None = None
    """Updates in an epoch, if not one pass over the data."""
    lr: float = Field(default=1e-3, gt=0)
    """The learning rate at its peak."""
    schedule: str | list[tuple[int | str, float]] = "cosine"
    """constant, linear, cosine, or points such as [[0, 1], [80%, 1], [100%, 0.1]]."""
    warmup: Annotated[int | str, _duration(zero=True)] = "5%"
    """How long the rate takes to rise to its peak."""
    max_grad_norm: float | None = Field(default=1.0, gt=0)
    """Gradients are clipped to this norm; null for no clipping."""
    seed: int = Field(default=0, ge=0)
    """Decides the first weights, the split, the order of the data and all noise."""
    evaluate_every: Annotated[int | str, _duration(never=True)] = "1 epoch"
    """A duration, or never."""
    evaluate_first: bool = False
    """Also evaluate before the first update."""
    init_from: InputPath | None = None
    """A run, checkpoint or safetensors file whose weights to start from."""


class Optimizer(Section):
    name: Literal["adamw", "adam", "sgd"] = "adamw"
    """adamw, adam or sgd."""
    weight_decay: float = Field(default=0.01, ge=0)
    """Applies to every parameter."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] | None = None
    """For adamw and adam; null is torch's default."""
    eps: float | None = Field(default=None, gt=0)
    """For adamw and adam; null is torch's default."""
    momentum: Share | None = None
    """For sgd; null is none."""


class Checkpoints(Section):
    every: Annotated[int | str, _duration(clock=True, never=True)] = "10 minutes"
    """How often to save."""
    keep: Count = 3
    """How many of the newest checkpoints stay."""
    keep_every: Annotated[int | str, _duration(never=True)] | None = None
    """Checkpoints at this interval are never pruned."""
    best: str | None = "loss"
    """The validation metric that chooses best/; null for none."""
    mode: Literal["min", "max"] | None = None
    """min or max; null takes it from the metric."""


class Runtime(Section):
    micro_batch_size: Count | None = None
    """Samples in memory at once. It does not change the update."""
    eval_batch_size: Count | None = None
    """Samples evaluated at once."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    mixed_precision: Literal["bf16", "fp16"] | None = None
    """bf16, fp16 or null."""
    compile: bool = False
    """Run the step through torch.compile."""
    deterministic: bool = False
    """Use only kernels that repeat exactly, which a bit-identical resume on CUDA needs."""
    progress: bool = True
    """Show progress."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least that is shown on the terminal."""


class Config(Section):
    recipe: str
    """classify, or my_module:build."""
    run_dir: str | None = None
    """Where the run is kept; null is runs/<recipe>-<hash of the experiment>."""
    data: Annotated[Any, *_open("data")]
    model: Annotated[Any, *_open("model")]
    train: Train = Train()
    optimizer: Optimizer = Optimizer()
    checkpoints: Checkpoints = Checkpoints()
    runtime: Runtime = Runtime()
