"""Global batches, their micro-batches, and positions in the data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from samerun.base import nested
from samerun.base.seeds import Key
from samerun.parallel.layout import Imbalance

Bookmark = tuple[int, Any]  # an offset in a stream, and the stream's state_dict there


class Position(NamedTuple):
    """A place between two batches. It is global, so it means the same on any layout."""

    pass_number: int = 0  # passes over the data before this one
    offset: int = 0  # samples consumed in this pass, or batches where the data makes its own
    ends_pass: bool = False
    bookmark: Bookmark | None = None
    needs_earlier_passes: bool = False  # a stream without state has been seen to change itself in a pass


class Order(NamedTuple):
    """What is to be read for one step: indices into a dataset, or the samples of a stream."""

    step: int
    items: Sequence[Any]
    pass_number: int
    start: int  # the position of the first item in its pass
    after: Position
    micro_batch_size: int | None


@dataclass
class MicroBatch:
    data: Any
    size: int
    samples: Sequence[Any]  # dataset indices, or positions in a stream
    key: Key  # seeds whatever is drawn while it runs
    position: int  # orders the micro-batches of all ranks and steps
    imbalance: Imbalance | None = None


@dataclass
class GlobalBatch:
    micro_batches: list[MicroBatch]  # those assigned to this rank
    size: int  # on all ranks together
    parts: int  # the micro-batches of all ranks together
    after: Position
    largest_part: int
    order: Order | None = None  # kept only if the batch may have to be read again

    def joined(self) -> Any:
        """This rank's samples as one batch."""
        parts = self.micro_batches
        if len(parts) <= 1:
            return parts[0].data if parts else None
        return nested.concatenate([part.data for part in parts], [part.size for part in parts])

    def pin_memory(self) -> "GlobalBatch":
        for part in self.micro_batches:
            part.data = nested.map_leaves(_pin, part.data)
        return self


def _pin(leaf: Any) -> Any:
    return leaf.pin_memory() if hasattr(leaf, "pin_memory") and getattr(leaf, "is_cpu", True) else leaf
