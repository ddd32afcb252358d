"""A trial connection between the ranks over gloo, so that a wrong network interface is an early error."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from samerun.base.errors import ConfigError
from samerun.parallel.place import Place

_CONNECT_SECONDS = 30.0  # gloo waits up to five times as long for an incoming connection
_SECONDS_PER_RANK = 0.1  # it connects every pair of ranks


@contextmanager
def connection_checked(store: Any, here: Place) -> Iterator[None]:
    """Connect a throwaway group, before the block makes the real ones, which would wait for as long as their timeout.

    `store` must hold no keys of an earlier start.
    """
    store = dist.PrefixStore("samerun/gloo-trial", store)
    if store.add("arrived", 1) == here.size:
        store.set("all arrived", "")
    store.wait(["all arrived"])  # with the store's long timeout, since a late rank is not a network fault
    timeout = timedelta(seconds=_CONNECT_SECONDS + _SECONDS_PER_RANK * here.size)
    try:
        trial: Any = dist.ProcessGroupGloo(store, here.rank, here.size, timeout)
        trial.barrier().wait()  # under TORCH_GLOO_LAZY_INIT, nothing connects before this
    except RuntimeError as error:
        setting = os.environ.get("GLOO_SOCKET_IFNAME")
        now = f"It is {setting!r} here." if setting else "It is not set here, so gloo goes by the host's name."
        raise ConfigError(
            f"Rank {here.rank} on {platform.node()} cannot connect to the other ranks over gloo, which samerun uses "
            "beside NCCL for small messages. On every host, set GLOO_SOCKET_IFNAME to a network interface that the "
            f"other hosts can reach (`ip address` lists them). {now} gloo's error: {str(error).splitlines()[0]}"
        ) from None
    yield  # `trial` lives until here, since closing it could cut off a rank that is still in the barrier
