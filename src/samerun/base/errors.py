"""The errors that samerun raises on purpose. Each message names the cause, the place and the fix."""

import importlib.util
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches
from numbers import Integral
from typing import Any


class SamerunError(Exception):
    """The base of every error below."""

    is_on_every_rank = False  # all ranks raise it at the same point, so collectives still work


class ConfigError(SamerunError, ValueError):
    """An argument or a config key is wrong."""


class DataError(SamerunError, ValueError):
    """The data cannot be read or trained on."""


class ResumeError(SamerunError):
    """The run in a folder cannot be continued as asked."""


class CheckpointError(ResumeError):
    """A checkpoint is missing, damaged, or in a newer format."""


class StorageError(SamerunError, OSError):
    """A file could not be written, most often because the disk is full."""


class NotComputableError(SamerunError, RuntimeError):
    """A metric was asked for its value before it had seen a sample."""


class NonFiniteError(SamerunError, FloatingPointError):
    """The loss or the gradient of update `step` was NaN or infinite. `samples` may have caused it."""

    def __init__(self, message: str, step: int = 0, samples: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.step = step
        self.samples = list(samples)


class SpikeError(SamerunError):
    """The loss keeps spiking, although the run has gone back and skipped batches."""


def listing(items: Iterable[object], most: int = 12) -> str:
    """`a, b, c and 4 more`."""
    words = [str(item) for item in items]
    rest = f" and {len(words) - most} more" if len(words) > most else ""
    return ", ".join(words[:most]) + rest


def closest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is probably a misspelling of."""
    by_folded = {option.casefold(): option for option in known}
    matches = get_close_matches(name.casefold(), by_folded, n=1, cutoff=0.7)
    return by_folded[matches[0]] if matches else None


def suggestion(name: str, known: Collection[str]) -> str:
    """A sentence that offers the closest known name, and lists them all."""
    match = closest(name, known)
    offer = f"Did you mean {match!r}? " if match else ""
    return f"{offer}The choices are: {listing(known, most=30)}." if known else "There are none to choose from."


def install_hint(extra: str) -> str:
    return f'Install it with: pip install "samerun[{extra}]"'


def require_package(name: str, extra: str) -> None:
    """Without importing it."""
    if importlib.util.find_spec(name) is None:
        raise ConfigError(f"This needs {name}. {install_hint(extra)}")


def require_choice(name: str, value: object, choices: Collection[str | None]) -> None:
    if value not in choices:
        raise ConfigError(f"{name} cannot be {value!r}. {suggestion(str(value), [str(c) for c in choices])}")


def require_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but `None` or a whole number from `least` up."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least):
        raise ConfigError(f"{name} must be a whole number of at least {least}, not {value!r}.")
