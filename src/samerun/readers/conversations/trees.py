"""Trees of replies, such as Reddit's, as conversations in which each reply is learned once."""

import html
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from samerun.base.errors import ConfigError, suggestion
from samerun.readers import changes
from samerun.readers.conversations.types import Conversation, ReadOptions, Turn
from samerun.readers.records import Record, RecordError, field

_GONE = ("[deleted]", "[removed]")
_TEXT_KEYS = ("title", "selftext", "body", "text")


class Node(NamedTuple):
    turn: Turn
    parent: Any  # a missing parent makes this node a root
    location: str


def paths(nodes: Mapping[Any, Node]) -> Iterator[Conversation]:
    """One conversation per path from a root to a leaf. Turns that an earlier path had become context only."""
    children = defaultdict(list)
    for key, node in nodes.items():
        children[node.parent if node.parent in nodes else None].append(key)
    for root in children[None]:
        thread = f"{nodes[root].turn.speaker}: {nodes[root].turn.text}"
        path: list[Turn] = []
        pending = [(root, 0)]
        while pending:
            key, depth = pending.pop()
            path[depth:] = [nodes[key].turn]
            pending += [(child, depth + 1) for child in reversed(children[key])]
            if not children[key]:
                yield Conversation(path, nodes[key].location, thread)
                path = [replace(turn, is_context=True) for turn in path]


class Forest:
    """Posts and comments from any number of files. A parent is looked for in the same file, and then in the others."""

    def __init__(self, options: ReadOptions) -> None:
        self._options = options
        self._nodes: dict[tuple[Path, str], Node] = {}
        self._subreddits: set[str] = set()

    def add(self, record: Record, path: Path) -> None:
        value, parent = record.value, field(record.value, "parent_id", str, "")
        if not any(key in value for key in _TEXT_KEYS):
            raise RecordError('it has no "body", "text" or "title"')
        self._subreddits.add(subreddit := field(value, "subreddit", str, ""))
        if self._options.subreddits and _plain(subreddit) not in map(_plain, self._options.subreddits):
            changes.note("posts and comments left out by data.subreddits", record.location)
            return
        texts = [html.unescape(field(value, key, str, "")) for key in _TEXT_KEYS]
        turn = Turn(field(value, "author", str, "[unknown]"), "\n\n".join(t for t in texts if t and t not in _GONE))
        # Reddit numbers posts and comments apart, and says which a parent is by t3_ or t1_.
        own = field(value, "id", str)
        is_reddits = re.match(r"t[13]_", parent) or (not parent and "title" in value)
        key = f"t{1 if parent else 3}_{own}" if is_reddits and not re.match(r"t[13]_", own) else own
        changes.note("posts and comments skipped, since their id repeats", record.location, (path, key) in self._nodes)
        self._nodes.setdefault((path, key), Node(turn, parent, record.location))

    def conversations(self) -> Iterator[Conversation]:
        known = set(map(_plain, self._subreddits))
        if self._subreddits and (absent := [name for name in self._options.subreddits if _plain(name) not in known]):
            hint = suggestion(absent[0], sorted(self._subreddits))
            raise ConfigError(f"data.subreddits names {absent[0]!r}, which is not in the data. {hint}")
        anywhere = {key: (path, key) for path, key in reversed(self._nodes)}

        def find(path: Path, parent: str) -> Any:
            here = [(path, key) for key in (parent, f"t3_{parent}") if (path, key) in self._nodes]
            return here[0] if here else anywhere.get(parent) or anywhere.get(f"t3_{parent}")

        nodes = {(path, key): n._replace(parent=find(path, n.parent)) for (path, key), n in self._nodes.items()}
        for place, node in nodes.items():
            if node.parent is None and self._nodes[place].parent:
                changes.note("comments taken as the start of a thread, since their parent is missing", node.location)
        for conversation in paths(nodes):
            author, wanted = conversation.turns[0].speaker, self._options.replies
            if wanted != "all":
                is_op = [turn.speaker == author and author not in _GONE for turn in conversation.turns]
                pairs = zip(conversation.turns, is_op, strict=True)
                turns = [turn if op == (wanted == "op") else replace(turn, is_context=True) for turn, op in pairs]
                conversation = replace(conversation, turns=turns)
            yield conversation


def _plain(subreddit: str) -> str:
    return subreddit.casefold().removeprefix("/").removeprefix("r/")
