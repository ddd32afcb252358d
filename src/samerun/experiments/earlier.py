"""Finding a run that another version of samerun began with the same command.

An automatic folder is named by the data as it was read, so a fix to a reader would otherwise hide a paused run.
"""

import logging
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun.base import nested
from samerun.base.errors import SamerunError
from samerun.base.version import __version__
from samerun.config import hashing
from samerun.config.recipe import BUILT_IN
from samerun.config.schema import Config
from samerun.experiments.experiment import RUNS, Experiment
from samerun.experiments.trained import saved_config
from samerun.tracking import folds
from samerun.tracking.folder import RunFolder
from samerun.training.settings import differences

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EarlierRun:
    path: Path
    kept: dict[str, dict[str, Any]]  # by section: the defaults that it began with, and that have changed since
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
    if config.recipe not in BUILT_IN:
        return None
    found = []
    for path in (
        [Path(config.run_dir).expanduser()] if config.run_dir else sorted(RUNS.glob(f"{config.recipe}-{'?' * 8}"))
    ):
        with suppress(SamerunError, OSError, LookupError):  # such a folder is told of when a command uses it
            runs = folds.folds_in(path) if folds.holds_folds(path) else [RunFolder(path)]
            record = runs[0].read_record()
            began, latest = record["starts"][0], record["starts"][-1]
            saved = saved_config(runs[0], (), config.recipe)[1]
            is_ours = began["versions"]["samerun"] == __version__
            kept = {} if is_ours else _kept_defaults(config, saved)
            if config.run_dir or _is_same_command(_with((config.folds() or [config])[0], kept), saved):
                is_unfinished = any(run.read_record().get("status") != "finished" for run in runs)
                is_waiting = is_unfinished and latest["versions"]["samerun"] != __version__
                known = record["settings"]
                new = _new_settings(_with(config, kept), saved, known)
                run = EarlierRun(path, kept, known.get("data.content"), is_waiting, record["step"], new)
                found.append(((began["time"], is_ours), None if is_ours else run))
    return max(found, key=lambda each: each[0])[1] if found else None


def _new_settings(config: Config, saved: Config, known: dict[str, str]) -> dict[str, tuple[Any, Any]]:
    changed = differences(hashing.command(saved), hashing.command(config))
    return {key: pair for key, pair in changed.items() if key.startswith(("data.", "model.")) and key not in known}


def _kept_defaults(config: Config, saved: Config) -> dict[str, dict[str, Any]]:
    return {
        name: {key: value for key, value in former.items() if config[name][key] is None and saved[name][key] == value}
        for name, former in config._FORMER_DEFAULTS.items()
    }


def _with(config: Config, values: dict[str, dict[str, Any]]) -> Config:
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
