"""Switching a model between training and evaluation, and undoing what a forward pass does to its buffers."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn

from samerun.base import torch_compat
from samerun.base.modules import (
    as_bytes,
    buffer_slots,
    cache_key,
    can_change,
    is_pretrained,
    is_state,
    modules_with_unsaved_state,
    unwrap,
)
from samerun.base.scalars import to_floats
from samerun.parallel import shards


def enter_training(model: nn.Module) -> None:
    """Train mode, except where the user means otherwise.

    A whole model in eval mode, or a pretrained one inside it, was only loaded that way, so just its parts without
    trainable parameters stay in eval mode. Any other part in eval mode was put there on purpose.
    """
    in_eval_mode: list[nn.Module] = []

    def visit(module: nn.Module, was_loaded_so: bool) -> None:
        was_loaded_so = was_loaded_so or (not module.training and is_pretrained(module))
        trainable = [parameter.requires_grad for parameter in module.parameters()]
        if trainable and not any(trainable) and not module.training:
            in_eval_mode.extend(part for part in module.modules() if not part.training)
            return
        if not module.training and not was_loaded_so:
            in_eval_mode.append(module)
        for child in module.children():
            visit(child, was_loaded_so)

    visit(unwrap(model), was_loaded_so=not unwrap(model).training)
    model.train()
    for module in in_eval_mode:
        module.training = False


@contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Leave each module in the mode that it was found in."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        if any(module.training != training for module, training in modes.items()):
            model.train(modes[model])  # a module may do more in its `train` than set the flag
            for module, training in modes.items():
                module.training = training


@contextmanager
def evaluating(model: nn.Module) -> Iterator["Buffers"]:
    buffers = Buffers(model)
    buffers.remember()
    try:
        with preserved(model), torch.no_grad():
            model.eval()
            yield buffers
    finally:
        buffers.restore()


@contextmanager
def with_weights(weights: Mapping[nn.Parameter, torch.Tensor]) -> Iterator[None]:
    """Within this, each of these parameters has the given value."""
    # FSDP keeps a pointer to each shard's memory, so a shard is overwritten in place rather than swapped.
    own = {live: shards.local(live).detach().clone() if shards.is_sharded(live) else live.data for live in weights}

    def put(values: Mapping[nn.Parameter, torch.Tensor]) -> None:
        for live, value in values.items():
            if shards.is_sharded(live):
                shards.local(live).detach().copy_(shards.local(value))
            else:
                live.data = value

    try:
        put(weights)
        yield
    finally:
        put(own)


class Buffers:
    """A copy of the buffers that belong to a model's state, such as BatchNorm's statistics."""

    def __init__(self, model: nn.Module, only: Callable[[nn.Module, str], bool] = is_state) -> None:
        self._slots = buffer_slots(model, only)
        self._may_be_caches = modules_with_unsaved_state(model) if only is is_state else {}
        self._keys: list[str] = []
        self._held: list[tuple[dict[str, torch.Tensor | None], str, torch.Tensor]] = []
        self._copies: list[torch.Tensor] = []

    def remember(self) -> None:
        if not self._slots:
            return
        self._keys = list(map(cache_key, self._may_be_caches))
        slots = ((buffers, name, buffers.get(name)) for buffers, name in self._slots)
        self._held = [(buffers, name, b) for buffers, name, b in slots if b is not None and can_change(b)]
        live = [buffer.detach() for _, _, buffer in self._held]
        if [buffer.shape for buffer in live] != [copy.shape for copy in self._copies]:
            self._copies = [buffer.clone() for buffer in live]
        elif live:
            torch_compat.foreach_copy_(self._copies, live)

    def changed(self) -> list[torch.Tensor]:
        """The buffers that no longer have the bytes that `remember` saw. A non-persistent one that grows is a cache."""
        may_grow = {id(getattr(module, name, None)) for module, names in self._may_be_caches.items() for name in names}
        live = [(now, copy) for buffers, name, _, copy in self._state() if (now := buffers.get(name)) is not None]
        live = [(now, copy) for now, copy in live if now.shape == copy.shape or id(now) not in may_grow]
        differ = to_floats([now.shape != copy.shape or (as_bytes(now) != as_bytes(copy)).any() for now, copy in live])
        return [now for (now, _), differs in zip(live, differ, strict=True) if differs]

    def restore(self) -> None:
        for buffers, name, buffer, copy in self._state():
            buffers[name] = buffer  # a module may have put another tensor in its place
            if buffer.shape == copy.shape:
                buffer.detach().copy_(copy)
            else:
                buffer.data = copy.clone()

    def _state(self) -> Iterator[tuple[dict[str, torch.Tensor | None], str, torch.Tensor, torch.Tensor]]:
        """Each buffer with its copy, except for a cache, which must stay what its module takes it for."""
        keys = zip(self._may_be_caches.items(), self._keys, strict=False)
        changed = (
            (torch_compat.buffer_table(module), names) for (module, names), key in keys if cache_key(module) != key
        )
        caches = {(id(buffers), name) for buffers, names in changed for name in names}
        for (buffers, name, buffer), copy in zip(self._held, self._copies, strict=True):
            if (id(buffers), name) not in caches:
                yield buffers, name, buffer, copy
