"""BatchNorm's running statistics under `bitwise`, which follow all micro-batches in order.

Each call of a norm gets scratch buffers and a momentum of 1, and so leaves its statistics there. After the last
pass, every rank folds those of all micro-batches into the real buffers. One process does the same.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from samerun.base import torch_compat
from samerun.base.errors import ConfigError
from samerun.parallel.peers import on_every_rank
from samerun.training.executor import Executor

_BUFFERS = ("running_mean", "running_var", "num_batches_tracked")


class _Call(NamedTuple):
    position: int  # of the micro-batch
    norm: str
    momentum: float | None
    statistics: Any  # three rows: the mean, the variance, and the number of batches that the call has counted


class RunningStatistics:
    def __init__(self, modules: Mapping[str, nn.Module], executor: Executor) -> None:
        self._executor = executor
        self._norms = {name: each for name, each in modules.items() if torch_compat.has_running_statistics(each)}
        self._names = {norm: name for name, norm in self._norms.items()}
        self._set_aside: dict[nn.Module, tuple[dict[str, Any], float | None]] = {}
        self._calls: list[_Call] = []

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Around all the passes over a batch, on every rank."""
        self.forget()
        with ExitStack() as hooks:
            for norm in self._names:
                hooks.enter_context(norm.register_forward_pre_hook(self._lend_scratch))
                hooks.enter_context(norm.register_forward_hook(self._keep_statistics, always_call=True))
            yield
        if self._norms:
            self._apply()

    def forget(self) -> None:
        self._calls.clear()

    @torch_compat.never_compiled
    def _lend_scratch(self, norm: Any, inputs: Any) -> None:
        if norm.training and norm.track_running_stats:
            table = torch_compat.buffer_table(norm)
            self._set_aside[norm] = {name: table[name] for name in _BUFFERS}, norm.momentum
            table.update({name: table[name].clone() for name in _BUFFERS})
            norm.momentum = 1.0

    @torch_compat.never_compiled
    def _keep_statistics(self, norm: Any, inputs: Any, output: Any) -> None:
        if norm not in self._set_aside:
            return
        buffers, norm.momentum = self._set_aside.pop(norm)
        counted = norm.num_batches_tracked - buffers["num_batches_tracked"]
        statistics = _as_rows(norm.running_mean, norm.running_var, counted.expand_as(norm.running_mean))
        torch_compat.buffer_table(norm).update(buffers)
        if (micro := self._executor.running) is not None:  # otherwise the backward pass is recomputing it
            self._calls.append(_Call(micro.position, self._names[norm], norm.momentum, statistics))

    def _apply(self) -> None:
        own = [call._replace(statistics=call.statistics.cpu().numpy()) for call in self._calls]
        calls = [call for of_rank in self._executor.layout.gather("the running statistics", own) for call in of_rank]
        by_norm = defaultdict(list)
        for call in sorted(calls, key=lambda call: call.position):
            if call.statistics[2, 0] > 1:
                error = ConfigError(
                    f"{call.norm} updates its running statistics several times in one call, which bitwise=True "
                    "cannot put in order. Let a module of your own call a plain BatchNorm on each part instead."
                )
                raise on_every_rank(error)
            by_norm[call.norm].append(call)
        for name, in_order in by_norm.items():
            _follow(self._norms[name], in_order)


def _as_rows(*vectors: torch.Tensor) -> torch.Tensor:
    dtype = torch.promote_types(vectors[0].dtype, torch.float32)
    return torch.stack([each.to(dtype) for each in vectors])


def _follow(norm: Any, calls: list[_Call]) -> None:
    """It rounds where torch's kernel for the CPU does."""
    mean, variance = _as_rows(norm.running_mean, norm.running_var).cpu().numpy()
    count = int(norm.num_batches_tracked)
    for _, _, momentum, (new_mean, new_variance, counted) in calls:
        count += int(counted[0])
        share = mean.dtype.type(int(counted[0]) / max(count, 1) if momentum is None else momentum)
        with np.errstate(all="ignore"):  # an update that is not finite is dealt with at its step
            mean = share * new_mean + (1 - share) * mean
            variance = (share * new_variance.astype(np.float64) + (1 - share) * variance).astype(mean.dtype)
    norm.running_mean.copy_(torch.from_numpy(mean))
    norm.running_var.copy_(torch.from_numpy(variance))
    norm.num_batches_tracked.fill_(count)
