"""Running a step function on a micro-batch: on the right device, in the right precision, with its own seed."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from samerun.base import nested, seeds
from samerun.data.batches import MicroBatch
from samerun.parallel.layout import Layout
from samerun.training.options import Runtime

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Executor:
    model: nn.Module
    layout: Layout
    runtime: Runtime
    loss_module: nn.Module | None = None

    def modules(self) -> nn.Module:
        """All that a step runs, and that has modes and buffers."""
        return self.model if self.loss_module is None else nn.ModuleList([self.model, self.loss_module])

    def run(self, step_fn: Callable[[Any, Any], Any], micro: MicroBatch) -> Any:
        device, precision = self.layout.device, self.runtime.mixed_precision
        batch = nested.to_device(micro.data, device)
        seeds.reseed(micro.key)
        with nullcontext() if precision is None else torch.autocast(device.type, _HALF_TYPES[precision]):
            return step_fn(self.model, batch)
