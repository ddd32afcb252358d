"""The types that every conversation format is read into."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

Format = Literal["personachat", "parlai", "messages", "sharegpt", "alpaca", "dailydialog", "table", "irc", "tree"]
Role = Literal["user", "assistant", "system", "drop"]

ROLES = ("user", "assistant", "system", "tool")


@dataclass(frozen=True)
class Turn:
    speaker: str  # one of ROLES, or a name
    text: str
    is_context: bool = False  # never a training target, whoever says it
    distractors: tuple[str, ...] = ()
    extras: dict[str, Any] = field(default_factory=dict)  # tool calls and the like, as chat templates take them


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]  # a persona is a system turn
    location: str  # its file and line
    thread: str | None = None  # the paths through one tree of replies share this, and count as one conversation
    is_held_out: bool = False  # by the file's own validation split
    tools: Any = None


class ReadOptions(Protocol):
    """The keys under `data` that say how to read conversations. A recipe's config gives their defaults and help."""

    format: Format | None
    encoding: str | None
    columns: Any  # yields each of "conversation", "speaker", "text" and "order" with its column names
    roles: dict[str, Role]
    reply_as: list[str]
    subreddits: list[str]
    replies: Literal["all", "op", "not_op"]
    on_error: Literal["stop", "skip"]
