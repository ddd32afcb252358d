"""A model's state under names that no wrapper changes, and its export as safetensors."""

import logging
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn

from samerun.base.errors import CheckpointError, listing
from samerun.checkpoint import sealed
from samerun.checkpoint.format import STATE, Checkpoint

logger = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"

_WRAPPER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")


def unwrap(model: nn.Module) -> nn.Module:
    """The user's module inside `torch.compile` and the data-parallel wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = model._modules.get("_orig_mod")
    return model if inner is None else unwrap(inner)


def own_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def is_pretrained(model: nn.Module) -> bool:
    """Whether this is a transformers model, found out without importing transformers."""
    return any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__)


def is_expanded(tensor: torch.Tensor) -> bool:
    """Such a view cannot be written to, so it is a constant."""
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def model_state(model: nn.Module) -> dict[str, Any]:
    return {own_name(name): value for name, value in unwrap(model).state_dict().items()}


def mismatches(model: nn.Module, saved: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """For each entry that does not fit: what was saved, and what the model has."""
    live = {own_name(name): value for name, value in unwrap(model).state_dict(keep_vars=True).items()}
    found = {name: ("absent", _shape(live[name])) for name in live if name not in saved}
    for name, value in saved.items():
        if name not in live:
            found[name] = (_shape(value), "absent")
        # Only parameters: a buffer may grow during training, and a lazy parameter has no shape yet.
        elif type(live[name]) is nn.Parameter and live[name].shape != value.shape:
            found[name] = (_shape(value), _shape(live[name]))
    return found


def load_model_state(model: nn.Module, saved: Mapping[str, Any]) -> None:
    """Load every entry that fits."""
    module, unfit = unwrap(model), mismatches(model, saved)
    live = module.state_dict(keep_vars=True)
    fitting: Any = OrderedDict()
    for name, value in live.items():
        is_dense = type(value) is torch.Tensor and value.layout == torch.strided
        if own_name(name) not in unfit and not (is_dense and is_expanded(value)):
            fitting[name] = saved[own_name(name)]
    fitting._metadata = getattr(live, "_metadata", None)  # without it, modules take the state for an old version
    module.load_state_dict(fitting, strict=False)


def export(model: nn.Module, state: Mapping[str, Any], folder: Path) -> None:
    """Write `state` for use without samerun."""
    tensors = {name: value for name, value in state.items() if _is_exportable(value)}
    if left_out := state.keys() - tensors.keys():
        logger.warning("safetensors cannot hold %s, which only the checkpoints have.", listing(sorted(left_out)))
    module: Any = unwrap(model)
    if is_pretrained(module):
        _save_pretrained(module, tensors, folder)
        return
    # Tied weights go in under each of their names, so that a strict `load_state_dict` takes the file.
    seen: set[int] = set()
    for name, tensor in tensors.items():
        tensors[name] = tensor.clone() if id(tensor) in seen else tensor
        seen.add(id(tensor))
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})


def load_weights(model: nn.Module, path: Path) -> None:
    """Load a checkpoint, an exported folder or a safetensors file. All of it must fit."""
    saved = _read_weights(unwrap(model), path)
    unexportable = {name for name, value in model_state(model).items() if not _is_exportable(value)}
    unfit = {name: pair for name, pair in mismatches(model, saved).items() if name not in unexportable}
    for names in _tied_names(model):  # other writers keep only one name of a tied weight
        if any(name in saved for name in names):
            unfit = {name: pair for name, pair in unfit.items() if name in saved or name not in names}
    if unfit:
        details = listing((f"{name} is {old} there and {new} here" for name, (old, new) in unfit.items()), most=4)
        raise CheckpointError(f"The weights in {path} do not fit the model: {details}. Build the same model.")
    load_model_state(model, saved)


def _read_weights(module: Any, path: Path) -> Mapping[str, Any]:
    if (path / STATE).exists():
        return dict(Checkpoint.open(path).section("exported"))
    if (path / sealed.MANIFEST).exists():
        sealed.verify(path)
    if is_pretrained(module) and (path / "config.json").exists():  # may be sharded, or under other names
        return model_state(type(module).from_pretrained(path, use_safetensors=True))
    file = path / WEIGHTS if path.is_dir() else path
    try:
        return {own_name(name): tensor for name, tensor in load_file(file).items()}
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"Cannot read weights from {file}: {error}. Name a run folder, a checkpoint, or a safetensors file. "
            "A pickled file (.pt, .bin) is never opened, because it can run code."
        ) from None


def _save_pretrained(module: Any, tensors: dict[str, torch.Tensor], folder: Path) -> None:
    from transformers.utils import logging as output

    had_bars = output.is_progress_bar_enabled()
    output.disable_progress_bar()
    try:
        module.save_pretrained(folder, state_dict=tensors)
    finally:
        if had_bars:
            output.enable_progress_bar()


def _is_exportable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and value.dtype != torch.complex128


def _tied_names(model: nn.Module) -> list[list[str]]:
    by_parameter: dict[int, list[str]] = {}
    for name, parameter in unwrap(model).named_parameters(remove_duplicate=False):
        by_parameter.setdefault(id(parameter), []).append(own_name(name))
    return [names for names in by_parameter.values() if len(names) > 1]


def _shape(value: Any) -> str:
    has_shape = isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
    return str(list(value.shape)) if has_shape else "present"
