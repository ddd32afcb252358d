"""A plain engine's position in its data, which it reads pass after pass."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from samerun.base.errors import DataError
from samerun.base.iterables import length_of
from samerun.engine.dispatcher import Dispatcher
from samerun.engine.events import DataPass

END = object()


class Cursor:
    def __init__(self) -> None:
        # A pass that was read to its last batch is usually not read again on resume. It has to be if its end
        # changes some state, as when a sampler draws from its own generator once more.
        self.rereads_whole_pass = False
        self._batches_read = 0
        self._has_ended = False
        self._rest: Iterator[Any] | None = None
        self._one_shot: Iterator[Any] | None = None  # data that is its own iterator, and so keeps its position

    def next(self, engine: Dispatcher) -> Any:
        """The next batch of this pass over `engine.state.dataloader`, or `END` from its end until `rewind`."""
        if self._rest is None and not self._has_ended:
            self._rest = self._open(engine, engine.state.dataloader)
        batch = END if self._rest is None else next(self._rest, END)
        if batch is not END:
            self._batches_read += 1
        elif self._batches_read:
            self._has_ended, self._rest = True, None
        else:
            raise DataError(
                f"The data yielded no batch after {engine.state.iteration} iterations. A generator can be "
                "read only once: pass a list, a DataLoader or another object that can be iterated again."
            )
        return batch

    def rewind(self) -> None:
        self._batches_read, self._has_ended, self._rest = 0, False, None

    def close(self) -> None:
        """Let go of the iterator and its workers, and keep the position."""
        self._rest = None

    def state_dict(self) -> dict[str, Any]:
        return {"batches_read": self._batches_read, "pass_has_ended": self._has_ended}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._batches_read, self._has_ended, self._rest = (
            saved["batches_read"],
            saved.get("pass_has_ended", False),
            None,
        )

    def _open(self, engine: Dispatcher, data: Iterable[Any] | None) -> Iterator[Any] | None:
        if self._batches_read == length_of(data) and not self.rereads_whole_pass:
            return None
        engine.fire_event(DataPass.STARTED, self._batches_read > 0)
        rest = itertools.repeat(None) if data is None else iter(data)
        if rest is not self._one_shot:
            next(itertools.islice(rest, self._batches_read, self._batches_read), None)
        self._one_shot = rest if rest is data else None
        engine.fire_event(DataPass.CAUGHT_UP)
        return rest
