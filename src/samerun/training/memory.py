"""`micro_batch_size="auto"`: when memory runs out, halve the micro-batch and do the same work again."""

import gc
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from samerun.base.errors import ConfigError
from samerun.parallel import shards

logger = logging.getLogger(__name__)

_SIGNS = ("out of memory", "can't allocate memory", "alloc_failed")
_ADVICE = 'To use less memory for the same result, set Runtime(micro_batch_size=...) to a smaller number or "auto".'
_STATES_PER_PARAMETER = 2  # as Adam has


class Trial:
    """Within this, running out of memory raises nothing, and only clears `has_fitted`."""

    has_fitted = True

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        ran_out = error is not None and _is_out_of_memory(error)
        self.has_fitted &= not ran_out
        return ran_out

    @contextmanager
    def room_for(self, parameters: list[torch.Tensor]) -> Iterator[None]:
        """Hold as much memory as an optimizer is likely to take for them."""
        held = []
        with self:
            held += [torch.empty_like(shards.local(p)) for p in parameters * _STATES_PER_PARAMETER if p.requires_grad]
        yield


def mark_if_repeatable(error: BaseException) -> None:
    """For a caller that has undone what it did before `error`. Only such work is ever repeated."""
    if _is_out_of_memory(error):
        error.add_note(_ADVICE)


def can_shrink(error: BaseException, size: int, what: str) -> bool:
    """Whether work that has failed with `size` samples at once may succeed with fewer."""
    notes = getattr(error, "__notes__", [])
    if _ADVICE in notes and size == 1:
        notes[notes.index(_ADVICE)] = f"Even one sample does not fit in {what}."
    return _ADVICE in notes


def halved(size: int, what: str) -> int:
    if size == 1:
        raise ConfigError(f"Even one sample does not fit in {what}. Try Runtime(shard=True, recompute=True).")
    gc.collect()
    torch.cuda.empty_cache()
    half = -(-size // 2)
    logger.warning("Out of memory in %s with %d samples at once. Going on with %d.", what, size, half)
    return half


def _is_out_of_memory(error: BaseException) -> bool:
    is_said = isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in _SIGNS)
    return is_said or isinstance(error, torch.OutOfMemoryError | MemoryError)
