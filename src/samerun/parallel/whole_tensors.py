"""Operations on FSDP's shards, to the bits that they give on one process."""

from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer

from samerun.base import nested, torch_compat
from samerun.base.modules import as_bytes
from samerun.parallel import shards
from samerun.parallel.ordered_sum import in_buckets
from samerun.parallel.peers import Peers

# Each of these rounds an element alike wherever it lies. On a CPU, others such as sigmoid do not: the last
# elements of a tensor take scalar code, and so do those of `add` in half precision.
_MOVES = {"copy", "clone", "to_copy", "zero", "fill", "zeros_like", "ones_like", "empty_like", "full_like"}
_ELEMENTWISE = {"add", "sub", "mul", "div", "addcmul", "addcdiv", "lerp", "sqrt", "neg", "abs", "sign"}
_ELEMENTWISE |= {"clamp", "clamp_min", "clamp_max", "minimum", "maximum"}
_ELEMENTWISE_ON_A_GPU = _ELEMENTWISE | {"fused_adam", "fused_adamw"}


class OnWholeTensors(torch_compat.TorchDispatchMode):
    """Within this, an operation gets whole tensors, unless it is known to give the same bits on shards.

    So a sum does not depend on the sharding, and neither does noise. All ranks must run the same operations.
    """

    def __init__(self, peers: Peers) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._peers = peers

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        dtensors = {id(each): each for each in nested.leaves(given) if shards.is_sharded(each)}
        split = [each for each in dtensors.values() if any(placement.is_shard() for placement in each.placements)]
        is_mixed = any(type(each) is list and len(set(map(shards.is_sharded, each))) > 1 for each in args)
        if not split or (_suits_shards(operation, split) and not is_mixed):
            return operation(*args, **given[1])
        self._peers.gather(f"{operation} on sharded tensors", None)  # an error, not a hang, if only some ranks ask
        with torch.no_grad():
            wholes = {key: shards.whole(each) for key, each in dtensors.items()}
            args, kwargs = nested.map_leaves(lambda each: wholes.get(id(each), each), given)
            result = operation(*args, **kwargs)
            for key, each in dtensors.items() if torch_compat.writes_in_place(operation) else ():
                shards.local(each).copy_(shards.local(shards.placed_like(each, wholes[key])))
            originals = {id(wholes[key]): each for key, each in dtensors.items()}
            return nested.map_leaves(lambda each: _placed(originals.get(id(each), each), split), result)


def is_elementwise(optimizer: Optimizer) -> bool:
    """Whether its step is known to suit shards, which saves looking at each operation."""
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or not torch_compat.step_without_hooks(optimizer):
        return False
    groups = optimizer.param_groups
    return all(each.element_size() >= 4 and not group["fused"] for group in groups for each in group["params"])


def _suits_shards(operation: Any, split: list[torch.Tensor]) -> bool:
    name = operation.__name__.partition(".")[0].strip("_").removeprefix("foreach_")
    if operation.is_view or name in _MOVES:
        return True
    if not split[0].is_cpu:
        return name in _ELEMENTWISE_ON_A_GPU
    return name in _ELEMENTWISE and all(each.element_size() >= 4 for each in split)


def _placed(value: Any, split: list[torch.Tensor]) -> Any:
    """Sharded like an argument of its shape, or else replicated."""
    if not isinstance(value, torch.Tensor) or shards.is_sharded(value):
        return value
    like = next((each for each in split if each.shape == value.shape), None)
    return shards.replicated(split[0], value) if like is None else shards.placed_like(like, value)


def norms_of_wholes(tensors: list[Any]) -> list[torch.Tensor]:
    """The norm of each of FSDP's tensors, to the bits that it has unsharded. Each is sent whole to just one rank."""
    group = tensors[0].device_mesh.get_group("shard")
    norms = torch.zeros(len(tensors), dtype=torch.float64, device=tensors[0].device)
    places = {tensor: at for at, tensor in enumerate(tensors)}
    buckets = list(in_buckets(tensors))
    for start in range(0, len(buckets), group.size()):
        by_rank = [*buckets[start:], *[[]] * group.size()][: group.size()]
        for tensor, whole in _exchange(by_rank, group).items():
            norms[places[tensor]] = torch.nn.utils.get_total_norm(whole)
    dist.all_reduce(norms, group=group)
    return [norm.to(tensor.dtype.to_real()) for norm, tensor in zip(norms, tensors, strict=True)]


def _exchange(by_rank: list[list[torch.Tensor]], group: Any) -> dict[torch.Tensor, torch.Tensor]:
    """In one all-to-all, each rank gets the whole of the tensors that are listed for it."""
    outgoing = [[as_bytes(shards.local(each)) for each in tensors] for tensors in by_rank]
    sent = torch.cat([part for parts in outgoing for part in parts])
    wholes = {each: torch.empty(each.shape, dtype=each.dtype, device=sent.device) for each in by_rank[group.rank()]}
    chunks = [whole.chunk(group.size()) for whole in wholes.values()]  # a short tensor has fewer
    incoming = [[as_bytes(each[rank]) for each in chunks if rank < len(each)] for rank in range(group.size())]
    to_receive, to_send = ([sum(map(len, parts)) for parts in each] for each in (incoming, outgoing))
    received = sent.new_empty(sum(to_receive))
    dist.all_to_all_single(received, sent, to_receive, to_send, group)
    if places := [part for parts in incoming for part in parts]:
        torch_compat.foreach_copy_(places, received.split(list(map(len, places))))
    return wholes
