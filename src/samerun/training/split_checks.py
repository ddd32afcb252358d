"""Noticing a model or a batch for which splitting into micro-batches changes the update."""

import functools
import logging
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from samerun.base import hidden, nested, torch_compat
from samerun.base.errors import ConfigError, listing
from samerun.base.modules import own_name
from samerun.data.batches import GlobalBatch
from samerun.parallel.layout import Layout
from samerun.parallel.peers import on_every_rank

logger = logging.getLogger(__name__)

SPLIT = "The batches are split along their first dimension"

_SEQUENCE_LAYERS = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)
_STATE = re.compile(
    r"hidden|state|mem|carry|\b[hc][x\d]?\b", re.IGNORECASE
)  # other names are activations kept for a plot


class SplitChecks:
    """Each warns once. They only look, so they change no bit of the run."""

    def __init__(self, model: nn.Module, layout: Layout, has_ready_batches: bool) -> None:
        self._model, self._layout = model, layout
        self._modules = {own_name(name) or "the model": module for name, module in model.named_modules()}
        self._norms = {name: each for name, each in self._modules.items() if torch_compat.is_batch_norm(each)}
        self._has_ready_batches = has_ready_batches
        self.has_unseen_batches = has_ready_batches or any(isinstance(each, nn.RNNBase) for each in model.modules())

    def check_batch_norms(self, batch: GlobalBatch) -> None:
        """At every call, since a handler may take them out of eval mode."""
        if not self._norms:
            return
        mixing = {name: each for name, each in self._norms.items() if each.training or each.running_mean is None}
        synced = [name for name, each in mixing.items() if isinstance(each, nn.SyncBatchNorm) and each.training]
        if synced and self._layout.is_bitwise:
            error = ConfigError(
                f"SyncBatchNorm ({listing(synced, most=3)}) normalises over as many micro-batches as there are "
                "processes, so bitwise=True cannot hold. Use plain BatchNorm, GroupNorm or LayerNorm."
            )
            raise on_every_rank(error)
        if synced and self._layout.peers.size > 1 and self._layout.device.type == "cpu":
            error = ConfigError(
                f"torch's SyncBatchNorm ({listing(synced, most=3)}) works across processes only on GPUs. On a CPU, "
                "use GroupNorm or LayerNorm, or plain BatchNorm with a fixed micro_batch_size."
            )
            raise on_every_rank(error)
        names = [name for name in mixing if batch.parts > (self._layout.size if name in synced else 1)]
        if names:
            self._norms = {
                name: each
                for name, each in self._norms.items()
                if isinstance(each, nn.SyncBatchNorm) and name not in names
            }
            logger.warning(
                "BatchNorm (%s) normalises each micro-batch of %d by itself, so the update is not that of the whole "
                "batch of %d. GroupNorm, LayerNorm or BatchNorm in eval mode does not depend on the split. Otherwise, "
                "a fixed Runtime(micro_batch_size=...) keeps the update the same on any number of processes.",
                listing(names, most=3),
                batch.largest_part,
                batch.size,
            )

    @contextmanager
    def watching(self, batch: GlobalBatch, step_fn: Any, may_hook: bool) -> Iterator[None]:
        """Around the passes over the first batch that is split."""
        self.has_unseen_batches, signs = False, list[str]()
        with ExitStack() as watches:
            for name, module in self._modules.items() if may_hook else ():
                if isinstance(module, nn.RNNBase):
                    watches.enter_context(module.register_forward_hook(_carry_hook(name, signs), with_kwargs=True))
            if self._has_ready_batches and batch.micro_batches:
                watches.enter_context(self._watching_ready_batch(batch, step_fn, may_hook, signs))
            yield
        if signs:
            logger.warning(
                "%s, and %s. Make the samples the first dimension and keep no state between batches, or train on one "
                "process without micro_batch_size.",
                SPLIT,
                signs[0],
            )
        elif self._has_ready_batches:
            logger.info("%s, which must be the samples: %d into parts of %d.", SPLIT, batch.size, batch.largest_part)

    @contextmanager
    def _watching_ready_batch(
        self, batch: GlobalBatch, step_fn: Any, may_hook: bool, signs: list[str]
    ) -> Iterator[None]:
        """The loader has made it, so nothing says that its first dimension is the samples."""
        first = batch.micro_batches[0]
        tensors = [each for each in nested.leaves(first.data) if getattr(each, "ndim", 0)]
        widths = {each.shape[1] for each in tensors if len(each) == first.size and each.ndim > 1}
        if odd := [each for each in tensors if _has_samples_elsewhere(each, first.size, batch.size, widths)]:
            signs.append(
                f"they look time-first: beside {batch.size} rows they have a tensor of shape {tuple(odd[0].shape)}"
            )

        def look_at_input(name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
            if inputs and _gets_time_first(module, inputs[0], first.size, widths):
                signs.append(f"they look time-first: {name} takes the second dimension for the samples")

        def state() -> dict[str, Any]:
            found = hidden.reachable({"model": self._model, "step_fn": step_fn}, but=self._model.parameters())
            return {path: each for path, each in found.items() if torch.is_tensor(each) and _STATE.search(path)}

        before = hidden.digests(state(), most=1024)
        with ExitStack() as hooks:
            for name, module in self._modules.items() if may_hook else ():
                if isinstance(module, _SEQUENCE_LAYERS):
                    hooks.enter_context(module.register_forward_pre_hook(functools.partial(look_at_input, name)))
            yield
        rows = batch.micro_batches[-1].size
        after = {path: each for path, each in state().items() if each.ndim > 1 and rows in each.shape[:2]}
        for path, digest in hidden.digests(after, most=1024).items():
            if digest != before.get(path):
                signs.append(f"{path} keeps a row for each sample, which the next micro-batch would take for its own")


def _carry_hook(name: str, signs: list[str]) -> Callable[..., None]:
    """Notices a recurrent layer that starts from the state in which it ended another micro-batch."""
    last: list[Any] = []

    def hook(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        given, micro_batch = next(nested.leaves(args[1] if args[1:] else kwargs.get("hx"))), torch.initial_seed()
        if last and last[0] != micro_batch and given is not None and torch.equal(given, last[1]):
            signs.append(f"{name} starts each micro-batch from the hidden state of other samples")
        last[:] = micro_batch, next(nested.leaves(output[1])).detach()  # each micro-batch has a seed of its own

    return hook


def _has_samples_elsewhere(tensor: Any, part: int, whole: int, widths: set[int]) -> bool:
    """Of a tensor that was not cut: a label for each column or each cell, or inputs beside labels that come first."""
    fits = tensor.shape[1:2] == (whole,) or any(len(tensor) in (each, each * whole) for each in widths)
    return (
        len(tensor) != part and fits and (tensor.ndim > 1 or tensor.tolist() != list(range(len(tensor))))
    )  # which are positions


def _gets_time_first(module: nn.Module, given: Any, rows: int, widths: set[int]) -> bool:
    if not isinstance(given, torch.Tensor) or given.is_nested:
        return False
    if isinstance(module, nn.RNNCellBase):
        return given.ndim == 2 and len(given) != rows and len(given) in widths
    if given.ndim != 3:
        return False
    samples, steps = given.shape[:2] if module.batch_first else given.shape[1::-1]
    is_square = samples == steps  # then only its layout shows whether the step has turned it
    return steps == rows and samples in widths and (not is_square or given.is_contiguous() != module.batch_first)
