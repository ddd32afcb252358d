"""A prompt and its replies as a text for people to read. The report shows each part under its heading."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from samerun.readers.conversations.types import ROLES

_ROLE = re.compile(rf"<\|({'|'.join(ROLES)}|speaker\d*)\|>", re.IGNORECASE)


def shown(parts: Iterable[tuple[str, str]]) -> str:
    """Each part is a heading and a text."""
    return "\n\n".join(f"── {heading} ──\n{text.strip()}" for heading, text in parts)


def prompt(tokenizer: Any, tokens: Sequence[int]) -> tuple[str, str]:
    """Without the template's special tokens. Those that name a role become that role's name."""
    text = tokenizer.decode(tokens)
    for token in (each.content for each in tokenizer.added_tokens_decoder.values() if each.special):
        role = _ROLE.fullmatch(token)
        text = re.sub(rf"\s*{re.escape(token)}\s*", f"\n{role[1]}: " if role else "\n", text)
    # The last line only asks for the reply.
    return "Prompt", re.sub(r"\n(assistant|model):?\s*$", "", re.sub(r"\n{3,}", "\n\n", text))


def reply(text: str, is_cut_off: bool = False, heading: str = "Reply") -> tuple[str, str]:
    return heading + ", cut off at the token limit" * is_cut_off, text
