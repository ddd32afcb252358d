"""One message of a chat record as a turn, in the spellings of OpenAI, ShareGPT, Axolotl and LLaMA-Factory."""

import json
from contextlib import suppress
from typing import Any

from samerun.readers import changes
from samerun.readers.conversations.types import ALIASES, REASONING, Turn
from samerun.readers.records import Record, RecordError, field, note_unread

_WEIGHT_KEYS = ("weight", "loss_weight", "train", "training")
_REASONING_KEYS = (REASONING, "thinking", "reasoning")
_PASSED_ON = ("tool_call_id", "name")
_CALL_KEYS = ("tool_calls", "function_call")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_WEIGHT_ON_NO_REPLY = "messages not learned in spite of their weight or flag, since they are no replies"


def turn(message: Any, role: str, content: str, record: Record, is_context: bool = False) -> Turn:
    """The speaker is under `role` and the text under `content`."""
    speaker = field(message := decoded(message), role, str).strip()
    given = {key: message[key] for key in _REASONING_KEYS if isinstance(message.get(key), str)}
    weights, thoughts = weights_of(message), list(dict.fromkeys(given.values()))
    note_unread(message, {role, content, *given, *weights, *_PASSED_ON, *_CALL_KEYS}, "messages", record.location)
    calls = [call for key in _CALL_KEYS for call in _listed(message.get(key))]
    if not (content in message or calls or any(thoughts)):
        raise RecordError(f'a turn of {speaker} has no "{content}"')
    texts: list[str] = []
    for kind, said in _parts(message, content, record):
        if kind == "tool_call" or speaker == "function_call":
            calls += _listed(said)
        else:
            (thoughts if kind in _REASONING_KEYS else texts).append(said)
    extras = {key: message.get(key) for key in _PASSED_ON}
    extras |= {REASONING: "\n".join(filter(None, thoughts)), "tool_calls": [_call(each, record) for each in calls]}
    wanted, is_reply = is_wanted(weights, record), ALIASES.get(speaker.casefold(), "assistant") == "assistant"
    if wanted is not None and wanted != is_reply:
        what = "replies not learned, as their weight or flag asks" if is_reply else _WEIGHT_ON_NO_REPLY
        changes.note(what, record.location)
    extras = {key: value for key, value in extras.items() if value}
    speaker = "assistant" if speaker == "function_call" else speaker
    return Turn(speaker, "".join(texts), is_context or wanted is False, extras=extras)


def weights_of(value: dict[str, Any]) -> dict[str, float]:
    """The weights and flags of a message or a record. Any other value under such a key is left unread."""
    found = {key: decoded(str(value[key]).lower()) for key in _WEIGHT_KEYS if key in value}
    return {key: weight for key, weight in found.items() if isinstance(weight, int | float)}


def is_wanted(weights: dict[str, float], record: Record) -> bool | None:
    """`None` if there are no weights."""
    wanted = all(weight > 0 for weight in weights.values())
    if set(weights.values()) - {0, 1}:
        changes.note(f"weights that are neither 0 nor 1, and are taken as {wanted:d}", record.location)
    return wanted if weights else None


def decoded(value: Any) -> Any:
    """Files often hold a part of a record as a string of JSON."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
    return value


def structure(value: Any, record: Record) -> Any:
    """In Parquet an object has the keys of all others in its column, with nulls. Those are left out."""
    if isinstance(value, dict):
        kept = {key: each for key, each in value.items() if each is not None or not record.is_columnar}
        return {key: structure(each, record) for key, each in kept.items()}
    if record.is_columnar and isinstance(value, float) and value.is_integer():
        changes.note("whole numbers that Parquet holds as decimals, and that get a .0", record.location)
    return [structure(each, record) for each in value] if isinstance(value, list) else value


def _parts(message: dict[str, Any], content: str, record: Record) -> list[tuple[str, str]]:
    """The type and the text of each part of the content."""
    if not isinstance(message.get(content), list):
        return [("text", field(message, content, str, ""))]
    found = []
    for part in ({"text": each} if isinstance(each, str) else each for each in message[content]):
        kind = field(part, "type", str, "text")
        key = next((key for key in ("text", "value", "thinking") if part.get(key) is not None), None)
        if key is None or not (kind.endswith("text") or kind in (*_REASONING_KEYS, "tool_call")):
            raise RecordError(f"a turn has a part of the type {kind!r} that holds no text to learn from")
        note_unread(part, {"type", key}, "parts of messages", record.location)
        found.append((kind, field(part, key, str)))
    return found


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value := decoded(value) or [], list) else [value]


def _call(call: Any, record: Record) -> dict[str, Any]:
    """As chat templates take it: under "function", with its arguments decoded."""
    function = field(call := structure(decoded(call), record), "function", dict, call)
    key = next((key for key in _ARGUMENT_KEYS if key in function), "arguments")
    note_unread(call | function, {"type", "function", "name", key}, "tool calls", record.location)
    around = {name: value for name, value in call.items() if name not in ("name", key)}
    inner = {name: value for name, value in function.items() if name != key or key == "arguments"}
    return {"type": "function", **around, "function": inner | {"arguments": decoded(function.get(key)) or {}}}
