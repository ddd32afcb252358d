"""Generated replies in evaluation: a few to read, and all of them for word F1."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from samerun.metrics import Metric
from samerun.recipes.language import samples
from samerun.recipes.language.config import Sampling
from samerun.recipes.language.generation import generate
from samerun.recipes.language.packing import Batch
from samerun.recipes.language.pretrained import Tokenizers

_ARTICLES = {"a", "an", "the"}


@dataclass(frozen=True)
class Scorer:
    tokenizers: Tokenizers
    max_tokens: int

    def __call__(self, model: Any, batch: Batch) -> dict[str, Any]:
        """Each reply is generated from the true history."""
        spans = [(example.tokens, reply) for example in batch.examples for reply in example.replies()]
        replies = generate(
            model, [tokens[: span.start] for tokens, span in spans], Sampling(max_tokens=self.max_tokens)
        )
        scores = [
            word_f1(*self.tokenizers.reply.batch_decode([reply.tokens, tokens[span]], skip_special_tokens=True))
            for reply, (tokens, span) in zip(replies, spans, strict=True)
        ]
        return {"word_f1": scores, "cut_off": sum(reply.is_cut_off for reply in replies)}

    def samples(self, model: Any, batch: Batch) -> list[str]:
        """Each example's first prompt, its greedy reply and the true one."""
        spans = [(example.tokens, example.replies()[0]) for example in batch.examples]
        prompts = [tokens[: span.start] for tokens, span in spans]
        shown = []
        for (tokens, span), reply in zip(
            spans, generate(model, prompts, Sampling(max_tokens=self.max_tokens)), strict=True
        ):
            ours, true = self.tokenizers.reply.batch_decode([reply.tokens, tokens[span]], skip_special_tokens=True)
            prompt = samples.prompt(self.tokenizers.prompt, tokens[: span.start])
            shown.append(samples.shown([prompt, samples.reply(ours, reply.is_cut_off), ("Reference", true)]))
        return shown


class CutOff(Metric):
    """How many replies reached the token limit before they ended."""

    merge: ClassVar[Mapping[str, Any]] = {"_total": "sum"}
    higher_is_better = False

    def reset(self) -> None:
        self._total = 0

    def update(self, output: Any) -> None:
        self._total += output["cut_off"]

    def compute(self) -> int:
        return self._total


def word_f1(generated: str, true: str) -> float:
    """As in the ConvAI2 competition: without case, punctuation or articles."""
    ours, theirs = (
        Counter(word for word in re.findall(r"[^\W_]+", text.lower()) if word not in _ARTICLES)
        for text in (generated, true)
    )
    shared = (ours & theirs).total()
    return shared and 2 * shared / (ours.total() + theirs.total())
