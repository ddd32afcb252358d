"""Timing several ways to do one job, in turns, so that a busy moment of the machine falls on all of them."""

import gc
import math
import statistics
import time


def timed(work, *arguments):
    gc.collect()
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def race(title, contenders, *, rounds, unit, tolerance=0.0, is_warm=False):
    """Each contender returns its time in `unit`, and the loss that it reached. The first is the one to beat."""
    names = list(contenders)
    times, losses = {name: [] for name in names}, {}
    for number in range(0 if is_warm else -1, rounds):
        for name in names[number % len(names) :] + names[: number % len(names)]:
            duration, losses[name] = contenders[name]()
            times[name] += [duration] * (number >= 0)
    print(f"\n{title}\n\n| | Time in {unit} | Speed | Loss |\n|---|---|---|---|")
    for name in names:
        speeds = [other / own for own, other in zip(times[name], times[names[0]], strict=True)]
        loss = "" if losses[name] is None else f"{losses[name]:.4f}"
        print(f"| {name} | {spread(times[name])} | {spread(speeds) if name != names[0] else 1} | {loss} |", flush=True)
    for name, loss in losses.items():
        if loss is not None and not math.isclose(loss, losses[names[0]], rel_tol=tolerance):
            raise SystemExit(f"{name} did not reach the loss of {names[0]}, so the times do not compare.")


def spread(values):
    """The median, and the range."""
    middle = statistics.median(values)
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
    return f"{middle:,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"
