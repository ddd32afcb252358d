"""Lengths of time with a unit: `"100 steps"`, `"0.5 epoch"`, `"20%"`, `"10 minutes"`."""

import math
import re
import time
from dataclasses import dataclass, field
from fractions import Fraction
from numbers import Integral, Real
from typing import Literal

from samerun.base.errors import ConfigError

Unit = Literal["steps", "epochs", "%", "seconds"]

_UNITS: dict[str, tuple[Unit, int]] = {
    "": ("steps", 1),
    "step": ("steps", 1),
    "epoch": ("epochs", 1),
    "%": ("%", 1),
    "second": ("seconds", 1),
    "minute": ("seconds", 60),
    "hour": ("seconds", 3600),
}
_PATTERN = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:(%)|(step|epoch|second|minute|hour)s?)?")


@dataclass(frozen=True)
class Duration:
    amount: Fraction  # exact, so that 7% of 100 steps is not rounded up to 8
    unit: Unit
    setting: str = field(compare=False)

    @classmethod
    def parse(cls, value: object, setting: str, *, clock: bool = False, zero: bool = False) -> "Duration":
        """Read the value of `setting`. `clock` allows seconds, minutes and hours, and `zero` allows 0."""
        text = str(value).strip().lower() if isinstance(value, str | Integral) or value == 0 else ""
        match = _PATTERN.fullmatch(text)
        if match is None:
            forms = '100, "100 steps", "2 epochs", "20%"' + (', "10 minutes"' if clock else "")
            raise ConfigError(f"{setting} is {value!r}, which is not a duration. Write it like {forms}.")
        unit, scale = _UNITS[match[2] or match[3] or ""]
        amount = Fraction(match[1]) * scale
        if unit == "seconds" and not clock:
            raise ConfigError(
                f"{setting} is {value!r}, but wall-clock time would make the result depend on the machine. "
                "Give it in steps, epochs or a percentage of the run."
            )
        if unit == "steps" and amount.denominator != 1:
            raise ConfigError(
                f'{setting} is {value!r}, which is not a whole number of steps. For a share, write "10%".'
            )
        if amount == 0 and not zero:
            raise ConfigError(f"{setting} must be longer than zero.")
        return cls(amount, unit, setting)

    def in_steps(self, epoch_length: int | None, total_steps: int | None) -> int:
        if self.unit == "steps" or self.amount == 0:
            return int(self.amount)
        if self.unit == "epochs" and epoch_length is not None:
            return math.ceil(self.amount * epoch_length)
        if self.unit == "%" and total_steps is not None:
            return math.ceil(self.amount * total_steps / 100)
        raise ConfigError(
            f"{self.setting} is {self}, but the data has no length, so that cannot be converted to steps. "
            "Give it in steps, or set epoch_length."
        )

    def __str__(self) -> str:
        amount = self.amount if self.amount.denominator == 1 else float(self.amount)
        if self.unit == "%":
            return f"{amount}%"
        return f"{amount} {self.unit[:-1] if amount == 1 else self.unit}"


def interval(value: str | int | None, setting: str, *, clock: bool = False) -> Duration | None:
    """How often something recurs, or `None` for "never"."""
    return None if value in (None, "never") else Duration.parse(value, setting, clock=clock)


def seconds_in(value: str | float, setting: str) -> float:
    """Parse a wall-clock duration. A bare number is seconds."""
    duration = Duration.parse(f"{value:.12f} seconds" if isinstance(value, Real) else value, setting, clock=True)
    if duration.unit != "seconds":
        raise ConfigError(f'{setting} is {value!r}, and must be a time on the clock, such as "30 minutes".')
    return float(duration.amount)


class Cadence:
    """When a recurring action, such as saving or evaluating, is due. With `every=None` it never is."""

    def __init__(self, every: Duration | None, epoch_length: int | None, total_steps: int | None) -> None:
        self._seconds = self._epochs = self._steps = 0.0
        self._since = time.monotonic()
        if every is None:
            return
        if every.unit == "seconds":
            self._seconds = float(every.amount)
        elif every.unit == "epochs" and every.amount.denominator == 1:
            self._epochs = int(every.amount)  # follows the real ends of epochs, whose length may vary
        else:
            self._steps = every.in_steps(epoch_length, total_steps)

    def is_due(self, step: int, epoch_just_ended: int | None) -> bool:
        """Whether a step or epoch interval has ended. The answer is the same on every rank."""
        if self._epochs:
            return epoch_just_ended is not None and epoch_just_ended % self._epochs == 0
        return self._steps > 0 and step % self._steps == 0

    def has_run_out(self) -> bool:
        """Whether a wall-clock interval has ended. Ranks may disagree."""
        return 0 < self._seconds <= time.monotonic() - self._since

    def restart_clock(self) -> None:
        self._since = time.monotonic()
