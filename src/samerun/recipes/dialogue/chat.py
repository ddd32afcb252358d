"""A conversation with a trained model."""

from collections.abc import Callable
from typing import Any

from samerun import ConfigError, listing
from samerun.readers.conversations.types import Turn
from samerun.recipes.language.generation import Sampling, generate

from .encoder import Encoder


class Chat:
    def __init__(self, encoder: Encoder, model: Any, system: str, speaker: str | None, sampling: Sampling) -> None:
        self._encoder = encoder
        self._model = model.eval()
        self._speaker = _choose_speaker(speaker, encoder.options.reply_as)
        self._sampling = sampling
        self._turns = [Turn("system", system)] if system else []

    def reply(self, message: str, write: Callable[[str], None]) -> None:
        """`write` gets the reply piece by piece."""
        from transformers import TextStreamer

        encoder = self._encoder
        if encoder.separator is not None:  # it has learned single exchanges
            self._turns = [turn for turn in self._turns if turn.speaker == "system"]
        self._turns.append(Turn("somebody", message))  # named, so that a multi-speaker model sees speaker 1
        prompt = encoder.prompt(self._turns, min(self._sampling.max_tokens, encoder.max_length // 2), self._speaker)
        if len(prompt) >= encoder.max_length:
            raise ConfigError(f"The system prompt leaves none of the model's {encoder.max_length} tokens. Shorten it.")
        streamer: Any = TextStreamer(encoder.tokenizers.reply, skip_prompt=True, skip_special_tokens=True)
        chunks: list[str] = []

        def on_text(text: str, stream_end: bool = False) -> None:
            chunks.append(text if any(chunks) else text.lstrip())
            write(chunks[-1])

        streamer.on_finalized_text = on_text
        generate(self._model, prompt, self._sampling, streamer)
        self._turns.append(Turn(self._speaker, "".join(chunks).strip()))


def _choose_speaker(speaker: str | None, reply_as: list[str]) -> str:
    if speaker is None:
        return reply_as[0] if reply_as else "assistant"
    if speaker.casefold() not in map(str.casefold, reply_as):
        known = f"It knows {listing(reply_as)}." if reply_as else "Train with data.reply_as=[NAME,NAME] to choose one."
        raise ConfigError(f"This run has not learned to reply as {speaker}. {known}")
    return speaker
