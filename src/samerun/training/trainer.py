"""The `Trainer`: an engine whose step is one update of a model."""

import dataclasses
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from samerun.base.denominators import denominator_of
from samerun.base.errors import ConfigError, require_count
from samerun.engine.engine import Engine
from samerun.engine.metric_collection import MetricCollection
from samerun.metrics.adapters import as_collection
from samerun.parallel.layout import Layout
from samerun.parallel.world import join
from samerun.tracking.folder import RunFolder
from samerun.training.evaluation import Evaluator
from samerun.training.executor import Executor
from samerun.training.fit import Fit
from samerun.training.gradients import LossScale
from samerun.training.options import Checkpoints, Plan, Runtime, cadence
from samerun.training.rate_finder import RateSweep, find_rate
from samerun.training.resume import Start
from samerun.training.schedule import Schedule
from samerun.training.setup import Job, Setup
from samerun.training.state import Standing, TrainerState
from samerun.training.steps import CountFn, StepFn, choose_step

PathLike = str | os.PathLike[str]


class Trainer(Engine):
    """Trains `model` so that the result depends on the experiment, and not on how it was run.

    The step is `step_fn(model, batch)`; else `loss_fn(model(x), y)`; else the model's `train_step` and
    `test_step`; else `model(**batch).loss`. `count_fn(batch)` gives the number that its loss is a mean
    over. `batch_size` is the number of samples in one update, however `runtime` splits them.
    """

    state: TrainerState
    keeps_history = True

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
        metrics: Mapping[str, Any] | Callable[[Any, Any], Any] | None = None,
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
        if checkpoints is not None and checkpoints.mirror is not None and run_dir is None:
            raise ConfigError("Checkpoints(mirror=...) copies the run's folder, so the Trainer needs a run_dir too.")
        super().__init__(step.train)
        standing = Standing()
        self.state = TrainerState(standing)
        self.model = model
        self.optimizer = optimizer
        self.run_dir = _path(run_dir)
        plan = Plan(
            batch_size=batch_size,
            epochs=epochs,
            steps=steps,
            epoch_length=epoch_length,
            seed=int(seed),
            max_grad_norm=max_grad_norm,
            schedule=Schedule.of(schedule),
            evaluate_every=cadence(evaluate_every, "evaluate_every"),
            evaluate_first=evaluate_first,
        )
        runtime, measures = runtime or Runtime(), as_collection(metrics)
        layout = Layout.of(join(), runtime.device, runtime.shard, runtime.shard_size, runtime.tensor_parallel)
        if layout.peers.size > 1:
            _prepare_for_many_processes(measures)
        with layout.world.watched(runtime.timeout_seconds):
            executor = Executor.placing(model, loss_fn, optimizer, layout, runtime, plan.seed)
        self._setup = Setup(
            executor,
            optimizer,
            step,
            plan,
            checkpoints or Checkpoints(),
            measures,
            Evaluator(self, executor, step, measures, plan.seed, standing),
            LossScale(is_enabled=runtime.mixed_precision == "fp16"),
            None if run_dir is None else RunFolder(run_dir),
            standing,
        )
        self._is_fitting = False
        # The class weights in one of torch's own losses are a setting, and no state.
        if isinstance(loss_fn, nn.Module) and loss_fn.state_dict() and denominator_of(loss_fn).count is None:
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
        if self._is_fitting:
            raise ConfigError("fit() was called from inside fit(). Use a second Trainer.")
        start = Start(_path(resume_from), _path(init_from), accept_changes)
        self._is_fitting = True
        try:
            with self._setup.executor.watched():
                signals = Fit(self, self.state, Job(self, self._setup, train, valid)).run(start)
        finally:
            self._is_fitting = False
        if signals:
            raise SystemExit(128 + signals[0])
        return self.state

    def evaluate(self, data: Any) -> dict[str, Any]:
        """The loss and the metrics over `data`, with the weights that the model has now."""
        evaluator = self._setup.evaluator
        return evaluator.evaluate(evaluator.source(data, self._setup.plan.batch_size))

    def predict(self, data: Any, step_fn: StepFn | None = None) -> Any:
        """The model's outputs, or those of `step_fn(model, batch)`, for all of `data` in its order."""
        evaluator = self._setup.evaluator
        return evaluator.predict(evaluator.source(data, self._setup.plan.batch_size), step_fn)

    def find_lr(self, data: Any, *, start: float = 1e-6, end: float = 1.0, steps: int = 100) -> RateSweep:
        """Train briefly at ever higher rates, suggest the one where the loss falls fastest, and undo it all."""
        with self._setup.executor.watched():
            return find_rate(self._setup, data, start, end, steps)

    def terminate_epoch(self) -> None:
        raise ConfigError("A Trainer's epochs have a fixed length. To shorten them, give it epoch_length.")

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
        handler.attach(self)
        self.parts.add_handler(handler)


def _prepare_for_many_processes(metrics: MetricCollection) -> None:
    for source in metrics.sources():
        source.prepare_to_merge()
        if source.is_running:
            raise ConfigError(
                "A running average depends on the order of the batches, which many processes evaluate side by side. "
                "Attach it to the trainer to follow training, and give metrics the plain metric."
            )


def _path(path: PathLike | None) -> Path | None:
    return None if path is None else Path(path).expanduser()


def _require_kind(name: str, value: object, kind: type) -> None:
    if not isinstance(value, kind) and (value is not None or kind is nn.Module):
        raise ConfigError(f"{name} must be an instance of {kind.__name__}, not {value!r}.")
