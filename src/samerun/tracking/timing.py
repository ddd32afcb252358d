"""The summary of a run's timers that is printed at its end."""

from collections.abc import Mapping

# The built-in timers. They do not overlap, and the user's own timers run inside them.
PHASES = ("data", "forward", "backward", "optimizer", "ema", "evaluation", "log", "checkpoint")


def summarise_time(seconds: Mapping[str, float]) -> list[str]:
    total = sum(seconds.get(name, 0.0) for name in PHASES)
    if not total:
        return []
    ranked = sorted(seconds, key=lambda name: -seconds[name])
    return [
        "Time: " + ", ".join(f"{name} {seconds[name]:.2f} s ({seconds[name] / total:.0%})" for name in ranked) + "."
    ]
