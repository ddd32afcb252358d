"""The types that every conversation format is read into."""

from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

Format = Literal[
    "personachat", "parlai", "messages", "sharegpt", "alpaca", "completions", "dailydialog", "table", "irc", "tree"
]
Role = Literal["user", "assistant", "system", "drop"]

ROLES = ("user", "assistant", "system", "tool")
ALIASES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython"), "tool"),
    "developer": "system",
    **{role: role for role in ROLES},
}
REASONING = "reasoning_content"  # its key among a turn's extras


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
    tools: list[Any] | None = None
    template_options: dict[str, Any] = field(default_factory=dict)  # a record's chat_template_kwargs
    is_exact: bool = False  # white space around its texts is theirs, and no padding
    is_plain: bool = False  # a text and its continuation, rather than a chat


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
