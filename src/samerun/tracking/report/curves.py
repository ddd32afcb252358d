"""Downsampling a history of any length to curves of a few thousand points, in one pass. No spike is lost."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from samerun.tracking.history import Line, read_backwards, read_lines

BUCKETS = 1000
_MOST_MARKS = 200
_MATRIX_ENTRY = re.compile(r"((?:train|valid)/.*)/(\d+)/(\d+)")


class Curve:
    """Of each bucket of `width` steps it keeps the lowest point, the highest, and the first that is not finite."""

    def __init__(self, width: int) -> None:
        self._width = width
        self._kept: dict[int, list[Any]] = {}

    def add(self, step: int, value: float) -> None:
        kept = self._kept.get(step // self._width) or self._kept.setdefault(step // self._width, [None] * 3)
        if not math.isfinite(value):
            kept[2] = kept[2] or (step, None)
        elif kept[0] is None:
            kept[0] = kept[1] = step, value
        elif value < kept[0][1]:
            kept[0] = step, value
        elif value > kept[1][1]:
            kept[1] = step, value

    def points(self) -> dict[str, list[Any]]:
        points = dict(sorted({point for kept in self._kept.values() for point in kept if point}, key=lambda p: p[0]))
        return {"x": list(points), "y": [value and float(f"{value:.6g}") for value in points.values()]}


@dataclass
class Summary:
    width: int  # of the buckets, in steps
    step: int  # the last
    curves: dict[str, Curve] = field(default_factory=dict)
    seconds: dict[str, float] = field(default_factory=dict)
    marks: dict[str, list[int]] = field(default_factory=dict)  # the steps of skipped updates and of rollbacks
    evaluation: Line = field(default_factory=dict)  # the last line that has an evaluation
    best: Line = field(default_factory=dict)  # the evaluation of the best step
    media: dict[str, tuple[int, Any]] = field(default_factory=dict)  # the last text or picture of each name

    def matrices(self) -> dict[str, list[list[Any]]]:
        cells: dict[str, dict[tuple[int, int], Any]] = {}
        for name, value in self.evaluation.items():
            if entry := _MATRIX_ENTRY.fullmatch(name):
                cells.setdefault(entry[1], {})[int(entry[2]), int(entry[3])] = value
        sizes = {name: math.isqrt(len(own)) for name, own in cells.items()}
        return {
            name: [[cells[name].get((row, column)) for column in range(size)] for row in range(size)]
            for name, size in sizes.items()
            if size**2 == len(cells[name])
        }


def summarise(history: Path, best_step: int | None) -> Summary:
    last = next((line["step"] for line in read_backwards(history) if "step" in line), 0)
    found, ignored = Summary(1 + last // BUCKETS, last), {"step", "epoch", "train/skipped", "rollback/spike_step"}
    curves, seconds, width = found.curves, found.seconds, found.width
    for line in read_lines(history) if history.exists() else ():
        step = line.get("step", 0)
        for name, value in line.items():
            if name in seconds:
                seconds[name] += value
            elif isinstance(value, str | dict):
                found.media[name] = step, value
            elif name in curves and value is not None:
                curves[name].add(step, value)
            elif name in ignored or not isinstance(value, int | float):
                continue
            elif name.startswith("time/"):
                seconds[name] = value
            elif _MATRIX_ENTRY.fullmatch(name):
                ignored.add(name)
            else:
                curves.setdefault(name, Curve(width)).add(step, value)
        if "time/evaluation" in line:
            found.evaluation, found.best = line, line if step == best_step else found.best
        if "train/skipped" in line:
            marks = found.marks.setdefault("rolled back" if "rollback/spike_step" in line else "skipped", [])
            marks += [step] if len(marks) < _MOST_MARKS or step // width > marks[-1] // width else []
    return found
