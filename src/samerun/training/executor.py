"""Running a step function on a micro-batch: on the right device, in the right precision, with its own seed."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samerun.base import nested, seeds
from samerun.data.batches import MicroBatch
from samerun.parallel.layout import Layout
from samerun.parallel.placement import Placement
from samerun.parallel.runner import Runner
from samerun.training.options import Runtime

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass(frozen=True)
class Executor:
    model: nn.Module
    layout: Layout
    runtime: Runtime
    modules: nn.Module  # all that a step runs, and that has modes and buffers
    runner: Runner

    @classmethod
    def placing(
        cls, model: nn.Module, loss_fn: Any, optimizer: Optimizer | None, layout: Layout, runtime: Runtime, seed: int
    ) -> "Executor":
        """Put the model on the layout."""
        modules = nn.ModuleDict({"model": model, "loss_fn": loss_fn}) if isinstance(loss_fn, nn.Module) else model
        placement = Placement(layout, runtime.tensor_plan, runtime.recompute, runtime.compile, seed)
        return cls(model, layout, runtime, modules, placement.place(model, modules, optimizer))

    def watched(self) -> AbstractContextManager[None]:
        return self.layout.world.watched(self.runtime.timeout_seconds)

    def run(self, step_fn: Callable[[Any, Any], Any], micro: MicroBatch) -> Any:
        device, precision = self.layout.device, self.runtime.mixed_precision
        batch = nested.to_device(micro.data, device)
        seeds.reseed(micro.key)
        if precision is None:
            return step_fn(self.model, batch)
        # The cache would keep a copy of every block that has been gathered.
        with torch.autocast(device.type, HALF_TYPES[precision], cache_enabled=not self.runner.gathers_weights):
            return step_fn(self.model, batch)
