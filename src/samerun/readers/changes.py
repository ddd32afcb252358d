"""Counting all that is skipped, cut, merged or dropped between the user's files and the model.

Code that alters data calls `note`. The notes pass through worker processes and the disk cache, so that every start
of a run reports the same ones.
"""

import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TypedDict

logger = logging.getLogger(__name__)

_MOST_SHOWN = 20


class Change(TypedDict):
    what: str
    count: int
    first: str


_recorded: ContextVar[dict[str, Change] | None] = ContextVar("changes", default=None)


def note(what: str, first: str, count: int = 1) -> None:
    """`what` is a plural such as "rows skipped, since they have no label", and `first` is where one of them is.

    Notes with the same `what` are added up. Outside `recording`, each is a warning.
    """
    if not count:
        return
    if (recorded := _recorded.get()) is None:
        logger.warning("%s", describe(Change(what=what, count=int(count), first=first)))
    else:
        recorded.setdefault(what, Change(what=what, count=0, first=first))["count"] += int(count)


def note_again(changes: Iterable[Change]) -> None:
    for change in changes:
        note(**change)


@contextmanager
def recording() -> Iterator[list[Change]]:
    """Keeps the notes of the block from any outer recording. The list is filled when the block ends."""
    recorded: dict[str, Change] = {}
    changes: list[Change] = []
    token = _recorded.set(recorded)
    try:
        yield changes
    finally:
        _recorded.reset(token)
        changes += recorded.values()


def warn(changes: Sequence[Change]) -> None:
    if changes:
        lines = [describe(change) for change in changes[:_MOST_SHOWN]]
        more = [f"{len(changes) - _MOST_SHOWN} more, which `samerun inspect` lists"] * (len(changes) > _MOST_SHOWN)
        logger.warning("The data is not all used as it was written:\n  %s", "\n  ".join(lines + more))


def describe(change: Change) -> str:
    what, count = change["what"], change["count"]
    first = re.sub(r"/[^/,:]+/\.\.(?=/)", "", change["first"]).removeprefix(f"{Path.cwd()}/")
    return f"{what[:1].upper()}{what[1:]}: {count:,} ({'first: ' * (count > 1)}{first})"
