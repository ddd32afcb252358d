"""Every rank has the whole model: DDP, and its counterpart for `bitwise`."""

from collections.abc import Callable, Iterable
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from samerun.parallel.layout import Layout
from samerun.parallel.runner import DataParallel, Forwards, Loss, Runner

ONE_BUCKET = 25 << 20  # DDP's, in bytes


class Replicated(DataParallel):
    """The gradients are all-reduced during the backward pass of the last micro-batch.

    If they fit in one bucket, DDP could overlap nothing. They are then summed afterwards, which saves a collective.
    """

    _wrapper: DistributedDataParallel | None = None

    def begin_backward(self, parameters: list[torch.Tensor]) -> None:
        trainable = [parameter for parameter in parameters if parameter.requires_grad and self._suits_ddp(parameter)]
        if sum(parameter.nbytes for parameter in trainable) < ONE_BUCKET:
            self._wrapper = None
            return
        if self._wrapper is not None and list(map(id, trainable)) == self._wrapper.module.ids:
            return
        self._wrapper = None  # its buckets are freed first
        # Looking for unused parameters also keeps the buckets in one order, on which the last bits depend.
        self._wrapper = DistributedDataParallel(
            _Shell(trainable, self._layout.device),
            init_sync=False,
            find_unused_parameters=True,
            gradient_as_bucket_view=self.reuses_gradient_memory,
        )
        self._wrapper.register_comm_hook(None, _sum_bucket)

    def forward(self, work: Callable[[], Loss], is_last: bool) -> Loss:
        if self._wrapper is None:
            return super().forward(work, is_last)
        with nullcontext() if is_last else self._wrapper.no_sync():
            loss: Loss = self._wrapper(lambda: Runner.forward(self, work, is_last))
        return loss

    def end_backward(self, parameters: list[torch.Tensor]) -> set[int]:
        trainable = (at for at, each in enumerate(parameters) if each.requires_grad)
        left = (at for at in trainable if self._wrapper is None or not self._suits_ddp(parameters[at]))
        return self._all_reduce_directly(parameters, left)

    def forget_outside_backward(self) -> None:
        self._wrapper = None  # DDP would count those parameters as used in its next pass

    def reset(self) -> None:
        self._wrapper = None


class ReplicatedInOrder(DataParallel):
    """The gradients of every micro-batch go into an `OrderedSum`, bucket by bucket during its backward pass."""

    def __init__(self, modules: nn.Module, layout: Layout, forwards: Forwards) -> None:
        super().__init__(modules, layout, forwards)
        self._hooks = ExitStack()
        self._is_in_backward = self._has_unused = False

    def begin_backward(self, parameters: list[torch.Tensor]) -> None:
        self._sum = self._begin_ordered_sum(parameters, self._modules.parameters())
        for parameter in self._sum.names:
            self._hooks.enter_context(parameter.register_post_accumulate_grad_hook(self._take))

    def forward(self, work: Callable[[], Loss], is_last: bool) -> Loss:
        self._sum.begin_step(is_last)
        return super().forward(work, is_last)

    def backward(self, loss: Loss) -> None:
        if self._has_unused and loss is not None:  # or their buckets would hold up all later ones until the end
            self._sum.mark_ready(_out_of_reach(loss, self._sum.names))
        self._is_in_backward = True
        with torch.autograd.set_multithreading_enabled(False):  # so that one thread sends, whatever the devices
            super().backward(loss)
        self._is_in_backward = False
        self._has_unused |= loss is not None and len(self._sum.reached_in_step) < len(self._sum.names)
        self._sum.end_step()

    def end_backward(self, parameters: list[torch.Tensor]) -> set[int]:
        unreached = self._sum.finish(parameters)
        self.reset()
        return unreached

    def reset(self) -> None:
        self._hooks.close()
        self._is_in_backward = False
        vars(self).pop("_sum", None)  # which would keep these gradients alive beside the next

    def _take(self, parameter: torch.Tensor) -> None:
        self._sum.take(parameter, parameter)
        if self._is_in_backward:
            self._sum.mark_ready([parameter])


def _out_of_reach(loss: torch.Tensor, parameters: Iterable[torch.Tensor]) -> set[torch.Tensor]:
    """Those that are certain to get no gradient from it."""
    nodes: list[Any] = [torch.autograd.graph.get_gradient_edge(loss).node] if loss.requires_grad else []
    seen = {None, *nodes}
    for node in nodes:
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    if any("Checkpoint" in node.name() for node in nodes):  # a reentrant one hides its part of the graph
        return set()
    return set(parameters) - {node.variable for node in nodes if hasattr(node, "variable")}


class _Shell(nn.Module):
    """What DDP wraps, so that the step gets the user's own model and may call any of its methods."""

    def __init__(self, parameters: list[torch.Tensor], device: torch.device) -> None:
        super().__init__()
        self.ids = list(map(id, parameters))
        # Two dummy parameters. Through the first, a rank without a loss still joins the all-reduce.
        # The second stays unused, since DDP warns if it finds no unused parameter.
        dtype = parameters[0].real.dtype if parameters else None
        own = [nn.Parameter(torch.zeros((), dtype=dtype, device=device)) for _ in range(2)]
        self.held = nn.ParameterList([*own, *parameters])

    def forward(self, work: Callable[[], Loss]) -> torch.Tensor:
        anchor: Any = self.held[0]
        anchor.grad = None
        nothing: torch.Tensor = anchor * 0
        loss = work()
        return nothing if loss is None else loss + nothing


def _sum_bucket(state: None, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
    total: torch.futures.Future[torch.Tensor] = (
        dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])
    )
    return total
