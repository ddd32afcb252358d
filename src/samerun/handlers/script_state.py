"""The objects of a script that owns its loop, as its `Checkpoint` saves and restores them."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from samerun.base.errors import ResumeError, listing
from samerun.base.freezing import freeze_exactly, frozen_parts
from samerun.base.hidden import fingerprint
from samerun.base.modules import is_users, own_parameters
from samerun.checkpoint import weights
from samerun.checkpoint.attributes import Attributes
from samerun.checkpoint.format import Checkpoint
from samerun.engine.engine import Engine
from samerun.parallel.layout import Layout
from samerun.training.found_handlers import FoundHandler, register_stateful_handlers
from samerun.training.weight_checks import non_finite_parameters

logger = logging.getLogger(__name__)


class ScriptState:
    """Made at each start, before anything is loaded."""

    def __init__(self, engine: Engine, objects: Mapping[str, Any]) -> None:
        self._engine, self._objects = engine, objects
        self._modules = {name: each for name, each in objects.items() if isinstance(each, nn.Module)}
        register_stateful_handlers(engine, self._modules.values(), objects.values())
        devices = (parameter.device for each in self._modules.values() for parameter in each.parameters())
        layout = Layout(next(devices, torch.device("cpu")))
        self.attributes = Attributes(
            {**self._modules, "engine": engine, "state": engine.state}, layout, keeps_copies=False
        )

    def sections(self) -> dict[str, Any]:
        objects = {name: _state_of(each) for name, each in self._objects.items()}
        return {"objects": objects, "attributes": self.attributes.by_rank()}

    def restore(self, checkpoint: Checkpoint) -> None:
        saved = checkpoint.section("objects")
        for name, each in self._objects.items():
            unfit = {}
            if name in saved and isinstance(each, nn.Module):
                weights.follow_pruning(each, saved[name]["weights"])
                unfit = weights.mismatches(each, saved[name]["weights"])
            if name not in saved or unfit:
                problem = f"differs in {listing(unfit, most=3)}" if unfit else "is not in it"
                raise ResumeError(f"Cannot resume from {checkpoint.path}: {name!r} {problem}. Use another folder.")
        for name, each in self._objects.items():
            _load(each, saved[name])

    @contextmanager
    def starting(self, checkpoint: Checkpoint | None) -> Iterator[None]:
        """Around the handlers of STARTED. An unbroken run calls them once, so a resume puts back what they change."""
        before = self._fingerprints() if checkpoint else {}
        with self.attributes.watching_a_start():
            yield
        register_stateful_handlers(
            self._engine, self._modules.values(), self._objects.values()
        )  # any that they attached
        if checkpoint is None:
            return
        after = self._fingerprints()
        if changed := [name for name in before if before[name] != after[name]]:
            self.restore(checkpoint)
            saved = checkpoint.section("parts")
            for name in self._engine.parts.keys() & saved.keys() & set(changed):
                self._engine.parts[name].load_state_dict(saved[name])
            logger.info("A handler of STARTED changed %s. The checkpoint's state has been put back.", listing(changed))
        if checkpoint.has_section("attributes"):
            self.attributes.load(checkpoint.section("attributes"))

    def non_finite(self) -> set[str]:
        return {f"{name}.{part}" for name, each in self._modules.items() for part in non_finite_parameters(each)}

    def _fingerprints(self) -> dict[str, str]:
        """Without our own handlers, which set themselves up at each start."""
        parts = self._engine.parts.items()
        users = {name: each for name, each in parts if isinstance(each, FoundHandler) or is_users(type(each))}
        found = (users | dict(self._objects)).items()
        return {name: fingerprint(each.state_dict()) for name, each in found if hasattr(each, "state_dict")}


def _state_of(each: Any) -> Any:
    if not isinstance(each, nn.Module):
        return each.state_dict()
    gradients = [parameter.grad for parameter in each.parameters()]  # the script may be accumulating them
    names = list(own_parameters(each))  # pruning changes their order
    return {"weights": weights.model_state(each), "frozen": frozen_parts(each), "gradients": gradients, "names": names}


def _load(each: Any, saved: Any) -> None:
    if not isinstance(each, nn.Module):
        each.load_state_dict(saved)
        return
    weights.load_model_state(each, saved["weights"])
    freeze_exactly(each, **saved["frozen"])
    parameters = own_parameters(each)
    for name, gradient in zip(saved.get("names", parameters), saved["gradients"], strict=True):
        parameters[name].grad = None if gradient is None else gradient.to(parameters[name].device, copy=True)
