"""What every format is read into, and the keys that say how."""

from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import Field

from samerun.recipes.section import Names, Section

Format = Literal["personachat", "parlai", "messages", "sharegpt", "alpaca", "dailydialog", "table", "irc", "tree"]

ROLES = ("user", "assistant", "system", "tool")


@dataclass(frozen=True)
class Turn:
    speaker: str  # one of ROLES, or a name
    text: str
    is_context: bool = False  # it is not learned here, whoever says it
    distractors: tuple[str, ...] = ()
    extras: dict[str, Any] = field(default_factory=dict)  # tool calls and the like, as chat templates take them


@dataclass(frozen=True)
class Conversation:
    turns: list[Turn]  # a persona is a turn of the system
    place: str  # its file and line
    thread: str | None = None  # the paths through one tree of replies share this, and count as one conversation
    is_held_out: bool = False  # by the file itself
    tools: Any = None


class Columns(Section):
    conversation: Names = Field(default=[])
    """Of a table: the columns that say which conversation a turn is in; [] guesses."""
    speaker: Names = Field(default=[])
    """The columns that say who speaks."""
    text: Names = Field(default=[])
    """The columns that say what is said."""
    order: Names = Field(default=[])
    """The columns to sort turns by; [] guesses, or keeps the order of the file."""


class Reading(Section):
    format: Format | None = None
    """personachat, parlai, messages, sharegpt, alpaca, dailydialog, table, irc or tree; null detects it."""
    encoding: str | None = None
    """Of a text file; null reads UTF-8, UTF-16, UTF-32 and Windows-1252."""
    columns: Columns = Columns()
    roles: dict[str, Literal["user", "assistant", "system", "drop"]] = Field(default={})
    """Speaker to user, assistant, system or drop."""
    reply_as: Names = Field(default=[])
    """The speakers whose replies are learned; [] is the assistant or, where there is none, everybody."""
    subreddits: Names = Field(default=[])
    """Of comment trees: the subreddits to read; [] is all."""
    replies: Literal["all", "op", "not_op"] = "all"
    """Of comment trees: learn all replies, those of the post's author, or those of the others."""
    on_error: Literal["stop", "skip"] = "stop"
    """At a bad record: stop, or skip and count it."""
