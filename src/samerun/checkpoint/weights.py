"""A model's state under names that no wrapper changes, and its export as safetensors."""

import logging
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn.utils import prune

from samerun.base import nested, torch_compat
from samerun.base.errors import CheckpointError, listing
from samerun.base.files import follow_umask
from samerun.base.freezing import frozen_modules, without_frozen
from samerun.base.modules import is_expanded, is_pretrained, own_name, quiet_transformers, tied_names, unwrap
from samerun.checkpoint import adapters, sealed
from samerun.checkpoint.format import STATE, Checkpoint

logger = logging.getLogger(__name__)

WEIGHTS = "model.safetensors"


_FORMAT = "_samerun_format"


class Format(Protocol):
    """For a model whose library has a way of its own to keep weights.

    It may also have `write_config(folder)`, for all but the weights. That is tried before a large model trains.
    With `write_adapter(state, folder)`, it supports `samerun export --adapter`.
    """

    def write(self, state: Mapping[str, torch.Tensor], folder: Path, *, stands_alone: bool) -> None:
        """Unless it `stands_alone`, the folder may refer to pretrained weights that did not train."""

    def read(self, folder: Path) -> Mapping[str, torch.Tensor] | None:
        """`None` if the folder is in another format."""


def use_format(model: nn.Module, own: Format) -> None:
    vars(model)[_FORMAT] = own


def format_of(model: nn.Module) -> Any:
    return vars(model).get(_FORMAT)


def model_state(model: nn.Module) -> dict[str, Any]:
    """With the parameters themselves in it, not views of them, and without the parts that `frozen` has marked."""
    state = {own_name(name): value for name, value in unwrap(model).state_dict(keep_vars=True).items()}
    return without_frozen(model, state)


def outline(model: nn.Module) -> dict[str, str]:
    """What a checkpoint needs the model to be: each module's class and each parameter's shape. Pruning changes none."""
    found = {}
    for path, module in unwrap(model).named_modules():
        parameters = dict(module.named_parameters(recurse=False))
        is_lazy = any(map(nn.parameter.is_lazy, parameters.values()))
        found[own_name(path) or "the model"] = "present" if is_lazy else f"a {type(module).__name__}"
        buffers = [name for name, _ in module.named_buffers(recurse=False) if torch_compat.is_persistent(module, name)]
        own = dict.fromkeys(buffers, "present") | {name: _shape(each) for name, each in parameters.items()}
        for name in _pruned(own):
            own[name], _ = own.pop(f"{name}_orig"), own.pop(f"{name}_mask")
        found |= {own_name(f"{path}.{name}").lstrip("."): shape for name, shape in own.items()}
    return found


def follow_pruning(model: nn.Module, saved: Collection[str]) -> None:
    """`torch.nn.utils.prune` renames a parameter and adds a mask. Do to the model what was done to the saved one."""
    live, modules = model_state(model), {own_name(name): each for name, each in unwrap(model).named_modules()}
    for names, others, change in ((saved, live, prune.identity), (live, saved, prune.remove)):
        for path, _, name in (each.rpartition(".") for each in _pruned(names) if each in others):
            change(modules[path], name)  # type: ignore[no-untyped-call]


def _pruned(names: Collection[str]) -> list[str]:
    stems = (name.removesuffix("_orig") for name in names if name.endswith("_orig"))
    return [stem for stem in stems if f"{stem}_mask" in names]


def mismatches(model: nn.Module, saved: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """For each entry that does not fit: what was saved, and what the model has."""
    live = model_state(model)
    found = {name: ("absent", _shape(live[name])) for name in live if name not in saved}
    for name, value in without_frozen(model, saved).items():
        if name not in live:
            found[name] = (_shape(value), "absent")
        # Only parameters: a buffer may grow during training, and a lazy parameter has no shape yet.
        elif isinstance(live[name], nn.Parameter) and _shape(live[name]) not in ("present", _shape(value)):
            found[name] = (_shape(value), _shape(live[name]))
    return found


def load_model_state(model: nn.Module, saved: Mapping[str, Any]) -> None:
    """Load every entry that fits."""
    module, wanted = unwrap(model), model_state(model).keys() - mismatches(model, saved).keys()
    fitting = module.state_dict(keep_vars=True)  # a new dict would lack the versions of the modules
    for name, value in list(fitting.items()):
        is_dense = type(value) is torch.Tensor and value.layout == torch.strided
        if own_name(name) in wanted and not (is_dense and is_expanded(value)):
            fitting[name] = saved[own_name(name)]
        else:
            del fitting[name]
    module.load_state_dict(fitting, strict=False)


def leaving_out_frozen(part: Any) -> Any:
    """What to register in the place of `part`, so that its `frozen` modules are not saved."""
    if not (isinstance(part, nn.Module) and frozen_modules(part)):
        return part
    return SimpleNamespace(
        state_dict=lambda: model_state(part), load_state_dict=lambda saved: load_model_state(part, saved)
    )


def write_beside(parts: Iterable[Any], folder: Path) -> None:
    """Completes an export with the files that `parts` add."""
    for part in parts:
        if hasattr(part, "write_beside_weights"):
            part.write_beside_weights(folder)
    follow_umask(folder)


def export(model: nn.Module, state: Mapping[str, Any], folder: Path, *, stands_alone: bool = False) -> None:
    """Write `state` for use without samerun. If it `stands_alone`, adapters may be merged into `model` itself."""
    tensors = {name: value for name, value in state.items() if is_exportable(value)}
    if left_out := state.keys() - tensors.keys():
        logger.warning("safetensors cannot hold %s, which only the checkpoints have.", listing(sorted(left_out)))
    module: Any = unwrap(model)
    if own := format_of(module):
        own.write(tensors, folder, stands_alone=stands_alone)
        return
    if adapters.has_adapters(module):
        if stands_alone and (base := adapters.merged(module)) is not None:
            export(base, nested.detach(model_state(base)), folder)
            return
        # The whole state is written too, since nothing says that the base model can be loaded from elsewhere.
        adapters.write(module, tensors, folder)
    elif is_pretrained(module):
        with quiet_transformers():
            module.save_pretrained(folder, state_dict=tensors)
        return
    # Tied weights go in under each of their names, so that a strict `load_state_dict` takes the file.
    seen: set[int] = set()
    for name, tensor in tensors.items():
        memory = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if memory in seen else tensor.contiguous()
        seen.add(memory)
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})


def load_weights(model: nn.Module, path: Path) -> None:
    """Load a checkpoint, an exported folder or a safetensors file. All of it must fit."""
    saved = _read_weights(unwrap(model), path)
    if not prune.is_pruned(model):
        follow_pruning(model, saved)
    if unfit := _misfits(model, saved):
        details = listing((f"{name} is {old} there and {new} here" for name, (old, new) in unfit.items()), most=4)
        raise CheckpointError(f"The weights in {path} do not fit the model: {details}. Build the same model.")
    load_model_state(model, saved)


def _read_weights(module: Any, path: Path) -> Mapping[str, Any]:
    if (path / STATE).exists():
        return dict(Checkpoint.open(path).section("exported", like=model_state(module)))
    if (path / sealed.MANIFEST).exists():
        sealed.verify(path)
    if (own := format_of(module)) and (found := own.read(path)) is not None:
        return dict(found)
    if is_pretrained(module) and (path / "config.json").exists():
        return _read_pretrained(module, path)
    file = path / WEIGHTS if path.is_dir() else path
    if not file.exists() and (others := [each.name for each in path.glob("*.safetensors")]):
        raise CheckpointError(
            f"{path} holds {listing(others)}, which is not the whole of this model. If those are adapters, give the "
            "model the same ones, or merge them first with samerun export."
        )
    try:
        return {own_name(name): tensor for name, tensor in load_file(file).items()}
    except (OSError, SafetensorError) as error:
        raise CheckpointError(
            f"Cannot read weights from {file}: {error}. Name a run folder, a checkpoint, or a safetensors file. "
            "A pickled file (.pt, .bin) is never opened, because it can run code."
        ) from None


def _read_pretrained(module: Any, path: Path) -> Mapping[str, Any]:
    """Only mapped if the names fit, since a sharded model may be too large for one rank."""
    mapped = {name: tensor for file in path.glob("model*.safetensors") for name, tensor in load_file(file).items()}
    if not _misfits(module, mapped):
        return mapped
    with quiet_transformers():  # from_pretrained knows older names
        return model_state(type(module).from_pretrained(path, use_safetensors=True, use_kernels=False))


def _misfits(model: nn.Module, saved: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """`mismatches`, without what an export leaves out."""
    unexportable = {name for name, value in model_state(model).items() if not is_exportable(value)}
    unfit = {name: pair for name, pair in mismatches(model, saved).items() if name not in unexportable}
    for names in tied_names(model):  # other writers keep only one name of a tied weight
        if any(name in saved for name in names):
            unfit = {name: pair for name, pair in unfit.items() if name in saved or name not in names}
    return unfit


def is_exportable(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and value.dtype != torch.complex128


def _shape(value: Any) -> str:
    has_shape = isinstance(value, torch.Tensor) and not nn.parameter.is_lazy(value)
    return str(list(value.shape)) if has_shape else "present"
