"""Plain-text formats: ParlAI, DailyDialog and IRC logs."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from samerun.readers import changes
from samerun.readers.conversations import trees
from samerun.readers.conversations.chats import SILENCE
from samerun.readers.conversations.types import Conversation, Turn
from samerun.readers.records import BadRecord

END_OF_UTTERANCE = "__eou__"
PARLAI_LINE = re.compile(r"\s*(\d+)\s+(?:(your|partner's) persona:(.*)|([^\t]*)\t(.*))")
IRC_LINE = re.compile(r"\s*(?:\[[\d:/ T.-]+]|[\d:]{5,8})\s+(?:<[ @+]?([^>]+)>|\* (\S+))\s?(.*)")
LINK_LINE = re.compile(r"\s*(\d+)\s+(\d+)\s+-\s*")

Lines = Iterable[str]


def parlai(lines: Lines, path: Path) -> Iterator[Conversation | BadRecord]:
    """Each line is numbered, from 1 in each conversation: a persona, or a text, a reply, a reward and candidates."""
    persona: list[str] = []
    turns: list[Turn] = []
    location = ""
    for number, line in _numbered(lines):
        match = PARLAI_LINE.fullmatch(line)
        if match is None:
            yield BadRecord(f"{path}, line {number}", "it is neither a numbered persona nor a text, a tab and a reply")
            continue
        if match[1] == "1" or not location:
            if turns:
                yield Conversation([Turn("system", " ".join(persona)), *turns], location)
            persona, turns, location = [], [], f"{path}, line {number}"
        if match[2] == "your":
            persona.append(match[3].strip())
        elif match[2]:
            changes.note("lines of the partner's persona, which are left out", f"{path}, line {number}")
        else:
            reply, _, candidates = (each.strip() for each in [*match[5].split("\t"), "", ""][:3])
            others = tuple(each for each in candidates.split("|") if each and each != reply)
            turns += [Turn("user", match[4])] * (match[4] != SILENCE) + [Turn("assistant", reply, distractors=others)]
    if turns:
        yield Conversation([Turn("system", " ".join(persona)), *turns], location)


def dailydialog(lines: Lines, path: Path) -> Iterator[Conversation | BadRecord]:
    """Two people, A and B, take turns."""
    for number, line in _numbered(lines):
        location, texts = f"{path}, line {number}", filter(str.strip, line.split(END_OF_UTTERANCE))
        if END_OF_UTTERANCE in line:
            yield Conversation([Turn("AB"[at % 2], said) for at, said in enumerate(texts)], location)
        else:
            yield BadRecord(location, f"it has no {END_OF_UTTERANCE} between its turns")


def irc(lines: Lines, path: Path, links: Lines | None) -> Iterator[Conversation]:
    """Reply trees if there are links, else one long conversation. Joins and quits are left out."""
    turns = {}
    for number, line in _numbered(lines):
        if match := IRC_LINE.fullmatch(line):
            turns[number - 1] = Turn(match[1] or match[2], match[3] if match[1] else f"/me {match[3]}")
        else:
            changes.note("lines left out, since they are no messages", f"{path}, line {number}")
    if links is None:
        yield Conversation(list(turns.values()), f"{path}, line 1")
        return
    pairs = sorted(sorted(map(int, match.groups())) for match in map(LINK_LINE.fullmatch, links) if match)
    parents = {child: parent for parent, child in pairs if parent != child}  # with several parents, the latest wins
    nodes = {
        at: trees.Node(turns[at], parents.get(at), f"{path}, line {at + 1}")
        for at in sorted({*parents, *parents.values()} & turns.keys())
    }
    if unlinked := turns.keys() - nodes.keys():
        changes.note("messages left out, since no link names them", f"{path}, line {min(unlinked) + 1}", len(unlinked))
    yield from trees.paths(nodes)


def _numbered(lines: Lines) -> Iterator[tuple[int, str]]:
    return ((number, line) for number, line in enumerate(lines, 1) if line.strip())
