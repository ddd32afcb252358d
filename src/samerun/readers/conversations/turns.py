"""Tables with a turn in each row."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from samerun.base.errors import DataError, listing
from samerun.readers import changes
from samerun.readers.conversations.types import Conversation, Turn
from samerun.readers.records import BadRecord, Record, may_matter
from samerun.readers.tables.table import Table

# The likeliest first.
_USUAL_NAMES = {
    "conversation": "conversation_id dialogue_id dialog_id conv_id chat_id thread_id session_id conversation dialogue "
    "dialog thread session",
    "speaker": "speaker role author sender from character speaker_id user",
    "text": "text utterance content message body line",
    "order": "utterance_id utterance_idx turn_id turn_index turn order",
}


def expected_names(columns: Iterable[tuple[str, list[str]]]) -> list[str]:
    return [name for role, named in columns for name in named or _USUAL_NAMES[role].split()]


def has_speakers(table: Table, columns: Any) -> bool:
    return bool(columns.speaker) or any(map(table.find, _USUAL_NAMES["speaker"].split()))


def records(table: Table) -> Iterator[Record]:
    """For a table that has a whole conversation in each row instead."""
    for row, cells in enumerate(zip(*table.columns.values(), strict=True)):
        value = {name.casefold(): cell for name, cell in zip(table.cells, cells, strict=True) if cell}
        yield Record(value, f"{table.source}, {table.place(row)}", is_trimmed=True)


def conversations(table: Table, columns: Iterable[tuple[str, list[str]]]) -> Iterator[Conversation | BadRecord]:
    used = [_columns(table, role, named) for role, named in columns]
    ids, speakers, texts, orders = (
        list(zip(*(table.columns[name] for name in names), strict=True)) or [()] * len(table) for names in used
    )
    unread = [name for name in table.columns if not any(name in names for names in used) and may_matter(name)]
    changes.note("columns that are not read", f"{table.source}: {listing(unread)}", len(unread))
    rows: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for row in range(len(table)):
        if any(ids[row]) and any(speakers[row]):
            rows[ids[row]].append(row)
        else:
            yield BadRecord(f"{table.source}, {table.place(row)}", "its conversation or its speaker is empty")
    for members in rows.values():
        members.sort(key=lambda row: list(map(_in_natural_order, orders[row])))
        turns = [Turn(" ".join(filter(None, speakers[row])), "\n".join(filter(None, texts[row]))) for row in members]
        yield Conversation(turns, f"{table.source}, {table.place(members[0])}")


def _columns(table: Table, role: str, named: list[str]) -> list[str]:
    guessed = list(filter(None, map(table.find, _USUAL_NAMES[role].split())))[:1]
    found = [table.require(name, f"data.columns.{role} names") for name in named] or guessed
    if not found and role != "order":
        raise DataError(
            f"Cannot tell which column of {table.source} holds the {role}. It has {listing(table.columns)}. "
            f"Name it in data.columns.{role} or, if this is not a table of turns, set data.format."
        )
    return found


def _in_natural_order(cell: str) -> list[Any]:
    """So that 9 comes before 10, and 1.25 before 1.5."""
    parts = re.split(r"(\d+(?:[.,]\d+)?)", cell)
    return [float(part.replace(",", ".")) if at % 2 else part for at, part in enumerate(parts)]
