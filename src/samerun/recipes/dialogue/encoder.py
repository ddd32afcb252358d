"""Making examples of a conversation: whose replies are learned, and which of them share one sequence."""

from collections.abc import Iterator

from samerun.readers import changes
from samerun.readers.conversations.types import ROLES, Conversation, Turn
from samerun.recipes.language import encoder
from samerun.recipes.language.packing import Example

from .config import Data


class Encoder(encoder.Encoder):
    options: Data

    def examples(self, conversation: Conversation) -> Iterator[Example]:
        """Each speaker's replies, as the assistant. They share an example while each prompt extends the last."""
        turns, place, used = encoder.merged(conversation.turns), conversation.location, 0
        changes.note(
            "turns merged with the same speaker's turn before them", place, len(conversation.turns) - len(turns)
        )
        for speaker in self._repliers(turns):
            earlier: Example | None = None
            for at, turn in enumerate(turns):
                if turn.speaker != speaker or turn.is_context or (at == 0 and speaker != "assistant"):
                    continue
                if (example := self._example(turns[:at], turn, conversation)) is None:
                    continue
                if earlier is not None and self._extends(earlier, example):
                    example.is_target[: len(earlier.tokens)] = earlier.is_target
                elif earlier is not None:
                    yield earlier
                earlier, used = example, max(used, at + 1)
            if earlier is not None:
                yield earlier
        if used and conversation.thread is None:
            changes.note("turns left out, since they follow the last reply that is learned", place, len(turns) - used)

    def _repliers(self, turns: list[Turn]) -> list[str]:
        speakers = list(dict.fromkeys(turn.speaker for turn in turns))
        if chosen := set(map(str.casefold, self.options.reply_as)):
            return [speaker for speaker in speakers if speaker.casefold() in chosen]
        if "assistant" in speakers or "assistant" in self.options.roles.values():
            return ["assistant"]
        return [speaker for speaker in speakers if speaker not in ROLES]

    def _extends(self, earlier: Example, example: Example) -> bool:
        may_join = self.options.candidates == 1 and self.decoder_start is None
        return may_join and example.tokens[: len(earlier.tokens)] == earlier.tokens

    def _example(self, history: list[Turn], turn: Turn, conversation: Conversation) -> Example | None:
        if not (found := self.replies(history, [turn], conversation)):
            return None
        prompt, target, text, is_truncated = found[0]
        others = [each for each in turn.distractors if each != turn.text] if self.options.candidates > 1 else []
        left = self.max_length - len(prompt)
        distractors = [self.tokenise_alone(text.reply.replace(turn.text, each, 1))[:left] for each in others]
        return Example(prompt + target, [False] * len(prompt) + [True] * len(target), distractors, is_truncated)
