"""Giving values to a model that was built on the meta device, one block at a time.

Each block is initialised whole, from a seed of its own, and then only this rank's part of it is kept. So the
first weights are the same on any layout, and no rank ever has more than one whole block.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from samerun.base import seeds, torch_compat
from samerun.base.errors import ConfigError, listing
from samerun.parallel import shards
from samerun.parallel.blocks import outside


@dataclass(frozen=True)
class _Slot:
    name: str
    module: nn.Module
    table: dict[str, Any]
    key: str
    original: torch.Tensor


class Blueprint:
    """Initialises a model that is on the meta device. Create it before the model is sharded."""

    def __init__(self, model: nn.Module, blocks: dict[str, nn.Module]) -> None:
        self._model = model
        self._blocks = blocks
        self._slots = [
            _Slot(f"{path}.{key}".lstrip("."), module, table, key, tensor)
            for path, module in model.named_modules()
            for table in (torch_compat.parameter_table(module), torch_compat.buffer_table(module))
            for key, tensor in table.items()
            if tensor is not None
        ]

    def materialise(self, device: torch.device, seed: int) -> None:
        placed = [slot.table[slot.key] for slot in self._slots]
        blanks = [torch.empty_like(slot.original, device="meta") for slot in self._slots]
        made: dict[torch.Tensor, torch.Tensor] = {}
        for name, modules in self._parts().items():
            members = set(modules)
            due = {s.original for s in self._slots if s.module in members and s.original.is_meta} - made.keys()
            if not due:
                continue
            # A parent's reset_parameters may reach other blocks. Those stay on meta, where it does nothing.
            fresh = {original: _placeholder(original, device) for original in due}
            for slot, blank in zip(self._slots, blanks, strict=True):
                slot.table[slot.key] = fresh.get(slot.original, blank)
            with seeds.preserved(), torch.no_grad():
                seeds.reseed((seed, "first weights", name))
                self._initialise([*modules, *self._enclosing(name)])
            self._require_set(fresh)
            for slot, like in zip(self._slots, placed, strict=True):
                if slot.original in due and slot.original not in made:
                    made[slot.original] = _local_part(like, slot.table[slot.key], device)
        for slot, tensor in zip(self._slots, placed, strict=True):
            slot.table[slot.key] = made.get(slot.original, tensor)

    def _parts(self) -> dict[str, list[nn.Module]]:
        rest = list(outside(self._model, list(self._blocks.values())))
        return {"": rest} | {name: list(outside(block, [])) for name, block in self._blocks.items()}

    def _enclosing(self, name: str) -> list[nn.Module]:
        parts = name.split(".") if name else []
        return [self._model.get_submodule(".".join(parts[:length])) for length in reversed(range(len(parts)))]

    def _initialise(self, modules: list[nn.Module]) -> None:
        """In a constructor's order: each module's `reset_parameters`, then transformers' `_init_weights`."""
        for module in modules:
            if reset := torch_compat.initialiser_of(module):
                reset()
        innermost: dict[nn.Module, Any] = {}
        for owner in self._model.modules():
            if hasattr(owner, "_init_weights"):
                innermost |= dict.fromkeys(owner.modules(), owner._init_weights)
        for module in modules:
            if module in innermost:
                innermost[module](module)

    def _require_set(self, fresh: dict[torch.Tensor, torch.Tensor]) -> None:
        held = {
            slot.name: (slot.table[slot.key], fresh[slot.original]) for slot in self._slots if slot.original in fresh
        }
        if unset := [name for name, (now, given) in held.items() if _is_unset(now, given)]:
            raise ConfigError(
                f"The model was built on the meta device, and nothing gives values to {listing(unset, most=4)}. "
                "Give the module that holds each a reset_parameters() method, which sets it in place."
            )


def _placeholder(original: torch.Tensor, device: torch.device) -> torch.Tensor:
    tensor = torch.full_like(original, torch.nan if original.is_floating_point() else 0, device=device)
    return nn.Parameter(tensor, original.requires_grad) if isinstance(original, nn.Parameter) else tensor


def _is_unset(now: torch.Tensor, given: torch.Tensor) -> bool:
    if now.is_meta:
        return True
    return bool(now.isnan().any()) if now.is_floating_point() else now is given and not torch_compat.was_written_to(now)


def _local_part(like: torch.Tensor, whole: torch.Tensor, device: torch.device) -> torch.Tensor:
    part = whole.detach().to(device)
    if shards.is_sharded(like):
        box = part[shards.box(like)].reshape(shards.local(like).shape)
        part = shards.from_local(like, box.clone(memory_format=torch.contiguous_format))
    return nn.Parameter(part, like.requires_grad) if isinstance(like, nn.Parameter) else part
