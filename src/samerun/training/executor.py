"""Running a step function on a micro-batch: on the right device, in the right precision, with its own seed."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samerun.base import seeds
from samerun.base.determinism import Deterministic, deterministic_kernels
from samerun.data.batches import MicroBatch
from samerun.parallel.devices import upload
from samerun.parallel.layout import Layout
from samerun.parallel.placement import Placement
from samerun.parallel.runner import Runner
from samerun.training.options import Runtime

HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Executor:
    model: nn.Module
    layout: Layout
    runtime: Runtime
    modules: nn.Module  # all that a step runs, and that has modes and buffers
    runner: Runner
    # What the runtime's options come to on this device, and for this run.
    precision: str | None
    deterministic: Deterministic
    _inexact_operations: set[str] = field(default_factory=set)

    @classmethod
    def placing(
        cls, model: nn.Module, loss_fn: Any, optimizer: Optimizer | None, layout: Layout, runtime: Runtime, seed: int
    ) -> "Executor":
        """Put the model on the layout."""
        modules = nn.ModuleDict({"model": model, "loss_fn": loss_fn}) if isinstance(loss_fn, nn.Module) else model
        precision = _best_precision(layout) if runtime.mixed_precision == "auto" else runtime.mixed_precision
        gathers_in_bf16 = precision == "bf16" and layout.shard_size > 1
        placement = Placement(layout, runtime.tensor_plan, runtime.recompute, runtime.compile, gathers_in_bf16, seed)
        runner = placement.place(model, modules, optimizer)
        return cls(model, layout, runtime, modules, runner, precision, runtime.deterministic)

    def keep_settings_of(self, conditions: Mapping[str, Any]) -> None:
        """An option that is "auto" leaves a run that has begun as it was."""
        if self.runtime.mixed_precision == "auto":
            self.precision = conditions.get("mixed_precision", self.precision)
        if self.runtime.deterministic == "auto" and conditions.get("deterministic") is False:
            self.deterministic = False

    @contextmanager
    def activated(self) -> Iterator[None]:
        """Steps run within this."""
        self.runner.set_precision(is_bf16=self.precision == "bf16")
        with (
            self.layout.activated(),
            deterministic_kernels(self.deterministic, self.layout.device, self._inexact_operations),
        ):
            yield

    def watched(self) -> AbstractContextManager[None]:
        return self.layout.world.watched(self.runtime.timeout_seconds)

    def run(self, step_fn: Callable[[Any, Any], Any], micro: MicroBatch) -> Any:
        device, precision = self.layout.device, self.precision
        batch = upload(micro.data, device)
        seeds.reseed(micro.key)
        if precision is None:
            return step_fn(self.model, batch)
        # The cache would keep a copy of every block that has been gathered.
        with torch.autocast(device.type, HALF_TYPES[precision], cache_enabled=not self.runner.gathers_weights):
            return step_fn(self.model, batch)


def _best_precision(layout: Layout) -> str | None:
    """Of the weakest GPU, since all ranks must compute alike."""
    with layout.activated():
        has_bf16 = layout.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" if all(layout.peers.gather("the choice of a precision", has_bf16)) else None
