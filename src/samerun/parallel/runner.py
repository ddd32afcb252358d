"""Running a model's passes so that every rank ends up with the gradient of the whole batch.

The loss terms are weighted by their share already, so gradients are summed over ranks, and never averaged.
"""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from samerun.base import torch_compat
from samerun.base.modules import buffer_slots, cache_key, can_change, modules_with_unsaved_state, own_parameters
from samerun.parallel import shards
from samerun.parallel.checks import require_equal_gradients
from samerun.parallel.layout import Layout
from samerun.parallel.ordered_sum import OrderedSum
from samerun.parallel.whole_tensors import OnWholeTensors, is_elementwise

T = TypeVar("T")
Forwards = dict[nn.Module, Callable[..., Any]]
Loss = torch.Tensor | None

_BYTES_PER_BROADCAST = 250 << 20
_BYTES_TO_GATHER = 1 << 20  # up to this size, gathering over our own sockets beats gloo's all-reduce


class NeedsAllWeights(BaseException):
    """Raised on all ranks together, which must then repeat their passes. From now on, no block is resharded in them."""


class Runner:
    """For a rank that has the whole batch. In training, a block's entry in `forwards` replaces its own `forward`."""

    gathers_weights = False
    reuses_gradient_memory = True  # the next backward pass may overwrite a gradient that someone has kept
    _is_plan_checked = False

    def __init__(self, modules: nn.Module, layout: Layout, forwards: Forwards) -> None:
        self.forwards = forwards
        self._modules = modules
        self._layout = layout

    def set_precision(self, *, is_bf16: bool) -> None:
        """Say whether the passes from now on run under bf16 autocast."""

    def begin_backward(self, parameters: list[torch.Tensor]) -> None:
        """Before the first micro-batch of a global batch. `parameters` are those of the optimizers."""

    def forward(self, work: Callable[[], Loss], is_last: bool) -> Loss:
        """Returns what to give to `backward`. All ranks call both equally often, even those without a micro-batch."""
        if not self.forwards:
            return work()
        # Swapped in only for this call, so that the user can still copy and pickle the model.
        own = {block: vars(block).get("forward") for block in self.forwards}
        try:
            for block, forward in self.forwards.items():
                vars(block)["forward"] = forward
            return work()
        finally:
            for block, original in own.items():
                del vars(block)["forward"]
                if original is not None:
                    vars(block)["forward"] = original

    def backward(self, loss: Loss) -> None:
        if loss is not None and loss.requires_grad:
            loss.backward()

    def end_backward(self, parameters: list[torch.Tensor]) -> set[int]:
        """Finish the reduction. Returns the indices of the parameters that this rank's losses did not reach."""
        if self._layout.tensor_size > 1:
            for parameter in parameters:
                parameter.grad = shards.summed(parameter.grad)
            self._is_plan_checked = self._is_plan_checked or require_equal_gradients(self._modules, self._layout)
        return set()

    def buffer_shapes(self) -> list[int]:
        """Digests, for `share_buffers`."""
        return []

    def share_buffers(self, shapes_by_rank: list[list[int]], source: int = 0) -> None:
        """Broadcast one rank's buffers. A resume gives all ranks the same, so every update must too."""

    def step(self, optimizer: Optimizer, step: Callable[[Optimizer], Any]) -> None:
        """Call `step(optimizer)`, in a way that suits how its parameters are split."""
        if not self._layout.splits_weights:
            step(optimizer)
            return
        groups = optimizer.param_groups
        try:
            if isinstance(optimizer, torch.optim.Muon):
                _step_on_whole_matrices(optimizer, step)
                return
            # An optimizer's foreach kernels need all of a group's tensors on one device mesh, or none on any.
            # But one that is not built on torch's may sum over a group, which `bitwise` must then leave whole.
            is_torchs = any(kind.__module__.startswith("torch.optim.") for kind in type(optimizer).__mro__[:-2])
            parts = [_by_mesh(group) if is_torchs or not self._layout.is_bitwise else [group] for group in groups]
            optimizer.param_groups = [part for each in parts for part in each]
            with nullcontext() if is_elementwise(optimizer) else self.on_shards():
                step(optimizer)
        finally:
            optimizer.param_groups = groups
        for group, each in zip(groups, parts, strict=True):  # some optimizers count their steps in the group
            group.update(*each[:1], params=group["params"])

    def on_shards(self) -> AbstractContextManager[Any]:
        """Around code that is given sharded weights or gradients. Under `bitwise` it has the bits of one process."""
        return (
            OnWholeTensors(self._layout.peers)
            if self._layout.is_bitwise and self._layout.splits_weights
            else nullcontext()
        )

    def without_gradients(self, work: Callable[[], T]) -> T:
        """All ranks call this together. Within it, each may run the model as often as it needs to."""
        return work()

    def catch_up(self) -> None:
        """Within `without_gradients`, all ranks call this before a collective, since some may still need the others."""

    def forget_outside_backward(self) -> None:
        """A backward pass that is not one of ours has reached the parameters, or is about to."""

    def reset(self) -> None:
        """Forget passes that were left unfinished."""


class DataParallel(Runner):
    """What replicating and sharding have in common."""

    def __init__(self, modules: nn.Module, layout: Layout, forwards: Forwards) -> None:
        super().__init__(modules, layout, forwards)
        self._buffers, self._unsaved = buffer_slots(modules), modules_with_unsaved_state(modules)
        self._sparse = {module.weight for module in modules.modules() if getattr(module, "sparse", None) is True}

    def without_gradients(self, work: Callable[[], T]) -> T:
        self.share_buffers(self._layout.peers.gather("the start of an evaluation", self.buffer_shapes()))
        return work()

    def buffer_shapes(self) -> list[int]:
        """One for the persistent buffers, and one for each module with others."""
        keys = [0, *(zlib.crc32(cache_key(module).encode()) for module in self._unsaved)]
        forms = ((own, *(each.shape for each in group)) for own, group in zip(keys, self._groups(), strict=True))
        return list(map(hash, forms))

    def share_buffers(self, shapes_by_rank: list[list[int]], source: int = 0) -> None:
        """Non-persistent ones are caches, and stay each rank's own, if their shapes or their `cache_key` differ."""
        are_alike = [len(set(each)) == 1 for each in zip(*shapes_by_rank, strict=True)]
        if not are_alike[0]:
            shapes = {
                name: list(each.shape) for name, each in self._modules.state_dict().items() if torch.is_tensor(each)
            }
            fix = "Each must have one shape on all ranks. Register a cache that grows with persistent=False."
            self._layout.peers.require_same("their buffers", shapes, fix)
        if buffers := [each for group in itertools.compress(self._groups(), are_alike) for each in group]:
            torch_compat.broadcast_in_buckets(buffers, _BYTES_PER_BROADCAST, source)

    def _begin_ordered_sum(self, parameters: list[torch.Tensor], by_use: Iterable[torch.Tensor]) -> OrderedSum:
        """Gradients leave in the reverse order of `by_use`, and those of other parameters after them."""
        names: dict[torch.Tensor, str] = {each: name for name, each in own_parameters(self._modules).items()}
        places = {parameter: place for place, parameter in enumerate(by_use)}
        trainable = sorted((each for each in parameters if each.requires_grad), key=lambda each: -places.get(each, -1))
        named = {each: names.get(each, "A parameter outside the model") for each in trainable}
        return OrderedSum(named, self._sparse, self._layout)

    def _suits_ddp(self, parameter: torch.Tensor) -> bool:
        """DDP takes neither sparse gradients, nor a parameter that the user has left on another device."""
        return parameter not in self._sparse and parameter.device == self._layout.device

    def _all_reduce_directly(self, parameters: list[torch.Tensor], chosen: Iterable[int]) -> set[int]:
        """Sum the gradients that DDP or FSDP does not. Returns those of the indices `chosen` that had none here."""
        is_copy = self._layout.peers.rank % self._layout.tensor_size > 0
        unreached, dense = set(), dict[Any, list[Any]]()
        for position in chosen:
            parameter: Any = parameters[position]
            if parameter.grad is None:
                unreached.add(position)
            if parameter.grad is None or is_copy:
                parameter.grad = torch.zeros_like(
                    parameter, layout=torch.sparse_coo if parameter in self._sparse else None
                )
            if parameter in self._sparse:
                parameter.grad = _summed_rows(parameter.grad)
            else:
                dense.setdefault((parameter.dtype, parameter.device), []).append(parameter.grad)
        for gradients in dense.values():
            flat = self._summed(torch.cat([gradient.reshape(-1) for gradient in gradients]))
            for gradient, total in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
                gradient.copy_(total.view(gradient.shape))
        return unreached

    def _summed(self, flat: torch.Tensor) -> torch.Tensor:
        peers = self._layout.peers
        if peers.wires is not None and flat.is_cpu and 0 < flat.nbytes * peers.size <= _BYTES_TO_GATHER:
            by_rank = peers.gather("the gradients", bytearray(flat.view(torch.uint8).numpy().data))
            return functools.reduce(torch.add, [torch.frombuffer(each, dtype=flat.dtype) for each in by_rank])
        dist.all_reduce(flat)
        return flat

    def _groups(self) -> list[list[torch.Tensor]]:
        """The buffers that every rank has whole: the persistent ones, and then the others module by module."""
        groups = [[buffers.get(name) for buffers, name in self._buffers]]
        groups += [[getattr(module, name, None) for name in names] for module, names in self._unsaved.items()]
        return [
            [b.detach() for b in each if b is not None and not shards.is_sharded(b) and can_change(b)]
            for each in groups
        ]


def _by_mesh(group: dict[str, Any]) -> list[dict[str, Any]]:
    members: dict[Any, list[torch.Tensor]] = {}
    for parameter in group["params"]:
        members.setdefault(getattr(parameter, "device_mesh", None), []).append(parameter)
    return [group | {"params": parameters} for parameters in members.values()]


def _step_on_whole_matrices(optimizer: Optimizer, step: Callable[[Optimizer], Any]) -> None:
    """Muon orthogonalises in bfloat16, where the result on shards would depend on how the matrix is split."""

    for group in list(optimizer.param_groups):
        for parameter in (each for each in group["params"] if each.grad is not None):
            matrix = shards.whole(parameter).detach()
            matrix.grad = shards.whole(parameter.grad)
            optimizer.state[matrix] = {key: shards.whole(value) for key, value in optimizer.state[parameter].items()}
            optimizer.param_groups = [group | {"params": [matrix]}]
            step(optimizer)
            state = optimizer.state.pop(matrix)
            optimizer.state[parameter] = {key: shards.placed_like(parameter, value) for key, value in state.items()}
            shards.local(parameter).detach().copy_(shards.local(shards.placed_like(parameter, matrix)))


def _summed_rows(gradient: torch.Tensor) -> torch.Tensor:
    """An embedding's sparse gradient, summed by way of the host, since NCCL has no sparse collectives."""
    rows = gradient.coalesce().cpu()
    if not rows.values().numel():
        rows = torch.zeros(gradient.shape, dtype=gradient.dtype).to_sparse(1)
    dist.all_reduce(rows)
    return rows.to(gradient.device)
