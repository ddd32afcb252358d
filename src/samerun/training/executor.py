"""The model on its layout, and running a step on it: on the right device, in the right precision, with its own seed."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samerun.base import seeds
from samerun.base.determinism import Deterministic, deterministic_kernels, refusing_other_kernels, using_threads
from samerun.data.batches import MicroBatch
from samerun.data.loader import BatchLoader
from samerun.data.spec import DataSpec
from samerun.engine.metric_collection import StepOutput
from samerun.parallel.collectives import CollectiveGuard
from samerun.parallel.compiling import compiled
from samerun.parallel.devices import upload
from samerun.parallel.layout import Layout
from samerun.parallel.placement import Placement
from samerun.parallel.runner import Loss
from samerun.training.options import Runtime

_HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}


class Executor:
    def __init__(
        self,
        model: nn.Module,
        loss_fn: Any,
        optimizers: Iterable[Optimizer],
        layout: Layout,
        runtime: Runtime,
        seed: int,
    ) -> None:
        self.model, self.layout, self.runtime, self.seed = model, layout, runtime, seed
        # All that a step runs, and that has modes and buffers.
        self.modules = nn.ModuleDict({"model": model, "loss_fn": loss_fn}) if isinstance(loss_fn, nn.Module) else model
        # What the runtime's "auto" options come to on this device, and for this run.
        self.precision: Any = _best_precision(layout) if runtime.mixed_precision == "auto" else runtime.mixed_precision
        self.deterministic: Deterministic = runtime.bitwise or runtime.deterministic
        self.threads = runtime.threads_of_a_new_run
        self.registered: dict[str, nn.Module] = {}  # the modules that were given to `register`
        self.running: MicroBatch | None = None  # whose forward pass is under way
        # Rounded weights give other bits than one process has, as in an embedding.
        gathers_in_bf16 = self.precision == "bf16" and layout.shard_size > 1 and not runtime.bitwise
        placement = Placement(layout, runtime.tensor_plan, runtime.recompute, runtime.compile, gathers_in_bf16, seed)
        with using_threads(self.threads):
            self.runner = placement.place(model, self.modules, list(optimizers))
        # Under sharding, autocast's cache would keep a copy of every block that has been gathered.
        # With it, the gradients of a weight that is used twice are added in half precision, and so have other bits.
        self._caches_casts = not (self.runner.gathers_weights or runtime.bitwise)
        self._guards_every_step = runtime.bitwise and layout.size > 1
        self._frozen_parameters: list[nn.Parameter] = []
        self._last_compiled: tuple[Any, Any] = None, None
        self._inexact_operations: set[str] = set()
        self._collective_guard = CollectiveGuard(layout)

    def keep_settings_of(self, conditions: Mapping[str, Any]) -> None:
        """A resumed run keeps the value that an "auto" option had when it began."""
        if self.runtime.mixed_precision == "auto":
            self.precision = conditions.get("mixed_precision", self.precision)
        if self.deterministic == "auto" and conditions.get("deterministic") is False:
            self.deterministic = False
        if self.runtime.bitwise and conditions.get("bitwise"):
            self.threads = self.runtime.threads or conditions["threads"]

    def add_frozen(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if module not in self.modules.modules():
                module.to(self.layout.device)
            self._frozen_parameters += module.parameters()

    def keep_frozen(self) -> None:
        """`requires_grad_(True)` on a parent reaches the modules that `frozen` has marked, too."""
        for parameter in self._frozen_parameters:
            parameter.requires_grad = False

    @contextmanager
    def activated(self) -> Iterator[None]:
        """Steps run within this."""
        self.runner.set_precision(is_bf16=self.precision == "bf16")
        with (
            self.layout.activated(),
            using_threads(self.threads),
            refusing_other_kernels() if self.runtime.bitwise else nullcontext(),
            deterministic_kernels(self.deterministic, self.layout.device, self._inexact_operations),
        ):
            yield

    def watched(self) -> AbstractContextManager[None]:
        return self.layout.world.watched(self.runtime.timeout_seconds)

    def training_loader(self, spec: DataSpec, fitted_sizes: Mapping[str, int], may_read_whole: bool) -> BatchLoader:
        is_auto = self.runtime.micro_batch_size == "auto"
        size = fitted_sizes.get("training") if is_auto else self.runtime.fixed_micro_batch_size
        return BatchLoader(spec, self.layout, self.seed, True, size, keeps_orders=is_auto or may_read_whole)

    def for_training(self, step_fn: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
        """Compiled if the runtime says so, unless the model's blocks are compiled one by one instead."""
        if not self.runtime.compile or self.runner.forwards:
            return step_fn
        if self._last_compiled[0] is not step_fn:  # torch keeps the graphs themselves, by the function's code
            self._last_compiled = step_fn, compiled(step_fn)
        return self._last_compiled[1]  # type: ignore[no-any-return]

    def run(self, step_fn: Callable[[Any, Any], Any], micro: MicroBatch, call: int = 0) -> Any:
        """Each `call` of an update draws its own random numbers."""
        self.running = micro
        try:
            if micro.imbalance is None and not self._guards_every_step:
                return self._run(step_fn, micro, call)
            with self._collective_guard.in_forward(micro.imbalance):
                return self._run(step_fn, micro, call)
        finally:
            self.running = None

    def for_metrics(self, output: Any, micro: MicroBatch) -> StepOutput:
        key = (*micro.key, "metrics") if self.runtime.bitwise else None
        return StepOutput(output, micro.data, micro.size, micro.position, self.layout.device, key)

    def backward(self, loss: Loss, micro: MicroBatch | None) -> None:
        if micro is None or micro.imbalance is None:
            self.runner.backward(loss)
            return
        with self._collective_guard.in_backward(micro.imbalance):
            self.runner.backward(loss)

    def _run(self, step_fn: Callable[[Any, Any], Any], micro: MicroBatch, call: int) -> Any:
        device, precision = self.layout.device, self.precision
        batch = upload(micro.data, device)
        seeds.reseed((*micro.key, call) if call else micro.key)
        if precision is None:
            return step_fn(self.model, batch)
        with torch.autocast(device.type, _HALF_TYPES[precision], cache_enabled=self._caches_casts):
            return step_fn(self.model, batch)


def _best_precision(layout: Layout) -> str | None:
    """Of the weakest GPU, since all ranks must compute alike."""
    with layout.activated():
        has_bf16 = layout.device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return "bf16" if all(layout.peers.gather("the choice of a precision", has_bf16)) else None
