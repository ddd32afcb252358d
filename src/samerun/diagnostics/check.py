"""Testing the promises on a user's own model and data, in a few updates."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from samerun.base.errors import ConfigError, listing, require_count
from samerun.diagnostics import causes, processes
from samerun.diagnostics.trial import Build, Record, Trial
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


_ONE_SAMPLE = "A batch has one sample, so it is never split."
_ONE_GPU = "It needs two GPUs, or Runtime(device='cpu')."
_CLAIMS = {
    "repeatable": "Repeatable",
    "resumable": "Resumable",
    "micro_batch": "Independent of the micro-batch",
    "processes": "Independent of the number of processes",
    "bitwise": "The same bits on any number of processes",
    "evaluation": "Evaluation leaves no trace",
    "gradients": "Every parameter gets a gradient",
}


def check(build: Build, *, steps: int = 6) -> Verdicts:
    """Train for `steps` updates in several ways, print a verdict on each promise, and return them.

    `build()` makes everything anew, and returns `(trainer, train)` or `(trainer, train, valid)`. It is called in
    other processes, and the trainer's `run_dir` is left alone.

    The result has `passed`, and by name a verdict with an `outcome` and a `reason`. `build` is pickled, so that it also
    runs in a new interpreter. `micro_batch` and `processes` compare losses and gradients at a learning rate of 0, in
    full precision, and allow 0.012% in the loss and 0.24% in the gradient.
    """
    found = Verdicts()
    for name, verdict in verdicts(build, steps):
        found[name] = verdict
        print(in_words(name, verdict), flush=True)
    return found


def in_words(name: str, verdict: Verdict) -> str:
    outcome = verdict.outcome.upper() if verdict.outcome == "failed" else verdict.outcome
    return f"{outcome:<8} {_CLAIMS[name]}" + (verdict.reason and f"\n{'':<8} {verdict.reason}")


def verdicts(build: Build, steps: int, *, only_forks: bool = False) -> Iterator[tuple[str, Verdict]]:
    """`only_forks` saves the seconds that a new interpreter takes to start."""
    require_count("steps", steps, least=2)
    if Place.of_this_process().size > 1:
        raise ConfigError("check starts processes of its own. Run it without torchrun or srun.")
    trials = _Trials(build, steps, only_forks)
    yield "repeatable", (repeatable := trials.repeatable())
    for name, test in {
        "resumable": trials.resumable,
        "micro_batch": trials.micro_batch,
        "processes": trials.processes,
        **({"bitwise": trials.bitwise} if trials.usual.is_bitwise else {}),
        "evaluation": trials.evaluation,
    }.items():
        yield name, test() if repeatable.outcome == "passed" else Verdict("skipped", "It needs a run that repeats.")
    yield "gradients", trials.gradients()


class _Trials:
    def __init__(self, build: Build, steps: int, only_forks: bool) -> None:
        processes.import_optimizers()
        self._build, self._may_fork, self._usual = build, processes.forks_can_use_cuda(), Trial(steps)
        self.usual = self._run(self._usual)
        if self.usual.error or len(self.usual.steps) < 2:
            raise ConfigError(self.usual.error or "check needs a run of two updates or more. Lengthen it.")
        self._steps, self._size = len(self.usual.steps), self.usual.largest_micro_batch
        self._at_rest = replace(self._usual, is_at_rest=True, has_dropout=False)
        self._records: dict[Trial, Record] = {}
        self._caveat = ""
        in_second_epoch = self.usual.first_epoch + 1
        pause_at = in_second_epoch if in_second_epoch < self._steps else self._steps // 2
        with tempfile.TemporaryDirectory(prefix="samerun-check-") as folder:
            resuming = replace(self._usual, folder=Path(folder))
            self._paused = self._run(replace(resuming, pause_at=pause_at))
            trials = [self._usual, resuming]
            self._again, self._resumed = map(self._run, trials) if only_forks else self._run_afresh(trials)

    def repeatable(self) -> Verdict:
        return _judged(causes.of_repeating, self.usual, self._again)

    def resumable(self) -> Verdict:
        reason = self._paused.error or causes.of_resuming(self.usual, self._paused, self._resumed)
        return Verdict("failed", reason) if reason else Verdict("passed", self._caveat)

    def micro_batch(self) -> Verdict:
        if self.usual.largest_batch == 1:
            return Verdict("skipped", _ONE_SAMPLE)
        smaller = max(self._size * 2 // 5, min(2, self._size - 1), 1)  # uneven parts show more
        return self._of_splitting(smaller + (self._size == 1))

    def processes(self) -> Verdict:
        """As the user would run it: unless the micro-batch is fixed, two processes halve the batch."""
        if not self.usual.has_a_gpu_for_each:
            return Verdict("skipped", _ONE_GPU)
        if self.usual.largest_batch == 1:
            return Verdict("skipped", _ONE_SAMPLE)
        is_fixed = self.usual.fixes_micro_batch and self._size < self.usual.largest_batch
        size = self._size if is_fixed else -(-self.usual.largest_batch // 2)
        alone, shared = (self._run_at_rest(micro_batch_size=size, processes=n, has_dropout=True) for n in (1, 2))
        verdict = _judged(causes.of_sharing, alone, shared)
        if verdict.outcome == "failed" or is_fixed:
            return verdict
        verdict = self._of_splitting(size)
        return Verdict(verdict.outcome, verdict.reason and f"Two processes split the batch. {verdict.reason}")

    def bitwise(self) -> Verdict:
        if not self.usual.has_a_gpu_for_each:
            return Verdict("skipped", _ONE_GPU)
        return _judged(causes.of_other_bits, self.usual, self._run(replace(self._usual, processes=2)))

    def evaluation(self) -> Verdict:
        if not self.usual.can_evaluate:
            return Verdict("skipped", "The trainer has no step_fn to evaluate with.")
        return _judged(causes.of_evaluating, self.usual, self._run(replace(self._usual, evaluates=True)))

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

    def _of_splitting(self, size: int) -> Verdict:
        whole, split = self._run_at_rest(), self._run_at_rest(micro_batch_size=size)
        if split.error and self.usual.batch_norms:  # it cannot train on a single sample
            return Verdict("failed", causes.batch_norm(self.usual))
        verdict = _judged(causes.of_splitting, whole, split)
        is_unclear = whole.step_draws and not (whole.batch_norms or split.error or causes.is_a_sum(whole, split))
        if verdict.outcome == "failed" and is_unclear:
            whole, split = (self._run_at_rest(micro_batch_size=each, has_noise=False) for each in (None, size))
            if not (whole.step_draws or whole.error or split.error) and (reason := causes.of_splitting(whole, split)):
                return Verdict("failed", reason)
            return Verdict(
                "skipped",
                "The step draws random numbers other than dropout's, and does so for each micro-batch. "
                "Draw them as a sample is read, and they are the same for any split.",
            )
        return verdict

    def _run(self, trial: Trial) -> Record:
        return processes.run(self._build, [trial], in_new_interpreter=not self._may_fork)[0]

    def _run_at_rest(self, **changes: Any) -> Record:
        if (trial := replace(self._at_rest, **changes)) not in self._records:
            self._records[trial] = self._run(trial)
        return self._records[trial]

    def _run_afresh(self, trials: list[Trial]) -> list[Record]:
        """In a new interpreter, since a fork has its parent's imports and string hashes. A real resume has not."""
        with suppress(processes.CannotSend):
            records = processes.run(self._build, trials, in_new_interpreter=True)
            if not records[0].error:
                return records
        self._caveat = "In forks only, since the build function does not work in a new interpreter by itself."
        return list(map(self._run, trials))


def _judged(compare: Callable[[Record, Record], str | None], one: Record, other: Record) -> Verdict:
    reason = one.error or other.error or compare(one, other)
    return Verdict("failed", reason) if reason else Verdict("passed")
