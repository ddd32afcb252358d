"""A trainer's optimizers by name, each with its schedule and its clipping."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samerun.base import seeds, torch_compat
from samerun.base.errors import ConfigError, listing, suggestion
from samerun.base.modules import own_parameters
from samerun.parallel import shards
from samerun.parallel.runner import Runner
from samerun.training.gradients import LossScale
from samerun.training.restorable import require_restorable
from samerun.training.schedule import Schedule

# By the name that its norm is logged under: the parameters that are clipped together, and the norm to clip them to.
ClippingGroups = dict[str, tuple[list[torch.Tensor], float | None]]


class Optimizers(dict[str, Optimizer]):
    """A lone optimizer is named "", and those of a list "0", "1" and so on."""

    def __init__(self, given: Any, schedule: Any, max_grad_norm: Any) -> None:
        super().__init__(by_name(given))
        self.schedules = {name: Schedule.of(each) for name, each in self._for_each("schedule", schedule).items()}
        self._max_norms = self._for_each("max_grad_norm", max_grad_norm)
        self.max_grad_norm = dict(self._max_norms) if isinstance(max_grad_norm, Mapping) else max_grad_norm
        for norm in self._max_norms.values():
            if norm is not None and not (isinstance(norm, int | float) and norm > 0):
                raise ConfigError(f"max_grad_norm must be above 0, or None for no clipping, not {norm!r}.")
        self.loss_scale = LossScale(is_enabled=False)
        self.carried_gradients: dict[torch.Tensor, torch.Tensor] = {}  # from an update that ended before its step
        self._in_training_mode: list[Any] = []

    @property
    def only_read_gradients(self) -> bool:
        """Whether it is certain that a step writes into no gradient, as clipping and some optimizers do."""
        is_adam = all(type(each) in (torch.optim.Adam, torch.optim.AdamW) for each in self.values())
        return is_adam and not (self.max_grad_norm or self.loss_scale.is_enabled)

    def parameters(self, names: Sequence[str] = ()) -> list[torch.Tensor]:
        """Of the named optimizers, or else of all. Each is there once."""
        held: list[torch.Tensor] = []
        for name in names or self:
            for group in self[name].param_groups:
                held += group["params"]
        return held if len(self) == 1 else list(dict.fromkeys(held))

    def known(self, names: Sequence[Any], where: str) -> tuple[str, ...]:
        for name in map(str, names):
            if name not in self or not name:
                lone = "The Trainer has one optimizer, without a name. Leave the name out, or give a dict of them."
                hint = lone if "" in self else suggestion(name, self)
                raise ConfigError(f"{where} names {name.partition(' (')[0]!r}, which is no optimizer's name. {hint}")
        return tuple(dict.fromkeys(map(str, names)))

    def clipping_groups(self, names: Sequence[str]) -> ClippingGroups:
        if isinstance(self.max_grad_norm, dict):
            return {name: (self.parameters([name]), self._max_norms[name]) for name in names or self}
        return {"+".join(names): (self.parameters(names), self.max_grad_norm)}

    def step(self, name: str, runner: Runner, key: seeds.Key) -> None:
        optimizer = self[name]
        # torch's own draw nothing, and the wrapper around their step serves only hooks and the profiler.
        # Seeding and that wrapper together would be a tenth of a small model's update.
        if type(optimizer).__module__.startswith("torch.optim.") and (
            bare := torch_compat.step_without_hooks(optimizer)
        ):
            runner.step(optimizer, bare)
        else:
            seeds.reseed(key)
            runner.step(optimizer, lambda each: each.step())

    def require_trainable(self, model: nn.Module, *, may_share: bool) -> None:
        if not self:
            raise ConfigError("This Trainer has no optimizer, so it can evaluate and predict but not fit.")
        for name, optimizer in self.items():
            closure = inspect.signature(optimizer.step).parameters.get("closure")
            if closure is not None and closure.default is closure.empty:
                raise ConfigError(
                    f"{type(optimizer).__name__} needs a closure, with which it runs the step again at weights of its "
                    "own choice. The Trainer could then neither check nor undo an update. Use an sr.Engine."
                )
            self.schedules[name].require_for(optimizer)
            require_restorable(optimizer)
        held, trainable = self.parameters(), {each for each in model.parameters() if each.requires_grad}
        if self.loss_scale.is_enabled and any(each.dtype == torch.float16 and each.requires_grad for each in held):
            raise ConfigError('mixed_precision="fp16" needs the weights that train in float32. Call model.float().')
        if trainable and trainable.isdisjoint(held):
            raise ConfigError(
                "The optimizer holds none of the model's trainable parameters. Build it from this model's parameters()."
            )
        if not may_share:
            self._require_disjoint(model)

    # Optimizers with train() and eval(), such as schedule-free ones, train at other weights than are to be used.

    def enter_training(self) -> None:
        self._in_training_mode = [each for each in self.values() if hasattr(each, "train") and hasattr(each, "eval")]
        for optimizer in self._in_training_mode:
            optimizer.train()

    def leave_training(self) -> None:
        while self._in_training_mode:
            self._in_training_mode.pop().eval()

    def evaluation_weights(self) -> dict[Any, torch.Tensor]:
        """What `eval()` makes of the weights. They are put back from a copy, since `train()` would round them."""
        found: dict[Any, torch.Tensor] = {}
        for optimizer in self._in_training_mode:
            held = [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]
            before = [shards.local(each).detach().clone() for each in held]
            optimizer.eval()
            found |= {each: each.detach().clone() for each in held}
            optimizer.train()
            for parameter, value in zip(held, before, strict=True):
                shards.local(parameter).detach().copy_(value)
        return found

    def _for_each(self, option: str, value: Any) -> dict[str, Any]:
        """One value for all optimizers, or a dict by name. An optimizer that the dict leaves out has none."""
        if not isinstance(value, Mapping):
            return dict.fromkeys(self or [""], value)
        return dict.fromkeys(self) | dict(zip(self.known(list(value), option), value.values(), strict=True))

    def _require_disjoint(self, model: nn.Module) -> None:
        owners: dict[torch.Tensor, str] = {}
        for name in self:
            held = self.parameters([name])
            if twice := [each for each in held if each in owners]:
                names = {parameter: key for key, parameter in own_parameters(model).items()}
                shared = listing((names.get(each, "a parameter outside the model") for each in twice), most=3)  # type: ignore[call-overload]
                raise ConfigError(
                    f"The optimizers {owners[twice[0]]!r} and {name!r} both hold {shared}, and would both update it "
                    "from one gradient. Give each parameter to one of them, or step them from an update_fn."
                )
            owners |= dict.fromkeys(held, name)


def by_name(given: Any) -> dict[str, Optimizer]:
    if given is None or isinstance(given, Optimizer):
        return {} if given is None else {"": given}
    named = dict(enumerate(given)) if isinstance(given, list | tuple) else given
    if not (isinstance(named, Mapping) and named and all(isinstance(each, Optimizer) for each in named.values())):
        raise ConfigError(
            f"optimizer must be an instance of Optimizer, or a list or a dict of them, not {given!r}. "
            "In place of a wrapper around several, pass the list: Trainer(model, [muon, adamw])."
        )
    if "" in named or len(set(map(id, named.values()))) < len(named):
        raise ConfigError("Each optimizer must be given once, and in a dict under a name that is not empty.")
    return {str(name): each for name, each in named.items()}
