"""The search space of a sweep: reading `--over KEY=VALUES`, and checking every value against the recipe."""

import functools
import itertools
import math
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samerun.base.errors import ConfigError, listing
from samerun.config import hashing
from samerun.config.loading import apply_overrides, load_config
from samerun.config.schema import Config
from samerun.experiments.experiment import checked_settings, require_trackers
from samerun.training.watch import Mode

SEED = "train.seed"

Settings = dict[str, str]  # values by key, as a command line spells them

_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_RANGE = re.compile(rf"({_NUMBER}):({_NUMBER})(?::(.*))?", re.IGNORECASE)
_PIECE = re.compile(r"""(?<!\w)"[^"]*"|(?<!\w)'[^']*'|.""", re.DOTALL)
_DEFINES_THE_LOSS = re.compile(
    r"method\.(loss|beta|gamma|undesirable_weight)|data\.(target|task|candidates)"
    r"|model\.(label_smoothing|class_weights.*|prediction|(dice|lm|choice)_weight)"
)
_MOST_COMBINATIONS_CHECKED = 100
_RESET_MODE = "checkpoints.mode=null"


@dataclass(frozen=True)
class Range:
    low: float
    high: float
    is_log: bool
    is_whole: bool

    def spell(self, value: float) -> str:
        """With few digits, so that the best command is easy to read and to type."""
        if self.is_whole:
            return str(round(value))
        span = value * math.log(self.high / self.low) if self.is_log else self.high - self.low
        digits = 2 - math.floor(math.log10(min(span, abs(value) or span)))
        return repr(min(max(round(value, digits), self.low), self.high))


Axis = Range | dict[str, Any]  # a list has each value under its spelling


@dataclass(frozen=True)
class Space:
    axes: dict[str, Axis]
    seeds: list[str]  # every trial is run with each
    metric: str
    mode: Mode | None  # if the config says which way is better
    overrides: list[str]  # those of every trial
    mirror: str | None
    identity: dict[str, Any]  # what must stay the same for the sweep to go on

    def caution(self) -> str | None:
        keys = [key for key in self.axes if _DEFINES_THE_LOSS.fullmatch(key)] if self.metric == "loss" else []
        advice = "so the trials' losses cannot be compared. Rank them by another --metric."
        return f"{listing(keys)} changes what the loss measures, {advice}" if keys else None

    def values(self, settings: Settings) -> dict[str, Any]:
        def value(axis: Axis | None, text: str) -> Any:
            return axis[text] if isinstance(axis, dict) else float(text) if axis and not axis.is_whole else int(text)

        return {key: value(self.axes.get(key), text) for key, text in settings.items()}


def as_overrides(settings: Settings) -> list[str]:
    return [f"{key}={text}" for key, text in settings.items()]


def checked_space(source: str, overrides: Sequence[str], over: Sequence[str], metric: str | None) -> Space:
    axes = _read_axes(over, overrides)

    @functools.cache
    def load(*texts: str) -> Config:
        config = load_config(source, [*overrides, *as_overrides(dict(zip(axes, texts, strict=True)))])[1]
        checked_settings(config)
        require_trackers(config)
        return config

    configs = {key: {text: _a_valid_config(load, axes, key, text) for text in _tried(axes[key])} for key in axes}
    first = next(iter(configs[next(iter(axes))].values()))
    typed = {key: _typed(key, axis, configs[key]) for key, axis in axes.items()}
    metric, own = _choose_metric(first, metric, overrides)
    shared = hashing.without_unset(hashing.command(first) | hashing.recipe_settings(first, None))
    identity = {key: value for key, value in shared.items() if key not in axes}
    identity |= {f"--over {key}": _identify(key, axis, configs[key]) for key, axis in axes.items()}
    seeds = list(seed_axis) if isinstance(seed_axis := typed.pop(SEED, None), dict) else []
    own += ["run_dir=null"] * (first.run_dir is not None)
    mode, mirror = None if _RESET_MODE in own else first.checkpoints.mode, first.checkpoints.mirror
    return Space(typed, seeds, metric, mode, [*overrides, *own], mirror, identity | {"--metric": metric})


def _read_axes(over: Sequence[str], overrides: Sequence[str]) -> dict[str, Axis]:
    fixed = {text.partition("=")[0].strip() for text in overrides}
    axes: dict[str, Axis] = {}
    for text in over:
        key, _, values = (part.strip() for part in text.partition("="))
        if not (key and values):
            raise ConfigError(
                f"--over {text} is no KEY=VALUES. Write a list as in train.lr=0.001,0.01, or a range as in "
                "train.lr=1e-4:1e-2:log."
            )
        if key in axes or key in fixed:
            raise ConfigError(f"{key} is given twice. Keep one --over {key}=VALUES, with all of its values.")
        if key in ("recipe", "checkpoints.best", "checkpoints.mode", "checkpoints.mirror"):
            raise ConfigError(f"{key} is the same in every trial of a sweep. Give it as {key}=VALUE.")
        axes[key] = _read_axis(key, values)
    if "run_dir" in fixed | axes.keys():
        raise ConfigError("Each trial has a run folder of its own. In the place of run_dir, give --dir DIR.")
    return axes


def _read_axis(key: str, values: str) -> Axis:
    if match := _RANGE.fullmatch(values):
        low, high, scale = float(match[1]), float(match[2]), match[3]
        if scale not in (None, "log"):
            raise ConfigError(f"--over {key}={values} is no range. Write LOW:HIGH or LOW:HIGH:log, or a list: a,b,c.")
        if not (0 if scale else -math.inf) < low < high < math.inf:
            rule = "above 0 and below HIGH" if scale else "below HIGH"
            raise ConfigError(f"--over {key}={values} is an empty range. LOW must be {rule}.")
        is_whole = all(end.lstrip("+-").isdecimal() for end in match.group(1, 2))
        if key == SEED and is_whole:
            return dict.fromkeys(map(str, range(int(low), int(high) + 1)))
        return Range(low, high, scale is not None, is_whole)
    texts = list(_split_at_commas(values))
    if "" in texts or len(set(texts)) < len(texts):
        raise ConfigError(f"--over {key}={values} has a value that is empty or repeated. Give each once, as a,b,c.")
    return dict.fromkeys(texts)


def _split_at_commas(text: str) -> Iterator[str]:
    """But not inside brackets or quotes, as in `[64,64],[128]`."""
    depth, value = 0, ""
    for piece in _PIECE.findall(text):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and depth == 0:
            yield value.strip()
            value = ""
        else:
            value += piece
    yield value.strip()


def _tried(axis: Axis) -> list[str]:
    if isinstance(axis, dict):
        return list(axis)
    return [str(int(end)) if axis.is_whole else repr(end) for end in (axis.low, axis.high)]


def _a_valid_config(load: Callable[..., Config], axes: dict[str, Axis], key: str, text: str) -> Config:
    """A value is wrong only if it fits no values of the other keys. A single bad pair is a failed trial."""
    choices = ([text] if other == key else _tried(axis) for other, axis in axes.items())
    errors = []
    for texts in itertools.islice(itertools.product(*choices), _MOST_COMBINATIONS_CHECKED):
        try:
            return load(*texts)
        except ConfigError as error:
            errors.append(error)
    raise errors[0]


def _typed(key: str, axis: Axis, configs: dict[str, Config]) -> Axis:
    """A range is one of whole numbers if the key takes those, however its ends were written."""
    path = key.split(".")
    if isinstance(axis, Range):
        end = functools.reduce(operator.getitem, path, next(iter(configs.values())).model_dump(mode="json"))
        if not isinstance(end, int | float):
            raise ConfigError(f"{key} is no single number, so it has no range. List its values, as in {key}=a,b,c.")
        return replace(axis, is_whole=isinstance(end, int))
    read = {text: apply_overrides({}, [f"{key}={text}"], type(config)) for text, config in configs.items()}
    return {text: functools.reduce(operator.getitem, path, values) for text, values in read.items()}


def _identify(key: str, axis: Axis, configs: dict[str, Config]) -> list[Any]:
    """A file is identified by its content."""
    if isinstance(axis, Range):
        return [axis.low, axis.high, "log" if axis.is_log else "linear"]
    files = [text for text in axis if key.startswith(("data.", "model.")) and Path(text).expanduser().exists()]
    return [*axis, *(hashing.recipe_settings(configs[text], None).get(key) for text in files)]


def _choose_metric(config: Config, asked: str | None, overrides: Sequence[str]) -> tuple[str, list[str]]:
    """The metric, and the overrides that make it choose each trial's best weights."""
    given, fixed = config.checkpoints, {text.partition("=")[0] for text in overrides}
    metric = (asked or given.best or "loss").removeprefix("valid/")
    if metric == (given.best or "").removeprefix("valid/"):
        return metric, []
    if "checkpoints.best" in fixed:
        raise ConfigError(f"A trial's value is the {metric} of its best weights. Leave checkpoints.best out.")
    is_stale = given.mode is not None and "checkpoints.mode" not in fixed
    return metric, [f"checkpoints.best={metric}", *[_RESET_MODE] * is_stale]
