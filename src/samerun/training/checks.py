"""What a `Trainer` refuses: arguments, data and handlers with which a run cannot work."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from samerun.base.errors import ConfigError, DataError
from samerun.checkpoint.manager import Checkpoints
from samerun.data.spec import DataSpec, is_plain_iterator, outline_of
from samerun.engine.engine import Engine
from samerun.engine.metric_collection import MetricCollection
from samerun.parallel.layout import Layout
from samerun.training.executor import Executor
from samerun.training.handler import Handler
from samerun.training.options import Plan, Runtime
from samerun.training.state import Progress
from samerun.training.steps import Step


def require_arguments(model: Any, checkpoints: Any, runtime: Any, run_dir: Any) -> None:
    kinds = ("model", model, nn.Module), ("checkpoints", checkpoints, Checkpoints), ("runtime", runtime, Runtime)
    for name, value, kind in kinds:
        if not isinstance(value, kind) and (value is not None or kind is nn.Module):
            raise ConfigError(f"{name} must be an instance of {kind.__name__}, not {value!r}.")
    if checkpoints is not None and checkpoints.mirror is not None and run_dir is None:
        raise ConfigError("Checkpoints(mirror=...) copies the run's folder, so the Trainer needs a run_dir too.")


def require_attachable(handler: Any) -> None:
    if isinstance(handler, type) or not hasattr(handler, "attach"):
        raise ConfigError(
            f"handlers takes objects with an attach(trainer) method, and {handler!r} is not one. "
            "Attach a plain function with trainer.add_event_handler(event, function)."
        )


def can_roll_back(handler: Handler) -> bool:
    return type(handler).rolls_back_to is not Handler.rolls_back_to


def require_rollback_possible(handler: Handler, run_dir: Path | None, train: DataSpec) -> None:
    if not can_roll_back(handler):
        return
    name = type(handler).__name__
    if run_dir is None:
        raise ConfigError(f"{name} goes back to a checkpoint, so the Trainer needs a run_dir.")
    if is_plain_iterator(train.dataset):
        raise ConfigError(f"{name} reads data again, which an iterator cannot. Pass a list or an iterable.")


def require_mergeable(evaluation: MetricCollection, training: MetricCollection, layout: Layout) -> None:
    """Under `bitwise` also on one process, since it promises the same on many."""
    if layout.peers.size == 1 and not layout.is_bitwise:
        return
    for source in training.sources():
        source.prepare_to_merge()
    for source in evaluation.sources():
        source.prepare_to_merge()
        if source.is_running:
            raise ConfigError(
                "A running average depends on the order of the batches, which many processes evaluate side by side. "
                "Attach it to the trainer to follow training, and give metrics the plain metric."
            )


def require_separate(evaluation: MetricCollection, training: MetricCollection) -> None:
    if not set(map(id, evaluation.sources())).isdisjoint(map(id, training.sources())):
        raise ConfigError("One metric object measures both training and evaluation. Make one for each.")


def require_enough_data(plan: Plan, train: DataSpec, valid: Mapping[str, DataSpec], spent_iterator: Any) -> Any:
    """`spent_iterator` is the one that an earlier `fit` has read from. Returns that for the next."""
    needs_more_passes = (plan.epochs or 0) > 1 and plan.epoch_length is None
    for role, specs in (("training", [train] * needs_more_passes), ("validation", valid.values())):
        if any(is_plain_iterator(spec.dataset) for spec in specs):
            raise ConfigError(
                f"The {role} data is an iterator, which can be read only once, and the run needs it again. "
                "Pass a list, or an object whose __iter__ starts from the beginning."
            )
    if train.dataset is spent_iterator:
        raise ConfigError("An earlier fit() has read part of this iterator. Pass a new one, from its start.")
    if any(spec.length == 0 for spec in valid.values()):
        raise ConfigError("The validation data has no samples. To train without evaluating, leave it out.")
    return train.dataset if is_plain_iterator(train.dataset) else spent_iterator


def require_same_on_all_ranks(
    engine: Engine,
    executor: Executor,
    settings: Mapping[str, Any],
    plan: Plan,
    checkpoints: Checkpoints,
    data: Mapping[str, DataSpec],
    metrics: MetricCollection,
) -> None:
    alike = {
        **settings,
        **{f"{prefix}data": outline_of(spec.dataset) for prefix, spec in data.items()},
        "length": (plan.epochs, plan.steps),
        "run_dir": engine.run_dir and str(engine.run_dir),
        "checkpoints": checkpoints,
        "micro_batch_size": (executor.runtime.micro_batch_size, executor.runtime.eval_batch_size),
        "bitwise": executor.runtime.bitwise and (True, executor.runtime.threads),
        "metrics": (sorted(metrics), sorted(engine.attached_metrics)),
        "handlers": [name for name, part in sorted(engine.parts.items()) if isinstance(part, Handler)],
    }
    fix = (
        "Give every rank the same settings and all of the data, and call sr.seed(n) before making or splitting "
        "it. The Trainer assigns each rank its samples, and seeds them."
    )
    executor.layout.peers.require_same("their settings", alike, fix)


def require_learning(progress: Progress, steps: int, step: Step, *, is_last: bool) -> None:
    """At the end of each epoch, and of the run."""
    if progress.has_learned:
        return
    if step.update_fn is None or progress.skipped_updates:
        raise DataError(
            f"None of the first {steps} steps had anything to learn from: the data has no "
            "targets (every count is 0), or the loss reaches no parameter of the optimizer. Check that the "
            "labels are not all ignored, what count_fn returns, and that the loss is not detached."
        )
    if is_last:  # until then, it may be collecting experience
        raise ConfigError(f"In {steps} iterations update_fn has never called u.step(), so nothing was trained.")
