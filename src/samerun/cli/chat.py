"""`samerun chat`: a line in, a reply out."""

import secrets
import sys
from collections.abc import Iterator
from contextlib import suppress

from samerun.base import seeds
from samerun.cli.output import show
from samerun.experiments.trained import TrainedRun
from samerun.recipes.language.generation import Sampling


def chat_command(trained: TrainedRun, system: str, speaker: str | None, sampling: Sampling, seed: int | None) -> None:
    chat = trained.chat(system, speaker, sampling)
    seeds.seed(secrets.randbits(32) if seed is None else seed)  # or every chat would start from train.seed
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
