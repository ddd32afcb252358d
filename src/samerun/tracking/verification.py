"""A resume verifies itself: each step that it repeats is compared with the line that the crashed run logged for it."""

import logging
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from samerun.base.errors import listing
from samerun.tracking.history import Line

logger = logging.getLogger(__name__)

Start = Mapping[str, Any]  # an entry of `starts` in run.json

# What the user logs is left out, since it may be a time or a memory reading.
_LOSSES = re.compile(r"lr(/.+)?|train/loss(/.+)?|valid/(.+/)?loss")
_ALSO_IF_EXACT = ("train/grad_norm", "train/epoch_loss")
_FLOAT32_TOLERANCE, _HALF_TOLERANCE = 1e-3, 5e-2
_STEPS_BEFORE_DRIFT = 10  # rounding grows from step to step, so a later gap proves nothing
_AFFECT_SPLIT = ("processes", "tensor_parallel", "micro_batch_size", "eval_batch_size")


class Verification:
    """`outcome` is `None` until a step has been compared, and final once `is_over`."""

    def __init__(
        self, old_lines: Iterator[Line], earlier: Sequence[Start], now: Start, metrics: Collection[str], is_half: bool
    ) -> None:
        """The `earlier` starts wrote the `old_lines`. `metrics` are the logged names of the run's own metrics."""
        self.outcome: dict[str, Any] | None = None
        self.is_over = False
        self._old_lines = (line for line in old_lines if isinstance(line.get("step"), int))
        self._upcoming = next(self._old_lines, None)
        self._old: Line = {}  # all the old lines of one step, merged
        self._earlier, self._now = earlier, now
        self._changes = {
            name: f"{name} was {start[part][name]}, is now {value}"
            for start in earlier
            for part in ("layout", "versions")
            for name, value in now[part].items()
            if start[part].get(name, value) != value and not changes_no_bit(name, start["layout"], now["layout"])
        }
        layouts = [start["layout"] for start in (*earlier, now)]
        self._is_on_cpu = all(each["device"] == "cpu" for each in layouts)
        self._is_exact = not self._changes and (self._is_on_cpu or now["layout"]["deterministic"] is not False)
        # On a GPU, convolutions use TF32.
        is_coarse = is_half or not self._is_on_cpu or any(each["mixed_precision"] for each in layouts)
        self._tolerance = _HALF_TOLERANCE if is_coarse else _FLOAT32_TOLERANCE
        self._exact_names = tuple(f"{name}/" for name in (*_ALSO_IF_EXACT, *metrics)) if self._is_exact else ()

    def compare(self, line: Line) -> None:
        step = line["step"]
        while self._upcoming is not None and self._upcoming["step"] <= step:
            is_same_step = self._upcoming["step"] == self._old.get("step")
            self._old = (self._old if is_same_step else {}) | self._upcoming
            self._upcoming = next(self._old_lines, None)
        if self._old.get("step") != step:
            self.is_over = self._upcoming is None
            return
        names = [name for name in line if name in self._old and self._is_compared(name)]
        unequal = [name for name in names if repr(line[name]) != repr(self._old[name])]
        odd = next((name for name in unequal if not self._is_close(line[name], self._old[name])), None)
        so_far = self.outcome or {"first": step, "result": "exactly"}
        if odd is not None:
            self.is_over = True
            if self._is_exact or step - so_far["first"] < _STEPS_BEFORE_DRIFT:
                values = {"name": odd, "before": self._old[odd], "now": line[odd]}
                self.outcome = so_far | {"last": step, "result": "differs", **values}
        elif names:
            self.outcome = so_far | {"last": step} | ({"result": "to rounding"} if unequal else {})

    def announce(self) -> None:
        if self.outcome is None:
            return
        if self.outcome["result"] == "differs":
            logger.warning("%s The run goes on, but it is not the same run. %s", in_words(self.outcome), self._causes())
        else:
            logger.info("%s", in_words(self.outcome))

    def _is_compared(self, name: str) -> bool:
        return bool(_LOSSES.fullmatch(name)) or f"{name}/".startswith(self._exact_names)

    def _is_close(self, one: Any, other: Any) -> bool:
        are_numbers = isinstance(one, int | float) and isinstance(other, int | float)
        tolerances = {"rel_tol": self._tolerance, "abs_tol": self._tolerance / 100}
        return not self._is_exact and are_numbers and math.isclose(one, other, **tolerances)

    def _causes(self) -> str:
        causes = []
        if self._changes:
            causes.append(f"the changed runtime ({listing(self._changes.values(), most=4)})")
        if not self._changes.keys().isdisjoint(_AFFECT_SPLIT):
            causes.append("dropout or BatchNorm on other micro-batches (keep micro_batch_size fixed)")
        if self._now["step"] == 0:
            causes.append("a model that was built without sr.seed(n)")
        else:
            causes.append("unsaved state in a closure, a global or a handler (give it to trainer.register)")
        causes.append("a private random generator (draw from sr.rng())")
        if not self._is_on_cpu:
            causes.append("a non-deterministic kernel (Runtime(deterministic=True) names it)")
        old_commit = self._earlier[-1]["git_commit"]
        causes.append(
            "changed code or data" + f" (it was commit {old_commit})" * (old_commit != self._now["git_commit"])
        )
        return f"Likely causes: {'; '.join(causes)}. samerun check, or sr.check, can tell which."


def changes_no_bit(condition: str, before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether it is free to differ between two starts with these conditions."""
    return condition in ("processes", "shard_size") and bool(before.get("bitwise") and now.get("bitwise"))


def starts_to_repeat(record: Mapping[str, Any], now: Start, settings: Mapping[str, str]) -> list[Start]:
    """The starts that logged the steps after this one's checkpoint, or none if they were meant to be different."""
    starts = record.get("starts", [])
    first = max((at for at, start in enumerate(starts) if start["step"] <= now["step"]), default=len(starts))
    without_digest = now["experiment"] if record.get("settings") == settings else None  # for samerun 0.1.0
    is_same = all(start.get("experiment", without_digest) == now["experiment"] for start in starts[first:])
    # The log holds what came after a rollback, and a resume from before it must first meet the spike again.
    return starts[first:] if is_same and now["step"] > record.get("rolled_back_to", -1) else []


def in_words(outcome: Mapping[str, Any]) -> str:
    first, last = outcome["first"], outcome["last"]
    if outcome["result"] == "differs":
        values = f"{outcome['name']} was {outcome['before']}, and is now {outcome['now']}"
        return f"Step {last} differs from the same step before the restart: {values}."
    return f"{f'Step {first}' if first == last else f'Steps {first} to {last}'} repeated {outcome['result']}."


def summary(outcomes: Sequence[Mapping[str, Any]]) -> str:
    """Of all a run's resumes. A difference is never hidden by a later success."""
    if failed := [each for each in outcomes if each["result"] == "differs"]:
        return in_words(failed[0])
    return " ".join(map(in_words, outcomes[-3:])) + f" {len(outcomes) - 3} earlier resumes passed too." * (
        len(outcomes) > 3
    )
