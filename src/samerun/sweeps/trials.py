"""The trials of a sweep, and the folder that records them in `sweep.json`."""

import json
import statistics
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel

from samerun.base.errors import ConfigError, ResumeError, listing
from samerun.base.files import FORMAT_VERSION, require_readable_format, set_aside, write_text, writing
from samerun.sweeps.space import SEED, Settings
from samerun.tracking import folds
from samerun.tracking.folder import RunFolder, try_lock
from samerun.training.watch import Mode

Status = Literal["finished", "pruned", "failed"]
Curve = dict[int, float]  # the best value so far, by the percentage of the run that is done

_RECORD = "sweep.json"


class Result(BaseModel):
    """Of one run."""

    status: Status
    value: float | None = None
    mode: Mode | None = None
    curve: Curve = {}
    error: str | None = None


class Trial(BaseModel):
    """One choice of settings, with a run for each seed. If the first run is pruned, the others are not started."""

    number: int
    settings: Settings
    seeds: list[str]
    results: list[Result] = []

    def runs(self) -> list[tuple[str, Settings]]:
        """The name of each run's folder, and its settings."""
        name = f"trial-{self.number}"
        return [(f"{name}-seed-{seed}", self.settings | {SEED: seed}) for seed in self.seeds] or [(name, self.settings)]

    @property
    def status(self) -> Status | None:
        """`None` while runs are still to come."""
        seen = {result.status for result in self.results}
        if "pruned" in seen:
            return "pruned"
        return None if len(self.results) < len(self.runs()) else "failed" if "failed" in seen else "finished"

    @property
    def values(self) -> list[float]:
        """Empty if a run failed, since the mean of the others would flatter the trial."""
        return [] if self.status == "failed" else [each.value for each in self.results if each.value is not None]

    @property
    def value(self) -> float | None:
        return statistics.fmean(self.values) if self.values else None

    @property
    def spread(self) -> float | None:
        return statistics.stdev(self.values) if len(self.values) > 1 else None


class Record(BaseModel):
    format_version: int = FORMAT_VERSION
    identity: dict[str, Any]
    trials: list[Trial] = []

    @property
    def mode(self) -> Mode:
        """Which way the metric is better. The first run that measures it finds that out."""
        return next((result.mode for trial in self.trials for result in trial.results if result.mode), "min")

    def ranked(self) -> list[Trial]:
        """The finished trials from the best down, then the pruned, then the failed. A tie keeps the earlier."""
        sign, order = 1 if self.mode == "min" else -1, ["finished", "pruned", "failed"]
        ended = [trial for trial in self.trials if trial.status]
        return sorted(ended, key=lambda trial: (order.index(str(trial.status)), sign * (trial.value or 0.0)))

    def best(self) -> Trial | None:
        return next((trial for trial in self.ranked() if trial.status == "finished"), None)

    def save(self, folder: Path) -> None:
        write_text(folder / _RECORD, json.dumps(self.model_dump(), indent=2) + "\n")


@contextmanager
def opened(folder: Path, identity: dict[str, Any]) -> Iterator[Record]:
    """Locks the folder. If every trial has failed, the sweep starts again, since the cause may have been fixed."""
    if RunFolder(folder).holds_run or folds.holds_folds(folder):
        raise ConfigError(f"{folder} holds a run, and cannot hold a sweep too. Name another --dir.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = (folder / ".lock").open("ab")
    with lock:
        if not try_lock(lock, folder):
            raise ResumeError(f"Another sweep is using {folder}. Stop it first, or name another --dir.")
        record = _read(folder / _RECORD) or Record(identity=identity)
        statuses = {trial.status for trial in record.trials}
        if statuses == {"failed"} or (statuses == {"failed", None} and record.identity != identity):
            for run in sorted(folder.glob("trial-*")) if record.identity != identity else ():
                set_aside(run, folder / "set-aside", "failed")
            record = Record(identity=identity)
        if (old := record.identity) != identity:
            changed = [key for key in old | identity if old.get(key) != identity.get(key)]
            details = listing((f"{key} was {old.get(key)} and is {identity.get(key)}" for key in changed), most=4)
            raise ResumeError(f"{folder} holds another sweep: {details}. Undo that, or name another --dir.")
        try:
            yield record
        except ConfigError:
            if {path.name for path in folder.iterdir()} <= {".lock", _RECORD}:  # no run has started
                with suppress(OSError):
                    (folder / _RECORD).unlink(missing_ok=True)
                    (folder / ".lock").unlink()
                    folder.rmdir()
            raise


def _read(path: Path) -> Record | None:
    if not path.exists():
        return None
    try:
        values = json.loads(path.read_bytes())
        require_readable_format(values, path)
        return Record.model_validate(values)
    except (ValueError, AttributeError):
        raise ResumeError(
            f"{path} is damaged. Delete it, and the same command rebuilds it from the trials' run folders."
        ) from None
