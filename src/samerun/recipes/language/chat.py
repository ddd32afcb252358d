"""A conversation with a trained model."""

from collections.abc import Callable
from typing import Any

import torch

from samerun import ConfigError, listing
from samerun.readers import changes
from samerun.readers.conversations.types import Conversation, Turn
from samerun.recipes.language.config import Sampling
from samerun.recipes.language.encoder import Encoder
from samerun.recipes.language.generation import generate
from samerun.recipes.language.rendering import TemplateRefusal


class Chat:
    def __init__(self, encoder: Encoder, model: Any, system: str, speaker: str | None, sampling: Sampling) -> None:
        self._encoder = encoder
        self._model = model.eval()
        self._speaker = choose_speaker(speaker, encoder.reply_as)
        self._sampling = sampling
        self._turns = [Turn("system", system)] if system else []

    def reply(self, message: str, write: Callable[[str], None]) -> None:
        """`write` gets the reply piece by piece."""
        from transformers import TextStreamer

        encoder = self._encoder
        if encoder.separator is not None:  # it has learned single exchanges
            self._turns = [turn for turn in self._turns if turn.speaker == "system"]
        self._turns.append(Turn("somebody", message))  # named, so that a multi-speaker model sees speaker 1
        try:
            with changes.recording():  # a long chat is expected to lose its start
                prompt = encoder.prompt(Conversation(self._turns, "the chat"), self._sampling.max_tokens, self._speaker)
        except TemplateRefusal as refusal:
            raise ConfigError(f"The model cannot reply, since {refusal.args[0]}. Shorten it or leave it out.") from None
        streamer: Any = TextStreamer(encoder.tokenizers.reply, skip_special_tokens=True)
        chunks: list[str] = []

        def on_text(text: str, stream_end: bool = False) -> None:
            chunks.append(text if any(chunks) else text.lstrip())
            write(chunks[-1])

        streamer.on_finalized_text = on_text
        generate(self._model, [prompt], self._sampling, on_token=lambda token: streamer.put(torch.tensor([token])))
        streamer.end()
        self._turns.append(Turn(self._speaker, "".join(chunks).strip()))


def choose_speaker(speaker: str | None, reply_as: list[str]) -> str:
    if speaker is None:
        return reply_as[0] if reply_as else "assistant"
    if speaker.casefold() not in map(str.casefold, reply_as):
        known = f"It knows {listing(reply_as)}." if reply_as else "Train with data.reply_as=[NAME,NAME] to choose one."
        raise ConfigError(f"This run has not learned to reply as {speaker}. {known}")
    return speaker
