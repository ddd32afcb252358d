"""Setting up the process group, and what goes with it: device meshes, timeouts and the watchdog."""

import atexit
import functools
import hashlib
import os
import platform
import sys
import threading
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from samerun.base import torch_compat
from samerun.parallel import gloo, place
from samerun.parallel.peers import ALONE, Peers
from samerun.parallel.place import Place
from samerun.parallel.watchdog import Watchdog, attempt

_JOIN_TIMEOUT = timedelta(minutes=30)
_RANK_ZERO_TIMEOUT = timedelta(hours=24)  # its download or its tokenising may take long


class World:
    """The processes of the launch. With just one, nothing here does anything."""

    def __init__(self, store: Any = None) -> None:
        self.peers = self.background_peers = ALONE
        self.watchdog: Watchdog | None = None
        self.gpu: torch.device | None = None  # of this rank
        self._store = store
        self._meshes: dict[tuple[Any, ...], Any] = {}
        self._watches = 0
        if store is not None:
            # Separate gloo groups: they need no GPU, and the checkpoint thread must not share one with training.
            main, background = (dist.new_group(backend="gloo", timeout=_RANK_ZERO_TIMEOUT) for _ in range(2))
            self.peers, self.background_peers = Peers(main), Peers(background)
            self.peers.connect_directly()
            self._own_group = main
            self._groups: dict[str, Any] = {"all": dist.group.WORLD}

    def mesh(self, device: torch.device, replicas: int, shards: int, tensor: int) -> Any:
        key = (device.type, (replicas, shards, tensor))
        if key not in self._meshes:
            mesh = self._meshes[key] = dist.init_device_mesh(*key, mesh_dim_names=("replica", "shard", "tensor"))
            for group in mesh.get_all_groups():
                if group not in self._groups.values():
                    self._groups[f"{len(self._meshes)}: {dist.get_process_group_ranks(group)}"] = group
            if self.watchdog is not None:
                self._set_timeout(self.watchdog.timeout)
        return self._meshes[key]

    @contextmanager
    def watched(self, timeout: float) -> Iterator[None]:
        """Within this, a rank that fails or falls `timeout` seconds behind ends all the others."""
        if self._store is None or self.watchdog is not None:
            yield
            return
        self._watches += 1
        store = dist.PrefixStore(f"samerun/watch-{self._watches}", self._store)
        self.watchdog = Watchdog(
            store, self.peers.rank, self.peers.size, self.collectives_begun, timeout, self._mark_gpu
        )
        try:
            with self.watchdog.watching():
                self._set_timeout(timeout)
                yield
                self.peers.gather("the end of a call to the Trainer", None)
        finally:
            self.watchdog = None

    @contextmanager
    def waiting_for_rank_zero(self) -> Iterator[None]:
        """Suspend hang detection while rank 0 downloads or uploads."""
        usual = self.watchdog and self.watchdog.timeout
        if usual:
            self._set_timeout(_RANK_ZERO_TIMEOUT.total_seconds())
        yield
        if usual:
            self._set_timeout(usual)

    def is_first_to_say(self, message: str) -> bool:
        """True on the first rank that asks with `message`, so that a shared error is shown once."""
        key = f"samerun/said/{hashlib.sha256(message.encode(errors='replace')).hexdigest()}"
        return self._store is None or attempt(lambda: self._store.add(key, 1)) in (1, None)

    def collectives_begun(self) -> dict[str, int]:
        """How many collectives this rank has entered in each group, by a name that the group's members share."""
        begun = {name: torch_compat.collectives_begun(group) for name, group in list(self._groups.items())}
        return begun | {"peers": self.peers.exchanges}

    def _mark_gpu(self) -> Callable[[], bool]:
        return (lambda: True) if self.gpu is None else torch.cuda.default_stream(self.gpu).record_event().query

    def _set_timeout(self, seconds: float) -> None:
        """Set the watchdog's timeout. torch's is set longer, as a fallback for hangs that the watchdog misses."""
        assert self.watchdog is not None
        self.watchdog.timeout = seconds
        fallback = 2 * seconds + 30
        if self.peers.wires is not None:
            self.peers.wires.timeout = fallback
        for group in (self._own_group, *self._groups.values()):
            group.set_timeout(timedelta(seconds=fallback))


_ONE_PROCESS = World()


def join() -> World:
    """The world of this process. If the user has made torch's process group already, that one is used."""
    if not dist.is_initialized():
        here = Place.of_this_process()
        if here.size == 1:
            return _ONE_PROCESS
        _make_process_group(here)
    return _ONE_PROCESS if dist.get_world_size() == 1 else _world_of(dist.group.WORLD)


def joined() -> World:
    """Like `join`, but it never blocks: before the ranks have joined, it returns the world of one process."""
    return join() if dist.is_initialized() and _world_of.cache_info().currsize else _ONE_PROCESS


@contextmanager
def rank_zero_first() -> Iterator[None]:
    """Rank 0 runs the block, and the other ranks after it. So a download or a cache is made only once."""
    world = join()
    with world.watched(_RANK_ZERO_TIMEOUT.total_seconds()):
        if world.peers.rank > 0:
            world.peers.gather("rank_zero_first", None)
        yield
        if world.peers.rank == 0:
            world.peers.gather("rank_zero_first", None)


@functools.lru_cache(maxsize=1)
def _world_of(group: Any) -> World:
    if "TORCHELASTIC_RUN_ID" in os.environ:  # a killed torchrun would leave its workers running
        threading.Thread(target=_exit_with_launcher, args=[os.getppid()], name="samerun-orphan", daemon=True).start()
    # A connection of its own, because a store serves one call at a time, and torch waits on it for long.
    store = group.get_group_store().clone()
    with _gloo_checked_beside(group):
        world = World(store)
    sys.excepthook = functools.partial(_show_once_on_each_host, world, sys.excepthook)
    return world


def _gloo_checked_beside(group: Any) -> AbstractContextManager[None]:
    """A group of the user's own may have only NCCL, which says nothing of whether gloo can connect."""
    if "gloo" in dist.get_backend_config(group):
        return nullcontext()
    here, store = Place(group.rank(), group.size()), group.get_group_store().clone()
    store.set_timeout(_RANK_ZERO_TIMEOUT)  # the user's code may keep one rank busy before it gets here
    return gloo.connection_checked(dist.PrefixStore(_agree_on_prefix(store, here), store), here)


def _show_once_on_each_host(world: World, show: Callable[..., Any], *error: Any) -> None:
    """An excepthook that prints an error which the ranks share only once per host."""
    if world.is_first_to_say(platform.node() + "".join(traceback.format_exception_only(error[1]))):
        show(*error)


def _make_process_group(here: Place) -> None:
    store: Any
    if path := os.environ.get(place.STORE_FILE):
        store = dist.FileStore(path, -1)
    else:
        place.set_master_address()
        store, _, _ = next(dist.rendezvous("env://", here.rank, here.size, timeout=_JOIN_TIMEOUT))
        store = dist.PrefixStore(_agree_on_prefix(store, here), store)
    store.set_timeout(_JOIN_TIMEOUT)
    # NCCL starts only when a tensor on a GPU needs it.
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.device_count() and dist.is_nccl_available() else "gloo"
    with gloo.connection_checked(store, here):
        dist.init_process_group(backend, store=store, rank=here.rank, world_size=here.size)
    atexit.register(_destroy_process_group, os.getpid())


def _agree_on_prefix(store: Any, here: Place) -> str:
    """A store prefix that all ranks agree on, and that no earlier start had.

    torchrun's store outlives a restart, with the addresses of dead workers in it, and its restart count differs
    between hosts. So each rank posts a fresh token, and rank 0 sends it the prefix under that token.
    """
    own = uuid.uuid4().hex
    if here.rank > 0:
        store.set(f"samerun/greeting/{here.rank}", own)
        name: str = store.get(f"samerun/answer/{own}").decode()
        store.set(f"{name}/arrived/{here.rank}", "")
        return name
    deadline = time.monotonic() + store.timeout.total_seconds()
    awaited = list(range(1, here.size))
    while awaited := [rank for rank in awaited if not store.check([f"{own}/arrived/{rank}"])]:
        if time.monotonic() > deadline:
            raise TimeoutError(f"The ranks {awaited} have not joined in {store.timeout}. Look at their output.")
        for rank in awaited:
            store.set(f"samerun/answer/{store.get(f'samerun/greeting/{rank}').decode()}", own)
        time.sleep(0.01)
    return own


def _exit_with_launcher(launcher: int) -> None:
    while os.getppid() == launcher:
        time.sleep(0.2)
    os._exit(1)


def _destroy_process_group(owner: int) -> None:
    if os.getpid() == owner and dist.is_initialized():
        with suppress(RuntimeError):
            attempt(dist.destroy_process_group)
