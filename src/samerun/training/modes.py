"""Which parts of a model are in training mode, and keeping its buffers from a step that does not count."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from samerun.base import torch_compat
from samerun.base.modules import buffer_slots, can_change, is_pretrained, own_name, own_parameters, unwrap
from samerun.base.scalars import to_floats
from samerun.parallel import shards
from samerun.parallel.peers import ALONE, Peers


def enter_training(model: nn.Module) -> None:
    """Train mode, except where the user means otherwise.

    A whole model in eval mode, or a pretrained one inside it, merely arrived that way: only its frozen
    parts stay so. Any other part in eval mode was put there on purpose.
    """
    resting: list[nn.Module] = []

    def visit(module: nn.Module, merely_arrived: bool) -> None:
        merely_arrived = merely_arrived or (not module.training and is_pretrained(module))
        trainable = [parameter.requires_grad for parameter in module.parameters()]
        if trainable and not any(trainable) and not module.training:
            resting.extend(part for part in module.modules() if not part.training)
            return
        if not module.training and not merely_arrived:
            resting.append(module)
        for child in module.children():
            visit(child, merely_arrived)

    visit(unwrap(model), merely_arrived=not unwrap(model).training)
    model.train()
    for module in resting:
        module.training = False


def non_finite_parameters(model: nn.Module, peers: Peers = ALONE) -> list[str]:
    named = {name: shards.local(p).detach() for name, p in own_parameters(model).items() if not is_lazy(p)}
    # A sum is thirty times quicker to take, but it may overflow, and 8-bit floats have none.
    are_finite = to_floats([(p.sum() if p.element_size() > 1 else p).isfinite().all() for p in named.values()])
    suspects = (name for name, is_finite in zip(named, are_finite, strict=True) if not is_finite)
    own = [name for name in suspects if not named[name].isfinite().all()]
    return list(dict.fromkeys(name for names in peers.gather("a check of the weights", own) for name in names))


def frozen_parts(model: nn.Module) -> dict[str, list[str]]:
    module = unwrap(model)
    return {
        "parameters": sorted(own_name(name) for name, p in module.named_parameters() if not p.requires_grad),
        "modules": sorted({own_name(name) for name, part in module.named_modules() if not part.training}),
    }


def freeze_exactly(model: nn.Module, parameters: Collection[str], modules: Collection[str]) -> None:
    frozen, resting = set(parameters), set(modules)
    for name, parameter in unwrap(model).named_parameters():
        parameter.requires_grad = own_name(name) not in frozen
    for name, part in unwrap(model).named_modules():
        part.training = own_name(name) not in resting


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    buffers = Buffers(model)
    buffers.remember()
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train(modes[model])
        for module, training in modes.items():
            module.training = training
        buffers.restore()


@contextmanager
def with_weights(weights: Mapping[nn.Parameter, torch.Tensor]) -> Iterator[None]:
    """For a while, each of these parameters has the given value."""
    # FSDP gathers from the memory that a shard had at first, so a shard must be overwritten.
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

    def __init__(self, model: nn.Module) -> None:
        self._slots = buffer_slots(model)
        self._held: list[tuple[dict[str, torch.Tensor | None], str, torch.Tensor]] = []
        self._copies: list[torch.Tensor] = []

    def remember(self) -> None:
        if not self._slots:
            return
        slots = ((buffers, name, buffers[name]) for buffers, name in self._slots)
        self._held = [(buffers, name, b) for buffers, name, b in slots if b is not None and can_change(b)]
        live = [buffer.detach() for _, _, buffer in self._held]
        if [buffer.shape for buffer in live] != [copy.shape for copy in self._copies]:
            self._copies = [buffer.clone() for buffer in live]
        elif live:
            torch_compat.foreach_copy_(self._copies, live)

    def restore(self) -> None:
        for (buffers, name, buffer), copy in zip(self._held, self._copies, strict=True):
            buffers[name] = buffer  # a module may have put another tensor in its place
            if buffer.shape == copy.shape:
                buffer.detach().copy_(copy)
            else:
                buffer.data = copy.clone()
