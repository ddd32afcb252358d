"""DDP: every rank has the whole model."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from samerun.parallel.runner import DataParallel, Loss, Runner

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
