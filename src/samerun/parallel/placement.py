"""Putting the user's model and optimizers on a layout, in place: they stay the same Python objects."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from samerun.base import torch_compat
from samerun.base.errors import ConfigError
from samerun.base.modules import as_bytes, can_change, own_name
from samerun.parallel import checks, shards
from samerun.parallel.blocks import find_blocks
from samerun.parallel.compiling import compiled, compiled_for_any_length, declared_varying_axes
from samerun.parallel.layout import Layout
from samerun.parallel.materialise import Blueprint
from samerun.parallel.ordered_sum import ALIGNMENT
from samerun.parallel.recompute import leave_to_transformers, recomputing
from samerun.parallel.replicated import Replicated, ReplicatedInOrder
from samerun.parallel.rounded import keep_float32_results
from samerun.parallel.runner import Forwards, Runner

# Attributes that a later Trainer reads: one on a model that was split, and one on each parameter that was replaced.
_SPLIT, _SUCCESSOR = "_samerun_split", "_samerun_successor"


@dataclass(frozen=True)
class _Split:
    runner: Runner
    layout: Layout
    own_forwards: Forwards
    parameters: list[nn.Parameter]


@dataclass(frozen=True)
class Placement:
    layout: Layout
    tensor_plan: Mapping[str, Any] | None
    recompute: bool
    compile: bool
    gathers_in_bf16: bool
    seed: int

    def place(self, model: nn.Module, modules: nn.Module, optimizers: list[Optimizer]) -> Runner:
        """`modules` are all that a step runs: the model, and the loss if it is a module."""
        layout, earlier = self.layout, vars(model).get(_SPLIT)
        if layout.peers.size > 1:
            if earlier is None:
                checks.require_placeable(model, layout)
            for optimizer in optimizers:
                checks.require_splittable(optimizer, layout)
        runner = self._again(model, earlier) if earlier else self._first_time(model, modules, optimizers)
        for optimizer in optimizers:
            _point_at_successors(optimizer)
            if layout.splits_weights and not (layout.is_bitwise or isinstance(optimizer, torch.optim.Adam)):
                for group in (group for group in optimizer.param_groups if group.get("fused")):
                    group["fused"] = False  # only Adam's takes DTensors, and it is only a choice of kernel
        if earlier and layout.peers.size > 1:  # a loss or an optimizer may bring parameters of its own
            _start_from_rank_zero(modules, optimizers, layout)
        torch_compat.convert_tensors(modules, lambda each: each if shards.is_sharded(each) else each.to(layout.device))
        for optimizer in optimizers:
            _move_state_to_its_parameters(optimizer)
        return runner

    def _first_time(self, model: nn.Module, modules: nn.Module, optimizers: list[Optimizer]) -> Runner:
        layout, blocks = self.layout, find_blocks(model)
        if layout.peers.size > 1:
            _start_from_rank_zero(modules, optimizers, layout)
        if layout.is_bitwise:
            _store_as_when_gathered(model)
        if self.gathers_in_bf16:
            keep_float32_results(model)
        own_forwards = {block: block.forward for block in blocks.values()}
        forwards = self._forwards(model, own_forwards)
        before = dict(model.named_parameters())
        is_meta = any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))
        blueprint = Blueprint(model, blocks) if is_meta else None
        runner = self._split(model, modules, list(own_forwards), forwards)
        if blueprint is not None:
            blueprint.materialise(layout.device, self.seed)
        after = dict(model.named_parameters())
        for name, old in before.items():
            if after[name] is not old:
                vars(old)[_SUCCESSOR] = after[name]
                checks.refuse_gradients(old, checks.REPLACED.format(name))
        if layout.splits_weights:
            vars(model)[_SPLIT] = _Split(runner, layout, own_forwards, list(model.parameters()))
            model.register_load_state_dict_pre_hook(_take_own_parts)
        return runner

    def _split(self, model: nn.Module, modules: nn.Module, blocks: list[nn.Module], forwards: Forwards) -> Runner:
        layout = self.layout
        if not layout.splits_weights:
            replicated = ReplicatedInOrder if layout.is_bitwise else Replicated
            return (replicated if layout.size > 1 else Runner)(modules, layout, forwards)
        # Imported here, since DTensor takes a second to load.
        from samerun.parallel import sharded, tensor_plan

        if layout.tensor_size > 1:
            tensor_plan.split(tensor_plan.resolve(model, self.tensor_plan, layout.tensor_size), layout)
        if layout.size == 1:
            return Runner(modules, layout, forwards)
        # Also to replicate, since DDP cannot take a tensor-parallel model.
        return sharded.Sharded(model, modules, layout, blocks, forwards, self.gathers_in_bf16)

    def _again(self, model: nn.Module, earlier: _Split) -> Runner:
        if earlier.layout != self.layout:
            raise ConfigError(
                f"An earlier Trainer has split this model as {earlier.layout}, and it cannot become {self.layout}. "
                "Give this one the same Runtime, or build the model again."
            )
        if list(map(id, earlier.parameters)) != list(map(id, model.parameters())):
            raise ConfigError(
                "This model has been given other parameters since an earlier Trainer split it. Build the new model "
                "whole, and load the weights that it keeps from the earlier run's model/ folder."
            )
        earlier.runner.forwards = self._forwards(model, earlier.own_forwards)
        return earlier.runner

    def _forwards(self, model: nn.Module, own: Forwards) -> Forwards:
        """The compiled or recomputing `forward` of each block that has one in training."""
        if self.recompute and not own:
            raise ConfigError(
                "recompute works block by block, and the model has no layers in a Sequential or a ModuleList. "
                "Name the classes of its blocks, as in model._no_split_modules = ['Block']."
            )
        if self.compile and (axes := declared_varying_axes(model)):
            forwards = {block: compiled_for_any_length(own[block], axes, type(block).__name__) for block in own}
            left = list(own) if self.recompute else []  # transformers would recompute from within the graph
        else:
            covered = leave_to_transformers(model) if self.recompute else set()
            left = [block for block in own if self.recompute and block not in covered]
            # A compiled graph cannot reach across the gathering or recomputing of a block.
            # Under `bitwise` the graphs must be the same on every layout.
            is_sharded = self.layout.splits_weights and self.layout.size > 1
            by_block = self.compile and (left or is_sharded or self.layout.is_bitwise)
            forwards = {block: compiled(forward) for block, forward in own.items()} if by_block else {}
        return forwards | {block: recomputing(block, forwards.get(block, own[block])) for block in left}


def _start_from_rank_zero(modules: nn.Module, optimizers: list[Optimizer], layout: Layout) -> None:
    named: dict[str, torch.Tensor] = dict(modules.named_parameters()) | dict(modules.named_buffers())
    held = [p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"]]
    within = set(named.values())
    named |= {f"parameter {at} of the optimizer": p for at, p in enumerate(held) if p not in within}
    forms = {own_name(name): f"{t.dtype} {list(t.shape)}{' on meta' * t.is_meta}" for name, t in named.items()}
    layout.peers.require_same("the model", forms, "Build the same model on every rank.")
    for tensor in named.values():
        if not (tensor.is_meta or shards.is_sharded(tensor)) and can_change(tensor) and tensor.numel():
            staged = tensor.detach().to(layout.device).contiguous()
            dist.broadcast(as_bytes(staged), 0)
            tensor.detach().copy_(staged)


def _store_as_when_gathered(model: nn.Module) -> None:
    """FSDP's weights are contiguous and aligned. On others, such as those mapped from a file, kernels may differ."""
    for parameter in model.parameters():
        is_plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
        if is_plain and (not parameter.is_contiguous() or (parameter.is_cpu and parameter.data_ptr() % ALIGNMENT)):
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)


def successor_of(value: Any) -> Any:
    """The sharded parameter that has replaced `value` in its model, or else `value`."""
    return vars(value).get(_SUCCESSOR, value) if isinstance(value, nn.Parameter) else value


def _point_at_successors(optimizer: Optimizer) -> None:
    """Swap each parameter for the sharded one that has replaced it. Groups, options and state are kept."""
    for group in optimizer.param_groups:
        for at, old in enumerate(group["params"]):
            new = group["params"][at] = successor_of(old)
            if new is not old and old in optimizer.state:
                optimizer.state[new] = {
                    key: state_for(new, key, each) for key, each in optimizer.state.pop(old).items()
                }


def _move_state_to_its_parameters(optimizer: Optimizer) -> None:
    """Adagrad makes its state when it is built, on the device that the model had then."""
    for group in optimizer.param_groups:
        # Otherwise torch keeps the step count on the host.
        kept = () if group.get("fused") or group.get("capturable") else ("step",)
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if key not in kept and isinstance(value, torch.Tensor) and value.device != parameter.device:
                    state[key] = value.to(parameter.device)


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
