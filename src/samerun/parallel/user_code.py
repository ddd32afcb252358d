"""Letting a user's code between the passes mean on many processes what it means on one."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from samerun.base import nested
from samerun.parallel import shards
from samerun.parallel.layout import Layout
from samerun.parallel.placement import successor_of
from samerun.parallel.runner import Runner

_SET_DATA: Any = torch.Tensor.data.__set__  # type: ignore[attr-defined]


class AsOnOneProcess(TorchFunctionMode):
    """Within this, three habits work on sharded weights that would otherwise go wrong in silence.

    They are: using a parameter that was taken from the model before it was sharded, assigning to `.data`, and
    reading a sum or a norm, of which each rank has only a part.
    """

    def __init__(self, runner: Runner, layout: Layout) -> None:
        super().__init__()
        self._runner, self._layout = runner, layout

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = args, kwargs or {}
        if function in (torch.Tensor.backward, torch.autograd.backward):
            self._runner.forget_outside_backward()
        if not self._layout.splits_weights:
            return function(*args, **given[1])
        if any(successor_of(leaf) is not leaf for leaf in nested.leaves(given)):
            given = nested.map_leaves(successor_of, given)
        args, kwargs = given
        if function == _SET_DATA and shards.is_sharded(args[0]):
            return args[0].detach().copy_(args[1])
        with self._runner.on_shards() if any(map(shards.is_sharded, nested.leaves(given))) else nullcontext():
            result = function(*args, **kwargs)
        if not any(map(shards.is_partial, nested.leaves(result))):
            return result
        self._layout.peers.gather("a sum over sharded tensors", None)  # an error, not a hang, if only some ranks ask
        return nested.map_leaves(shards.summed, result)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            self.__enter__()  # type: ignore[no-untyped-call]
