"""`samerun train`: choose the folder, train, and say what came of it."""

import functools
import logging
import os
import shlex
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass
from pathlib import Path

from samerun.base.errors import ConfigError
from samerun.base.files import unused_path, writing
from samerun.cli.output import reporting_errors, rows, show
from samerun.cli.status import scores, status_of
from samerun.parallel import place
from samerun.parallel.launcher import launch
from samerun.parallel.world import join, rank_zero_first
from samerun.recipes.experiment import Experiment
from samerun.recipes.loading import load_config
from samerun.recipes.recipe import BUILT_IN
from samerun.tracking import logs
from samerun.tracking.folder import RunFolder
from samerun.training.archive import open_checkpoint
from samerun.training.mirror import Mirror

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Flags:
    fresh: bool
    accept_changes: bool
    resume_from: Path | None
    debug: bool


def train_on_processes(source: str, overrides: Sequence[str], flags: Flags, processes: int, max_restarts: int) -> int:
    if (launched := place.Place.of_this_process().size) > 1:
        raise ConfigError(
            f"This is one of {launched} processes that torchrun or srun has started. "
            "Leave out --procs and --max-restarts, or give them to that launcher."
        )
    command = functools.partial(train_command, source, overrides, flags)
    return launch(functools.partial(reporting_errors, command), processes, max_restarts)


def train_command(source: str, overrides: Sequence[str], flags: Flags) -> None:
    peers = join().peers
    with redirect_stdout(Path(os.devnull).open("w")) if peers.rank else nullcontext():
        with rank_zero_first():
            recipe, config = load_config(source, overrides)
            with logs.to_terminal(config.runtime.log_level, peers.rank):
                experiment = Experiment(recipe, config)
                experiment.valid  # noqa: B018  (a recipe may read it only when asked)
        with logs.to_terminal(config.runtime.log_level, peers.rank):
            path, resume_from, config.train.init_from = peers.from_first(
                "the choice of a folder", lambda: _clear_the_way(experiment, flags)
            )
            folder = RunFolder(path)
            logger.info("Training in %s", folder.path)
            trainer = experiment.fit(
                folder, resume_from=resume_from, accept_changes=flags.accept_changes, debug=flags.debug
            )
    if trainer.state.status == "finished" and peers.rank == 0:
        show(_closing_words(experiment, folder))


def _clear_the_way(experiment: Experiment, flags: Flags) -> tuple[Path, Path | None, Path | None]:
    """The run's folder, and where `resume_from` and `init_from` are once --fresh has moved the old run."""
    config, moved = experiment.config, {}
    folder = RunFolder(tempfile.mkdtemp(prefix="samerun-debug-")) if flags.debug else experiment.folder()
    if flags.fresh and not flags.debug and not place.is_restart():
        if folder.is_live:
            raise folder.in_use()
        if flags.resume_from is not None:
            open_checkpoint(flags.resume_from)  # so that a mistake in it moves nothing
        if config.checkpoints.mirror is not None:
            Mirror(config.checkpoints.mirror, folder).set_aside()
        moved = _set_aside(folder) if folder.holds_run else {}
    return folder.path, _follow(flags.resume_from, moved), _follow(config.train.init_from, moved)


def _set_aside(folder: RunFolder) -> dict[Path, Path]:
    """Move the run's own files, and none that the user keeps with them. Returns where each has gone."""
    path = folder.path.resolve()
    old = unused_path(path.with_name(f"{path.name}.old-{time.strftime('%Y%m%d-%H%M%S')}"))
    with folder.owned(), writing(old):
        old.mkdir()
        moved = {path / entry.name: entry.rename(old / entry.name) for entry in folder.entries()}
    logger.info("The old run is set aside as %s.", old)
    return moved


def _follow(path: Path | None, moved: dict[Path, Path]) -> Path | None:
    """Where `path` is, now that the run it may have pointed into has moved."""
    for before, after in moved.items():
        if path is not None and path.resolve() == before.parent:
            return after.parent
        if path is not None and path.resolve().is_relative_to(before):
            return after / path.resolve().relative_to(before)
    return path


def _closing_words(experiment: Experiment, folder: RunFolder) -> str:
    facts, config = status_of(folder), experiment.config
    results = {"final model": f"{folder.final}  {scores(facts['metrics'])}"}
    if facts["best"] is not None:
        results["best model"] = f"{folder.best}   {scores(facts['best']['metrics'])} (step {facts['best']['step']})"
    run = shlex.quote(str(folder.path))
    opened = run if config.recipe in BUILT_IN else f"{run} --recipe {shlex.quote(config.recipe)}"
    steps = [
        *[f"samerun evaluate {opened}"] * bool(facts["metrics"]),
        *[f"samerun predict {opened} --data NEW.csv --out predictions.csv"] * ("predict_fn" in experiment.parts),
        *[f"samerun chat {run}"] * ("_chat" in experiment.parts),
        f"tensorboard --logdir {shlex.quote(str(folder.tensorboard))}",
    ]
    if config.recipe == "classify" and config.data.train is None:
        steps.append("samerun train classify data.train=YOUR_TABLE.csv data.target=COLUMN")
    return f"\n{rows(results)}\n\nTry next:\n" + "\n".join(f"  {step}" for step in steps)
