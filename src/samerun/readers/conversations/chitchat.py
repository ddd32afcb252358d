"""The demo data of `dialogue`: real chats, from the chitchat-dataset package."""

import importlib.util
import itertools
import json
import re
from pathlib import Path

from samerun.base.errors import ConfigError, install_hint
from samerun.base.files import write_text, writing

_CHATS, _TURNS, _LONGEST_TURN = 200, 10, 200
# Offensive words, and personal data: links, addresses and long numbers.
_UNSUITABLE = re.compile(
    r"https?:|www\.|\.com|@|\d{3}\D?\d{4}|fuck|shit|bitch|\b(ass|asshole|cunt|dick|cock|damn\w*|hell|crap\w*|piss\w*|"
    r"slut\w*|whore\w*|sex\w*|porn\w*|rap(e|ed|ist)|nigg\w*|fag\w*|retard\w*|nazi\w*|kill\w*|suicid\w*|drugs?|wtf)\b",
    re.IGNORECASE,
)


def write_demo(folder: Path) -> Path:
    """Writes the first turns of the longer chats to a file in the `messages` format."""
    package = importlib.util.find_spec("chitchat_dataset")
    if package is None or package.origin is None:
        raise ConfigError(f"Name your conversations in data.train. The demo's are in a package. {install_hint('text')}")
    chats = json.loads(Path(package.origin).with_name("dataset.json").read_bytes()).values()
    openings = ([" ".join(each["text"] for each in turn) for turn in chat["messages"][:_TURNS]] for chat in chats)
    suitable = (turns for turns in openings if len(turns) == _TURNS and all(map(_is_suitable, turns)))
    records = (
        {"messages": [{"role": ("user", "assistant")[at % 2], "content": said} for at, said in enumerate(turns)]}
        for turns in itertools.islice(suitable, _CHATS)
    )
    with writing(folder):
        write_text(path := folder / "chitchat.jsonl", "".join(json.dumps(record) + "\n" for record in records))
    return path


def _is_suitable(said: str) -> bool:
    return 0 < len(said.strip()) <= _LONGEST_TURN and not _UNSUITABLE.search(said)
