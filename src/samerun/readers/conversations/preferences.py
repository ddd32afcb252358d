"""Records that say which replies are good: a chosen and a rejected one, or one with a label."""

import itertools
from dataclasses import replace
from typing import Any, NamedTuple

from samerun.readers.conversations import chats, prompts
from samerun.readers.conversations.speakers import Speakers, encodable
from samerun.readers.conversations.types import Conversation, Turn
from samerun.readers.records import DESCRIPTIVE, Record, RecordError, note_unread

_PAIR, _LABELS, _REPLIES = ("chosen", "rejected"), ("label", "kto_tag"), ("completion", "response", "output", "answer")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}

KEYS = (*_PAIR, *_LABELS, *_REPLIES, *prompts.KEYS)


class Preference(NamedTuple):
    prompt: Conversation
    replies: list[Turn]  # the chosen and the rejected one, or the one that has the label
    label: bool | None = None


def read(record: Record, speakers: Speakers) -> Preference:
    value = record.value
    asked, label = prompts.find_key(value, prompts.KEYS), prompts.find_key(value, _LABELS)
    keys = [key for name in _PAIR if (key := prompts.find_key(value, [name]))]
    if len(keys) == 1 or not (keys or label):
        raise RecordError(f'it needs "chosen" and "rejected", or else a "label", and has {prompts.fields_of(record)}')
    verdict = None if keys else _boolean(value[label])
    keys = keys or list(filter(None, [prompts.find_key(value, _REPLIES)]))
    used = [asked, *keys, None if verdict is None else label, "input" if asked == "instruction" else None]
    note_unread(value, [*filter(None, used), *chats.CONTEXT_KEYS, *DESCRIPTIVE], "records", record.location)

    history = prompts.turns_under(asked, record) if asked else []
    sides = [prompts.turns_under(key, record, "assistant") for key in keys] or [history]
    if not all(sides):
        raise RecordError("it has no reply")
    if any(side[:-1] for side in sides):  # each has the whole chat
        history, asked = _shared_history(sides, history if keys else []), None
    elif not asked:
        history, sides = _shared_start(sides)
        asked = "chosen"
    if wrong := [side[-1].speaker for side in sides if speakers.role_of(side[-1]) != "assistant"]:
        raise RecordError(f"it ends with a turn of {wrong[0]}, where the assistant's reply should be")
    if history and speakers.role_of(history[-1]) == "assistant":
        raise RecordError("its reply follows another turn of the assistant")
    is_chat = not all(isinstance(value[key], str) for key in keys)
    prompt = prompts.conversation_of(history, record, speakers, "" if is_chat else asked or "")
    replies = [encodable([side[-1].text, side[-1].extras], record.location) for side in sides]
    return Preference(prompt, [Turn("assistant", text, extras=extras) for text, extras in replies], verdict)


def _boolean(label: object) -> bool:
    if (word := str(label).strip().lower()) not in _BOOLEANS:
        raise RecordError(f"its label is {label!r}, and must be true or false")
    return _BOOLEANS[word]


def _shared_history(sides: list[list[Turn]], given: list[Turn]) -> list[Turn]:
    """A prompt that is also `given` by itself must be part of it."""
    first, last = ([replace(turn, is_context=False) for turn in side[:-1]] for side in (sides[0], sides[-1]))
    if first != last:
        shared = len(_start_of_both(first, last))
        raise RecordError(f'the prompts of "chosen" and "rejected" differ, from turn {shared + 1} on')
    if not {turn.text.strip() for turn in given} <= {turn.text.strip() for turn in first}:
        raise RecordError("its prompt differs from the one that its replies follow")
    return first


def _shared_start(sides: list[list[Turn]]) -> tuple[list[Turn], list[list[Turn]]]:
    """Two texts with no prompt beside them start with it. A space at its end goes with the next word, as in a token."""
    prompt = "".join(_start_of_both(sides[0][0].text, sides[-1][0].text)).removesuffix(" ")
    if not prompt.strip() or len(sides) == 1:
        more = ", and the prompts that its two texts start with differ" if len(sides) > 1 else ""
        raise RecordError(f'it has no "prompt"{more}')
    return [Turn("user", prompt)], [[replace(side[0], text=side[0].text.removeprefix(prompt))] for side in sides]


def _start_of_both(one: Any, other: Any) -> list[Any]:
    return [item for item, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))]
