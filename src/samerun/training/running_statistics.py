"""Buffers under `bitwise`: BatchNorm's follow all micro-batches in order, and no other may change in a step.

While a batch is split, each call of a norm gets scratch buffers and a momentum of 1, and so leaves its statistics
there. Afterwards every rank folds those of all micro-batches into the real buffers. One process does the same.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from samerun.base import torch_compat
from samerun.base.errors import ConfigError, listing
from samerun.base.modules import own_name
from samerun.parallel.peers import on_every_rank
from samerun.training import modes
from samerun.training.executor import Executor

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


class _Call(NamedTuple):
    position: int  # of the micro-batch
    norm: int
    momentum: float | None
    statistics: Any  # the mean and the variance, as two rows


class RunningStatistics:
    def __init__(self, executor: Executor) -> None:
        self._executor, self._layout = executor, executor.layout
        self._norms: list[Any] = list(filter(torch_compat.has_running_statistics, executor.modules.modules()))
        self._numbers = {norm: number for number, norm in enumerate(self._norms)}
        self._before = modes.Buffers(executor.modules)
        self._set_aside: dict[nn.Module, tuple[dict[str, Any], float | None]] = {}
        self._calls: list[_Call] = []
        self._is_deferring = False

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Around the passes over a batch that is split."""
        self._before.remember()
        with ExitStack() as hooks:
            hooks.callback(self.forget)
            hooks.callback(setattr, self, "_is_deferring", False)
            self._is_deferring = True
            for norm in self._norms:
                hooks.enter_context(norm.register_forward_pre_hook(self._lend_scratch))
                hooks.enter_context(norm.register_forward_hook(self._keep_statistics, always_call=True))
            yield

    def forget(self) -> None:
        self._calls = []

    def apply(self) -> None:
        """All ranks call this together, after their last pass."""
        if not (self._is_deferring and self._before.holds_any):
            return
        own = [call._replace(statistics=call.statistics.cpu().numpy()) for call in self._calls]
        by_rank = self._layout.gather("the running statistics", (own, self._others_changed()))
        if changed := sorted({name for _, names in by_rank for name in names}):
            error = ConfigError(
                f"The step changes {listing(changed, most=3)}, so each micro-batch depends on those that its own "
                "process has run, and bitwise=True cannot hold. Change such a buffer in a handler, or between the "
                "calls of an update_fn."
            )
            raise on_every_rank(error)
        by_norm = defaultdict(list)
        for call in sorted((call for calls, _ in by_rank for call in calls), key=lambda call: call.position):
            by_norm[call.norm].append(call)
        for number, calls in by_norm.items():
            _follow(self._norms[number], calls)

    @torch_compat.never_compiled
    def _lend_scratch(self, norm: Any, inputs: Any) -> None:
        if norm.training and norm.track_running_stats:
            table = torch_compat.buffer_table(norm)
            self._set_aside[norm] = dict(table), norm.momentum
            table.update({name: table[name].clone() for name in _BUFFERS})
            norm.momentum = 1.0

    @torch_compat.never_compiled
    def _keep_statistics(self, norm: Any, inputs: Any, output: Any) -> None:
        if norm not in self._set_aside:
            return
        statistics = _stacked(norm)
        buffers, norm.momentum = self._set_aside.pop(norm)
        torch_compat.buffer_table(norm).update({name: buffers[name] for name in _BUFFERS})
        if (micro := self._executor.running) is not None:  # otherwise the backward pass is recomputing it
            self._calls.append(_Call(micro.position, self._numbers[norm], norm.momentum, statistics))

    def _others_changed(self) -> list[str]:
        """Spectral norm is no fault, since every micro-batch starts from the same estimate."""
        changed = set(map(id, self._before.changed()))
        return [
            own_name(f"{path}.{name}").lstrip(".")
            for path, module in (self._executor.modules.named_modules() if changed else ())
            for name, buffer in module.named_buffers(recurse=False)
            if id(buffer) in changed and not torch_compat.is_power_iteration(module, name)
        ]


def _stacked(norm: Any) -> torch.Tensor:
    both = torch.stack([norm.running_mean, norm.running_var])
    return both.to(torch.promote_types(both.dtype, torch.float32))


def _follow(norm: Any, calls: list[_Call]) -> None:
    """It rounds where torch's kernel for the CPU does."""
    mean, variance = _stacked(norm).cpu().numpy()
    count, counts_batches = int(norm.num_batches_tracked), torch_compat.is_batch_norm(norm)
    for _, _, momentum, (new_mean, new_variance) in calls:
        count += counts_batches
        share = mean.dtype.type(momentum if momentum is not None else 1 / count if counts_batches else 0)
        with np.errstate(all="ignore"):  # an update that is not finite is dealt with at its step
            mean = share * new_mean + (1 - share) * mean
            variance = (share * new_variance.astype(np.float64) + (1 - share) * variance).astype(mean.dtype)
    norm.running_mean.copy_(torch.from_numpy(mean))
    norm.running_var.copy_(torch.from_numpy(variance))
    norm.num_batches_tracked.fill_(count)
