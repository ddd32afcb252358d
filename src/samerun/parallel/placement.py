"""Putting the user's model and optimizer on a layout. Both stay the objects that they were."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from samerun.base.errors import ConfigError, listing
from samerun.base.modules import can_change, own_name
from samerun.parallel import shards
from samerun.parallel.blocks import find_blocks
from samerun.parallel.layout import Layout
from samerun.parallel.materialise import Blueprint
from samerun.parallel.recompute import leave_to_transformers, recomputing
from samerun.parallel.runner import Forwards, Replicated, Runner

_SPLIT = "_samerun_split"  # the attribute in which a model keeps how it was split, for the next Trainer


@dataclass(frozen=True)
class Placement:
    layout: Layout
    tensor_plan: Mapping[str, Any] | None
    recompute: bool
    compile: bool
    seed: int

    def place(self, model: nn.Module, modules: nn.Module, optimizer: Optimizer | None) -> Runner:
        """`modules` are all that a step runs: the model, and the loss if it is a module."""
        layout, blocks = self.layout, find_blocks(model)
        if _SPLIT in vars(model):
            return self._again(model)
        if layout.peers.size > 1:
            _require_plain(model)
            _start_from_rank_zero(modules, optimizer, layout)
        forwards = self._forwards(model, {block: block.forward for block in blocks.values()})
        before = dict(modules.named_parameters(remove_duplicate=False))
        is_meta = any(tensor.is_meta for tensor in (*modules.parameters(), *modules.buffers()))
        blueprint = Blueprint(model, blocks) if is_meta else None
        runner = self._split(model, modules, list(blocks.values()), forwards)
        if blueprint is not None:
            blueprint.materialise(layout.device, self.seed)
        modules._apply(lambda tensor: tensor if shards.is_sharded(tensor) else tensor.to(layout.device))
        if optimizer is not None:
            after = dict(modules.named_parameters(remove_duplicate=False))
            _point_at(optimizer, {old: after[name] for name, old in before.items() if after[name] is not old})
        return runner

    def _split(self, model: nn.Module, modules: nn.Module, blocks: list[nn.Module], forwards: Forwards) -> Runner:
        layout = self.layout
        if not layout.splits_weights:
            return (Replicated if layout.size > 1 else Runner)(modules, layout, forwards)
        # Imported here, since DTensor takes a second to load.
        from samerun.parallel import sharded, tensor_plan

        if layout.tensor_size > 1:
            tensor_plan.split(tensor_plan.resolve(model, self.tensor_plan, layout.tensor_size), layout)
        own_forwards = {block: block.forward for block in blocks}
        if layout.size > 1:  # also to replicate, since DDP cannot take a tensor-parallel model
            runner: Runner = sharded.Sharded(model, modules, layout, blocks, forwards)
        else:
            runner = Runner(modules, layout, forwards)
        vars(model)[_SPLIT] = (runner, layout, own_forwards)
        model.register_load_state_dict_pre_hook(_take_own_parts)
        return runner

    def _again(self, model: nn.Module) -> Runner:
        earlier: tuple[Runner, Layout, Forwards] = vars(model)[_SPLIT]
        runner, layout, own_forwards = earlier
        if layout != self.layout:
            raise ConfigError(
                f"An earlier Trainer has split this model as {layout}, and it cannot become {self.layout}. "
                "Give this one the same Runtime, or build the model again."
            )
        runner.forwards = self._forwards(model, own_forwards)
        return runner

    def _forwards(self, model: nn.Module, own: Forwards) -> Forwards:
        """How the blocks run in training, where that is not as they were written."""
        if self.recompute and not own:
            raise ConfigError(
                "recompute works block by block, and the model has no layers in a Sequential or a ModuleList. "
                "Name the classes of its blocks, as in model._no_split_modules = ['Block']."
            )
        covered = leave_to_transformers(model) if self.recompute else set()
        left = [block for block in own if self.recompute and block not in covered]
        # A compiled graph cannot reach across the gathering or recomputing of a block.
        by_block = self.compile and (left or (self.layout.splits_weights and self.layout.size > 1))
        forwards = {block: compiled(forward) for block, forward in own.items()} if by_block else {}
        return forwards | {block: recomputing(block, forwards.get(block, own[block])) for block in left}


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Static shapes, or the kernel for a shape would depend on the shapes seen since the last start.
    # The fallback makes dropout draw what it draws without compiling.
    return torch.compile(function, dynamic=False, options={"fallback_random": True})


def _require_plain(model: nn.Module) -> None:
    is_wrapped = any(
        isinstance(each, nn.DataParallel | nn.parallel.DistributedDataParallel) for each in model.modules()
    )
    if is_wrapped or any(map(shards.is_sharded, model.parameters())):
        raise ConfigError(
            "The model is wrapped or split for many processes already, and the Trainer does that itself. "
            "Pass the plain model, and choose the layout with Runtime(shard=..., tensor_parallel=...)."
        )
    if lazy := [name for name, parameter in model.named_parameters() if nn.parameter.is_lazy(parameter)]:
        raise ConfigError(
            f"The lazy parameters {listing(lazy, most=3)} have no values to share between the processes yet. "
            "Run one batch through the model before you give it to the Trainer."
        )


def _start_from_rank_zero(modules: nn.Module, optimizer: Optimizer | None, layout: Layout) -> None:
    named: dict[str, torch.Tensor] = dict(modules.named_parameters()) | dict(modules.named_buffers())
    held = [p for group in optimizer.param_groups for p in group["params"]] if optimizer else []
    within = set(named.values())
    named |= {f"parameter {at} of the optimizer": p for at, p in enumerate(held) if p not in within}
    forms = {own_name(name): f"{t.dtype} {list(t.shape)}{' on meta' * t.is_meta}" for name, t in named.items()}
    layout.peers.require_same("the model", forms, "Build the same model on every rank.")
    for tensor in named.values():
        if not tensor.is_meta and can_change(tensor) and tensor.numel():
            staged = tensor.detach().to(layout.device).contiguous()
            dist.broadcast(staged.reshape(-1).view(torch.uint8), 0)  # as bytes, since gloo lacks some types
            tensor.detach().copy_(staged)


def _point_at(optimizer: Optimizer, successors: dict[nn.Parameter, nn.Parameter]) -> None:
    """Groups, their options and any state stay as they are."""
    for group in optimizer.param_groups:
        group["params"][:] = [successors.get(parameter, parameter) for parameter in group["params"]]
    for old, new in successors.items():
        if old in optimizer.state:
            optimizer.state[new] = {key: state_for(new, key, each) for key, each in optimizer.state.pop(old).items()}


def state_for(parameter: torch.Tensor, key: str, value: Any) -> Any:
    """An entry of an optimizer's state, on the device and in the split of its parameter."""
    if not isinstance(value, torch.Tensor) or value.is_sparse or key == "step":
        return value
    if value.is_meta:
        raise ConfigError("This optimizer makes its state at once, which it cannot do for a model on the meta device.")
    if value.shape == parameter.shape:
        return shards.placed_like(parameter, value)
    return shards.replicated(parameter, value) if value.ndim else value.to(parameter.device)


def _take_own_parts(model: nn.Module, given: dict[str, Any], prefix: str, *rest: Any) -> None:
    """So that `load_state_dict` still takes whole tensors, such as those of best/."""
    for name, live in model.state_dict(prefix=prefix).items():
        value = given.get(name)
        if shards.is_sharded(live) and isinstance(value, torch.Tensor) and value.shape == live.shape:
            given[name] = value if shards.is_sharded(value) else shards.placed_like(live, value)
