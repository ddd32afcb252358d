"""The summary of a run's timers that is printed at its end."""

from collections.abc import Mapping

# The built-in timers. They do not overlap, and the user's own timers run inside them.
PHASES = ("data", "forward", "backward", "optimizer", "ema", "evaluation", "log", "checkpoint")


def summarise_time(seconds: Mapping[str, float]) -> list[str]:
    total = sum(seconds.get(name, 0.0) for name in PHASES)
    if not total:
        return []
    ranked = sorted(seconds, key=lambda name: -seconds[name])
    lines = [
        "Time: " + ", ".join(f"{name} {seconds[name]:.2f} s ({seconds[name] / total:.0%})" for name in ranked) + "."
    ]
    if seconds.get("data", 0.0) > sum(seconds.get(name, 0.0) for name in ("forward", "backward", "optimizer")):
        lines.append(
            "Waiting for data took longer than training on it. Try DataLoader(dataset, num_workers=...) or, in a "
            "config, runtime.workers. Or prepare the samples once and keep them as tensors."
        )
    return lines
