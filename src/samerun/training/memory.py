"""`micro_batch_size="auto"`: when memory runs out, halve the micro-batch and do the same work again."""

import gc
import logging
from collections.abc import Callable
from typing import TypeVar

import torch

logger = logging.getLogger(__name__)

T = TypeVar("T")

_SIGNS = ("out of memory", "can't allocate memory", "alloc_failed")
_ADVICE = 'To use less memory for the same result, set Runtime(micro_batch_size=...) to a smaller number or "auto".'


def mark_if_repeatable(error: BaseException) -> None:
    """For a caller that has undone what it did before `error`. Only such work is ever repeated."""
    is_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
    if is_memory or (isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _SIGNS)):
        error.add_note(_ADVICE)


def until_it_fits(work: Callable[[], T], size: Callable[[], int], shrink: Callable[[int], None], what: str) -> T:
    while True:
        try:
            return work()
        except Exception as error:
            if _ADVICE not in getattr(error, "__notes__", ()):
                raise
            if size() == 1:
                error.__notes__[error.__notes__.index(_ADVICE)] = f"Even one sample does not fit in {what}."
                raise
        # Outside the `except`, whose traceback keeps the failed attempt's tensors alive.
        gc.collect()
        torch.cuda.empty_cache()
        half = -(-size() // 2)
        logger.warning("Out of memory in %s with %d samples at once. Going on with %d.", what, size(), half)
        shrink(half)
