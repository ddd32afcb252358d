"""Finding the parts of a conversation that a chat template has left out or altered."""

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from samerun.readers.conversations.types import REASONING

Message = dict[str, Any]

TEXT, THOUGHT, CALLS = "the text of a reply", "reasoning", "tool calls"
THINK, END_THINK = "<think>", "</think>"

_TEXT_OF = {"system": "a system prompt", "user": "the text of a request", "assistant": TEXT, "tool": "tool results"}
# These survive JSON, XML and Python escapes.
_WORDS = re.compile(r"\w+|[^\x00-\x7f\s]")


class Part(NamedTuple):
    kind: str
    text: str
    is_data: bool = False  # then a template writes it in a syntax of its own


class Faults(NamedTuple):
    """Each lists kinds of parts."""

    lost: list[str]
    altered: list[str]


def split_thought(message: Message) -> tuple[str, str]:
    """A reply's reasoning and its answer. The reasoning is in a field, or in the text before a closing think tag."""
    content = message["content"]
    if message.get(REASONING) or END_THINK not in content:
        return message.get(REASONING, ""), content
    thought, _, answer = content.lstrip().removeprefix(THINK).partition(END_THINK)
    return thought.strip(), answer.lstrip("\n")


def of_reply(reply: Message, rendered: str) -> Faults:
    thought, parts = Part(THOUGHT, split_thought(reply)[0].strip()), list(_parts(reply))
    start = _end(thought, rendered, 0)  # the rest follows the thought, and must not be mistaken for it
    lost = [part.kind for part in parts if _end(part, rendered, start or 0) is None]
    if start is None or (lost and all(_end(part, rendered, 0) is not None for part in parts)):
        lost = [THOUGHT, *(part.kind for part in parts if _end(part, rendered, 0) is None)]
    return Faults(lost, [part.kind for part in (thought, *parts) if not part.is_data and part.text not in rendered])


def of_prompt(history: list[Message], rendered: str) -> Faults:
    """Earlier reasoning, also that before a tool call, may be left out. It is learned in its own reply."""
    faults, start = Faults([], []), 0
    for message in history:
        # Searching in order keeps a short text from being found elsewhere. Only a system prompt may be moved.
        is_system = message["role"] == "system"
        parts = [part for part in _parts(message) if part.kind != TEXT or "tool_calls" not in message]
        ends = [_end(part, rendered, 0 if is_system else start) for part in parts]
        faults.lost.extend(part.kind for part, end in zip(parts, ends, strict=True) if end is None)
        start = start if is_system else max(filter(None, ends), default=start)
    newest = [part for message in (history[-1:] if history[2:] else history) for part in _parts(message)]
    faults.altered.extend(part.kind for part in newest if not part.is_data and part.text not in rendered)
    return faults


def marked(messages: list[Message]) -> list[Message]:
    """Gives each call and result a word of its own. Their real words often recur, as a tool's name does in a reply."""

    def with_marks(at: int, message: Message) -> Message:
        calls = [
            call | {"function": call["function"] | {"name": f"{call['function'].get('name')}_mark{at}x{number}x"}}
            for number, call in enumerate(message.get("tool_calls", ()))
        ]
        result = {"content": f"{message['content']} mark{at}x"} if message["role"] == "tool" else {}
        return message | result | ({"tool_calls": calls} if calls else {})

    return list(itertools.starmap(with_marks, enumerate(messages)))


def lists_tools(tools: list[Any], rendered: str) -> bool:
    described = [tool.get("function", tool) for tool in tools if isinstance(tool, dict)]
    return all(str(each.get("name", "")) in rendered for each in described if isinstance(each, dict))


def _parts(message: Message) -> Iterator[Part]:
    role = message["role"]
    if text := split_thought(message)[1] if role == "assistant" else message["content"]:
        yield Part(_TEXT_OF[role], text, role == "tool")
    for call in message.get("tool_calls", ()):
        function = call["function"]
        yield from (Part(CALLS, each, True) for each in _strings([function.get("name"), function["arguments"]]))


def _strings(value: Any) -> Iterator[str]:
    """The keys, texts and whole numbers in it. Templates spell the rest in too many ways."""
    if type(value) in (str, int):
        yield str(value)
    elif isinstance(value, dict | list):
        for each in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _strings(each)


def _end(part: Part, rendered: str, start: int) -> int | None:
    """Where the part ends in the text, if all of its words are there in order."""
    if (at := rendered.find(text := part.text.strip(), start)) >= 0:
        return at + len(text)
    for word in _WORDS.findall(text):
        if (start := rendered.find(word, start)) < 0:
            return None
        start += len(word)
    return start
