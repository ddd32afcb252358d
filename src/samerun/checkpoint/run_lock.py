"""Owning the run folder during `fit`: its lock, its log file and its mirror."""

import logging
import os
import platform
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

from samerun.base.errors import ConfigError, SamerunError, StorageError
from samerun.base.files import writing
from samerun.checkpoint.manager import CheckpointManager
from samerun.checkpoint.mirror import Mirror
from samerun.checkpoint.uploads import Uploads
from samerun.parallel.layout import Layout
from samerun.parallel.peers import Peers
from samerun.tracking import logs

logger = logging.getLogger(__name__)

_SECONDS_TO_APPEAR = 3.0


@contextmanager
def owning_run_folder(manager: CheckpointManager, layout: Layout, is_finished: Callable[[], bool]) -> Iterator[None]:
    """Rank 0 takes the lock, fetches the run from the mirror if that is ahead, and uploads to it until the end."""
    folder, mirror, peers = manager.folder, manager.options.mirror, layout.peers

    def take() -> None:
        owned.enter_context(folder.owned())
        if mirror is not None:
            owned.enter_context(_mirrored(manager, Mirror(mirror, folder), is_finished, is_alone=peers.size == 1))

    def by_rank_zero(occasion: str, work: Callable[[], None]) -> None:
        with nullcontext() if mirror is None else layout.world.waiting_for_rank_zero():
            peers.from_first(occasion, work)

    with ExitStack() as owned:
        by_rank_zero("taking the run folder", take)
        if peers.size > 1:
            _require_shared(folder.path, peers)
        try:
            with logs.to_file(folder.log, peers.rank, f"Process {os.getpid()} on {platform.node()}, {layout.device}."):
                yield
        except SamerunError as error:
            if error.is_on_every_rank:
                by_rank_zero("leaving the run folder", owned.close)
            raise
        by_rank_zero("leaving the run folder", owned.close)


@contextmanager
def _mirrored(
    manager: CheckpointManager, mirror: Mirror, is_finished: Callable[[], bool], is_alone: bool
) -> Iterator[None]:
    newest, _ = manager.store.newest()
    uploads = Uploads(lambda has_news: mirror.update(manager.store, manager.options.keep, has_news))
    try:
        mirror.restore(None if newest is None else newest.step)
        if not manager.store.steps():  # so that a wrong bucket or key shows now, and not at the first checkpoint
            mirror.update(manager.store, manager.options.keep, lambda: False)
    except StorageError as error:
        if newest is None:
            raise StorageError(
                f"{str(error).rstrip('.')}. It may hold this run's checkpoints, so the run does not start without "
                "it. Check the URL and the credentials, or leave the mirror out."
            ) from error
        logger.warning("%s. The run goes on from the checkpoints on this machine.", str(error).rstrip("."))
    manager.on_change = uploads.wake
    try:
        yield
    except BaseException as error:
        # Other ranks would be stuck for as long as this one waits.
        if uploads.close(wait=is_alone and isinstance(error, Exception)) or uploads.is_behind:
            logger.warning("The mirror may lack the last checkpoints in %s.", manager.folder.path)
        raise
    if failure := uploads.close(wait=True):
        message = f"{str(failure).rstrip('.')}. All is saved in {manager.folder.path}, but the mirror is behind"
        if is_finished():
            raise StorageError(f"{message}. Start the same command again to bring it up to date.")
        logger.warning("%s until the run goes on here.", message)
    manager.prune()  # checkpoints are not pruned while they are being uploaded


def _require_shared(path: Path, peers: Peers) -> None:
    """Each rank writes its own part of a checkpoint, so all must see the same folder."""

    def leave_mark() -> str:
        with writing(path):
            for stale in path.glob(".mark-*"):
                stale.unlink()
            (path / (name := f".mark-{uuid.uuid4().hex}")).touch()
        return name

    def find_mark() -> None:
        deadline = time.monotonic() + _SECONDS_TO_APPEAR
        while not (path.is_dir() and path / mark in path.iterdir()):
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"Rank {peers.rank} on {platform.node()} does not see the files that rank 0 writes in {path}. "
                    "Put run_dir on a file system that all hosts share."
                )
            time.sleep(0.1)

    mark = peers.from_first("marking the run folder", leave_mark)
    try:
        peers.gather_results("finding the run folder", find_mark)
    finally:
        if peers.rank == 0:
            (path / mark).unlink(missing_ok=True)
