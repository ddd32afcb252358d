"""`samerun train`: choose the run folder, train, and print the result."""

import functools
import logging
import os
import shlex
import tempfile
import time
from collections.abc import Sequence
from contextlib import nullcontext, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from samerun.base.errors import ConfigError
from samerun.base.files import unused_path, writing
from samerun.checkpoint.finding import open_checkpoint
from samerun.checkpoint.mirror import DENIAL_FIX, Mirror
from samerun.checkpoint.remote import DeleteDenied
from samerun.cli.output import rows, show
from samerun.cli.predict import Runs, out_of_fold
from samerun.cli.status import scores, status_of
from samerun.config.loading import load_config
from samerun.config.recipe import BUILT_IN, Recipe
from samerun.config.schema import Config
from samerun.experiments import earlier, latest
from samerun.experiments.experiment import Experiment, require_trackers
from samerun.parallel import place
from samerun.parallel.world import join, rank_zero_first
from samerun.readers.tables.writing import write_table
from samerun.tracking import folds, logs
from samerun.tracking.folder import RunFolder
from samerun.training.handler import Handler
from samerun.training.settings import require_accepted

logger = logging.getLogger(__name__)

_PREDICT_EXAMPLES = {
    "classify": "--data NEW.csv --out predictions.csv",
    "segment": "--data NEW --out masks",
    "diffusion": "--out generated",
}


@dataclass(frozen=True)
class Flags:
    fresh: bool = False
    accept_changes: bool = False
    resume_from: Path | None = None
    debug: bool = False
    words: Sequence[str] = ()  # the source and the settings, as they were typed
    pruner: Handler | None = None  # of the sweep that this run is a trial of
    seconds_spent: float = 0.0  # by that sweep, whose trials share a time limit


def train_command(source: str, overrides: Sequence[str], flags: Flags) -> bool:
    """Returns whether the run has finished."""
    peers = join().peers
    with redirect_stdout(Path(os.devnull).open("w")) if peers.rank else nullcontext():
        peers.from_first("the link runs/latest", lambda: None if flags.debug else latest.rewind_latest(flags.words))
        recipe, config = load_config(source, overrides)
        if not flags.debug:
            require_trackers(config)
        with logs.to_terminal(config.runtime.log_level, peers.rank):
            experiment = _build_to_continue(recipe, config, flags)
            experiment.seconds_spent = flags.seconds_spent
            if config.folds() and not flags.debug:
                return _train_folds(recipe, experiment, flags)
            if flags.pruner is not None:
                experiment.parts["handlers"] = [*experiment.parts.get("handlers", ()), flags.pruner]
            if (folder := _train(experiment, flags)) and peers.rank == 0 and flags.pruner is None:
                show(_final_summary(experiment, folder))
            return folder is not None


def _build_to_continue(recipe: Recipe, config: Config, flags: Flags) -> Experiment:
    is_new = flags.fresh or flags.debug
    if not is_new and (run := join().peers.from_first("the search for a run", lambda: earlier.find(config))):
        require_accepted(run.new_settings, flags.accept_changes, run.step)
        experiment = _build(recipe, run.config(config))
        if run.is_continued_by(experiment) or config.run_dir is not None:
            return experiment
        del experiment  # so that two models are not in memory at once
    return _build(recipe, config)


def _build(recipe: Recipe, config: Config) -> Experiment:
    with rank_zero_first():
        experiment = Experiment(recipe, config)
        experiment.valid  # noqa: B018  (loads lazy validation data while the other ranks wait
    return experiment


def _train(experiment: Experiment, flags: Flags) -> RunFolder | None:
    """The run's folder, if it has finished."""
    config = experiment.config

    def choose() -> tuple[Path, Path | None, Path | None]:
        folder = RunFolder(tempfile.mkdtemp(prefix="samerun-debug-")) if flags.debug else experiment.folder()
        if folds.holds_folds(folder.path):
            raise ConfigError(f"{folder.path} holds the folds of a cross-validation. Name another run_dir.")
        if config.recipe in ("preference", "grpo") and (own := latest.models_within(folder.path, config)):
            raise ConfigError(
                f"The run in {folder.path} cannot start from {own[0]}, which it would overwrite. To go on with it, "
                f"name the model that {folder.config} names. For a new run, name another run_dir."
            )
        latest.note_use_of_latest(flags.words, config, folder)
        return _prepare_folder(config, folder, flags)

    path, resume_from, config.train.init_from = join().peers.from_first("the choice of a folder", choose)
    logger.info("Training in %s", path)
    folder = RunFolder(path)
    if "optimizer" not in experiment.parts and not flags.debug:
        kept = functools.partial(earlier.kept_no_decay, config, folder, resume_from)
        config.optimizer.no_decay = join().peers.from_first("the run's weight decay", kept)
    trainer = experiment.fit(folder, resume_from=resume_from, accept_changes=flags.accept_changes, debug=flags.debug)
    return folder if trainer.state.status == "finished" else None


def _train_folds(recipe: Recipe, whole: Experiment, flags: Flags) -> bool:
    """Each fold has its own run folder, so that the same command skips those that have finished."""
    peers, home, configs = join().peers, whole.folder(), whole.config.folds()
    if flags.resume_from is not None:
        raise ConfigError("--resume-from names a checkpoint of one fold. Choose that fold, as in data.fold=0.")
    for number, config in enumerate(configs):
        config.run_dir, mirror = str(folds.fold_of(home.path, number).path), config.checkpoints.mirror
        config.checkpoints.mirror = mirror and f"{mirror.rstrip('/')}/{Path(config.run_dir).name}"
    runs = [RunFolder(str(config.run_dir)) for config in configs]

    def begin() -> None:
        if home.holds_run:
            raise ConfigError(f"{home.path} holds a single run, and cannot hold folds too. Name another run_dir.")
        if folds.holds_folds(home.path) and flags.fresh and not place.is_restart():
            _set_mirrors_aside(configs, runs)  # first, since a mirror may refuse
            logger.info("The old folds are set aside as %s.", folds.set_aside(home.path, _backup_path(home)))
        elif runs[0].holds_run and (count := folds.count_in(home.path)) not in (None, len(runs)):
            raise ConfigError(
                f"{home.path} has {count} folds, and data.folds differs. Use --fresh, or another run_dir."
            )
        for config, run in zip(configs, runs, strict=True):  # their mirrors too
            _prepare_folder(config, run, flags)
        if not runs[0].holds_run:
            folds.record(home.path, len(runs))
        latest.point_latest_at(home)

    peers.from_first("the choice of a folder", begin)
    began = time.monotonic() - whole.seconds_spent
    for config in configs:
        experiment = _build(recipe, config)
        experiment.seconds_spent = time.monotonic() - began
        if not _train(experiment, replace(flags, fresh=False)):
            return False
    kinds = ["final", *["best"] * all(run.best.is_dir() for run in runs)]
    found = {which: out_of_fold(Runs(runs, weights=which)) for which in kinds}
    if peers.rank == 0:
        write_table(home.path / folds.PREDICTIONS, found[kinds[-1]][1])
        folds.record(home.path, len(runs), out_of_fold={which: each[0] for which, each in found.items()})
    if peers.rank == 0 and flags.pruner is None:
        results = rows({f"{which} models": scores(each[0]) for which, each in found.items()}, "  ")
        ensemble = f"samerun predict {shlex.quote(str(home.path))} --data NEW --out predictions.csv"
        show(f"\nOut-of-fold scores of {home.path}\n{results}\n\nTry next, with all folds together:\n  {ensemble}")
    return True


def _prepare_folder(config: Config, folder: RunFolder, flags: Flags) -> tuple[Path, Path | None, Path | None]:
    """Applies --fresh. Returns the run folder, and `resume_from` and `init_from` after the move."""
    moved = {}
    if flags.fresh and not flags.debug and not place.is_restart():
        if flags.resume_from is not None:
            open_checkpoint(flags.resume_from)  # fails on a wrong path before anything is moved
        _set_mirrors_aside([config], [folder])
        moved = _set_aside(folder) if folder.holds_run else {}
    return folder.path, _after_move(flags.resume_from, moved), _after_move(config.train.init_from, moved)


def _set_mirrors_aside(configs: Sequence[Config], folders: Sequence[RunFolder]) -> None:
    if live := next((folder for folder in folders if folder.is_live), None):
        raise live.in_use()
    for config, folder in zip(configs, folders, strict=True):
        try:
            if config.checkpoints.mirror is not None:
                Mirror(config.checkpoints.mirror, folder).set_aside()
        except DeleteDenied as error:
            raise ConfigError(
                f"{error}, so --fresh cannot set the old run aside, and left it in the mirror. {DENIAL_FIX}"
            ) from None


def _set_aside(folder: RunFolder) -> dict[Path, Path]:
    """Move the run's own files, and none that the user keeps with them. Returns where each has gone."""
    path = folder.path.resolve()
    old = _backup_path(folder)
    with folder.owned(), writing(old):
        old.mkdir()
        moved = {path / entry.name: entry.rename(old / entry.name) for entry in folder.entries()}
    logger.info("The old run is set aside as %s.", old)
    return moved


def _backup_path(folder: RunFolder) -> Path:
    path = folder.path.resolve()
    return unused_path(path.with_name(f"{path.name}.old-{time.strftime('%Y%m%d-%H%M%S')}"))


def _after_move(path: Path | None, moved: dict[Path, Path]) -> Path | None:
    """Where `path` is, now that the run it may have pointed into has moved."""
    for before, after in moved.items():
        if path is not None and path.resolve() == before.parent:
            return after.parent
        if path is not None and path.resolve().is_relative_to(before):
            return after / path.resolve().relative_to(before)
    return path


def _final_summary(experiment: Experiment, folder: RunFolder) -> str:
    facts, config = status_of(folder), experiment.config
    results = {"final model": f"{folder.final}  {scores(facts['metrics'])}"} if folder.final.is_dir() else {}
    if facts["best"] is not None and folder.best.is_dir():
        results["best model"] = f"{folder.best}   {scores(facts['best']['metrics'])} (step {facts['best']['step']})"
    if facts["fingerprint"]:
        results["fingerprint"] = facts["fingerprint"]
    if folder.report.is_file():
        results["report"] = str(folder.report)
    run = shlex.quote(str(folder.path))
    opened = run if config.recipe in BUILT_IN else f"{run} --recipe {shlex.quote(config.recipe)}"
    can_predict = "predict_fn" in experiment.parts or "_classifier" in experiment.parts
    model: Any = experiment.parts["model"]
    trusted = "".join(f" {shlex.quote(key + '=' + ','.join(names))}" for key, names in config.code_named().items())
    steps = [
        *[f"samerun evaluate {opened}{trusted}"] * bool(facts["metrics"]),
        *[f"samerun predict {opened} {_PREDICT_EXAMPLES.get(config.recipe, _PREDICT_EXAMPLES['classify'])}"]
        * can_predict,
        *[f"samerun chat {run}"] * ("_encoder" in experiment.parts and model.can_generate()),
        *[f"tensorboard --logdir {shlex.quote(str(folder.tensorboard))}"] * folder.tensorboard.is_dir(),
    ]
    if config.recipe == "classify" and config.data.train is None:
        steps.append("samerun train classify data.train=YOUR_TABLE.csv data.target=COLUMN")
    return f"\n{rows(results)}\n\nTry next:\n" + "\n".join(f"  {step}" for step in steps)
