"""Formats in which one record is one conversation. Each reader raises `RecordError` at a malformed record."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from samerun.readers import changes
from samerun.readers.conversations import messages
from samerun.readers.conversations.types import Conversation, Turn
from samerun.readers.records import DESCRIPTIVE, Record, RecordError, field, note_unread

SILENCE = "__SILENCE__"  # PersonaChat's first turn, where the assistant opens
PAIRS = (("prompt", "completion"), ("prompt", "response"), ("question", "answer"), ("input", "output"))

_VERDICTS = ("label", "kto_tag")  # in unpaired preferences, false marks a bad reply
_FOR_THE_TEMPLATE = ("tools", "chat_template_kwargs")
CONTEXT_KEYS = ("system", *_FOR_THE_TEMPLATE)


def chat(key: str, role: str, content: str, record: Record) -> Iterator[Conversation]:
    """A list of turns under `key`, each with its speaker under `role` and its text under `content`."""
    items = messages.decoded(field(record.value, key, list | str))
    if not isinstance(items, list):
        raise RecordError(f'"{key}" must be a list')
    yield _conversation([messages.turn(item, role, content, record) for item in items], {key, *DESCRIPTIVE}, record)


def completions(record: Record) -> Iterator[Conversation]:
    """A prompt and its completion, each a text or a list of messages. Replies in the prompt are only context."""
    keys = max(PAIRS, key=lambda pair: sum(field(record.value, key, object, ()) != () for key in pair))
    turns: list[Turn] = []
    for key, speaker in zip(keys, ("user", "assistant"), strict=True):
        if isinstance(given := field(record.value, key, object), list):
            turns += [messages.turn(item, "role", "content", record, speaker == "user") for item in given]
        else:
            turns.append(Turn(speaker, field(record.value, key, str)))
    is_plain = keys == PAIRS[0] and not any(isinstance(record.value[key], list) for key in keys)
    yield replace(_conversation(turns, set(keys), record), is_plain=is_plain and not record.is_trimmed)


def alpaca(record: Record) -> Iterator[Conversation]:
    value = record.value
    request = "\n\n".join(filter(None, [field(value, "instruction", str), field(value, "input", str, "")]))
    earlier = field(value, "history", list, [])
    if not all(len(_texts(pair, "history")) == 2 for pair in earlier):
        raise RecordError('"history" must hold pairs of a request and a reply')
    exchanges = [*earlier, (request, field(value, "output", str))]
    turns = [Turn(*each) for pair in exchanges for each in zip(("user", "assistant"), pair, strict=True)]
    yield _conversation(turns, {"instruction", "input", "history", "output"}, record)


def personachat(record: Record) -> Iterator[Conversation]:
    """Each utterance repeats its history. Utterances whose histories extend each other form one conversation."""
    persona = Turn("system", " ".join(_texts(field(record.value, "personality", list), "personality")))
    note_unread(record.value, {"personality", "utterances"}, "records", record.location)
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


def _conversation(turns: list[Turn], read: set[str], record: Record) -> Conversation:
    """Adds what any record may have beside its turns."""
    value = record.value
    verdicts = {key: word for key in _VERDICTS if (word := str(value.get(key)).lower()) in ("true", "false")}
    weights = messages.weights_of(value)
    note_unread(value, {*read, *verdicts, *weights, *CONTEXT_KEYS}, "records", record.location)
    if "false" in verdicts.values() or messages.is_wanted(weights, record) is False:
        changes.note("records not learned, as their label or weight asks", record.location)
        turns = [replace(turn, is_context=True) for turn in turns]
    return with_context(turns, record)


def with_context(turns: list[Turn], record: Record) -> Conversation:
    """With the record's system prompt, its tools and its options for the chat template."""
    value = record.value
    extras = {key: messages.structure(messages.decoded(value.get(key)), record) or None for key in _FOR_THE_TEMPLATE}
    tools = list(map(messages.decoded, field(extras, "tools", list, []))) or None
    options = field(extras, "chat_template_kwargs", dict, {})
    turns = [Turn("system", field(value, "system", str, "")), *turns]
    return Conversation(turns, record.location, None, record.is_held_out, tools, options, is_exact=True)


def _texts(items: Any, key: str) -> list[str]:
    if not isinstance(items, list) or not all(isinstance(item, str) for item in items):
        raise RecordError(f'"{key}" must be a list of texts')
    return items
