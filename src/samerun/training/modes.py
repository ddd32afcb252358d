"""Which parts of a model are in training mode, and keeping its buffers from a step that does not count."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from samerun.base.scalars import to_floats
from samerun.checkpoint.weights import is_expanded, is_pretrained, own_name, unwrap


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


def non_finite_parameters(model: nn.Module) -> list[str]:
    named = {own_name(name): p.detach() for name, p in unwrap(model).named_parameters() if not is_lazy(p)}
    are_finite = to_floats([parameter.isfinite().all() for parameter in named.values()])
    return [name for name, is_finite in zip(named, are_finite, strict=True) if not is_finite]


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


def _can_change(buffer: torch.Tensor) -> bool:
    return not is_lazy(buffer) and buffer.layout == torch.strided and not is_expanded(buffer)


class Buffers:
    """A copy of the buffers that belong to a model's state, such as BatchNorm's statistics."""

    def __init__(self, model: nn.Module) -> None:
        self._slots = [
            (module._buffers, name)
            for module in model.modules()
            for name in module._buffers
            if name not in module._non_persistent_buffers_set
        ]
        self._held: list[tuple[dict[str, torch.Tensor | None], str, torch.Tensor]] = []
        self._copies: list[torch.Tensor] = []

    def remember(self) -> None:
        slots = ((buffers, name, buffers[name]) for buffers, name in self._slots)
        self._held = [(buffers, name, b) for buffers, name, b in slots if b is not None and _can_change(b)]
        live = [buffer.detach() for _, _, buffer in self._held]
        if [buffer.shape for buffer in live] != [copy.shape for copy in self._copies]:
            self._copies = [buffer.clone() for buffer in live]
        elif live:
            torch._foreach_copy_(self._copies, live)

    def restore(self) -> None:
        for (buffers, name, buffer), copy in zip(self._held, self._copies, strict=True):
            buffers[name] = buffer  # a module may have put another tensor in its place
            if buffer.shape == copy.shape:
                buffer.detach().copy_(copy)
            else:
                buffer.data = copy.clone()
