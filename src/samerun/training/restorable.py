"""Finding out before training whether a checkpoint would restore an optimizer, by trying it on a tiny copy."""

import io
import logging
import pickle
import types
import warnings
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samerun.base import seeds
from samerun.base.errors import ConfigError
from samerun.checkpoint.codec import Snapshot
from samerun.checkpoint.optimizers import load_optimizer_state, optimizer_state
from samerun.parallel import shards

logger = logging.getLogger(__name__)

_SIDE = 4  # of every tensor in the copy
_STEPS = 7  # before the checkpoint and after it. It is a prime, so that a cycle such as Lookahead's is cut short.


def require_restorable(optimizer: Optimizer) -> None:
    if not _may_hide_state(optimizer):
        return
    name = type(optimizer).__name__
    try:
        with seeds.preserved(), warnings.catch_warnings(action="ignore"):
            is_restored = _resumes_exactly(optimizer)
    except Exception as error:
        logger.info("Could not test whether %s's state_dict restores it (%r). sr.check can.", name, error)
        return
    if not is_restored:
        raise ConfigError(
            f"The state_dict of {name} does not restore it, so a resumed run would differ from an unbroken one. "
            "If it wraps other optimizers, pass those as a list instead: Trainer(model, [muon, adamw]). Otherwise "
            "keep all that it remembers in self.state or its param_groups, or add that to its state_dict."
        )


def _may_hide_state(optimizer: Optimizer) -> bool:
    """The base class saves all of an optimizer that has no attributes and no saving of its own."""
    kind = type(optimizer)
    if kind.__module__.startswith("torch.optim."):
        return False
    is_saving_changed = (kind.state_dict, kind.load_state_dict) != (Optimizer.state_dict, Optimizer.load_state_dict)
    return is_saving_changed or bool(_own_attributes(optimizer).keys() - {"defaults", "state", "param_groups"})


def _resumes_exactly(optimizer: Optimizer) -> bool:
    unbroken, resumed, no_model = _tiny_copy(optimizer), _tiny_copy(optimizer), nn.Module()
    _train(unbroken, range(_STEPS))
    saved = Snapshot.of({"optimizer": optimizer_state(no_model, unbroken)}).section("optimizer")
    load_optimizer_state(no_model, resumed, saved, keep_options=(), unfit=())
    ends = [_train(each, range(_STEPS, 2 * _STEPS)) for each in (unbroken, resumed)]
    return all(torch.equal(one.nan_to_num(), other.nan_to_num()) for one, other in zip(*ends, strict=True))


def _train(optimizer: Any, steps: range) -> list[torch.Tensor]:
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if hasattr(optimizer, "train"):
        optimizer.train()
    for step in steps:
        seeds.reseed(("optimizer trial", step))
        for parameter in parameters:
            parameter.grad = torch.randn_like(parameter) if parameter.requires_grad else None
        for group in optimizer.param_groups:  # as a schedule does, which must still reach the inner optimizers
            if group.get("lr"):
                group["lr"] = group["lr"] * 0.9
        optimizer.step()
    return [parameter.detach() for parameter in parameters]


def _tiny_copy(optimizer: Optimizer) -> Any:
    """A deep copy with a corner of each tensor. `copy.deepcopy` would drop the very attributes that are in question."""
    stand_ins: dict[int, Any] = {}
    originals = []  # kept alive, so that no id is used twice

    class Writer(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, torch.Tensor | type | types.FunctionType):
                return None
            if id(value) not in stand_ins:
                stand_ins[id(value)] = _corner(value) if isinstance(value, torch.Tensor) else value
                originals.append(value)
            return id(value)

        def reducer_override(self, value: Any) -> Any:
            if not isinstance(value, Optimizer):
                return NotImplemented
            return _blank, (type(value),), _own_attributes(value), None, None, _fill

    class Reader(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            return stand_ins[key]

    Writer(stream := io.BytesIO()).dump(optimizer)
    return Reader(io.BytesIO(stream.getvalue())).load()


def _corner(tensor: torch.Tensor) -> torch.Tensor:
    if shards.is_sharded(tensor):  # this rank's part may be empty
        corner = shards.local(tensor).new_ones([min(size, _SIDE) for size in tensor.shape])
    else:
        corner = tensor.detach()[(slice(_SIDE),) * tensor.ndim].clone()
    return nn.Parameter(corner, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else corner


def _own_attributes(optimizer: Optimizer) -> dict[str, Any]:
    """Without the user's hooks, and what a torch scheduler adds, whose `step` would call the original."""
    ignored = {*vars(_plain_optimizer()), "step", "_opt_called"} - {"defaults", "state", "param_groups"}
    return {name: value for name, value in vars(optimizer).items() if name not in ignored}


def _plain_optimizer() -> Optimizer:
    return Optimizer([torch.zeros(1)], {})


def _blank(kind: type[Optimizer]) -> Optimizer:
    return object.__new__(kind)


def _fill(optimizer: Optimizer, attributes: dict[str, Any]) -> None:
    hooks = {name: value for name, value in vars(_plain_optimizer()).items() if name.startswith("_")}
    vars(optimizer).update(hooks | attributes)
