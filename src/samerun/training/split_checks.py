"""Noticing a model or a batch for which splitting into micro-batches changes the update."""

import logging
from collections.abc import Iterator, Mapping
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

READY_BATCHES = "The loader's batches are split along their first dimension"

_SEQUENCE_LAYERS = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)


class SplitChecks:
    """Each warns once. They only look, so they change no bit of the run."""

    def __init__(self, model: nn.Module, layout: Layout, has_ready_batches: bool) -> None:
        self._model, self._layout = model, layout
        self._modules = {own_name(name) or "the model": module for name, module in model.named_modules()}
        self._norms = {name: each for name, each in self._modules.items() if torch_compat.is_batch_norm(each)}
        self.has_unseen_batches = has_ready_batches

    def check_batch_norms(self, batch: GlobalBatch) -> None:
        """At every call, since a handler may take them out of eval mode."""
        if not self._norms:
            return
        mixing = {name: each for name, each in self._norms.items() if each.training or each.running_mean is None}
        synced = [name for name, each in mixing.items() if isinstance(each, nn.SyncBatchNorm) and each.training]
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
        """Around the passes over the first batch that the loader has made and we have split."""
        self.has_unseen_batches, signs = False, []
        if not batch.micro_batches:
            yield
            return
        first = batch.micro_batches[0]
        shapes = [tuple(each.shape) for each in nested.leaves(first.data) if getattr(each, "ndim", 0)]
        widths = {shape[1] for shape in shapes if shape[0] == first.size and shape[1:]}
        if odd := next(
            (shape for shape in shapes if _has_samples_elsewhere(shape, first.size, batch.size, widths)), None
        ):
            signs.append(f"they look time-first: beside {batch.size} rows they have a tensor of shape {odd}")

        def look_at_input(module: nn.Module, inputs: tuple[Any, ...]) -> None:
            if inputs and _gets_time_first(module, inputs[0], first.size, widths):
                name = next(name for name, each in self._modules.items() if each is module)
                signs.append(f"they look time-first: {name} takes the second dimension for the samples")

        roots = {"model": self._model, "step_fn": step_fn}
        before = hidden.reachable(roots, but=self._model.parameters())
        digests = hidden.digests(before, most=1024)
        with ExitStack() as hooks:
            for module in self._modules.values() if may_hook else ():
                if isinstance(module, _SEQUENCE_LAYERS):
                    hooks.enter_context(module.register_forward_pre_hook(look_at_input))
            yield
        after = hidden.reachable(
            roots, but=[*self._model.parameters(), *nested.leaves([each.data for each in batch.micro_batches])]
        )
        if kept := _changed_rows(after, digests, batch.micro_batches[-1].size):
            signs.append(f"{kept} keeps a row for each sample, which the next micro-batch would take for its own")
        if signs:
            logger.warning(
                "%s, and %s. Make the samples the first dimension and keep no state between batches, or train on one "
                "process without micro_batch_size.",
                READY_BATCHES,
                signs[0],
            )
        else:
            logger.info("%s, which must be the samples: %d into parts of %d.", READY_BATCHES, batch.size, first.size)


def _has_samples_elsewhere(shape: tuple[int, ...], part: int, whole: int, widths: set[int]) -> bool:
    """Of a tensor that was not cut: a label for each column or each cell, or inputs beside labels that come first."""
    return shape[0] != part and (shape[1:2] == (whole,) or any(shape[0] in (each, each * whole) for each in widths))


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


def _changed_rows(values: Mapping[str, Any], before: Mapping[str, str], rows: int) -> str | None:
    """The path of a tensor with a dimension of `rows` that the step has set. What it adds to a list is only a log."""
    for path, value in values.items():
        if isinstance(value, torch.Tensor) and value.ndim > 1 and rows in value.shape[:2]:
            lists = (other for other in values if isinstance(values[other], list) and path.startswith(f"{other}["))
            is_logged = any(before.get(f"len({other})", "") not in ("", str(len(values[other]))) for other in lists)
            if not is_logged and hidden.digest_of(value, most=1024) != before.get(path):
                return path
    return None
