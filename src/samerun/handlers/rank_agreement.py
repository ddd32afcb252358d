"""Checking that the ranks of a plain engine, each with a checkpoint folder of its own, resume together."""

import logging

from samerun.base import torch_compat
from samerun.base.errors import ResumeError, listing
from samerun.engine import replicas
from samerun.engine.engine import Engine
from samerun.engine.events import Events, Phase
from samerun.parallel.place import rank

logger = logging.getLogger(__name__)

OWN_FOLDER = 'Attach a Checkpoint on every rank, each with a folder of its own, such as f"run/rank-{sr.rank()}".'


def require_same_start(engine: Engine) -> None:
    """The check waits for the script's first collective, by which every rank that takes part has started."""
    if not replicas.has_group() or replicas.process_count() == 1:
        return
    notes, start, before = replicas.store(), engine.state.iteration, torch_compat.collectives_begun_in_any_group()
    notes.set(f"start/{rank()}", str(start))

    def check() -> None:
        if torch_compat.collectives_begun_in_any_group() == before:
            return
        handle.remove()
        ranks = range(replicas.process_count())
        starts = {each: int(notes.get(f"start/{each}")) for each in ranks if notes.check([f"start/{each}"])}
        if len(set(starts.values())) > 1:
            raise ResumeError(
                f"The ranks have resumed from different iterations: {listing(starts.values())}. Delete the "
                "checkpoints after the newest one that all their folders have, and start the run again."
            )
        if without := [each for each in ranks if each not in starts]:
            if start > 0:
                raise ResumeError(
                    f"Rank {rank()} has resumed from iteration {start}, and rank {listing(without)} has no Checkpoint "
                    f"to do so. {OWN_FOLDER} To go on, copy {engine.run_dir} to each of them."
                )
            if rank() == min(starts):
                logger.warning("Rank %s has no Checkpoint, and could not resume. %s", listing(without), OWN_FOLDER)

    handle = engine.scope.enter_context(engine.add_phase(Events.ITERATION_COMPLETED, Phase.RESTORE, check))
