"""`samerun train`: choose the folder, train, and say what came of it."""

import logging
import shlex
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from samerun.base.files import unused_path, writing
from samerun.cli.output import rows, show
from samerun.cli.status import scores, status_of
from samerun.recipes.experiment import Experiment
from samerun.recipes.loading import load_config
from samerun.recipes.recipe import BUILT_IN
from samerun.tracking import logs
from samerun.tracking.folder import RunFolder

logger = logging.getLogger(__name__)


def train_command(
    source: str, overrides: Sequence[str], *, fresh: bool, accept_changes: bool, resume_from: Path | None, debug: bool
) -> None:
    recipe, config = load_config(source, overrides)
    with logs.to_terminal(config.runtime.log_level):
        experiment = Experiment(recipe, config)
        folder = RunFolder(tempfile.mkdtemp(prefix="samerun-debug-")) if debug else experiment.folder()
        if fresh and folder.holds_run:
            moved = _set_aside(folder)
            resume_from, config.train.init_from = (
                _follow(path, moved) for path in (resume_from, config.train.init_from)
            )
        logger.info("Training in %s", folder.path)
        trainer = experiment.fit(folder, resume_from=resume_from, accept_changes=accept_changes, debug=debug)
    if trainer.state.status == "finished":
        show(_closing_words(experiment, folder))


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
        f"tensorboard --logdir {shlex.quote(str(folder.tensorboard))}",
    ]
    if config.recipe == "classify" and config.data.train is None:
        steps.append("samerun train classify data.train=YOUR_TABLE.csv data.target=COLUMN")
    return f"\n{rows(results)}\n\nTry next:\n" + "\n".join(f"  {step}" for step in steps)
