"""Collectives that a user's step calls. They need every rank to be in the step at once, which a batch may not allow."""

import functools
import inspect
import logging
import traceback
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from samerun.base import torch_compat
from samerun.base.errors import ConfigError
from samerun.parallel.layout import Imbalance, Layout

logger = logging.getLogger(__name__)

_FIX = (
    "For a loss over the whole batch use sr.BatchLoss, and for a mean over the ranks sr.log or a metric: neither needs "
    "a collective."
)
_IDLE = (
    f"but another rank has no micro-batch beside this one, and would never answer. {_FIX} Otherwise every batch, the "
    "last included, must split evenly over the ranks."
)
_OURS = (
    "torch.distributed.fsdp",
    "torch.distributed.tensor",
    "samerun.parallel.ordered_sum",
    "samerun.parallel.replicated",
    "samerun.parallel.sharded",
)


class CollectiveGuard:
    """Around the passes over a micro-batch beside which the other ranks have none, or one of another size.

    Under `bitwise` it is around every forward pass, and allows no collective.
    """

    def __init__(self, layout: Layout) -> None:
        self._layout, self._has_warned = layout, False

    @contextmanager
    def in_forward(self, imbalance: Imbalance | None) -> Iterator[None]:
        """A functional or compiled collective passes no hook, so the watchdog looks out for those."""
        watchdog = self._layout.world.watchdog
        is_watched = watchdog is not None and imbalance == "idle" and not self._layout.splits_weights
        reason = f"The step of rank {self._layout.peers.rank} calls a collective, {_IDLE}"
        with (
            self.in_backward(imbalance),
            watchdog.forbidding_collectives(reason) if watchdog and is_watched else nullcontext(),
        ):
            yield

    def in_backward(self, imbalance: Imbalance | None) -> AbstractContextManager[None]:
        return torch_compat.before_collectives(functools.partial(self._check, imbalance))

    def _check(self, imbalance: Imbalance | None, name: str, group: Any) -> None:
        frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
        modules = [frame.f_globals.get("__name__", "") for frame in frames]
        at = next((at for at, each in enumerate(modules) if not each.startswith(("torch.distributed", "samerun."))), 0)
        is_ours = not at or any(each.startswith(_OURS) for each in modules[:at])
        if is_ours or group.size() <= self._layout.tensor_size:  # such ranks share their micro-batches
            return
        called = [each for each in frames[:at] if each.f_code.co_name != "wrapper"][-1].f_code.co_name
        call = f"The step calls {called} in {frames[at].f_code.co_filename}, line {frames[at].f_lineno}"
        if self._layout.is_bitwise:
            raise ConfigError(f"{call}, whose result depends on the number of processes, against bitwise=True. {_FIX}")
        if imbalance == "idle":
            raise ConfigError(f"{call}, {_IDLE}")
        if not self._has_warned and (imbalance == "unknown" or "gather" in name):
            self._has_warned = True
            logger.warning("%s, which fails if the ranks' micro-batches differ in size or number. %s", call, _FIX)
