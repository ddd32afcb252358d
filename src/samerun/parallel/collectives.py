"""Collectives that a user's step calls. They need every rank to be in the step at once, which a batch may not allow."""

import inspect
import logging
import traceback
from contextlib import AbstractContextManager
from typing import Any

from samerun.base import torch_compat
from samerun.base.errors import ConfigError
from samerun.parallel.layout import Imbalance, Layout

logger = logging.getLogger(__name__)

_FIX = (
    "For a loss over the whole batch use sr.BatchLoss, and for a mean over the ranks sr.log or a metric: neither needs "
    "a collective."
)


class CollectiveGuard:
    def __init__(self, layout: Layout) -> None:
        self._layout, self._has_warned = layout, False

    def on(self, imbalance: Imbalance) -> AbstractContextManager[None]:
        """Around a step for which the other ranks have no micro-batch, or one of another size."""

        def check(name: str, group: Any) -> None:
            frames = [frame for frame, _ in traceback.walk_stack(inspect.currentframe())]
            modules = [frame.f_globals.get("__name__", "") for frame in frames]
            is_ours = any(each.startswith(("torch.distributed.fsdp", "torch.distributed.tensor")) for each in modules)
            if is_ours or group.size() <= self._layout.tensor_size:  # such ranks share their micro-batches
                return
            at = next(at for at, each in enumerate(modules) if not each.startswith(("torch.distributed", "samerun.")))
            place = f"{frames[at].f_code.co_filename}, line {frames[at].f_lineno}"
            called = [each for each in frames[:at] if each.f_code.co_name != "wrapper"][-1].f_code.co_name
            call = f"The step calls {called} in {place}"
            if imbalance == "idle":
                raise ConfigError(
                    f"{call}, but another rank has no micro-batch beside this one, and would never answer. {_FIX} "
                    "Otherwise every batch, the last included, must split evenly over the ranks."
                )
            if not self._has_warned and (imbalance == "unknown" or "gather" in name):
                self._has_warned = True
                logger.warning("%s, which fails if the ranks' micro-batches differ in size or number. %s", call, _FIX)

        return torch_compat.before_collectives(check)
