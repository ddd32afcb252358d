"""Testing the promises on a user's own model and data, in a few updates."""

import dataclasses
import functools
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from samerun.base.errors import ConfigError, listing, require_count
from samerun.diagnostics import causes
from samerun.diagnostics.trial import Build, Record, Trial, forks_can_use_cuda, run
from samerun.parallel.place import Place

Outcome = Literal["passed", "failed", "skipped"]


@dataclass(frozen=True)
class Verdict:
    outcome: Outcome
    reason: str = ""


class Verdicts(dict[str, Verdict]):
    """By promise."""

    @property
    def passed(self) -> bool:
        return all(each.outcome != "failed" for each in self.values())


_CLAIMS = {
    "repeatable": "Repeatable",
    "resumable": "Resumable",
    "micro_batch": "Independent of the micro-batch",
    "processes": "Independent of the number of processes",
    "evaluation": "Evaluation leaves no trace",
    "gradients": "Every parameter gets a gradient",
}


def check(build: Build, *, steps: int = 6) -> Verdicts:
    """Train for `steps` updates in several ways, print a verdict on each promise, and return them.

    `build()` makes everything anew, and returns `(trainer, train)` or `(trainer, train, valid)`. It is called in
    other processes, and the trainer's `run_dir` is left alone.
    """
    found = Verdicts()
    for name, verdict in verdicts(build, steps):
        found[name] = verdict
        print(in_words(name, verdict), flush=True)
    return found


def in_words(name: str, verdict: Verdict) -> str:
    outcome = verdict.outcome.upper() if verdict.outcome == "failed" else verdict.outcome
    return f"{outcome:<8} {_CLAIMS[name]}" + (verdict.reason and f"\n{'':<8} {verdict.reason}")


def verdicts(build: Build, steps: int, *, is_importable: bool = False) -> Iterator[tuple[str, Verdict]]:
    """`is_importable` says that `build` needs nothing that this process has set up."""
    require_count("steps", steps, least=2)
    if Place.of_this_process().size > 1:
        raise ConfigError("check starts processes of its own. Run it without torchrun or srun.")
    torch.optim.SGD([torch.zeros(1)])  # the first optimizer takes seconds to import, and every trial would repeat that
    may_fork = forks_can_use_cuda()
    trials = _Trials(functools.partial(run, build, may_fork=may_fork), steps)
    again = run(build, Trial(steps), may_fork=may_fork and not is_importable)  # a fork has its parent's string hashes
    yield "repeatable", (repeatable := _judged(causes.of_repeating, trials.usual, again))
    for name, test in {
        "resumable": trials.resumable,
        "micro_batch": trials.micro_batch,
        "processes": trials.processes,
        "evaluation": trials.evaluation,
    }.items():
        yield name, test() if repeatable.outcome == "passed" else Verdict("skipped", "It needs a run that repeats.")
    yield "gradients", trials.gradients()


class _Trials:
    def __init__(self, run_trial: Callable[[Trial], Record], steps: int) -> None:
        self._run = run_trial
        self.usual = self._run(Trial(steps))
        if self.usual.error or len(self.usual.steps) < 2:
            raise ConfigError(self.usual.error or "check needs a run of two updates or more. Lengthen it.")
        self._steps = len(self.usual.steps)
        self._at_rest = Trial(self._steps, is_at_rest=True)
        self._size = self.usual.largest_micro_batch
        self._smaller = max(self._size * 2 // 5, min(2, self._size - 1), 1)  # uneven parts show more

    def resumable(self) -> Verdict:
        with tempfile.TemporaryDirectory(prefix="samerun-check-") as folder:
            paused = self._run(Trial(self._steps // 2, folder=Path(folder)))
            resumed = paused if paused.error else self._run(Trial(self._steps, folder=Path(folder)))
        return _judged(causes.of_resuming, self.usual, resumed)

    def micro_batch(self) -> Verdict:
        plain = dataclasses.replace(self._at_rest, has_dropout=False)
        other_size = self._smaller if self._size > 1 else 2
        whole, split = (self._run(dataclasses.replace(plain, micro_batch_size=n)) for n in (self._size, other_size))
        if split.error and self.usual.batch_norms:  # it cannot train on a single sample
            return Verdict("failed", causes.batch_norm(self.usual))
        verdict = _judged(causes.of_splitting, whole, split)
        is_unclear = whole.step_draws and not (whole.batch_norms or split.error or causes.is_a_sum(whole, split))
        if verdict.outcome == "failed" and is_unclear:
            return Verdict(
                "skipped",
                "The step draws random numbers other than dropout's, and does so for each micro-batch. "
                "Draw them as a sample is read, and they are the same for any split.",
            )
        return verdict

    def processes(self) -> Verdict:
        if not self.usual.has_a_gpu_for_each:
            return Verdict("skipped", "It needs two GPUs, or Runtime(device='cpu').")
        size = -(-self._size // 2) if self.usual.batch_norms else self._smaller
        alone, shared = (
            self._run(dataclasses.replace(self._at_rest, micro_batch_size=size, processes=n)) for n in (1, 2)
        )
        return _judged(causes.of_sharing, alone, shared)

    def evaluation(self) -> Verdict:
        if not self.usual.can_evaluate:
            return Verdict("skipped", "The trainer has no step_fn to evaluate with.")
        return _judged(causes.of_evaluating, self.usual, self._run(Trial(self._steps, evaluates=True)))

    def gradients(self) -> Verdict:
        if self.usual.left_out:
            return Verdict(
                "failed",
                f"The optimizer does not hold {listing(self.usual.left_out, most=6)}, so they never change. "
                "Give them to it or, if that is meant, set requires_grad to False.",
            )
        reached = {name for seen in self.usual.steps.values() for name in seen.gradients}
        idle = [name for name in self.usual.trainable if name not in reached and name not in self.usual.unstepped]
        if not idle and self.usual.unstepped:
            names = listing(self.usual.unstepped, most=3)
            return Verdict("skipped", f"In {self._steps} updates, the optimizer of {names} never stepped. Raise steps.")
        if not idle:
            return Verdict("passed")
        return Verdict(
            "failed",
            f"In {self._steps} updates the loss never reached {listing(idle, most=6)}. Look for a detach() or an "
            "unused layer. If that is meant, set requires_grad to False.",
        )


def _judged(compare: Callable[[Record, Record], str | None], one: Record, other: Record) -> Verdict:
    reason = one.error or other.error or compare(one, other)
    return Verdict("failed", reason) if reason else Verdict("passed")
