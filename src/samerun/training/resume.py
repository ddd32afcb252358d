"""Bringing a run to where it should start: from a checkpoint, from given weights, or from where it stands."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from samerun.base import seeds
from samerun.base.errors import ConfigError, ResumeError, listing
from samerun.checkpoint import weights
from samerun.checkpoint.finding import locate_weights, open_checkpoint
from samerun.checkpoint.format import Checkpoint
from samerun.checkpoint.manager import CheckpointManager
from samerun.checkpoint.state import CheckpointState, qualified, restarts_scheduler
from samerun.data.own_loop import OwnLoop
from samerun.data.spec import DataSpec, describe_loader, for_training
from samerun.data.streams import why_replayed
from samerun.engine.events import Events
from samerun.engine.state import State
from samerun.metrics.counting import Precision, Recall
from samerun.parallel.peers import Peers
from samerun.tracking.verification import changes_no_bit
from samerun.training import settings
from samerun.training.executor import Executor
from samerun.training.handler import Handler
from samerun.training.learning_rates import LearningRates
from samerun.training.optimizers import Optimizers
from samerun.training.options import Plan, Runtime
from samerun.training.state import Progress
from samerun.training.watch import Watch

logger = logging.getLogger(__name__)

# After a change to one of these, the number of steps that are left has to be worked out again.
_AFFECT_LENGTH = ("batch_size", "data_length", "data_order", "epoch_length")
# After a change to one of these, new scores cannot be compared with the best so far.
_AFFECT_SCORES = ("best", "valid_length", "data.", "model.")
# After a change to one of these, another micro-batch size may fit.
_AFFECT_MEMORY = ("processes", "shard_size", "tensor_parallel", "recompute")


@dataclass(frozen=True)
class Start:
    resume_from: Path | None
    init_from: Path | None
    accept_changes: Collection[str] | bool

    def __post_init__(self) -> None:
        if self.resume_from and self.init_from:
            raise ConfigError("resume_from continues a run and init_from starts a new one. Give only one of them.")


def restore_and_plan(
    live: CheckpointState,
    manager: CheckpointManager | None,
    start: Start,
    wanted: dict[str, Any],
    plan: Plan,
    train: DataSpec,
    optimizers: Optimizers,
    runtime: Runtime,
) -> tuple[Checkpoint | None, LearningRates]:
    """`wanted` are the settings that the run has now. Nothing on disk is rewound before every check has passed."""
    state, progress, peers = live.engine.state, live.progress, live.layout.peers
    settings.require_known(start.accept_changes, wanted)
    checkpoint, rewinds_to = peers.from_first(
        "the choice of a checkpoint", lambda: _choose(manager, start.resume_from, wanted)
    )
    if checkpoint is None:
        changes = _continue_in_memory(live, wanted, start)
    else:
        saved_model = checkpoint.section("model", like=weights.model_state(live.model))
        weights.follow_pruning(live.model, saved_model)
        standing = checkpoint.section("standing")
        if start.accept_changes is not True:
            settings.require_same_bits(standing["conditions"], runtime, checkpoint.step)
        changes = _differences(standing["settings"], wanted)
        changes |= {f"model.{name}": pair for name, pair in weights.mismatches(live.model, saved_model).items()}
        settings.require_accepted(changes, start.accept_changes, checkpoint.step)
        live.restore(checkpoint, saved_model, changes)
    for name, (old, new) in changes.items():
        logger.warning("From step %d on, %s.", state.iteration + 1, settings.describe(name, old, new))
    if any(name.startswith(_AFFECT_SCORES) for name in changes):
        progress.best_step = progress.best_value = None
    progress.settings = wanted

    learning_rates = _plan(live, plan, train, optimizers, changes)
    for name in optimizers:
        if checkpoint is not None and restarts_scheduler(name, changes):
            learning_rates.catch_up(name, state.iteration, state.epoch - state.in_epoch)
    if manager is not None and checkpoint is not None and rewinds_to is not None:
        peers.gather("the end of loading", None)
        peers.from_first("going back to a checkpoint", lambda: manager.go_back_to(checkpoint, rewinds_to, wanted))
    return checkpoint, learning_rates


def announce(
    executor: Executor, train: DataSpec, progress: Progress, checkpoint: Checkpoint | None, start: Start
) -> None:
    """Say where a run that has work to do starts from, and under which changed conditions."""
    conditions = settings.conditions(executor)
    if checkpoint is not None:
        logger.info("Resuming from step %d (%s).", checkpoint.step, checkpoint.path)
    if checkpoint is not None and start.init_from:
        logger.info("The weights in %s are not loaded again, since the run has started.", start.init_from)
    # samerun 0.1.0 did not save its version. Its bits differ from today's only on a GPU or with compile.
    has_new_kernels = progress.conditions and (executor.runtime.compile or executor.layout.device.type != "cpu")
    implied = ({"samerun": "0.1.0"} if has_new_kernels else {}) | ({"bitwise": False} if progress.conditions else {})
    changes = settings.differences(implied | progress.conditions, conditions)
    for name, (old, new) in changes.items():
        if changes_no_bit(name, progress.conditions, conditions):
            logger.info("%s. The run is bitwise, and goes on to the same bits.", settings.describe(name, old, new))
        else:
            logger.warning("%s. The run goes on, but its last bits may differ.", settings.describe(name, old, new))
    progress.conditions = conditions
    if executor.runtime.deterministic and not executor.deterministic and executor.layout.device.type != "cpu":
        logger.warning(
            "This run began with deterministic=False and keeps that, so it will match an unbroken run only to "
            "rounding. For exact resumes from here on, set Runtime(deterministic=True)."
        )
    if conditions["micro_batch_size"] != "auto" or not changes.keys().isdisjoint(_AFFECT_MEMORY):
        progress.fitted_sizes.clear()
    if not train.is_stream:
        return
    if reason := why_replayed(train.dataset):
        read_again = 0 if progress.position.ends_pass else progress.position.offset
        now = f": {read_again:,} samples now" if read_again else ""
        logger.info("The training stream resumes by replay from its start, since %s%s.", reason, now)
        if progress.position.needs_earlier_passes:
            logger.info("Each pass changes the stream's own attributes, so the earlier passes are replayed too.")
    else:
        logger.info("The training stream resumes through its state_dict.")
    if train.loader_options.get("num_workers", 0) > 1:
        logger.info("A stream has one order, so one loader worker reads it.")


def tell_of_threads(executor: Executor, is_new: bool) -> None:
    """Before the run's own number of threads applies."""
    if not executor.runtime.bitwise:
        return
    if executor.runtime.threads is None and executor.layout.device.type == "cpu":
        message = (
            "Threads change bits, so a bitwise run fixes them: %d in each process. Runtime(threads=...) sets that."
        )
        logger.info(message, executor.threads)
    if is_new and (so_far := torch.get_num_threads()) != executor.threads:
        logger.warning(
            "torch has had %d threads until now, and another launcher or number of processes would give it others. "
            "First weights or data that the script has computed may then differ, and with them this bitwise run. "
            "Start it with OMP_NUM_THREADS=%d, which also holds for NumPy.",
            so_far,
            executor.threads,
        )


@contextmanager
def starting(live: CheckpointState, checkpoint: Checkpoint | None) -> Iterator[None]:
    """Around the handlers of STARTED. An unbroken run calls them once, so what they change on a resume is put back."""
    state = live.engine.state
    state.is_starting_again = checkpoint is not None or state.epoch > 0
    before = live.fingerprints() if state.is_starting_again and live.engine.is_watched(Events.STARTED) else {}
    with live.attributes.watching_a_start():
        yield
    state.is_starting_again, after = False, live.fingerprints() if before else {}
    changed = [name for name in before if before[name] != after.get(name)]
    if checkpoint is not None:
        live.restore_again(checkpoint, changed)
        live.restore_attributes(checkpoint)
    if changed and checkpoint is not None:
        logger.info("A handler of STARTED changed %s. The checkpoint's state has been put back.", listing(changed))
    elif changed:
        logger.warning(
            "A handler of STARTED has changed %s, although the run is at step %d. STARTED fires at every call of fit: "
            "let the handler act only if trainer.state.iteration is 0.",
            listing(changed),
            state.iteration,
        )


def warn_of_old_best(progress: Progress, best: Watch | None, metrics: Mapping[str, Any]) -> None:
    """samerun 0.1.0 left undefined classes out of an average, so its best score may be out of reach now."""
    if best is None or progress.best_step is None or "samerun" in progress.conditions:
        return
    watched = (metric for name, metric in metrics.items() if f"/{name}/" in f"/{best.name}/")
    if any(isinstance(each, Precision | Recall) and each.fills_undefined for one in watched for each in one.sources()):
        logger.warning(
            "The best %s so far, %.4g, is from samerun 0.1.0, which left undefined classes out where they now count "
            "as 0. If that evaluation had any, give the metric zero_division=math.nan to keep the scores comparable.",
            best.name,
            progress.best_value,
        )


def as_first_read(train: DataSpec, batch_size: int | None, manager: CheckpointManager | None, peers: Peers) -> DataSpec:
    """samerun 0.1.0 ignored a loader's own `__iter__`. A run that began so must go on so, to find its place."""
    if not isinstance(train.dataset, OwnLoop) or manager is None:
        return train
    plain = describe_loader(train.dataset.loader)
    newest = peers.from_first("the choice of a checkpoint", manager.newest)
    if newest is None or not newest.section("standing")["settings"]["data_order"].startswith(plain.order):
        return train
    name = type(train.dataset.loader).__name__
    logger.warning("This run began without calling %s.__iter__, and goes on so. A new run would call it.", name)
    return for_training(plain, batch_size)


def _choose(
    manager: CheckpointManager | None, named: Path | None, wanted: dict[str, Any]
) -> tuple[Checkpoint | None, Path | None]:
    """The checkpoint to start from and, if the run has to be rewound to it, the path that named it."""
    if named is not None and (manager is None or not manager.has_followed(named, wanted)):
        return open_checkpoint(named), named
    return (None if manager is None else manager.newest()), None


def _differences(saved: dict[str, Any], wanted: dict[str, Any]) -> settings.Changes:
    """A handler may come or go without a word, but an optimizer may not."""
    absent = {name: "absent" for name in (*saved, *wanted) if re.fullmatch(r"optimizer\.(.+\.)?class", name)}
    return settings.differences(absent | saved, wanted | {name: wanted.get(name, "absent") for name in absent})


def _continue_in_memory(live: CheckpointState, wanted: dict[str, Any], start: Start) -> settings.Changes:
    """With no checkpoint, a trainer that has trained before carries on from where it is."""
    step, progress = live.engine.state.iteration, live.progress
    if progress.mid_step:
        raise ResumeError(
            f"An error stopped this trainer in the middle of step {step}, and there is no checkpoint "
            "to go back to. Build the model and the Trainer again."
        )
    if step > 0:
        changes = settings.differences(progress.settings, wanted)
        settings.require_accepted(changes, start.accept_changes, step)
        progress.terminated = False  # only a run folder makes an early end final. An Engine can be run again.
        return changes
    if start.init_from is not None:
        path = locate_weights(start.init_from)
        weights.load_weights(live.model, path)
        logger.info("Starting from the weights in %s.", path)
    return {}


def _plan(
    live: CheckpointState, plan: Plan, train: DataSpec, optimizers: Optimizers, changes: settings.Changes
) -> LearningRates:
    """Work out the run's length and schedules, keeping what an earlier start worked out where it still holds."""
    state, progress = live.engine.state, live.progress
    length = f"{plan.epochs} epochs" if plan.steps is None else f"{plan.steps} steps"
    before, is_new = (state.epoch_length, progress.total_steps), state.iteration == 0
    if is_new or length != progress.length or any(name in changes for name in _AFFECT_LENGTH):
        seeds.reseed((plan.seed, "length"))  # a batch sampler may draw to find its length
        state.epoch_length = plan.epoch_length or train.batches_per_pass()
        progress.length, progress.total_steps = length, _total_steps(plan, train, state, progress)
    state.max_epochs = plan.epochs
    now, warmups = (state.epoch_length, progress.total_steps), {}
    for name, schedule in optimizers.schedules.items():
        is_kept = not is_new and qualified("schedule", name) not in changes and name in progress.warmup_steps
        warmups[name] = progress.warmup_steps[name] if is_kept else schedule.warmup.in_steps(*now)
    progress.warmup_steps = warmups
    rates = LearningRates(optimizers, optimizers.schedules, warmups, now, live.engine.parts.of_kind(Handler))

    is_resized = not is_new and progress.total_steps != before[1] and not progress.terminated
    if is_resized and before[1] is not None and state.iteration < (progress.total_steps or 0):
        name, schedule = next(iter(optimizers.schedules.items()))  # the one whose learning rate is logged as `lr`
        new = rates.factors[name]
        old = new if qualified("schedule", name) in changes else schedule.factors(warmups[name], *before)
        rate, step = rates.current().get("lr") or 0.0, state.iteration + 1
        logger.info(
            "The run is now %d steps long instead of %d. The learning rate goes from %.3g to %.3g.",
            *(progress.total_steps, before[1], rate * old(min(step, before[1])), rate * new(step)),
        )
    return rates


def _total_steps(plan: Plan, train: DataSpec, state: State, progress: Progress) -> int | None:
    if plan.epochs in (None, 0) or state.epoch_length is None:
        return 0 if plan.epochs == 0 else plan.steps
    assert plan.epochs is not None
    if not state.in_epoch:
        left_in_epoch = 0
    elif plan.epoch_length is not None:
        left_in_epoch = max(plan.epoch_length - state.epoch_iteration, 1)
    else:
        offset = 0 if progress.position.ends_pass else progress.position.offset
        left_in_epoch = train.batches_per_pass(offset) or state.epoch_length
    return max(state.iteration + left_in_epoch + (plan.epochs - state.epoch) * state.epoch_length, 0)
