"""`samerun sweep`: train one trial after another, and rank them."""

import functools
import json
import logging
import pickle
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun.base.errors import ConfigError, DataError, ResumeError, SamerunError, StorageError
from samerun.base.signals import PAUSE_SIGNALS
from samerun.cli.output import number, show
from samerun.cli.train import Flags, train_command
from samerun.config.hashing import json_hash
from samerun.experiments.latest import RUNS
from samerun.parallel.launcher import launch
from samerun.parallel.place import rank
from samerun.sweeps import search, trials
from samerun.sweeps.ranking import Ranking
from samerun.sweeps.space import Space, as_overrides, checked_space
from samerun.sweeps.trials import Record, Result, Trial
from samerun.tracking import folds, logs
from samerun.training.watch import Mode

logger = logging.getLogger(__name__)

_RESTARTS_AFTER_A_KILL = 2
_GO_ON = "The sweep is paused. Start the same command again to go on."


@dataclass(frozen=True)
class Options:
    over: Sequence[str]
    trials: int | None
    metric: str | None
    folder: Path | None
    prunes: bool
    processes: int
    as_json: bool


class _TrialFailed(SamerunError):
    """With an error that is not one of ours."""


def sweep_command(source: str, overrides: Sequence[str], options: Options) -> None:
    space: Space = _in_child(functools.partial(checked_space, source, overrides, options.over, options.metric))
    if caution := space.caution():
        logger.warning(caution)
    identity = space.identity | {"--no-prune": not options.prunes}
    folder = options.folder or RUNS / f"sweep-{json_hash(identity)[:8]}"
    with trials.opened(folder.expanduser(), identity) as record:
        ranking = Ranking(source, space, record, folder.expanduser())
        has_ended = _Sweep(ranking, options).run()
        ranking.write_report()
    show(json.dumps(ranking.as_json() | {"paused": not has_ended}) if options.as_json else _summary(ranking))
    if not has_ended:
        logger.warning(_GO_ON)
    elif record.best() is None:
        show("Error: No trial has finished.", sys.stderr)
        sys.exit(1)


class _Sweep:
    def __init__(self, ranking: Ranking, options: Options) -> None:
        self._ranking, self._options = ranking, options
        self._space, self._record, self._folder = ranking.space, ranking.record, ranking.folder
        self._planned = max(search.planned_trials(self._space, options.trials), len(self._record.trials))
        self._began = time.monotonic()

    def run(self) -> bool:
        """Returns `False` if a time limit has paused it."""
        record, ended = self._record, len(self._record.ranked())
        logger.info("Sweeping in %s. Of %d trials, %d have ended.", self._folder, self._planned, ended)
        while trial := self._next_trial():
            record.save(self._folder)  # before it starts, so that a resume asks for no other settings
            while trial.status is None:
                if (result := self._train(trial)) is None:
                    return False
                trial.results.append(result)
                record.save(self._folder)
            self._ranking.write_report()
        return True

    def _next_trial(self) -> Trial | None:
        record = self._record
        if record.trials and record.trials[-1].status is None:
            return record.trials[-1]
        if len(record.trials) >= self._planned:
            return None
        if (settings := search.next_settings(self._space, record, self._planned)) is None:
            logger.info("There are no other settings to try.")
            return None
        record.trials.append(Trial(number=len(record.trials), settings=settings, seeds=self._space.seeds))
        return record.trials[-1]

    def _train(self, trial: Trial) -> Result | None:
        space, (name, settings) = self._space, trial.runs()[len(trial.results)]
        logger.info("%s (%d of %d): %s", name, trial.number + 1, self._planned, " ".join(as_overrides(settings)))
        own = [f"run_dir={self._folder / name}", *as_overrides(settings)]
        own += [f"checkpoints.mirror={space.mirror.rstrip('/')}/{name}"] if space.mirror else []
        may_prune = self._options.prunes and not trial.results
        rivals = [each.results[0].curve for each in self._record.trials if may_prune and each.status == "finished"]
        flags = Flags(pruner=search.Pruner(space, rivals), seconds_spent=time.monotonic() - self._began)
        words = ["runtime.log_level=warning", *space.overrides, *own]
        work = functools.partial(_train_run, self._ranking.source, words, flags, self._folder / name, space.metric)
        try:
            result: Result | None = _in_child(work, self._options.processes)
        except (ResumeError, StorageError):
            raise  # not this trial's fault
        except SamerunError as error:
            _require_own_fault(error, self._record, trial)
            logger.warning("%s failed: %s", name, error)
            return Result(status="failed", error=str(error))
        if result is not None:
            logger.info("  %s: %s %s", result.status, space.metric, number(result.value))
        return result


def _require_own_fault(error: SamerunError, record: Record, trial: Trial) -> None:
    """If the first two trials are refused for one reason, the mistake is in what all trials share."""
    is_second = trial.number == 1 and record.best() is None
    if is_second and isinstance(error, ConfigError | DataError) and record.trials[0].results[0].error == str(error):
        raise ConfigError(str(error))


def _train_run(source: str, words: list[str], flags: Flags, path: Path, metric: str) -> Result | None:
    """`None` if the run has paused. Only rank 0 reports."""
    if not train_command(source, words, flags) or rank():
        return None
    pruner: Any = flags.pruner
    if not all(bests := [run.read_record()["best"] for run in folds.runs_in(path)]):
        raise _TrialFailed(f"It has measured no {metric} that is a number. A sweep needs validation data.")
    pooled = folds.out_of_fold(path).get("best", {}) if folds.holds_folds(path) else {}
    value = pooled.get(metric, statistics.fmean(best["value"] for best in bests))  # folds have no pooled loss
    mode: Mode = "min" if bests[0]["of"].startswith("lowest") else "max"
    return Result(status="pruned" if pruner.has_pruned else "finished", value=value, mode=mode, curve=pruner.curve)


def _in_child(work: Callable[[], Any], processes: int = 1) -> Any:
    """What `work` returns or raises. This process never loads a recipe: after touching a GPU, it could not fork."""
    with tempfile.TemporaryDirectory(prefix="samerun-") as scratch:
        status = launch(functools.partial(_report_to, Path(scratch), work), processes, _RESTARTS_AFTER_A_KILL)
        if status - 128 in PAUSE_SIGNALS:
            logger.warning(_GO_ON)
            sys.exit(status)
        files = sorted(Path(scratch).iterdir(), key=lambda file: file.stat().st_mtime_ns)
        outcomes = [pickle.loads(file.read_bytes()) for file in files]
    if errors := [each for each in outcomes if isinstance(each, SamerunError)]:
        raise errors[0]  # the others follow from the first
    if status:
        raise _TrialFailed(f"Its process ended with status {status}, perhaps for lack of memory.")
    return outcomes[0]


def _report_to(folder: Path, work: Callable[[], Any]) -> int:
    try:
        with redirect_stdout(sys.stderr), logs.to_terminal("info", rank()):
            outcome = work()
    except SamerunError as error:
        outcome = error
    except Exception as error:
        traceback.print_exc()
        outcome = _TrialFailed(f"{type(error).__name__}: {error}")
    if (has_failed := isinstance(outcome, SamerunError)) or rank() == 0:
        (folder / str(rank())).write_bytes(pickle.dumps(outcome))
    return int(has_failed)


def _summary(ranking: Ranking) -> str:
    table = ranking.table()
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
    notes = [*ranking.notes(), *[("Report", str(ranking.report))] * ranking.report.exists()]
    return "\n\n".join(["\n" + "\n".join(lines), *(f"{title}:\n  {text}" for title, text in notes)])
