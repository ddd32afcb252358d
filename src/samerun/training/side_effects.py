"""What a step changes besides gradients. Each process runs only some micro-batches, so that defeats `bitwise`."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from samerun.base import hidden, torch_compat
from samerun.base.errors import ConfigError, listing
from samerun.base.modules import own_name
from samerun.base.scalars import to_floats
from samerun.checkpoint.attributes import WATCHED_STEPS
from samerun.data.batches import GlobalBatch
from samerun.parallel import shards
from samerun.parallel.peers import on_every_rank
from samerun.training import modes
from samerun.training.executor import Executor
from samerun.training.running_statistics import RunningStatistics

logger = logging.getLogger(__name__)

_FIX = "Do that in a handler, or between the calls of an update_fn."


class SideEffects:
    """Running statistics are put in order. Other changes are refused or, if they may be harmless, get a warning."""

    def __init__(self, executor: Executor) -> None:
        self._layout, self._model = executor.layout, executor.model
        roots = {**executor.registered, "": executor.modules}
        names = {each: own_name(path) for at, root in roots.items() for path, each in root.named_modules(prefix=at)}
        self._modules = {name: module for module, name in names.items()}
        self._parameters = {own_name(name): p for at, root in roots.items() for name, p in root.named_parameters(at)}
        self._buffers = modes.Buffers(nn.ModuleList(roots.values()))
        self.statistics = RunningStatistics(self._modules, executor)
        self._watched_calls, self._changes = 0, Counter[str]()
        self._watches_weights = self._layout.size > 1
        if hooked := [name for name, each in self._parameters.items() if torch_compat.has_accumulation_hooks(each)]:
            raise ConfigError(
                f"{listing(hooked, most=3)} has a post-accumulate-grad hook, which would see only its own process's "
                "gradient, so bitwise=True cannot hold. Use a Handler's before_step, which sees the whole batch's."
            )

    @contextmanager
    def watched(self, batch: GlobalBatch, step_fn: Any) -> Iterator[None]:
        """Around all the passes over a batch, on every rank."""
        is_split = batch.parts > 1  # otherwise rank 0 runs it all, and the others get its buffers
        trainable, norms, state = self._trainable(), self._weight_norms(), self._plain_state(step_fn)
        if is_split:
            self._buffers.remember()
        with self.statistics.deferred():
            yield
            refused = [f"requires_grad of {name}" for name in sorted(trainable ^ self._trainable())]
            refused += self._changed_buffers() if is_split else []
            edited = [name for name, norm in self._weight_norms().items() if norm != norms[name]]
            changed = [path for path, digest in self._plain_state(step_fn).items() if digest != state.get(path)]
            by_rank = self._layout.gather("what a step has changed", (refused, edited, changed))
            self._tell(*(sorted(set().union(*of_each_rank)) for of_each_rank in zip(*by_rank, strict=True)))

    def _tell(self, refused: list[str], edited: list[str], changed: list[str]) -> None:
        if refused:
            error = ConfigError(
                f"The step changes {listing(refused, most=3)}, so each micro-batch depends on those that its own "
                f"process has run, and bitwise=True cannot hold. {_FIX}"
            )
            raise on_every_rank(error)
        if edited:
            self._watches_weights = False
            message = "The step writes into %s, which an idle rank misses, so the run may not be bitwise. %s"
            logger.warning(message, listing(edited, most=3), _FIX)
        self._watched_calls += 1
        self._changes.update(changed)
        if always := [path for path in changed if self._changes[path] == WATCHED_STEPS]:  # a cache is made only once
            message = "The step changes %s in each process. If training reads it, the run is not bitwise. %s"
            logger.warning(message, listing(always, most=3), _FIX)

    def _trainable(self) -> set[str]:
        return {name for name, each in self._parameters.items() if each.requires_grad}

    def _weight_norms(self) -> dict[str, str]:
        """As text, so that a NaN equals itself. `Sharded` watches the weights that it gathers."""
        watched = self._parameters.items() if self._watches_weights else ()
        whole = {name: each.detach() for name, each in watched if each.requires_grad and not shards.is_sharded(each)}
        norms = to_floats(torch_compat.foreach_norm(list(whole.values()))) if whole else []
        return dict(zip(whole, map(repr, norms), strict=True))

    def _changed_buffers(self) -> list[str]:
        """Spectral norm is no fault, since every micro-batch starts from the same estimate."""
        changed = set(map(id, self._buffers.changed()))
        return [
            f"{path}.{name}".lstrip(".")
            for path, module in (self._modules.items() if changed else ())
            for name, buffer in module.named_buffers(recurse=False)
            if id(buffer) in changed and not torch_compat.is_power_iteration(module, name)
        ]

    def _plain_state(self, step_fn: Any) -> dict[str, str]:
        """Attributes, closures and globals, in the first calls of a start."""
        if self._watched_calls >= WATCHED_STEPS:
            return {}
        tensors = [*self._parameters.values(), *self._model.buffers()]
        return hidden.digests(hidden.reachable({"model": self._model, "step_fn": step_fn}, but=tensors), most=1024)
