"""Formats in which one record is one conversation. Each reader raises `RecordError` at a malformed record."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from samerun.readers.conversations.types import Conversation, Turn
from samerun.readers.records import Record

SILENCE = "__SILENCE__"  # PersonaChat's first turn, where the assistant opens

_EXTRAS = ("tool_calls", "tool_call_id", "name", "reasoning_content")


class RecordError(Exception):
    pass


def alpaca(record: Record) -> Iterator[Conversation]:
    value = record.value
    request = "\n\n".join(filter(None, [field(value, "instruction", str), field(value, "input", str, "")]))
    earlier = field(value, "history", list, [])
    if not all(len(_texts(pair, "history")) == 2 for pair in earlier):
        raise RecordError('"history" must hold pairs of a request and a reply')
    turns = [Turn("system", field(value, "system", str, ""))]
    for asked, answered in [*earlier, (request, field(value, "output", str))]:
        turns += [Turn("user", asked), Turn("assistant", answered)]
    yield Conversation(turns, record.location, is_held_out=record.is_held_out)


def personachat(record: Record) -> Iterator[Conversation]:
    """Each utterance repeats its history. Utterances whose histories extend each other form one conversation."""
    persona = Turn("system", " ".join(_texts(field(record.value, "personality", list), "personality")))
    runs: list[list[Turn]] = [[]]
    for utterance in field(record.value, "utterances", list):
        history, candidates = (_texts(field(utterance, key, list), key) for key in ("history", "candidates"))
        if not candidates:
            raise RecordError("an utterance has no candidates, of which the last is the reply")
        if [turn.text for turn in runs[-1]] != history[: len(runs[-1])]:
            runs.append([])
        for number in range(len(runs[-1]), len(history)):
            runs[-1].append(Turn("user" if (len(history) - number) % 2 else "assistant", history[number], True))
        runs[-1].append(Turn("assistant", candidates[-1], distractors=tuple(candidates[:-1])))
    thread = persona.text + runs[0][-1].text if len(runs) > 1 else None
    for turns in runs:
        spoken = [turn for turn in turns if turn.text != SILENCE]
        yield Conversation([persona, *spoken], record.location, thread, record.is_held_out)


def field(value: Any, key: str, kind: Any, default: Any = None) -> Any:
    """`value[key]`, checked to be a `kind`. It is required unless there is a `default`."""
    if not isinstance(value, dict):
        raise RecordError(f'there is a {type(value).__name__} where an object with "{key}" should be')
    found = default if value.get(key) is None else value[key]
    if found is None:
        raise RecordError(f'"{key}" is missing')
    if kind is str and type(found) in (int, float):
        return str(found)
    if not isinstance(found, kind):
        raise RecordError(f'"{key}" cannot be a {type(found).__name__}')
    return found


def chat(key: str, role: str, content: str, record: Record) -> Iterator[Conversation]:
    """A list of turns under `key`, each with its speaker under `role` and its text under `content`."""
    items = _decoded(field(record.value, key, list | str))
    if not isinstance(items, list):
        raise RecordError(f'"{key}" must be a list')
    turns = [Turn("system", field(record.value, "system", str, ""))]
    for item in items:
        speaker = field(item, role, str).strip()
        extras = {name: item[name] for name in _EXTRAS if item.get(name)}
        if content not in item and "tool_calls" not in extras:
            raise RecordError(f'a turn of {speaker} has no "{content}"')
        said = _joined(item.get(content))
        if speaker == "function_call":  # ShareGPT's way
            speaker, said, extras = "assistant", "", {"tool_calls": [{"type": "function", "function": _decoded(said)}]}
        if "tool_calls" in extras:
            extras["tool_calls"] = [_with_arguments_decoded(call) for call in field(extras, "tool_calls", list)]
        turns.append(Turn(speaker, said, item.get("weight") == 0, extras=extras))
    tools = _decoded(record.value.get("tools")) or None
    yield Conversation(turns, record.location, is_held_out=record.is_held_out, tools=tools)


def _joined(content: Any) -> str:
    """Content is a text, or a list of parts."""
    if not isinstance(content, list):
        return str(field({"content": content}, "content", str, ""))
    if other := [part.get("type") for part in content if isinstance(part, dict) and part.get("text") is None]:
        raise RecordError(f"a turn has a part of the type {other[0]!r}, and only text can be learned from")
    return "".join(part if isinstance(part, str) else field(part, "text", str) for part in content)


def _with_arguments_decoded(call: Any) -> Any:
    """OpenAI's files have them as a string of JSON, and chat templates want the values."""
    function = field(call, "function", dict, call)
    return {"type": "function", **call, "function": function | {"arguments": _decoded(function.get("arguments", {}))}}


def _decoded(value: Any) -> Any:
    with suppress(ValueError, TypeError):
        return json.loads(value)
    return value


def _texts(items: Any, key: str) -> list[str]:
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise RecordError(f'"{key}" must be a list of texts')
    return items
