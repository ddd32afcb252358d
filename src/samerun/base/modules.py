"""Inspecting a user's module through `torch.compile`, DDP and checkpoint wrappers."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from samerun.base import torch_compat

_KEYS = (bool, int, float, str, type(None))
_NOT_USERS = {"samerun", *sys.stdlib_module_names}
_WRAPPER_NAMES = (torch_compat.COMPILED_MODULE, torch_compat.CHECKPOINTED_MODULE)


def unwrap(model: nn.Module) -> nn.Module:
    """The user's module inside `torch.compile` and the data-parallel wrappers."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(model.module)
    inner = getattr(model, torch_compat.COMPILED_MODULE, None)
    return model if inner is None else unwrap(inner)


def own_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_NAMES)


def own_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Parameters by name, without the prefixes that wrappers add. A tied parameter appears once."""
    return {own_name(name): parameter for name, parameter in unwrap(model).named_parameters()}


def tied_names(model: nn.Module) -> list[list[str]]:
    """The names of each parameter that has more than one."""
    by_parameter: dict[int, list[str]] = {}
    for name, parameter in unwrap(model).named_parameters(remove_duplicate=False):
        by_parameter.setdefault(id(parameter), []).append(own_name(name))
    return [names for names in by_parameter.values() if len(names) > 1]


def is_users(code: Any) -> bool:
    """Whether a class or a function is from the user's own files, and not from Python, a library or samerun."""
    name = code.__module__ or ""
    is_installed = "-packages" in (getattr(sys.modules.get(name), "__file__", None) or "")
    return name == "__main__" or not (is_installed or name.partition(".")[0] in _NOT_USERS)


def is_unsaved_state(module: nn.Module, buffer: str) -> bool:
    """Whether it is a non-persistent buffer that may be state. A library's, such as a rotary table, are caches."""
    is_torchs = type(module).__module__.startswith("torch.nn.")
    return not torch_compat.is_persistent(module, buffer) and (is_torchs or any(map(is_users, type(module).__mro__)))


def is_state(module: nn.Module, buffer: str) -> bool:
    return torch_compat.is_persistent(module, buffer) or is_unsaved_state(module, buffer)


def cache_key(module: nn.Module) -> str:
    """Its plain numbers, flags and shapes. If they change together with a buffer, that is a cache of them."""
    values = ((name, each if isinstance(each, tuple) else (each,)) for name, each in vars(module).items())
    return repr([(name, each) for name, each in values if name != "training" and all(type(v) in _KEYS for v in each)])


def modules_with_unsaved_state(model: nn.Module) -> dict[nn.Module, list[str]]:
    """With the names of those buffers."""
    tables = ((module, torch_compat.buffer_table(module)) for module in model.modules())
    found = {module: [name for name in table if is_unsaved_state(module, name)] for module, table in tables}
    return {module: names for module, names in found.items() if names}


def buffer_slots(
    model: nn.Module, only: Callable[[nn.Module, str], bool] = torch_compat.is_persistent
) -> list[tuple[dict[str, torch.Tensor | None], str]]:
    """Each persistent buffer as (`_buffers` dict, name), since a module may replace the tensor itself."""
    return [
        (torch_compat.buffer_table(module), name)
        for module in model.modules()
        for name in torch_compat.buffer_table(module)
        if only(module, name)
    ]


def is_pretrained(model: nn.Module) -> bool:
    """Whether this is a transformers model, found out without importing transformers."""
    return any(cls.__name__ == "PreTrainedModel" for cls in type(model).__mro__)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence transformers' progress bars and warnings."""
    from transformers.utils import logging as output

    had_bars, verbosity = output.is_progress_bar_enabled(), output.get_verbosity()
    output.disable_progress_bar()
    output.set_verbosity_error()
    try:
        yield
    finally:
        output.set_verbosity(verbosity)
        if had_bars:
            output.enable_progress_bar()


def is_expanded(tensor: torch.Tensor) -> bool:
    """Whether it is a broadcast view, as from `expand`. Those cannot be written to in place."""
    return any(stride == 0 and size > 1 for stride, size in zip(tensor.stride(), tensor.shape, strict=True))


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A flat view, if it is contiguous. Bytes compare a NaN as equal, and gloo takes them whatever the type."""
    return tensor.detach().contiguous().view(-1).view(torch.uint8)


def can_change(tensor: torch.Tensor) -> bool:
    return not nn.parameter.is_lazy(tensor) and tensor.layout == torch.strided and not is_expanded(tensor)
