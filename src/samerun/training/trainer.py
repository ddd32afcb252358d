"""The `Trainer`: an engine whose step is one update of a model."""

import dataclasses
import os
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from samerun.base.errors import ConfigError, require_count
from samerun.engine.engine import Engine
from samerun.metrics.metric import Metric
from samerun.parallel.layout import Layout
from samerun.tracking.folder import RunFolder
from samerun.training.evaluation import Evaluator
from samerun.training.executor import Executor
from samerun.training.fit import Fit
from samerun.training.options import Checkpoints, Plan, Runtime, cadence
from samerun.training.resume import Start
from samerun.training.schedule import Schedule
from samerun.training.setup import Job, Setup
from samerun.training.state import TrainerState
from samerun.training.steps import CountFn, StepFn, choose_step

PathLike = str | os.PathLike[str]


class Trainer(Engine):
    """Trains `model` so that the result depends on the experiment, and not on how it was run.

    The step is `step_fn(model, batch)`; else `loss_fn(model(x), y)`; else the model's `train_step` and
    `test_step`; else `model(**batch).loss`. `count_fn(batch)` gives the number that its loss is a mean
    over. `batch_size` is the number of samples in one update, however `runtime` splits them.
    """

    state: TrainerState

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | None = None,
        *,
        step_fn: StepFn | None = None,
        loss_fn: StepFn | None = None,
        count_fn: CountFn | None = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        epoch_length: int | None = None,
        seed: int = 0,
        max_grad_norm: float | None = None,
        schedule: Schedule | LRScheduler | None = None,
        metrics: Mapping[str, Metric] | None = None,
        evaluate_every: str | int = "1 epoch",
        evaluate_first: bool = False,
        checkpoints: Checkpoints | None = None,
        handlers: Iterable[Any] = (),
        runtime: Runtime | None = None,
        run_dir: PathLike | None = None,
    ) -> None:
        _require_kind("model", model, nn.Module)
        _require_kind("optimizer", optimizer, Optimizer)
        _require_kind("checkpoints", checkpoints, Checkpoints)
        _require_kind("runtime", runtime, Runtime)
        require_count("seed", seed, least=0)
        step = choose_step(model, step_fn, loss_fn, count_fn)
        super().__init__(step.train)
        self.state = TrainerState()
        self.model = model
        self.optimizer = optimizer
        plan = Plan(
            batch_size=batch_size,
            epochs=epochs,
            steps=steps,
            epoch_length=epoch_length,
            seed=int(seed),
            max_grad_norm=max_grad_norm,
            schedule=schedule if isinstance(schedule, Schedule) else Schedule(schedule or "constant"),
            evaluate_every=cadence(evaluate_every, "evaluate_every"),
            evaluate_first=evaluate_first,
        )
        runtime, named_metrics = runtime or Runtime(), _checked_metrics(metrics)
        layout = Layout.of_this_process(runtime.device)
        executor = Executor(model.to(layout.device), layout, runtime)
        self._setup = Setup(
            executor,
            optimizer,
            step,
            plan,
            checkpoints or Checkpoints(),
            named_metrics,
            Evaluator(executor, step, named_metrics, plan.seed),
            torch.GradScaler(layout.device.type, enabled=runtime.mixed_precision == "fp16"),
            None if run_dir is None else RunFolder(run_dir),
        )
        self._fit: Fit | None = None
        if isinstance(loss_fn, nn.Module):
            loss_fn.to(layout.device)
            if list(loss_fn.parameters()):
                self.register("loss_fn", loss_fn)
        for handler in handlers:
            self._add_handler(handler)

    def fit(
        self,
        train: Any,
        valid: Any = None,
        *,
        resume_from: PathLike | None = None,
        init_from: PathLike | None = None,
        accept_changes: Collection[str] | bool = (),
    ) -> TrainerState:
        """Train to the end, going on from the newest whole checkpoint in `run_dir` if there is one.

        `valid` may be a dict of named sets. `resume_from` names another checkpoint to go on from, and
        `init_from` weights to start a new run with. `accept_changes` names the settings that may differ
        from the checkpoint's; `True` accepts them all.
        """
        if self._fit is not None:
            raise ConfigError("fit() was called from inside fit(). Use a second Trainer.")
        start = Start(_path(resume_from), _path(init_from), accept_changes)
        self._fit = Fit(self, self.state, Job(self, self._setup, train, valid))
        try:
            self._fit.run(start)
        finally:
            self._fit = None
        return self.state

    def evaluate(self, data: Any) -> dict[str, Any]:
        """The loss and the metrics over `data`, with the weights that the model has now."""
        evaluator = self._setup.evaluator
        return evaluator.evaluate(evaluator.source(data, self._setup.plan.batch_size))

    def predict(self, data: Any, step_fn: StepFn | None = None) -> Any:
        """The model's outputs, or those of `step_fn(model, batch)`, for all of `data` in its order."""
        evaluator = self._setup.evaluator
        return evaluator.predict(evaluator.source(data, self._setup.plan.batch_size), step_fn)

    def register(self, name: str, obj: Any) -> None:
        """Save `obj` in every checkpoint and restore it on resume, by `state_dict` and `load_state_dict`."""
        if not (hasattr(obj, "state_dict") and hasattr(obj, "load_state_dict")):
            raise ConfigError(
                f"Cannot register {name!r}: a {type(obj).__name__} has no state_dict and load_state_dict."
            )
        if self._setup.parts.setdefault(name, obj) is not obj:
            raise ConfigError(f"Something else is registered as {name!r} already. Choose another name.")
        if self._fit is not None:
            self._fit.contents.claim(name)

    def run(self, data: Any = None, max_epochs: int | None = None, epoch_length: int | None = None) -> TrainerState:
        """`fit`, in an engine's words."""
        plan = self._setup.plan
        if max_epochs is not None:
            plan = dataclasses.replace(plan, epochs=max_epochs, steps=None)
        self._setup.plan = dataclasses.replace(plan, epoch_length=epoch_length or plan.epoch_length)
        return self.fit(data)

    def _add_handler(self, handler: Any) -> None:
        if isinstance(handler, type) or not hasattr(handler, "attach"):
            raise ConfigError(
                f"handlers takes objects with an attach(trainer) method, and {handler!r} is not one. "
                "Attach a plain function with trainer.add_event_handler(event, function)."
            )
        parts, kind = self._setup.parts, f"handlers/{type(handler).__name__}"
        earlier = sum(name.partition("#")[0] == kind for name in parts)
        parts[f"{kind}#{earlier + 1}" if earlier else kind] = handler
        handler.attach(self)


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _require_kind(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind) and (value is not None or kind is nn.Module):
        raise ConfigError(f"{name} must be an instance of {kind.__name__}, not {value!r}.")


def _checked_metrics(metrics: Mapping[str, Metric] | None) -> dict[str, Metric]:
    if not isinstance(metrics, Mapping | None):
        raise ConfigError('metrics must be a dict by name, such as {"accuracy": sr.metrics.Accuracy()}.')
    for name, metric in (metrics or {}).items():
        _require_kind(f"The metric {name!r}", metric, Metric)
    return dict(metrics or {})
