"""Generating replies: a few at each evaluation, and in a conversation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from samerun.base.errors import ConfigError
from samerun.recipes.conversations.types import Turn
from samerun.recipes.dialogue.encoder import Encoder
from samerun.recipes.dialogue.packing import Batch

_TOKENS_IN_A_SAMPLE = 40


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0

    def options(self) -> dict[str, Any]:
        drawn = {"temperature": self.temperature, "top_p": self.top_p, "top_k": self.top_k}
        return {
            "max_new_tokens": self.max_tokens,
            "do_sample": self.temperature > 0,
            **(drawn if self.temperature else {}),
        }


class Chat:
    def __init__(self, encoder: Encoder, model: Any, system: str, sampling: Sampling) -> None:
        self._encoder = encoder
        self._model = model.eval()
        self._sampling = sampling
        self._turns = [Turn("system", system)] if system else []

    def reply(self, said: str, write: Callable[[str], None]) -> None:
        """`write` gets the reply piece by piece."""
        from transformers import TextStreamer

        encoder = self._encoder
        self._turns.append(Turn("somebody", said))  # with a name, so that a model of many speakers sees the first
        prompt = encoder.prompt(self._turns, min(self._sampling.max_tokens, encoder.max_length // 2))
        if len(prompt) >= encoder.max_length:
            raise ConfigError(f"The system prompt leaves none of the model's {encoder.max_length} tokens. Shorten it.")
        streamer: Any = TextStreamer(encoder.tokenizer, skip_prompt=True, skip_special_tokens=True)
        pieces: list[str] = []

        def on_text(text: str, stream_end: bool = False) -> None:
            pieces.append(text if any(pieces) else text.lstrip())
            write(pieces[-1])

        streamer.on_finalized_text = on_text
        _generate(encoder, self._model, torch.tensor(prompt), self._sampling, streamer=streamer)
        self._turns.append(Turn("assistant", "".join(pieces).strip()))


def sample_replies(encoder: Encoder, model: Any, batch: Batch) -> list[str]:
    """Each prompt, and the likeliest reply. One that was cut off ends in an ellipsis."""
    samples = []
    for prompt in batch.prompts:
        reply = _generate(encoder, model, prompt, Sampling(_TOKENS_IN_A_SAMPLE))
        cut_off = "" if reply[-1] in model.generation_config.eos_token_id else "…"
        samples.append(encoder.tokenizer.decode(prompt.tolist()) + encoder.tokenizer.decode(reply) + cut_off)
    return samples


def _generate(encoder: Encoder, model: Any, prompt: torch.Tensor, sampling: Sampling, **more: Any) -> list[int]:
    options = sampling.options() | {"max_new_tokens": min(sampling.max_tokens, encoder.max_length - len(prompt))}
    tokens = prompt[None].to(model.device)
    whole = model.generate(tokens, attention_mask=torch.ones_like(tokens), use_cache=True, **options, **more)
    return list(whole[0, len(prompt) :].tolist())
