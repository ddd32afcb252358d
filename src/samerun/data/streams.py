"""Reading an iterable in its one global order, and finding a position in it again."""

import copy
import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from samerun.base import seeds
from samerun.base.errors import DataError
from samerun.base.iterables import chunks
from samerun.data.batches import Bookmark, Position

_ITEMS_IN_OUTLINE = 1000


def why_replayed(stream: Any) -> str | None:
    """Why a resume has to read the stream again from its start. `None` if it can restore its state."""
    if not (hasattr(stream, "state_dict") and hasattr(stream, "load_state_dict")):
        return "it has no state_dict"
    if _has_shuffle_buffer(getattr(stream, "_ex_iterable", None)):
        return "its state_dict leaves out the samples in its shuffle buffer"
    return None


def outline(stream: Any) -> dict[str, Any]:
    """Enough of a stream's attributes to notice that a pass has counted, shuffled or drawn in them."""
    found: dict[str, Any] = {}
    for name, value in getattr(stream, "__dict__", {}).items():
        if isinstance(value, list):
            found[name] = list(map(id, value[:_ITEMS_IN_OUTLINE]))
        elif isinstance(value, np.ndarray) and value.ndim == 1:
            found[name] = value[:_ITEMS_IN_OUTLINE].tobytes()
        elif isinstance(value, int):
            found[name] = value
        elif isinstance(value, random.Random | np.random.Generator | np.random.RandomState | torch.Generator):
            found[name] = object()  # equal to nothing
    return found


def sample_batches(
    stream: Any, size: int, key: seeds.Key, start: Position, *, with_state: bool
) -> Iterator[tuple[list[Any], Bookmark | None]]:
    """The rest of a pass: each batch of samples, with a bookmark from which to find its end again."""

    def mark(offset: int) -> Bookmark | None:
        return (offset, copy.deepcopy(stream.state_dict())) if with_state else None

    offset, bookmark = start.offset, start.bookmark or mark(0)
    for batch in chunks(_open(stream, key, start), size):
        offset += len(batch)
        if len(batch) == size:  # a short batch has run the stream out, and it may have reset its state
            bookmark = mark(offset)
        yield batch, bookmark


def run_out(stream: Any, key: seeds.Key, position: Position) -> None:
    """Read from `position` to the end of its pass, which is where a stream prepares for the next."""
    for _ in _open(stream, key, position):
        pass


def _open(stream: Any, key: seeds.Key, position: Position) -> Iterator[Any]:
    restored = 0
    if position.bookmark is not None:
        restored, state = position.bookmark
        stream.load_state_dict(copy.deepcopy(state))
    samples = _read(stream, key, restored)
    reached = restored + sum(1 for _ in itertools.islice(samples, position.offset - restored))
    if reached < position.offset and not position.ends_pass:
        raise DataError(
            f"The checkpoint is {position.offset} samples into the stream, but the stream now ends after "
            f"{reached}. Resume with the data that the run started with."
        )
    return samples


def _read(stream: Any, key: seeds.Key, first_position: int) -> Iterator[Any]:
    seeds.reseed(key)
    samples = iter(stream)
    for position in itertools.count(first_position):
        seeds.reseed((*key, position))
        try:
            sample = next(samples)
        except StopIteration:
            return
        yield sample


def _has_shuffle_buffer(stage: Any) -> bool:
    """Look through the stages of a Hugging Face `IterableDataset`."""
    if stage is None:
        return False
    inner = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return "BufferShuffled" in type(stage).__name__ or any(map(_has_shuffle_buffer, inner))
