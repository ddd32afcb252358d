"""FSDP2, block by block, for ranks whose forward passes may differ.

FSDP all-gathers a block's weights, so it hangs when one rank is idle, skips a block or generates one token more.
Here every rank goes through all the blocks in one fixed order, which we call a lap, and joins the all-gather even of
those that it does not call. The ranks take further laps for as long as any of them needs one.

FSDP sees none of the model's activations, only a dummy scalar, the token, that is handed from block to block. So the
backward pass too visits every block on every rank, whatever the loss has reached.

Under `bitwise`, FSDP only gathers the weights. Each gradient is taken away before it sees it, for an `OrderedSum`.
"""

import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import Any, Literal, TypeVar

import torch
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from samerun.base import hidden, nested, torch_compat
from samerun.base.errors import ConfigError
from samerun.base.modules import is_pretrained
from samerun.parallel import shards
from samerun.parallel.blocks import own_parameters_by_block
from samerun.parallel.checks import OUTSIDE_ITS_BLOCK, explain
from samerun.parallel.layout import Layout
from samerun.parallel.ordered_sum import OrderedSum
from samerun.parallel.rounded import may_be_rounded
from samerun.parallel.runner import DataParallel, Forwards, Loss, NeedsAllWeights

logger = logging.getLogger(__name__)

T = TypeVar("T")


class _BackwardWithinForward(RuntimeError):
    pass


class Sharded(DataParallel):
    gathers_weights = True

    def __init__(
        self,
        model: nn.Module,
        modules: nn.Module,
        layout: Layout,
        blocks: list[nn.Module],
        forwards: Forwards,
        in_bf16: bool,
    ):
        super().__init__(modules, layout, forwards)
        self._may_gather_in_bf16 = self._gathers_in_bf16 = in_bf16
        self._rounded_units: list[Any] = []
        self._reached: dict[torch.Tensor, torch.Tensor] = {}  # sharded parameters with a gradient, each with its whole
        self._sum: OrderedSum | None = None  # within a backward call, under `bitwise`
        self._has_watched_weights = False
        self._visited: set[Any] = set()  # the units, in this pass
        self._token: torch.Tensor | None = None
        self._next = 0
        self._is_in_backward = False
        self._keeps_weights = False  # gathered, from a block's first call to the end of the backward pass
        self._units: list[Any] = []
        within_blocks: set[nn.Parameter] = set()
        for block, own in own_parameters_by_block(model, blocks).items():
            vars(block)["forward"] = _like(block.forward, self._call_block, len(self._units), block, block.forward)
            self._units.append(self._shard(_Unit(block), own))
            within_blocks.update(parameter for parameter in block.parameters() if parameter not in self._sparse)
            within_blocks -= set(self._units[-1].left_out)
        root = _Unit(model)
        self._root = self._shard(root, [p for p in model.parameters() if p not in within_blocks])
        root.units = nn.ModuleList(self._units)
        for module in filter(is_pretrained, model.modules()):
            # Otherwise its `generate` adds collectives of its own, which an idle rank would not join.
            torch_compat.hide_fsdp_mark(module)
        vars(model)["forward"] = _like(model.forward, self._call_model, model.forward)

    def set_precision(self, *, is_bf16: bool) -> None:
        if self._may_gather_in_bf16 and is_bf16 != self._gathers_in_bf16:
            self._gathers_in_bf16 = is_bf16
            for unit in self._rounded_units:
                torch_compat.set_gather_dtype(unit, torch.bfloat16 if is_bf16 else None)

    def begin_backward(self, parameters: list[torch.Tensor]) -> None:
        self._reached.clear()
        if self._layout.is_bitwise:  # what is in no block is complete only at the end of a backward pass
            self._sum = self._begin_ordered_sum(
                parameters, (slot[name] for unit in self._units for slot, name in unit.slots)
            )

    def forward(self, work: Callable[[], Loss], is_last: bool) -> Loss:
        self._root.set_requires_all_reduce(is_last)  # hybrid sharding all-reduces between replicas only once
        if self._sum is not None:
            self._sum.begin_step(is_last)
        loss, token = self._take_laps(work)
        return token if loss is None else loss + token

    def backward(self, loss: Loss) -> None:
        self._is_in_backward = True
        try:
            # One thread runs the graph in just the reverse of the order in which it was made. So a block's
            # own gradients are computed between the two visits of the token.
            with torch.autograd.set_multithreading_enabled(False):
                super().backward(loss)
        finally:
            self._is_in_backward = False
        for unit in self._units if self._keeps_weights else ():
            unit.reshard()
        if self._sum is not None:
            for parameter in self._sum.names:
                self._sum.take(parameter, parameter)  # of those that stay whole
            self._sum.end_step()

    def end_backward(self, parameters: list[torch.Tensor]) -> set[int]:
        if (ordered := self._sum) is not None:
            self._sum, self._has_watched_weights = None, True
            return ordered.finish(parameters)
        super().end_backward(parameters)
        trainable = [at for at, parameter in enumerate(parameters) if parameter.requires_grad]
        whole = {at for at in trainable if not shards.is_sharded(parameters[at])}
        unreached = {at for at in trainable if at not in whole and parameters[at] not in self._reached}
        return unreached | self._all_reduce_directly(parameters, sorted(whole))

    def without_gradients(self, work: Callable[[], T]) -> T:
        with torch.no_grad():
            result, _ = super().without_gradients(lambda: self._take_laps(work))
        for gathered in self._reached.values():  # `work` may call backward() itself, and FSDP would reduce that later
            gathered.grad = None
        torch_compat.reset_fsdp(self._root)  # which shards again what the root has gathered
        return result

    def catch_up(self) -> None:
        self._pass_through(len(self._units))
        while self._units and self._another_lap(None):
            self._pass_through(len(self._units))
        self._next = len(self._units)  # a block that is called now asks for another lap

    def reset(self) -> None:
        self._sum = None
        torch_compat.reset_fsdp(self._root)

    def _shard(self, unit: "_Unit", parameters: list[nn.Parameter]) -> Any:
        """FSDP takes neither scalars, nor sparse gradients, nor two types in one unit. Those stay whole.

        Under bf16 so do vectors, which are small: a norm's weights would lose their updates to the rounding.
        """
        able = [each for each in parameters if each.ndim and each not in self._sparse]
        if self._may_gather_in_bf16:  # only FSDP can sum the gradient of a tensor-parallel vector
            able = [each for each in able if each.ndim > 1 or shards.is_sharded(each)]
        sizes: Counter[torch.dtype] = Counter()
        for parameter in able:
            sizes[parameter.dtype] += parameter.numel()
        taken = {parameter for parameter in able if parameter.dtype == sizes.most_common(1)[0][0]}
        for parameter in taken:
            if not parameter.is_contiguous():
                parameter.data = parameter.data.contiguous()
        unit.left_out = {parameter for parameter in unit.parameters() if parameter not in taken}
        mesh = self._layout.mesh
        mesh = mesh["shard"] if mesh["replica"].size() == 1 else mesh["replica", "shard"]
        policy = MixedPrecisionPolicy()
        if self._may_gather_in_bf16 and may_be_rounded(unit, taken):
            policy = MixedPrecisionPolicy(torch.bfloat16, reduce_dtype=torch.float32, cast_forward_inputs=False)
            self._rounded_units.append(unit)
        sharded: Any = fully_shard(unit, mesh=mesh, ignored_params=unit.left_out, mp_policy=policy)
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        unit.slots = [
            (torch_compat.parameter_table(module), name)
            for module in unit.modules()
            for name, parameter in torch_compat.parameter_table(module).items()
            if parameter is not None and parameter not in unit.left_out
        ]
        return sharded

    def _take_laps(self, work: Callable[[], T]) -> tuple[T, torch.Tensor]:
        def laps() -> T:
            self._next = 0
            try:
                result = work()
            except _BackwardWithinForward:
                self._pass_through(len(self._units))
                self._another_lap("all weights")
                raise
            self.catch_up()
            return result

        self._visited.clear()
        self._token = torch.zeros((), device=self._layout.device, requires_grad=torch.is_grad_enabled())
        try:
            return self._visit(self._root, laps), self._token
        except BaseException as error:
            explain(error)
            self.reset()
            raise
        finally:
            self._token = None

    def _call_model(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """So that the user can call the model between steps too, as long as every rank does."""
        if self._token is not None or self._is_in_backward:
            return forward(*args, **kwargs)
        self._layout.peers.gather("a call of the sharded model", None)
        was_bf16 = self._gathers_in_bf16
        self.set_precision(is_bf16=was_bf16 and torch.is_autocast_enabled(self._layout.device.type))
        try:
            with suppress(NeedsAllWeights):
                return self.without_gradients(lambda: forward(*args, **kwargs))
            return self.without_gradients(lambda: forward(*args, **kwargs))
        finally:
            self.set_precision(is_bf16=was_bf16)

    def _call_block(
        self, number: int, block: nn.Module, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if self._is_in_backward:  # transformers is recomputing it, and it has its weights
            return forward(*args, **kwargs)
        if self._token is None:
            return self._call_model(block.forward, *args, **kwargs)
        if number < self._next:
            self._pass_through(len(self._units))
            self._another_lap("a lap")
        self._pass_through(number)
        self._next += 1
        chosen = self.forwards.get(block, forward) if torch.is_grad_enabled() else forward
        output = self._visit(self._units[number], lambda: chosen(*args, **kwargs))
        if torch.is_grad_enabled() and not self._keeps_weights:
            for leaf in nested.leaves(output):
                if isinstance(leaf, torch.Tensor) and (node := torch_compat.base_of(leaf).grad_fn) is not None:
                    node.register_prehook(self._refuse_backward_within_forward)
        return output

    def _refuse_backward_within_forward(self, gradients: Any) -> None:
        """A gradient penalty calls `torch.autograd.grad` in the step, when the blocks have freed their weights."""
        if not self._is_in_backward:
            raise _BackwardWithinForward(OUTSIDE_ITS_BLOCK)

    def _pass_through(self, end: int) -> None:
        while self._next < end:
            self._next += 1
            self._visit(self._units[self._next - 1], lambda: None)

    def _another_lap(self, need: Literal["a lap", "all weights"] | None) -> bool:
        self._next = 0
        needs = self._layout.peers.gather("the end of a pass through the sharded model", need)
        if "all weights" in needs:
            logger.info("The step calls torch.autograd.grad, so the sharded weights stay gathered during each pass.")
            self._keeps_weights = True
            for unit in self._units:
                unit.set_reshard_after_forward(False)
                unit.set_reshard_after_backward(False)
            raise NeedsAllWeights
        return any(needs)

    def _visit(self, unit: Any, work: Callable[[], T]) -> T:
        """Do `work` while the unit has its whole weights."""
        assert self._token is not None
        outcome: list[Any] = []
        with_gradients, before_gathering = torch.is_grad_enabled(), [slot[name] for slot, name in unit.slots]

        is_first_visit = unit not in self._visited
        self._visited.add(unit)

        def after_backward(_: torch.Tensor) -> None:
            if self._sum is None:
                _fill_in_gradients(unit)
            elif is_first_visit:  # which the backward pass comes to last
                self._sum.mark_ready(before_gathering)

        def inside(token: torch.Tensor) -> torch.Tensor:
            self._token = token
            self._notice_gradients(unit, before_gathering)
            if token.requires_grad:
                token.register_hook(after_backward)
            try:
                is_watched = self._sum is not None and not self._has_watched_weights
                with torch.set_grad_enabled(with_gradients), _refusing_edits(unit) if is_watched else nullcontext():
                    outcome.append(work())
            except Exception as error:  # FSDP's hooks must still run, or the other ranks would wait for them
                outcome.extend([None, error])
            return self._token.clone()

        with torch.set_grad_enabled(self._token.requires_grad):
            self._token = unit(self._token, inside)
        if len(outcome) > 1:
            raise outcome.pop()
        result: T = outcome[0]
        return result

    def _notice_gradients(self, unit: Any, before_gathering: list[Any]) -> None:
        """Track which parameters the loss reaches. The others get zeros from the reduction, which are dropped later."""
        for (slot, name), sharded in zip(unit.slots, before_gathering, strict=True):
            gathered = slot[name]
            if gathered.requires_grad and gathered is not sharded and not torch_compat.has_gradient_hooks(gathered):
                gathered.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, sharded))
                if not torch_compat.has_gradient_hooks(sharded):
                    sharded.register_hook(self._refuse_gradient_of_a_shard)

    def _on_gradient(self, sharded: torch.Tensor, gathered: torch.Tensor) -> None:
        self._reached[sharded] = gathered
        if self._sum is not None:
            self._sum.take(sharded, gathered)

    def _refuse_gradient_of_a_shard(self, gradient: torch.Tensor) -> None:
        """From a step, it would come from this rank's samples alone."""
        if self._is_in_backward:
            raise ConfigError(OUTSIDE_ITS_BLOCK)


class _Unit(nn.Module):
    """What FSDP wraps, so that the user's modules keep their classes and names."""

    left_out: set[nn.Parameter]
    slots: list[tuple[dict[str, Any], str]]

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, token: torch.Tensor, inside: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return inside(token)


def _fill_in_gradients(unit: _Unit) -> None:
    """FSDP reduces only the gradients that exist, and every rank must reduce the same ones."""
    for slot, name in unit.slots:
        if (parameter := slot[name]).requires_grad and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)


@contextmanager
def _refusing_edits(unit: _Unit) -> Iterator[None]:
    before = [hidden.fingerprint(slot[name]) for slot, name in unit.slots]
    yield
    for (slot, name), fingerprint in zip(unit.slots, before, strict=True):
        if hidden.fingerprint(slot[name]) != fingerprint:
            raise ConfigError(
                f"The step writes into the {name} of a sharded {type(unit.module).__name__}, which changes only a "
                "gathered copy, so bitwise=True cannot hold. Compute with a changed copy, as in weight * mask."
            )


def _like(forward: Callable[..., Any], replacement: Callable[..., Any], *leading: Any) -> Callable[..., Any]:
    """With the signature of `forward`, which transformers reads."""
    return functools.update_wrapper(functools.partial(replacement, *leading), forward)
