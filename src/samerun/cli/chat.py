"""`samerun chat`: a line in, a reply out."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import suppress

from samerun.base import seeds
from samerun.cli.output import show
from samerun.experiments.writer import Writer
from samerun.recipes.language.chat import Chat


def chat_command(writer: Writer, system: str, speaker: str | None) -> None:
    sampling = writer.config.sampling
    chat = Chat(writer.encoder(is_plain=False), writer.model, system, speaker, sampling)
    seed = secrets.randbits(32) if sampling.seed is None else sampling.seed  # or all chats would share train.seed
    seeds.seed(seed)
    for line in _lines():
        if line.strip():
            chat.reply(line.strip(), lambda text: show(text, end=""))
            show("")


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.decode("utf-8-sig", "replace") for line in sys.stdin.buffer)
        return
    show("Type a message. Ctrl-D ends the chat.", sys.stderr)
    with suppress(ImportError):
        import readline  # noqa: F401  (it gives `input` line editing)
    with suppress(EOFError):
        while True:
            yield input("> ")
    show("")
