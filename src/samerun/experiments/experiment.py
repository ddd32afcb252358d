"""A config and its recipe, built into a `Trainer`."""

import dataclasses
import functools
import inspect
import json
import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from samerun import handlers
from samerun.base import seeds
from samerun.base.durations import seconds_in
from samerun.base.errors import ConfigError, require_package
from samerun.base.files import set_aside, write_text
from samerun.checkpoint.manager import Checkpoints
from samerun.checkpoint.weights import use_format
from samerun.config import hashing, keys
from samerun.config.loading import read_saved_config, to_yaml
from samerun.config.preprocessing import PREPROCESSING, REGISTERED_AS
from samerun.config.recipe import BUILT_IN, Recipe
from samerun.config.schema import Config, with_workers
from samerun.data.spec import DataSpec, describe, named_sets
from samerun.engine.events import Events
from samerun.experiments import optimizers
from samerun.experiments.latest import RUNS, point_latest_at
from samerun.parallel.place import rank
from samerun.readers import changes, progress
from samerun.tracking.folder import RunFolder
from samerun.training.options import Runtime
from samerun.training.schedule import Schedule
from samerun.training.trainer import Trainer

logger = logging.getLogger(__name__)

NO_DECAY = "optimizer.no_decay"

_DEBUG_STEPS = 5


class Experiment:
    def __init__(self, recipe: Recipe, config: Config, preprocessing: Any = None) -> None:
        self.config = config
        self.seconds_spent = 0.0  # by earlier folds or trials, since the time limit applies to the whole command
        self._runtime, self._schedule = checked_settings(config, is_training=preprocessing is None)
        seeds.seed(config.train.seed)
        if threads := self._runtime.threads_of_a_new_run:  # the first weights and the data may depend on them too
            torch.set_num_threads(threads)
        with progress.shown("Preparing the model and the data"), changes.recording() as self.changes:
            self.parts = recipe.parts(config, preprocessing)
        if weight_format := self.parts.get("weight_format"):
            use_format(self.parts["model"], weight_format)
        if preprocessing is None:
            keys.require_all_read(config)

    @functools.cached_property
    def valid(self) -> Any:
        valid = self.parts.get("valid")
        if inspect.isfunction(valid) or isinstance(valid, functools.partial):
            with progress.shown("Preparing the validation data"), changes.recording() as noted:
                changes.note_again(self.changes)
                valid = valid()
            self.changes = noted
        return valid

    @property
    def train(self) -> Any:
        if self.parts.get("train") is None:
            raise ConfigError(f"The recipe {self.config.recipe} returned no train data.")
        return self.parts["train"]

    @functools.cached_property
    def recipe_settings(self) -> dict[str, Any]:
        return hashing.recipe_settings(self.config, self.parts.get("fingerprint"))

    def data_summary(self) -> dict[str, dict[str, Any]]:
        """For "train" and "valid". `examples` is `None` for a stream that has no length."""
        lengths = [describe(data).length for data in named_sets(self.train, self.valid).values()]
        examples = {
            "train": describe(self.train).length,
            "valid": None if None in lengths else sum(filter(None, lengths)),
        }
        own = self.parts.get("summary", {})
        summary = {split: {"examples": count, "skipped": 0, **own.get(split, {})} for split, count in examples.items()}
        summary["train"] |= {"changes": self.changes} if self.changes else {}
        return summary

    def folder(self) -> RunFolder:
        if self.config.run_dir is not None:
            return RunFolder(self.config.run_dir)
        return RunFolder(RUNS / hashing.run_name(self.config, self.recipe_settings))

    def trainer(self, **arguments: Any) -> Trainer:
        """A trainer that can evaluate and predict. `arguments` add what training needs."""
        parts, train = self.parts, self.config.train
        arguments.setdefault("batch_size", train.batch_size)
        return Trainer(
            parts["model"],
            step_fn=parts.get("step_fn"),
            loss_fn=parts.get("loss_fn"),
            count_fn=parts.get("count_fn"),
            metrics=parts.get("metrics"),
            seed=train.seed,
            runtime=self._runtime,
            **arguments,
        )

    def assembled(self, folder: RunFolder | None, *, debug: bool = False) -> tuple[Trainer, Any, Any]:
        """The trainer, and the data to fit it on."""
        config, train, valid = self.config, with_workers(self.train, self.config), self.valid
        valid = _map_valid_sets(self.train, valid, lambda data: with_workers(data, config))
        # A handler in a user's recipe might change the data between steps. The built-in ones do not.
        if config.recipe in BUILT_IN and train.loader_options.get("pin_memory") and not config.runtime.workers:
            train = dataclasses.replace(train, may_read_ahead=True)
        steps, saving = config.train.steps, dict(config.checkpoints)
        if debug:
            train, steps = dataclasses.replace(train, max_batches=_DEBUG_STEPS), _DEBUG_STEPS
            valid = _map_valid_sets(self.train, valid, lambda source: dataclasses.replace(source, max_batches=2))
        if valid is None or config.train.evaluate_every == "never":
            saving["best"] = None
        if debug:
            saving["mirror"] = None
        trainer = self.trainer(
            optimizer=optimizers.of_recipe(config, self.parts),
            update_fn=self.parts.get("update_fn"),
            batch_size=None if train.makes_own_batches else config.train.batch_size,
            epochs=config.train.epochs if steps is None else None,
            steps=steps,
            epoch_length=config.train.epoch_length,
            max_grad_norm=config.train.max_grad_norm,
            schedule=self._schedule,
            evaluate_every=config.train.evaluate_every,
            evaluate_first=config.train.evaluate_first,
            checkpoints=Checkpoints(**saving),
            handlers=self._handlers(debug),
            run_dir=folder and folder.path,
        )
        exempt = [] if "optimizer" in self.parts else optimizers.no_decay_of(config)
        decay = {NO_DECAY: exempt} if exempt else {}
        trainer.register(REGISTERED_AS, RecipeRecord(self.recipe_settings | decay, self.parts.get("preprocessing")))
        return trainer, train, valid

    def fit(self, folder: RunFolder, *, resume_from: Path | None, accept_changes: bool, debug: bool) -> Trainer:
        trainer, train, valid = self.assembled(folder, debug=debug)
        if rank() == 0:
            trainer.add_event_handler(Events.STARTED, self._write_config, folder)
            trainer.add_event_handler(Events.STARTED, self._report_data, folder, self.data_summary())
        if rank() == 0 and not debug:
            trainer.add_event_handler(Events.STARTED, point_latest_at, folder)
        init_from = None if resume_from else self.config.train.init_from
        trainer.fit(train, valid, resume_from=resume_from, init_from=init_from, accept_changes=accept_changes)
        return trainer

    def _handlers(self, debug: bool) -> list[Any]:
        """The recipe's own, then the handlers and trackers that the config switches on."""
        config, parts = self.config, self.parts
        if config.handlers.log_samples is not None and "render_fn" not in parts:
            raise ConfigError(
                f"handlers.log_samples is on, but the recipe {config.recipe} does not say how to show a sample. "
                "Have it return render_fn, a function of (model, batch) that gives a text or an image for each."
            )
        builders: dict[str, Any] = {
            "early_stopping": handlers.EarlyStopping,
            "reduce_on_plateau": handlers.ReduceOnPlateau,
            "ema": handlers.Ema,
            "skip_non_finite": handlers.SkipNonFinite,
            "roll_back_on_spike": handlers.RollBackOnSpike,
            "freeze": handlers.Freeze,
            "time_limit": lambda limit: handlers.TimeLimit(
                max(seconds_in(limit, "TimeLimit") - self.seconds_spent, 1e-9)
            ),
            "log_samples": lambda count: handlers.LogSamples(parts["render_fn"], count=count),
            "profile": handlers.Profile,
        }
        built = [builders[name](**dict(options)) for name, options in config.handlers if options is not None]
        if not config.trackers.tensorboard:
            built.append(handlers.TensorBoard(enabled=False))
        if config.trackers.wandb is not None and not debug:
            options = {name: value for name, value in config.trackers.wandb if value}
            built.append(handlers.WandB(**options, config=config.model_dump(mode="json"), allow_val_change=True))
        if config.trackers.mlflow is not None and not debug:
            built.append(handlers.MLflow(**dict(config.trackers.mlflow)))
        return [*parts.get("handlers", ()), *built]

    def _report_data(self, trainer: Trainer, folder: RunFolder, summary: dict[str, dict[str, Any]]) -> None:
        if trainer.state.status != "finished":
            sizes = {split: size_of(facts) for split, facts in summary.items()}
            logger.info("Training data: %s. Validation data: %s.", sizes["train"], sizes["valid"])
            changes.warn(self.changes)
            folder.record(data={**sizes, "changes": list(map(changes.describe, self.changes))})

    def _write_config(self, trainer: Trainer, folder: RunFolder) -> None:
        text = to_yaml(self.config.changed("runtime", **self._kept_settings(trainer, folder)))
        if folder.config.exists():
            if trainer.state.status == "finished" or folder.config.read_bytes() == text.encode():
                return
            old = {"name": set_aside(folder.config, folder.shelf, "superseded").name, "until": trainer.state.iteration}
            folder.record(earlier_configs=[*folder.read_record().get("earlier_configs", []), old])
        write_text(folder.config, text)

    def _kept_settings(self, trainer: Trainer, folder: RunFolder) -> dict[str, Any]:
        """The runtime keys that are "auto" in this command, and for which the run keeps its saved value."""
        runtime, saved = trainer.runtime, {}
        with suppress(ConfigError):
            saved = dict(read_saved_config(folder.config).get("runtime", {})) if folder.config.exists() else {}
        in_use = {"deterministic": runtime.deterministic, "mixed_precision": runtime.mixed_precision}
        is_auto = {key for key in in_use if self.config.runtime[key] == "auto"}
        return {key: in_use[key] for key in is_auto if saved.get(key, "auto") == in_use[key]}


@dataclasses.dataclass
class RecipeRecord:
    """The recipe's part of a checkpoint: settings that may not change on resume, and fitted preprocessing."""

    settings: dict[str, Any]
    preprocessing: Any

    def resume_settings(self) -> dict[str, Any]:
        return self.settings

    def state_dict(self) -> dict[str, Any]:
        return {"preprocessing": self.preprocessing}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Restores nothing: training uses the preprocessing that was just fitted on the current data."""

    def write_beside_weights(self, folder: Path) -> None:
        if self.preprocessing is not None:
            (folder / PREPROCESSING).write_text(json.dumps(self.preprocessing, indent=2), encoding="utf-8")


def require_trackers(config: Config) -> None:
    for name in ("wandb", "mlflow"):
        if config.trackers[name] is not None:
            require_package(name, name)


def checked_settings(config: Config, *, is_training: bool = True) -> tuple[Runtime, Schedule]:
    """Finds the mistakes that need no model and no data."""
    if is_training and config.recipe in BUILT_IN:  # another may make optimizers of its own
        optimizers.checked_options(config)
    runtime = Runtime(**{key: value for key, value in config.runtime if key != "workers"})
    return runtime, Schedule(config.train.schedule, warmup=config.train.warmup, cooldown=config.train.cooldown)


def size_of(facts: Mapping[str, Any]) -> str:
    """Of one split in `Experiment.data_summary`."""
    counts = {"target tokens": facts.get("target_tokens", facts.get("tokens")), "skipped": facts["skipped"]}
    examples = "a stream" if facts["examples"] is None else f"{facts['examples']:,} examples"
    return ", ".join([examples, *(f"{count:,} {name}" for name, count in counts.items() if count)])


def _map_valid_sets(train: Any, valid: Any, change: Callable[[Any], DataSpec]) -> Any:
    sets = {prefix: change(data) for prefix, data in named_sets(train, valid).items()}
    return sets.get("valid/") or {prefix.removeprefix("valid/")[:-1]: each for prefix, each in sets.items()} or None
