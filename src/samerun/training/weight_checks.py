"""What must hold of the weights for a checkpoint to be any good: they are finite, and the frozen ones are unchanged."""

import functools
import hashlib
import inspect
import logging
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from samerun.base import hidden
from samerun.base.errors import ConfigError, NonFiniteError, listing
from samerun.base.freezing import frozen_modules
from samerun.base.modules import as_bytes, buffer_slots, own_parameters
from samerun.base.scalars import to_floats, widest
from samerun.checkpoint.weights import model_state
from samerun.parallel import shards
from samerun.parallel.peers import ALONE, Peers, on_every_rank

logger = logging.getLogger(__name__)

_MOST_ITEMS = 32  # a longer list is data, and is not searched for modules


class WeightChecks:
    """Compares the weights with what they were when it was made. All ranks call each method together."""

    def __init__(self, model: nn.Module, frozen: Mapping[str, nn.Module], peers: Peers) -> None:
        self._model, self._frozen, self._peers = model, frozen, peers
        self._infinite_by_design = set(non_finite_parameters(model, peers))
        self._frozen_sums = {name: _sums(module) for name, module in frozen.items()}

    def require_finite(self, step: int) -> None:
        """An optimizer can make NaN from finite gradients. Saving that would prune a good checkpoint for it."""
        not_finite = non_finite_parameters(self._model, self._peers)
        if spoiled := [name for name in not_finite if name not in self._infinite_by_design]:
            raise NonFiniteError(
                f"By step {step} the optimizer has made {listing(spoiled, most=3)} NaN or infinite, "
                "although the gradients were finite. These weights are not saved, and the checkpoints are intact. "
                "Lower the learning rate or, if the weights are in half precision, keep them in float32 and use "
                "Runtime(mixed_precision=...).",
                step,
            )

    def require_frozen_unchanged(self, step: int) -> None:
        if not self._frozen:
            return
        own = [name for name, module in self._frozen.items() if _sums(module) != self._frozen_sums[name]]
        if changed := {name for names in self._peers.gather("a check of the frozen weights", own) for name in names}:
            error = ConfigError(
                f"By step {step} something has changed {listing(sorted(changed))}, which sr.frozen leaves out of "
                "checkpoints, so a resume would lose that. For a teacher that follows the student, use "
                "teacher.requires_grad_(False).eval() inside the model instead."
            )
            raise on_every_rank(error)


def non_finite_parameters(model: nn.Module, peers: Peers = ALONE) -> list[str]:
    named = {name: shards.local(p).detach() for name, p in own_parameters(model).items() if not is_lazy(p)}
    # A sum is thirty times quicker to take, but it may overflow, and 8-bit floats have none.
    are_finite = to_floats([(p.sum() if p.element_size() > 1 else p).isfinite().all() for p in named.values()])
    suspects = (name for name, is_finite in zip(named, are_finite, strict=True) if not is_finite)
    own = [name for name in suspects if not named[name].isfinite().all()]
    return list(dict.fromkeys(name for names in peers.gather("a check of the weights", own) for name in names))


def find_frozen(roots: Mapping[str, Any]) -> dict[str, nn.Module]:
    """By name, the `frozen` modules within these modules, or in the variables that these functions use."""
    names: dict[nn.Module, str] = {}
    visited: dict[int, Any] = {}
    for root, value in roots.items():
        for path, module in _modules_used(root, value, visited):
            for name, part in frozen_modules(module).items():
                names.setdefault(part, ".".join(filter(None, (path, name))))
    return {name: module for module, name in names.items()}


def warn_of_unsaved_buffers(roots: Mapping[str, Any], saved: list[Any], optimized: list[torch.Tensor]) -> None:
    """A module outside the model has its parameters saved with their optimizer, but not its buffers."""
    known = {part for each in saved if isinstance(each, nn.Module) for part in each.modules()}
    held, visited = set(optimized), dict[int, Any]()
    for name, module in (found for root, value in roots.items() for found in _modules_used(root, value, visited)):
        if module not in known and buffer_slots(module) and not held.isdisjoint(module.parameters()):
            logger.warning(
                "%s trains outside the model, so no checkpoint has its buffers, and a resumed run will differ. "
                "Make it part of the model, as in nn.ModuleDict({'generator': ..., 'critic': ...}).",
                name,
            )


def digest_of(module: nn.Module) -> str:
    """Of its whole weights and buffers, so it is the same on any layout. All ranks call this together."""
    digest = hashlib.sha256()
    for tensor in _tensors(module):
        digest.update(as_bytes(shards.whole(tensor).to_dense()).cpu().numpy().data)
    return digest.hexdigest()[:16]


def fingerprint_of(model: nn.Module, replaced: Mapping[nn.Parameter, torch.Tensor], peers: Peers) -> str:
    """Of the weights and buffers that model/ gets, one whole tensor at a time. All ranks call this together."""
    digests = []
    for _, value in sorted(model_state(model).items()):
        if isinstance(value, torch.Tensor) and not is_lazy(value):
            whole = shards.whole(replaced.get(value, value))  # type: ignore[call-overload]
            if peers.rank == 0:
                digests.append(hidden.digest_of(_stored_in(whole.detach())))
    return peers.from_first("the fingerprint", lambda: hidden.digest_of(digests))


def _stored_in(tensor: Any) -> list[Any]:
    """The plain tensors that hold its values."""
    if tensor.is_nested:
        return list(tensor.unbind())
    if hasattr(tensor, "__tensor_flatten__"):
        return [_stored_in(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
    if "sparse" in str(tensor.layout):
        entries = tensor.to_sparse_coo().coalesce()
        return [entries.indices(), entries.values()]
    return [tensor.dequantize() if tensor.is_quantized else tensor.to_dense().as_subclass(torch.Tensor)]


def _modules_used(name: str, value: Any, visited: dict[int, Any]) -> Iterator[tuple[str, nn.Module]]:
    if id(value) in visited:
        return
    visited[id(value)] = value
    used: Mapping[str, Any] = {}
    if isinstance(value, nn.Module):
        yield name, value
    elif isinstance(value, list | tuple | dict) and len(value) <= _MOST_ITEMS:
        used = {f"{name}[{at}]": each for at, each in (value.items() if isinstance(value, dict) else enumerate(value))}
    elif isinstance(value, functools.partial):
        used = {"": value.func, **{f"{name}[{at}]": each for at, each in enumerate(value.args)}, **value.keywords}
    elif inspect.ismethod(value):
        used = {"": value.__func__, "self": value.__self__, **getattr(value.__self__, "__dict__", {})}
    elif inspect.isfunction(value) and "site-packages" not in value.__code__.co_filename:
        used = hidden.variables_of(value)
    elif callable(value) and not (inspect.isroutine(value) or inspect.isclass(value)):
        used = {"": type(value).__call__, **getattr(value, "__dict__", {})}
    for key, each in used.items():
        yield from _modules_used(key, each, visited)


def _tensors(module: nn.Module) -> list[torch.Tensor]:
    return [each for each in module.state_dict().values() if isinstance(each, torch.Tensor)]


def _sums(module: nn.Module) -> str:
    """Far quicker than a digest, and enough to notice training. It is text, so that a NaN equals itself."""
    parts = (shards.local(each).to_dense() for each in _tensors(module))
    real = (part.view(torch.uint8) if part.element_size() == 1 else part.real for part in parts)
    return repr(to_floats([part.sum(dtype=widest(part.device)) for part in real]))
