"""Opening a run's weights to evaluate or predict. The run is only read, and no code in it is run."""

import json
import logging
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from samerun.base import nested
from samerun.base.errors import CheckpointError, ConfigError
from samerun.base.files import writing
from samerun.checkpoint import sealed, weights
from samerun.checkpoint.format import STATE, Checkpoint
from samerun.parallel.place import rank
from samerun.recipes import loading
from samerun.recipes.experiment import PREPROCESSING, REGISTERED_AS, Experiment, RecipeRecord
from samerun.recipes.recipe import BUILT_IN, Recipe
from samerun.tracking.folder import RunFolder
from samerun.training.archive import find_weights
from samerun.training.setup import named_sets

logger = logging.getLogger(__name__)

_ATTEMPTS_ON_A_LIVE_RUN = 5
_LAYOUT_KEYS = ("shard_size", "tensor_parallel")


class Trained:
    def __init__(self, folder: RunFolder, overrides: Sequence[str], which: str | None, recipe_name: str | None) -> None:
        if not folder.config.is_file():
            raise ConfigError(
                f"{folder.path} has no config.yaml, so its model cannot be built from here. If a script trained "
                "it, load its weights there and call trainer.evaluate() or trainer.predict()."
            )
        values = loading.read_saved_config(folder.config)
        saved_name = str(values.get("recipe"))
        if recipe_name is None and saved_name not in BUILT_IN:
            raise ConfigError(
                f"This run was made by the recipe {saved_name}, and opening a run never imports code by itself. "
                f"If you trust that code, add --recipe {saved_name}"
            )
        recipe = Recipe.load(recipe_name or saved_name)
        # How the run was laid out says nothing about the processes that open it.
        if isinstance(runtime := values.get("runtime"), dict):
            values["runtime"] = {key: value for key, value in runtime.items() if key not in _LAYOUT_KEYS}
        config = loading.validate(loading.apply_overrides(values, overrides, recipe.schema), recipe.schema)
        if idle := [text for text in overrides if not text.startswith(("data.", "runtime.", "train.batch_size="))]:
            raise ConfigError(f"{idle[0]} cannot change a model that is trained. Only data.* and runtime.* keys apply.")
        for attempts_left in reversed(range(_ATTEMPTS_ON_A_LIVE_RUN if folder.is_live else 1)):
            try:
                path = find_weights(folder, which)
                step = sealed.read_manifest(path)["step"]
                self._experiment = Experiment(recipe, config.for_weights(path), _preprocessing_in(path))
                self._trainer = self._experiment.trainer()  # first, since it gives a meta model its memory
                weights.load_weights(self._trainer.model, path)
                break
            except (CheckpointError, FileNotFoundError):  # a live run replaces weights while we read them
                if not attempts_left:
                    raise
                time.sleep(0.1)
        logger.info("Using the weights in %s, from step %d.", path, step)

    def evaluate(self) -> Mapping[str, Any]:
        experiment = self._experiment
        sets = named_sets(experiment.parts.get("train"), experiment.valid)
        if not sets:
            raise ConfigError("This run has no validation data. Name some, as in data.valid=FILE.")
        trainer = self._trainer
        measured = {prefix: trainer.evaluate(experiment.with_workers(data)) for prefix, data in sets.items()}
        results = ((prefix + name, value) for prefix, each in measured.items() for name, value in each.items())
        return {name.removeprefix("valid/"): value for name, value in results if isinstance(value, int | float | str)}

    def predict(self, data: Path, out: Path) -> None:
        predict_fn = self._experiment.parts.get("predict_fn")
        if predict_fn is None:
            raise ConfigError(
                f"The recipe {self._experiment.config.recipe} does not say how to predict. Have it return "
                "predict_fn, a function of (trainer, data, out) that reads the one file and writes the other."
            )
        with tempfile.TemporaryDirectory() as scratch:  # every rank has all the predictions, and one writes them
            predict_fn(self._trainer, data, Path(scratch, out.name) if rank() else out)

    def export(self, out: Path) -> None:
        """All of it appears at once, or none."""
        parts, model = self._experiment.parts, self._trainer.model
        state = nested.detach(weights.model_state(model.cpu()))
        with writing(out):
            out.absolute().parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=out.absolute().parent, prefix=".") as scratch:
                (draft := Path(scratch, "export")).mkdir()
                weights.export(model, state, draft, stands_alone=True)
                for part in (*parts.get("handlers", ()), RecipeRecord({}, parts.get("preprocessing"))):
                    if hasattr(part, "write_beside_weights"):
                        part.write_beside_weights(draft)
                draft.rename(out)

    def chat(self, *options: Any) -> Any:
        chat_fn = self._experiment.parts.get("_chat")
        if chat_fn is None:
            raise ConfigError(f"This is a run of {self._experiment.config.recipe}, and only one of dialogue can chat.")
        return chat_fn(self._trainer.model, *options)


def _preprocessing_in(path: Path) -> Any:
    if (path / STATE).exists():
        return Checkpoint.open(path).section("parts")[REGISTERED_AS]["preprocessing"]
    has_some = PREPROCESSING in sealed.verify(path)["files"]
    return json.loads((path / PREPROCESSING).read_bytes()) if has_some else None
