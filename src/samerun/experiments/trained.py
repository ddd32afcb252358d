"""Opening a run's weights to evaluate or predict. The run is only read, and no code in it is executed."""

import logging
import shlex
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from samerun.base.errors import CheckpointError, ConfigError
from samerun.checkpoint import sealed, weights
from samerun.checkpoint.finding import find_weights
from samerun.config import loading
from samerun.config.preprocessing import saved_preprocessing
from samerun.config.recipe import BUILT_IN, Recipe
from samerun.config.schema import Config, with_workers
from samerun.data.spec import named_sets
from samerun.experiments.experiment import Experiment
from samerun.readers import changes
from samerun.tracking.folder import RunFolder

logger = logging.getLogger(__name__)

_ATTEMPTS_ON_A_LIVE_RUN = 5
_OVERRIDABLE = ("data.", "runtime.", "sampling.", "train.batch_size=", "method.reward=")
_LAYOUT_KEYS = ("shard_size", "tensor_parallel")
_WRITE_TEXT = ("dialogue", "lm", "preference", "grpo")


class TrainedRun:
    def __init__(self, folder: RunFolder, overrides: Sequence[str], which: str | None, recipe_name: str | None) -> None:
        recipe, config = saved_config(folder, overrides, recipe_name)
        for attempts_left in reversed(range(_ATTEMPTS_ON_A_LIVE_RUN if folder.is_live else 1)):
            try:
                path = find_weights(folder, which)
                step = sealed.read_manifest(path)["step"]
                self._experiment = Experiment(recipe, config.for_weights(path), saved_preprocessing(path))
                self.trainer = self._experiment.trainer()  # first, since it materialises a model on the meta device
                weights.load_weights(self.trainer.model, path)
                break
            except (CheckpointError, FileNotFoundError):  # a live run replaces weights while we read them
                if not attempts_left:
                    raise
                time.sleep(0.1)
        self.folder, self.parts, self.config = folder, self._experiment.parts, self._experiment.config
        self.recipe_name, self.saved_config, self.step, self._overrides = recipe.name, config, step, overrides
        logger.info("Using the weights in %s, from step %d.", path, step)

    def evaluate(self) -> Mapping[str, Any]:
        experiment = self._experiment
        require_trusted(self.config, self._overrides)
        sets = named_sets(experiment.parts.get("train"), experiment.valid)
        changes.warn(experiment.changes)
        if not sets:
            raise ConfigError("This run has no validation data. Name some, as in data.valid=FILE.")
        results: dict[str, Any] = {}
        for prefix, data in sets.items():
            measured = self.trainer.evaluate(with_workers(data, experiment.config))
            results |= {(prefix + name).removeprefix("valid/"): value for name, value in as_plain(measured).items()}
        return results

    def predict(self, data: Path | None, out: Path) -> None:
        predict_fn = self.parts.get("predict_fn")
        if predict_fn is None and (recipe := self._experiment.config.recipe) in _WRITE_TEXT:
            raise ConfigError(
                f"A run of {recipe} makes no predictions for a file. To get a reply to each prompt in one: "
                f"samerun generate {shlex.quote(str(self.folder.path))} --data PROMPTS --out REPLIES.jsonl"
            )
        if predict_fn is None:
            raise ConfigError(
                f"The recipe {self._experiment.config.recipe} does not say how to predict. Have it return "
                "predict_fn, a function of (trainer, data, out) that reads the one file and writes the other."
            )
        predict_fn(self.trainer, self.data_to_predict(data), out)

    def data_to_predict(self, data: Path | None) -> Any:
        if data is None and not self.parts.get("_needs_no_data"):
            raise ConfigError("Say what to predict for, with --data PATH.")
        return data


def saved_config(
    folder: RunFolder, overrides: Sequence[str], recipe_name: str | None, path: Path | None = None
) -> tuple[Recipe, Config]:
    path = path or folder.config
    if not path.is_file():
        raise ConfigError(
            f"{folder.path} has no {path.name}, so its model cannot be built from here. If a script trained "
            "it, load its weights there and call trainer.evaluate() or trainer.predict()."
        )
    values = loading.read_saved_config(path)
    saved_name = str(values.get("recipe"))
    if recipe_name is None and saved_name not in BUILT_IN:
        raise ConfigError(
            f"This run was made by the recipe {saved_name}, and opening a run never imports code by itself. "
            f"If you trust that code, add --recipe {saved_name}"
        )
    recipe = Recipe.load(recipe_name or saved_name)
    values = loading.with_former_defaults(values, recipe.schema)
    # The training layout does not apply to the processes that open the run.
    if isinstance(runtime := values.get("runtime"), dict):
        values["runtime"] = {key: value for key, value in runtime.items() if key not in _LAYOUT_KEYS}
    config = loading.validate(loading.apply_overrides(values, overrides, recipe.schema), recipe.schema)
    if refused := [text for text in overrides if not text.startswith(_OVERRIDABLE)]:
        raise ConfigError(f"{refused[0]} cannot change a trained model. Give only data, runtime and sampling keys.")
    return recipe, config


def require_trusted(config: Config, overrides: Sequence[str]) -> None:
    for key, names in config.code_named().items():
        if not any(text.startswith(f"{key}=") for text in overrides):
            raise ConfigError(
                f"This run's {key} names code, and opening a run never imports code by itself. If you trust it, "
                f"add {shlex.quote(key + '=' + ','.join(names))}"
            )


def as_plain(results: Mapping[str, Any]) -> dict[str, Any]:
    """JSON-ready results: scalars and strings, and each matrix as nested lists instead of its entries."""
    matrices = {name: value.tolist() for name, value in results.items() if getattr(value, "ndim", 0) == 2}
    entries = tuple(f"{name}/" for name in matrices)
    plain = {name: value for name, value in results.items() if isinstance(value, int | float | str)}
    return {name: value for name, value in plain.items() if not name.startswith(entries)} | matrices
