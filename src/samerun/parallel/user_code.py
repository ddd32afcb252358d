"""Letting a user's code between the passes mean on many processes what it means on one."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from samerun.base import nested
from samerun.parallel import shards
from samerun.parallel.layout import Layout
from samerun.parallel.placement import successor_of
from samerun.parallel.runner import Runner

_SET_DATA: Any = torch.Tensor.data.__set__  # type: ignore[attr-defined]
_DRAWS = re.compile(r"rand(n|int)?_like|(normal|uniform|bernoulli)_?")


class AsOnOneProcess(TorchFunctionMode):
    """Within this, three habits work on sharded weights that would otherwise go wrong in silence.

    They are: using a parameter that was taken from the model before it was sharded, assigning to `.data`, and
    reading a sum or a norm, of which each rank has only a part. Under `bitwise`, such a sum is taken over the whole
    tensor, and so is noise drawn.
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
        name = getattr(function, "__name__", "")
        if self._layout.is_bitwise and _DRAWS.fullmatch(name) and args and shards.is_sharded(args[0]):
            drawn = shards.placed_like(args[0], self._on_whole_tensors(function, given))
            return args[0].detach().copy_(drawn) if name.endswith("_") else drawn
        result = function(*args, **kwargs)
        if not any(map(shards.is_partial, nested.leaves(result))):
            return result
        if self._layout.is_bitwise:
            like = next(filter(shards.is_sharded, nested.leaves(result)))
            return nested.map_leaves(
                lambda each: shards.replicated(like, each), self._on_whole_tensors(function, given)
            )
        self._layout.peers.gather("a sum over sharded tensors", None)  # an error, not a hang, if only some ranks ask
        return nested.map_leaves(shards.summed, result)

    def _on_whole_tensors(self, function: Any, given: Any) -> Any:
        self._layout.peers.gather("an operation on whole sharded tensors", None)
        args, kwargs = nested.map_leaves(lambda each: each.full_tensor() if shards.is_sharded(each) else each, given)
        return function(*args, **kwargs)

    @contextmanager
    def suspended(self) -> Iterator[None]:
        self.__exit__(None, None, None)  # type: ignore[no-untyped-call]
        try:
            yield
        finally:
            self.__enter__()  # type: ignore[no-untyped-call]
