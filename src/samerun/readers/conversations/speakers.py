"""Bringing a conversation to one form: each speaker under one name, and each text fit for a tokenizer."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from samerun.readers import changes, text
from samerun.readers.conversations.types import ALIASES, REASONING, Conversation, Turn
from samerun.readers.records import RecordError

_SPEAKERS_KEPT = 1000


class Speakers:
    def __init__(self, roles: Mapping[str, str], reply_as: Iterable[str] = ()) -> None:
        self.seen: set[str] = set()  # those that the options name, and enough others to suggest a spelling
        self._named = {name.casefold() for name in (*roles, *reply_as)}
        self._roles = ALIASES | {speaker.casefold(): role for speaker, role in roles.items()}

    def role_of(self, turn: Turn) -> str | None:
        return self._roles.get(turn.speaker.casefold())

    def with_known_roles(self, conversation: Conversation) -> Conversation:
        if unknown := [turn.speaker for turn in conversation.turns if turn.speaker.casefold() not in self._roles]:
            raise RecordError(
                f"the role {unknown[0]!r} is not known. Say what it is, as in data.roles.{unknown[0]}=user"
            )
        return conversation

    def normalised(self, conversation: Conversation) -> Conversation:
        turns, spellings, place = [], dict[str, str](), conversation.location
        for turn in conversation.turns:
            name = turn.speaker.casefold()
            if len(self.seen) < _SPEAKERS_KEPT or name in self._named:
                self.seen.add(turn.speaker)
            speaker = self._roles.get(name) or spellings.setdefault(name, turn.speaker)
            is_new = not (turn.is_context and conversation.thread)  # the paths through a tree share turns
            if speaker == "drop":
                changes.note("turns left out by data.roles", place, is_new)
            elif not (turn.text.strip() or speaker == "tool" or turn.extras.keys() & {"tool_calls", REASONING}):
                changes.note("turns left out, since they are empty or deleted", place, is_new and speaker != "system")
            else:
                if is_new and spellings.get(name, turn.speaker) != turn.speaker:
                    changes.note("turns given to a speaker whose name differs only in case", f"{place}: {speaker}")
                said, extras = encodable(
                    [turn.text if conversation.is_exact else _clean(turn.text), turn.extras], place
                )
                distractors = tuple(filter(None, map(_clean, turn.distractors)))
                turns.append(Turn(speaker, said, turn.is_context, distractors, extras))
        tools, options = encodable([conversation.tools, conversation.template_options], place)
        return replace(conversation, turns=turns, tools=tools, template_options=options)


def _clean(content: str) -> str:
    return text.sanitised(content).strip()


def encodable(value: Any, location: str) -> Any:
    """JSON allows half of a surrogate pair, and tokenizers do not."""
    if isinstance(value, str) and not value.isascii():
        value, count = text.LONE_SURROGATE.subn("\ufffd", value)
        changes.note("broken characters, which are replaced by \ufffd", location, count)
    elif isinstance(value, dict):
        value = {key: encodable(each, location) for key, each in value.items()}
    return [encodable(each, location) for each in value] if isinstance(value, list) else value
