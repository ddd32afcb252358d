"""Bringing a run to where it should start: from a checkpoint, from given weights, or from where it stands."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from samerun.base import seeds
from samerun.base.errors import ConfigError, ResumeError
from samerun.checkpoint import weights
from samerun.checkpoint.format import Checkpoint
from samerun.data.streams import why_replayed
from samerun.training import settings
from samerun.training.archive import Archive, locate_weights, open_checkpoint
from samerun.training.contents import Contents, restarts_scheduler
from samerun.training.rates import Rates
from samerun.training.setup import Job

logger = logging.getLogger(__name__)

# After a change to one of these, the number of steps that are left has to be worked out again.
_SHAPES_EPOCHS = ("batch_size", "data_length", "data_order", "epoch_length")
# After a change to one of these, new scores cannot be compared with the best so far.
_SHAPES_SCORES = ("best", "valid_length", "data.")
# After a change to one of these, another micro-batch size may fit.
_SHAPES_MEMORY = ("processes", "shard_size", "tensor_parallel", "recompute")


@dataclass(frozen=True)
class Start:
    resume_from: Path | None
    init_from: Path | None
    accept_changes: Collection[str] | bool

    def __post_init__(self) -> None:
        if self.resume_from and self.init_from:
            raise ConfigError("resume_from continues a run and init_from starts a new one. Give only one of them.")


def take_up(job: Job, contents: Contents, archive: Archive | None, start: Start) -> tuple[Rates, Checkpoint | None]:
    """Restore and plan the run. Nothing on disk is rewound before every check has passed."""
    state, standing, wanted = contents.engine.state, contents.standing, job.settings()
    settings.require_known(start.accept_changes, wanted)
    peers = contents.layout.peers
    checkpoint, goes_back_to = peers.from_first(
        "the choice of a checkpoint", lambda: _choose(archive, start.resume_from, wanted)
    )
    if checkpoint is None:
        changes = _stay(contents, wanted, start)
    else:
        saved_model = checkpoint.section("model", like=weights.model_state(contents.model))
        changes = settings.differences(checkpoint.section("standing")["settings"], wanted)
        changes |= {f"model.{name}": pair for name, pair in weights.mismatches(contents.model, saved_model).items()}
        settings.require_accepted(changes, start.accept_changes, checkpoint.step)
        contents.restore(checkpoint, saved_model, changes)
    for name, (old, new) in changes.items():
        logger.warning("From step %d on, %s.", state.iteration + 1, settings.describe(name, old, new))
    if any(name.startswith((*_SHAPES_SCORES, "model.")) for name in changes):
        standing.best_step = standing.best_value = None
    standing.settings = wanted

    rates = _plan(job, contents, changes)
    if checkpoint is not None and restarts_scheduler(changes):
        rates.catch_up(state.iteration, state.epoch - state.in_epoch)
    if archive is not None and checkpoint is not None and goes_back_to is not None:
        peers.gather("the end of loading", None)
        peers.from_first("going back to a checkpoint", lambda: archive.go_back_to(checkpoint, goes_back_to, wanted))
    return rates, checkpoint


def announce(job: Job, contents: Contents, checkpoint: Checkpoint | None, start: Start) -> None:
    """Say where a run that has work to do starts from, and under which changed conditions."""
    standing, conditions = contents.standing, job.conditions()
    if checkpoint is not None:
        logger.info("Resuming from step %d (%s).", checkpoint.step, checkpoint.path)
    if checkpoint is not None and start.init_from:
        logger.info("The weights in %s are not loaded again, since the run has started.", start.init_from)
    changes = settings.differences(standing.conditions, conditions)
    for name, (old, new) in changes.items():
        logger.warning("%s. The run goes on, but its last bits may differ.", settings.describe(name, old, new))
    standing.conditions = conditions
    executor = job.setup.executor
    if executor.runtime.deterministic and not executor.deterministic and executor.layout.device.type != "cpu":
        logger.warning(
            "This run began with deterministic=False and keeps that, so it will match an unbroken run only to "
            "rounding. For exact resumes from here on, set Runtime(deterministic=True)."
        )
    if conditions["micro_batch_size"] != "auto" or not changes.keys().isdisjoint(_SHAPES_MEMORY):
        standing.fitted_sizes.clear()
    if not job.train.is_stream:
        return
    if reason := why_replayed(job.train.dataset):
        read_again = 0 if standing.position.ends_pass else standing.position.offset
        now = f": {read_again:,} samples now" if read_again else ""
        logger.info("The training stream resumes by replay from its start, since %s%s.", reason, now)
        if standing.position.needs_earlier_passes:
            logger.info("Each pass changes the stream's own attributes, so the earlier passes are replayed too.")
    else:
        logger.info("The training stream resumes through its state_dict.")
    if job.train.loader_options.get("num_workers", 0) > 1:
        logger.info("A stream has one order, so one loader worker reads it.")


def _choose(
    archive: Archive | None, named: Path | None, wanted: dict[str, object]
) -> tuple[Checkpoint | None, Path | None]:
    """The checkpoint to start from and, if the run has to be rewound to it, the path that named it."""
    if named is not None and (archive is None or not archive.has_followed(named, wanted)):
        return open_checkpoint(named), named
    return (None if archive is None else archive.newest()), None


def _stay(contents: Contents, wanted: dict[str, object], start: Start) -> settings.Changes:
    """With no checkpoint, a trainer that has trained before carries on from what it has in memory."""
    state, standing = contents.engine.state, contents.standing
    if standing.mid_step:
        raise ResumeError(
            f"An error stopped this trainer in the middle of step {state.iteration}, and there is no checkpoint "
            "to go back to. Build the model and the Trainer again."
        )
    if state.iteration > 0:
        changes = settings.differences(standing.settings, wanted)
        settings.require_accepted(changes, start.accept_changes, state.iteration)
        standing.terminated = False  # only a run folder records an end; otherwise this is an Engine
        return changes
    if start.init_from is not None:
        path = locate_weights(start.init_from)
        weights.load_weights(contents.model, path)
        logger.info("Starting from the weights in %s.", path)
    return {}


def _plan(job: Job, contents: Contents, changes: settings.Changes) -> Rates:
    """Work out the run's length and schedule, keeping what an earlier start worked out where it still holds."""
    plan, state, standing = job.setup.plan, contents.engine.state, contents.standing
    length = f"{plan.epochs} epochs" if plan.steps is None else f"{plan.steps} steps"
    before, is_new = (state.epoch_length, standing.total_steps), state.iteration == 0
    if is_new or length != standing.length or any(name in changes for name in _SHAPES_EPOCHS):
        seeds.reseed((plan.seed, "length"))  # a batch sampler may draw to find its length
        state.epoch_length = plan.epoch_length or job.train.batches_per_pass()
        standing.length, standing.total_steps = length, _total_steps(job, contents)
    state.max_epochs = plan.epochs
    if is_new or "schedule" in changes:
        standing.warmup_steps = plan.schedule.warmup.in_steps(state.epoch_length, standing.total_steps)
    factor = plan.schedule.factors(standing.warmup_steps, state.epoch_length, standing.total_steps)
    rates = Rates(contents.engine, job.optimizer, plan.schedule, standing.warmup_steps, factor)

    is_resized = not is_new and standing.total_steps != before[1] and not standing.terminated
    if is_resized and before[1] is not None and state.iteration < (standing.total_steps or 0):
        old_step = min(state.iteration + 1, before[1])
        old_factor = (
            factor(old_step)
            if "schedule" in changes
            else plan.schedule.factors(standing.warmup_steps, *before)(old_step)
        )
        rate = rates.current().get("lr") or 0.0
        logger.info(
            "The run is now %d steps long instead of %d. The learning rate goes from %.3g to %.3g.",
            *(standing.total_steps, before[1], rate * old_factor, rate * factor(state.iteration + 1)),
        )
    return rates


def _total_steps(job: Job, contents: Contents) -> int | None:
    plan, state, position = job.setup.plan, contents.engine.state, contents.standing.position
    if plan.epochs in (None, 0) or state.epoch_length is None:
        return 0 if plan.epochs == 0 else plan.steps
    assert plan.epochs is not None
    if not state.in_epoch:
        left_in_epoch = 0
    elif plan.epoch_length is not None:
        left_in_epoch = max(plan.epoch_length - state.epoch_iteration, 1)
    else:
        left_in_epoch = job.train.batches_per_pass(0 if position.ends_pass else position.offset) or state.epoch_length
    return max(state.iteration + left_in_epoch + (plan.epochs - state.epoch) * state.epoch_length, 0)
