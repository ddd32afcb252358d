"""Everything a trainer was given, checked and in one place."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from samerun.base.errors import ConfigError
from samerun.data.spec import DataSpec, for_training, is_plain_iterator, outline_of
from samerun.engine.engine import Engine
from samerun.engine.events import Events
from samerun.engine.metric_collection import MetricCollection
from samerun.tracking.folder import RunFolder
from samerun.training import settings
from samerun.training.evaluation import Evaluator
from samerun.training.executor import Executor
from samerun.training.gradients import LossScale
from samerun.training.handler import Handler
from samerun.training.options import Checkpoints, Plan
from samerun.training.state import Standing
from samerun.training.steps import Step
from samerun.training.watch import Mode, Watch, Watched

_ARRAYS = (torch.Tensor, np.ndarray)


@dataclass
class Setup:
    """Lives as long as the trainer."""

    executor: Executor
    optimizer: Optimizer | None
    step: Step
    plan: Plan
    checkpoints: Checkpoints
    metrics: MetricCollection
    evaluator: Evaluator
    scale: LossScale
    folder: RunFolder | None
    standing: Standing
    spent_iterator: Any = None
    _declared: dict[str, Any] = field(default_factory=dict)
    _left: dict[str, Any] = field(default_factory=dict)

    def declared(self, optimizer: Optimizer) -> dict[str, Any]:
        """The model's and optimizer's settings as the user made them, not as an earlier `fit` left them."""
        now = settings.of_live_objects(self.executor.model, optimizer)
        self._declared |= {name: value for name, value in now.items() if self._left.get(name, self) != value}
        return self._declared

    def note_what_is_left(self, optimizer: Optimizer) -> None:
        self._left = settings.of_live_objects(self.executor.model, optimizer)


class Job:
    """One call of `fit`: the setup together with its data."""

    def __init__(self, engine: Engine, setup: Setup, train: Any, valid: Any) -> None:
        plan = setup.plan
        if plan.epochs is None and plan.steps is None:
            raise ConfigError("The run has no length. Give the Trainer epochs or steps.")
        self.setup = setup
        self._engine = engine
        self.optimizer = checked_optimizer(setup)
        self.train = for_training(train, plan.batch_size)
        self.valid: dict[str, DataSpec] = {}
        for prefix, data in named_sets(train, valid).items() if plan.evaluate_every else ():
            self.valid[prefix] = setup.evaluator.source(data, self.train.batch_size)
        self._refuse_what_runs_out()
        self.best = self._watch_for_best()
        self.plateau = self._watch_for_plateau()
        if not set(map(id, setup.metrics.sources())).isdisjoint(map(id, engine.attached_metrics.sources())):
            raise ConfigError("One metric object measures both training and evaluation. Make one for each.")
        for handler in engine.parts.of_kind(Handler):
            handler.prepare(self)
        if setup.executor.layout.peers.size > 1:
            self._prepare_for_many_processes()

    def watch(self, metric: Watched, mode: Mode | None, watcher: str) -> Watch:
        """Follow a metric from one evaluation to the next. A name that cannot come up is refused now."""
        if not self.valid:
            raise ConfigError(
                f"{watcher} needs evaluations, and this run has none. "
                'Give fit() validation data and an evaluate_every other than "never", or leave it out.'
            )
        engine = self._engine
        known = [prefix + name for prefix in self.valid for name in ("loss", *self.setup.metrics)]
        known += [f"train/{name}" for name in ("loss", "epoch_loss", *engine.attached_metrics)]
        watch = Watch.of(metric, mode, {**engine.attached_metrics, **self.setup.metrics})
        is_possible = any(f"{watch.name}/".startswith(f"{name}/") for name in known)
        could_be_added = (
            self.setup.step.is_users or "" in self.setup.metrics or engine.is_watched(Events.EVALUATION_COMPLETED)
        )
        if isinstance(metric, str) and not is_possible and not could_be_added:  # else the first evaluation tells
            raise watch.unknown(known)
        return watch

    def settings(self) -> dict[str, Any]:
        """What the result depends on."""
        plan, train = self.setup.plan, self.train
        found = {
            "seed": plan.seed,
            "batch_size": train.batch_size,
            "data_length": train.length,
            "data_order": train.order + (", dropping the last batch" if train.drop_last else ""),
            "valid_length": {prefix.rstrip("/"): source.length for prefix, source in self.valid.items()},
            "epoch_length": plan.epoch_length,
            "schedule": plan.schedule.describe(),
            "max_grad_norm": plan.max_grad_norm,
            "evaluate_every": str(plan.evaluate_every or "never"),
            "evaluate_first": plan.evaluate_first,
            "best": str(self.best),
            **self.setup.declared(self.optimizer),
        }
        for _, part in sorted(self._engine.parts.items()):
            if callable(getattr(part, "resume_settings", None)):
                found |= part.resume_settings()
        return found

    def conditions(self) -> dict[str, Any]:
        """What only the last bits of the result depend on."""
        executor, layout = self.setup.executor, self.setup.executor.layout
        chosen = ("micro_batch_size", "eval_batch_size", "compile", "recompute")
        on_cuda = layout.device.type == "cuda"
        return {
            "processes": layout.peers.size,
            "shard_size": layout.shard_size,
            "tensor_parallel": layout.tensor_size,
            "threads": torch.get_num_threads(),
            "device": layout.device.type,
            "processor": torch.cuda.get_device_name(layout.device)
            if on_cuda
            else torch.backends.cpu.get_cpu_capability(),
            "torch": str(torch.__version__),
            "mixed_precision": executor.precision,
            "deterministic": executor.deterministic,
            **{name: getattr(executor.runtime, name) for name in chosen},
        }

    def _prepare_for_many_processes(self) -> None:
        setup, attached = self.setup, self._engine.attached_metrics
        for source in attached.sources():
            source.prepare_to_merge()
        runtime = setup.executor.runtime
        alike = {
            **self.settings(),
            "training data": outline_of(self.train.dataset),
            **{f"{prefix}data": outline_of(source.dataset) for prefix, source in self.valid.items()},
            "length": (setup.plan.epochs, setup.plan.steps),
            "run_dir": setup.folder and str(setup.folder.path),
            "checkpoints": setup.checkpoints,
            "micro_batch_size": (runtime.micro_batch_size, runtime.eval_batch_size),
            "metrics": (sorted(setup.metrics), sorted(attached)),
            "handlers": [name for name, part in sorted(self._engine.parts.items()) if isinstance(part, Handler)],
        }
        fix = (
            "Give every rank the same settings and all of the data, and call sr.seed(n) before making or splitting "
            "it. The Trainer deals it out, and seeds each part."
        )
        setup.executor.layout.peers.require_same("their settings", alike, fix)

    def _refuse_what_runs_out(self) -> None:
        plan = self.setup.plan
        needs_more = (plan.epochs or 0) > 1 and plan.epoch_length is None
        for role, sources in (("training", [self.train] * needs_more), ("validation", self.valid.values())):
            if any(is_plain_iterator(source.dataset) for source in sources):
                raise ConfigError(
                    f"The {role} data is an iterator, which can be read only once, and the run needs it again. "
                    "Pass a list, or an object whose __iter__ starts from the beginning."
                )
        if is_plain_iterator(self.train.dataset):
            if self.train.dataset is self.setup.spent_iterator:
                raise ConfigError("An earlier fit() has read part of this iterator. Pass a new one, from its start.")
            self.setup.spent_iterator = self.train.dataset
        if any(source.length == 0 for source in self.valid.values()):
            raise ConfigError("The validation data has no samples. To train without evaluating, leave it out.")

    def _watch_for_best(self) -> Watch | None:
        options = self.setup.checkpoints
        return (
            None
            if options.best is None
            else self.watch(options.best, options.mode, f"Checkpoints(best={options.best!r})")
        )

    def _watch_for_plateau(self) -> Watch | None:
        scheduler = self.setup.plan.schedule.scheduler
        if not isinstance(scheduler, ReduceLROnPlateau):
            return None
        candidates = [self.best, Watch("valid/loss", "min") if "valid/" in self.valid else None]
        watch = next((each for each in candidates if each and each.mode == scheduler.mode), None)
        if watch is None:
            raise ConfigError(
                f"ReduceLROnPlateau(mode={scheduler.mode!r}) has no metric to follow. Give fit() validation data, "
                f"and name the metric in Checkpoints(best=..., mode={scheduler.mode!r})."
            )
        return watch


def checked_optimizer(setup: Setup) -> Optimizer:
    optimizer = setup.optimizer
    if optimizer is None:
        raise ConfigError("This Trainer has no optimizer, so it can evaluate and predict but not fit.")
    if isinstance(optimizer, torch.optim.LBFGS):
        raise ConfigError("LBFGS runs the step again by itself, which the Trainer cannot allow. Use an sr.Engine.")
    setup.plan.schedule.require_for(optimizer)
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    trainable = {id(parameter) for parameter in setup.executor.model.parameters() if parameter.requires_grad}
    if setup.scale.is_enabled and any(p.dtype == torch.float16 and p.requires_grad for p in held):
        raise ConfigError('mixed_precision="fp16" needs the weights that train in float32. Call model.float().')
    if trainable and trainable.isdisjoint(map(id, held)):
        raise ConfigError(
            "The optimizer holds none of the model's trainable parameters. Build it from this model's parameters()."
        )
    return optimizer


def named_sets(train: Any, valid: Any) -> dict[str, Any]:
    """Each validation set under the prefix of its metrics."""
    if valid is None:
        return {}
    # A dict of bare tensors is one set's columns, unless the training data is a bare tensor too.
    are_sets = isinstance(valid, Mapping) and (
        isinstance(train, _ARRAYS) or not any(isinstance(each, _ARRAYS) for each in valid.values())
    )
    if are_sets:
        return {f"valid/{name}/": data for name, data in valid.items()}
    return {"valid/": valid}
