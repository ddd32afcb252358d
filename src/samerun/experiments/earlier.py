"""Finding a run that another version of samerun began with the same command.

An automatic folder is named by the data as it was read, so a fix to a reader would otherwise hide a paused run.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from samerun.base import nested
from samerun.base.errors import SamerunError
from samerun.base.version import __version__
from samerun.checkpoint.finding import open_checkpoint
from samerun.checkpoint.mirror import Mirror
from samerun.config import hashing
from samerun.config.recipe import BUILT_IN
from samerun.config.schema import Config
from samerun.experiments.experiment import NO_DECAY, Experiment
from samerun.experiments.latest import RUNS
from samerun.experiments.trained import saved_config
from samerun.tracking import folds
from samerun.tracking.folder import RunFolder
from samerun.training.settings import differences

logger = logging.getLogger(__name__)

Defaults = dict[str, dict[str, Any]]  # by section


class _Started(NamedTuple):
    time: str
    is_by_this_version: bool
    path: Path
    runs: list[RunFolder]  # one, or its folds


@dataclass(frozen=True)
class EarlierRun:
    path: Path
    kept: Defaults  # those that it began with, and that have changed since
    content: str | None  # the fingerprint of its data
    is_waiting: bool  # it is unfinished, and this version has not trained it yet
    step: int
    new_settings: dict[str, tuple[Any, Any]]  # changes to keys that are newer than the run, so not in its checkpoints

    def config(self, given: Config) -> Config:
        return _with(given, self.kept).model_copy(update={"run_dir": str(self.path)})

    def is_continued_by(self, experiment: Experiment) -> bool:
        """Otherwise the data is new, and gets a run of its own."""
        if experiment.parts.get("fingerprint") == self.content:
            return True
        if self.is_waiting:
            logger.warning(
                "Another version of samerun began %s with this command, and its data now reads differently: either the "
                "files have changed, or this version corrects how they are read. `samerun inspect` shows the result.",
                self.path,
            )
        return self.is_waiting


def find(config: Config) -> EarlierRun | None:
    """The run that this command last started, if another version began it."""
    paths = [Path(config.run_dir).expanduser()] if config.run_dir else RUNS.glob(f"{config.recipe}-{'?' * 8}")
    started = sorted(filter(None, map(_started, paths)), reverse=True) if config.recipe in BUILT_IN else []
    if all(each.is_by_this_version for each in started):
        return None
    for _, is_by_this_version, path, runs in started:
        with suppress(SamerunError, LookupError):  # a damaged folder is reported when a command uses it
            saved = saved_config(runs[0], (), config.recipe)[1]
            kept = {} if is_by_this_version else _kept_defaults(config, saved)
            if config.run_dir or _is_same_command(_with((config.folds() or [config])[0], kept), saved):
                return None if is_by_this_version else _earlier_run(path, runs, kept, config, saved)
    return None


def kept_no_decay(config: Config, folder: RunFolder, resume_from: Path | None) -> Any:
    """A run that began with weight decay on every parameter, as all did in samerun 0.1.0, goes on so."""
    if config.optimizer.no_decay is not None:
        return config.optimizer.no_decay
    settings = folder.read_record().get("settings")
    with suppress(SamerunError):  # training reports it
        if resume_from is not None:
            settings = open_checkpoint(resume_from).section("standing")["settings"]
        elif not settings and config.checkpoints.mirror is not None:
            settings = Mirror(config.checkpoints.mirror, folder).record().get("settings")
    return [] if settings and NO_DECAY not in settings else None


def _started(path: Path) -> _Started | None:
    with suppress(SamerunError, OSError, LookupError):
        runs = folds.folds_in(path) if folds.holds_folds(path) else [RunFolder(path)]
        first = runs[0].read_record()["starts"][0]
        return _Started(first["time"], first["versions"]["samerun"] == __version__, path, runs)
    return None


def _earlier_run(path: Path, runs: list[RunFolder], kept: Defaults, config: Config, saved: Config) -> EarlierRun:
    records = [run.read_record() for run in runs]
    is_unfinished = any(record.get("status") != "finished" for record in records)
    is_taken_over = any(start["versions"]["samerun"] == __version__ for r in records for start in r.get("starts", ()))
    known = records[0]["settings"]
    changed = differences(hashing.command(saved), hashing.command(_with(config, kept)))
    new = {key: pair for key, pair in changed.items() if key.startswith(("data.", "model.")) and key not in known}
    return EarlierRun(
        path, kept, known.get("data.content"), is_unfinished and not is_taken_over, records[0]["step"], new
    )


def _kept_defaults(config: Config, saved: Config) -> Defaults:
    return {
        name: {key: value for key, value in former.items() if config[name][key] is None and saved[name][key] == value}
        for name, former in config._FORMER_DEFAULTS.items()
    }


def _with(config: Config, values: Defaults) -> Config:
    for section, changed in values.items():
        config = config.changed(section, **changed)
    return config


def _is_same_command(config: Config, saved: Config) -> bool:
    now, then = hashing.command(config), hashing.command(saved)
    return all(_is_same_value(now.get(key), then.get(key)) for key in now | then)


def _is_same_value(now: Any, then: Any) -> bool:
    """The project's folder may have moved, so a path that is gone is compared by its name."""

    def name(value: Any) -> Any:
        return Path(value).name if isinstance(value, str) and value.startswith("/") else value

    paths = [each for each in (then if isinstance(then, list) else [then]) if name(each) != each]
    has_moved = not any(Path(each).exists() for each in paths)
    return bool(now == then or (has_moved and nested.map_leaves(name, now) == nested.map_leaves(name, then)))
