"""Every private interface of torch that we use, and every difference between the versions that we support.

Nothing here has a public equivalent in all of torch 2.11 to 2.16. `make test-torch` tests it on both.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch._compile import _disable_dynamo
from torch.optim.optimizer import Optimizer, _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils.data import DataLoader

# Tensors

foreach_copy_, foreach_lerp_, foreach_mul_ = torch._foreach_copy_, torch._foreach_lerp_, torch._foreach_mul_
foreach_norm, chunk_cat = torch._foreach_norm, torch._chunk_cat
HAS_LINEAR_CROSS_ENTROPY = torch.__version__ >= "2.13"


def was_written_to(tensor: torch.Tensor) -> bool:
    return tensor._version > 0


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def uncoalesced_parts(sparse: torch.Tensor) -> list[torch.Tensor]:
    return [sparse._indices(), sparse._values()]


def has_gradient_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_accumulation_hooks(tensor: torch.Tensor) -> bool:
    return bool(tensor._post_accumulate_grad_hooks)


def writes_in_place(operation: Any) -> bool:
    """Of an operation that a `TorchDispatchMode` is given."""
    return bool(operation._schema.is_mutable)


def can_use_mps() -> bool:
    """False in a process that was forked after its parent had used MPS."""
    return not torch.mps._is_in_bad_fork()


# Modules

COMPILED_MODULE, CHECKPOINTED_MODULE = "_orig_mod", "_checkpoint_wrapped_module"  # where wrappers keep the module


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The dict that a module reads its own parameters from. It also takes a plain tensor, as `setattr` does not."""
    return module._parameters


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """That of a TorchScript module is no dict, so it gets a copy, whose tensors can still be changed in place."""
    return module._buffers if isinstance(module._buffers, dict) else dict(module._buffers.items())


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def has_forward_pre_hooks(module: nn.Module) -> bool:
    return bool(module._forward_pre_hooks)


def hooks_of(module: nn.Module) -> list[Any]:
    """On its forward and backward passes, and on the gradients of its own parameters."""
    tables = [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]
    tables += [each._backward_hooks or {} for each in module.parameters(recurse=False)]
    return [hook for table in tables for hook in table.values()]


def has_running_statistics(module: nn.Module) -> bool:
    """Whether it is a BatchNorm or an InstanceNorm that tracks them."""
    return isinstance(module, nn.modules.batchnorm._NormBase) and module.track_running_stats


def is_batch_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm)


def is_power_iteration(module: nn.Module, buffer: str) -> bool:
    """Whether the buffer is a singular vector of one of torch's two forms of `spectral_norm`."""
    is_legacy = f"{buffer[:-2]}_orig" in module._parameters
    return buffer.endswith(("_u", "_v")) and (is_legacy or isinstance(module, nn.utils.parametrizations._SpectralNorm))


def initialiser_of(module: nn.Module) -> Callable[[], None] | None:
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def convert_tensors(module: nn.Module, convert: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Apply `convert` to each parameter and buffer in place, as `module.to` does."""
    module._apply(convert)


# Optimizers and schedulers

SCHEDULER_SETTINGS = ("_milestones", "_schedule_phases")
_STEP_WITH_HOOKS = Optimizer.profile_hook_step(len).__code__


def step_without_hooks(optimizer: Optimizer) -> Callable[[Optimizer], Any] | None:
    """`optimizer.step` without torch's wrapper for hooks and the profiler. `None` if either is active."""
    step: Any = type(optimizer).step
    is_observed = (
        "step" in vars(optimizer)  # a scheduler puts its own there
        or optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
        or torch._C._autograd._profiler_enabled()
    )
    return step.__wrapped__ if getattr(step, "__code__", None) is _STEP_WITH_HOOKS and not is_observed else None


def mark_as_stepped(optimizer: Optimizer) -> None:
    """A scheduler warns if it steps before its optimizer has."""
    vars(optimizer)["_opt_called"] = True


def inner_schedulers(scheduler: Any) -> list[Any]:
    return list(getattr(scheduler, "_schedulers", ()))


# Data loaders


def has_own_iterator(loader: DataLoader[Any]) -> bool:
    """accelerate's loaders claim to be a `DataLoader` and are no subclass, so they lack the private method."""
    return any(
        getattr(type(loader), name, None) is not getattr(DataLoader, name) for name in ("__iter__", "_get_iterator")
    )


def shut_down_workers(iterator: Any) -> list[Any]:
    """Returns the worker processes of a `DataLoader`'s iterator."""
    iterator._shutdown_workers()
    return list(iterator._workers)


def persistent_iterator(loader: Any) -> Any:
    """The iterator that holds a `DataLoader`'s persistent workers, or `None` before its first pass."""
    return loader._iterator


def drop_persistent_iterator(loader: Any) -> None:
    loader._iterator = None


# The compiler

never_compiled = _disable_dynamo  # torch.compiler.disable would import all of dynamo at once


def mark_dynamic(tensor: torch.Tensor, axis: int, typical_size: int) -> None:
    """One graph serves every size of the axis, with the kernels that suit `typical_size`."""
    torch._dynamo.mark_dynamic(tensor, axis, hint_override=typical_size)


def is_tracing_error(error: Exception) -> bool:
    """Whether `torch.compile(fullgraph=True)` could not make one graph of the code, and so has run none of it."""
    from torch._dynamo import exc
    from torch.fx.experimental.symbolic_shapes import ConstraintViolationError

    kinds = exc.Unsupported, exc.UserError, exc.TorchRuntimeError, exc.FailOnRecompileLimitHit, ConstraintViolationError
    return isinstance(error, kinds) or misses_the_typical_size(error)


def misses_the_typical_size(error: Exception) -> bool:
    """Whether the code or the compiler has branched on a dynamic size, and the real one takes the other branch."""
    return str(error).startswith("Guard failed on the same frame")


# Attention

# These are deterministic only under use_deterministic_algorithms(True, warn_only=False).
FUSED_ATTENTION_BACKWARDS = ("aten::_flash_attention_backward", "aten::_efficient_attention_backward")


def causal_flash_attention(*inputs: Any, dropout: float, scale: float | None) -> tuple[torch.Tensor, ...]:
    """`varlen_attn` with dropout and grouped queries. Returns the output, its logsumexp and the generator's state."""
    return tuple(torch.ops.aten._flash_attention_forward(*inputs, dropout, True, False, scale=scale)[:3])


def causal_flash_attention_backward(*inputs: Any, dropout: float, rng_state: torch.Tensor, scale: float | None) -> Any:
    return torch.ops.aten._flash_attention_backward(*inputs, dropout, True, rng_state, rng_state[:0], scale=scale)


# Many processes

_COLLECTIVE = re.compile(r"_?(all_?(gather|reduce|to)|barrier|broadcast|gather|reduce|scatter)")

# The first name is from torch 2.13, which deprecates the second.
all_gather_single = getattr(torch.distributed, "all_gather_single", torch.distributed.all_gather_into_tensor)


def collectives_begun(group: Any) -> int:
    backends = {group._get_backend(device) for device in group._device_types}
    return sum(backend._get_sequence_number_for_group() for backend in backends)


def collectives_begun_in_any_group() -> int:
    return sum(map(collectives_begun, torch.distributed.distributed_c10d._world.pg_map))


def is_flattened_by_fsdp(parameter: torch.Tensor) -> bool:
    """Whether it is a shard of the first FSDP, which has no DTensors."""
    return bool(getattr(parameter, "_fsdp_flattened", False))


@contextmanager
def before_collectives(hook: Callable[[str, Any], None]) -> Iterator[None]:
    """Call `hook(name, group)` before each collective. All those of `torch.distributed` end in these methods."""
    kind = torch.distributed.ProcessGroup
    methods = {name: each for name, each in vars(kind).items() if _COLLECTIVE.match(name)}

    def hooked(group: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        hook(name, group)
        return methods[name].__get__(group)(*args, **kwargs)

    try:
        for name in methods:
            setattr(kind, name, functools.partialmethod(hooked, name))
        yield
    finally:
        for name, method in methods.items():
            setattr(kind, name, method)


def broadcast_in_buckets(tensors: list[torch.Tensor], bucket_bytes: int, source: int) -> None:
    everyone: Any = torch.distributed.group.WORLD
    torch.distributed._broadcast_coalesced(everyone, tensors, bucket_bytes, source)


def local_chunk(dtensor: Any) -> Any:
    """The `offsets` and `sizes` of this rank's part."""
    (chunk,) = dtensor.__create_chunk_list__()
    return chunk


def hide_fsdp_mark(module: nn.Module) -> None:
    vars(module).pop("_is_fsdp_managed_module", None)


def set_gather_dtype(unit: Any, dtype: torch.dtype | None) -> None:
    """Change the `param_dtype` that a module was sharded with. It must not be gathered at the time."""
    state = unit._get_fsdp_state()
    if (group := state._fsdp_param_group) is None:
        return
    group.mp_policy = dataclasses.replace(state._mp_policy, param_dtype=dtype)
    for parameter in group.fsdp_params:
        parameter.mp_policy, parameter.all_gather_outputs = group.mp_policy, []  # torch 2.16 reads each one's own
        vars(parameter).pop("_unsharded_param", None)
    group._init_mp_dtypes()


def reset_fsdp(root: Any) -> None:
    """Reset FSDP's state after an unfinished forward or backward pass, and reshard the gathered weights."""
    if hasattr(root, "reset_iter_state"):  # from torch 2.13
        root.reset_iter_state()
        return
    top = root._get_fsdp_state()
    shared, exchanges, idle = top._state_ctx, top._comm_ctx, type(top._training_state).IDLE
    for state in shared.all_states:
        state._training_state = idle
        if (group := state._fsdp_param_group) is not None:
            group.finalize_backward()
            group._training_state, group._partial_reduce_output = idle, None
            group.reshard()
    top._device_handle.synchronize()  # FSDP's own streams may still be using the buffers that are dropped next
    exchanges.all_gather_state = exchanges.reduce_scatter_state = shared.iter_forward_root = None
    exchanges.post_forward_order = []
    shared.post_backward_final_callback_queued = False
