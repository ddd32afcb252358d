"""Restricting torch to kernels that give the same bits every time."""

import functools
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch

from samerun.base import torch_compat
from samerun.base.errors import ConfigError

logger = logging.getLogger(__name__)

Deterministic = bool | Literal["auto"]

_NO_KERNEL = re.compile(
    r"(.+?) (does not have a deterministic implementation|defaults to a non-deterministic algorithm)"
)


@contextmanager
def deterministic_kernels(setting: Deterministic, device: torch.device, reported: set[str]) -> Iterator[None]:
    """Under "auto", an operation with no deterministic kernel still runs, with one warning, and joins `reported`."""
    was_on = torch.are_deterministic_algorithms_enabled()
    only_warned = torch.is_deterministic_algorithms_warn_only_enabled()
    if not setting or (setting == "auto" and device.type == "cpu"):
        yield
        return
    is_strict = setting != "auto" or (was_on and not only_warned)  # keep a strict mode that the script has set
    with ExitStack() as stack:
        stack.callback(torch.use_deterministic_algorithms, was_on, warn_only=only_warned)
        torch.use_deterministic_algorithms(True, warn_only=not is_strict)
        stack.enter_context(_switched_off(torch.backends.cudnn, "benchmark"))  # it picks kernels by timing
        stack.enter_context(_switched_off(torch.utils.deterministic, "fill_uninitialized_memory"))  # filling is slow
        if not is_strict:
            _make_attention_backward_strict()
            stack.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
            torch.backends.cuda.enable_cudnn_sdp(False)
            stack.enter_context(_reporting_missing_kernels(reported))
        yield


@contextmanager
def refusing_other_kernels() -> Iterator[None]:
    """Explain torch's error for an operation with no deterministic kernel, whose own advice does not apply."""
    try:
        yield
    except RuntimeError as error:
        if not (match := _NO_KERNEL.match(str(error))):
            raise
        raise ConfigError(
            f"{match[1]} has no deterministic kernel on this device, so bitwise=True cannot hold. "
            "Replace that operation, or train without bitwise."
        ) from error


@contextmanager
def using_threads(count: int | None) -> Iterator[None]:
    """A kernel on the CPU splits its sums among torch's threads, so their number changes bits."""
    before = torch.get_num_threads()
    with ExitStack() as stack:
        if count is not None and count != before:
            stack.callback(torch.set_num_threads, before)
            torch.set_num_threads(count)
        yield


@contextmanager
def _switched_off(owner: Any, flag: str) -> Iterator[None]:
    before = getattr(owner, flag)
    setattr(owner, flag, False)
    try:
        yield
    finally:
        setattr(owner, flag, before)


@contextmanager
def _reporting_missing_kernels(reported: set[str]) -> Iterator[None]:
    show_others = warnings.showwarning

    def show(message: Warning | str, *origin: Any) -> None:
        if not (match := _NO_KERNEL.match(str(message))):
            show_others(message, *origin)
        elif match[1] not in reported:
            reported.add(match[1])
            logger.warning(
                "%s has no deterministic kernel on this device, so a resumed run will match an unbroken one only to "
                "rounding. Replace that operation, or accept this with Runtime(deterministic=False).",
                match[1],
            )

    with warnings.catch_warnings():
        warnings.filterwarnings("always", _NO_KERNEL.pattern)
        warnings.showwarning = show  # type: ignore[assignment]
        yield


@functools.cache
def _make_attention_backward_strict() -> Any:
    """Switch on strict mode just around fused attention's backward, which is deterministic only in that mode.

    Strict mode throughout would end the run at the first non-deterministic operation, since one rank cannot retry
    while the others wait in a collective. The override lasts while the cache holds the returned library.
    """
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # torch warns when a kernel is overridden
        for name in torch_compat.FUSED_ATTENTION_BACKWARDS if torch.backends.cuda.is_built() else ():
            kernel = functools.partial(_call_strictly, torch.library.get_kernel(name, "CUDA"))
            library.impl(name, kernel, "CUDA", with_keyset=True)
    return library


def _call_strictly(kernel: Any, *args: Any, **kwargs: Any) -> Any:
    mode = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error" if mode else "default")
    try:
        return kernel.call_boxed(*args, **kwargs)
    finally:
        torch.set_deterministic_debug_mode(mode)
