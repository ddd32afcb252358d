"""From turns to tokens, in one way for training, evaluation and chat."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from samerun.recipes.conversations.types import ROLES, Conversation, Turn
from samerun.recipes.dialogue.config import Data
from samerun.recipes.dialogue.template import SHARED_SPEAKER, Message, Refused, Template, speaker_token

# No text has longer tokens than this on average, so turns further back are not even rendered.
_MOST_CHARACTERS_PER_TOKEN = 16


@dataclass
class Example:
    """Tokens that run as one sequence. Each distractor stands in for the first reply."""

    tokens: list[int]
    is_target: list[bool]
    distractors: list[list[int]] = field(default_factory=list)
    is_truncated: bool = False


class Encoder:
    def __init__(self, tokenizer: Any, options: Data, max_length: int, tags_speakers: bool) -> None:
        self.tokenizer = tokenizer
        self.template = Template(tokenizer)
        self.max_length = max_length
        self.end_of_turn: int = (
            tokenizer.eos_token_id if self.template.end_of_turn is None else self.template.end_of_turn
        )
        self._options = options
        self._tags_speakers = tags_speakers

    def examples(self, conversation: Conversation) -> Iterator[Example]:
        """Each speaker's replies, as the assistant. They are one example while each prompt goes on from the last."""
        turns = _merged(conversation.turns)
        for speaker in self._repliers(turns):
            earlier: Example | None = None
            for at, turn in enumerate(turns):
                if turn.speaker != speaker or turn.is_context or (at == 0 and speaker != "assistant"):
                    continue
                example = self._example(turns[:at], turn, conversation.tools)
                if earlier is not None and self._goes_on(earlier, example):
                    example.is_target[: len(earlier.tokens)] = earlier.is_target
                elif earlier is not None:
                    yield earlier
                earlier = example
            if earlier is not None:
                yield earlier

    def prompt(self, history: Sequence[Turn], room: int) -> list[int]:
        """What the assistant's next reply follows, leaving `room` for it."""
        messages = self._fitted(_merged(history), "assistant", None, self.max_length - room)
        return self.template.tokens(self.template.prompt(messages))

    def _repliers(self, turns: list[Turn]) -> list[str]:
        speakers = list(dict.fromkeys(turn.speaker for turn in turns))
        if chosen := set(map(str.casefold, self._options.reply_as)):
            return [speaker for speaker in speakers if speaker.casefold() in chosen]
        if "assistant" in speakers or "assistant" in self._options.roles.values():
            return ["assistant"]
        return [speaker for speaker in speakers if speaker not in ROLES]

    def _goes_on(self, earlier: Example, example: Example) -> bool:
        return self._options.candidates == 1 and example.tokens[: len(earlier.tokens)] == earlier.tokens

    def _example(self, history: list[Turn], turn: Turn, tools: Any) -> Example:
        reply: Message = {"role": "assistant", "content": turn.text, **turn.extras}
        prompt, target, ending = self._encoded(self._messages(self._recent(history), turn.speaker), reply, tools)
        texts = turn.distractors if self._options.candidates > 1 else ()
        distractors = [self._ended(self.template.tokens(ending.replace(turn.text, each, 1))) for each in texts]
        is_cut = len(prompt) + len(target) > self.max_length or self._recent(history) != self._wanted(history)
        if is_cut:  # a very long reply leaves a quarter of the room to what it answers
            room = max(self.max_length - len(target), self.max_length // 4)
            messages = self._fitted(history, turn.speaker, tools, room)
            prompt, target, _ = self._encoded(messages, reply, tools)
        room = self.max_length - len(prompt)
        if room < 1:
            raise Refused(
                f"its system prompt leaves none of the {self.max_length} tokens of data.max_length for a reply"
            )
        target = target[:room]
        is_target = [False] * len(prompt) + [True] * len(target)
        return Example(prompt + target, is_target, [each[:room] for each in distractors], is_cut)

    def _encoded(self, messages: list[Message], reply: Message, tools: Any) -> tuple[list[int], list[int], str]:
        text, ending = self.template.prompt_and_reply(messages, reply, tools)
        prompt = self.template.tokens(text)
        # In its place if that leaves the prompt's tokens alone. Among distractors apart, like them, lest it stand out.
        whole = self.template.tokens(text + ending) if self._options.candidates == 1 else []
        target = whole[len(prompt) :] if whole[: len(prompt)] == prompt else self.template.tokens(ending)
        return prompt, self._ended(target), ending

    def _ended(self, tokens: list[int]) -> list[int]:
        """Up to the end-of-turn token, without whatever the template puts after that."""
        if self.template.end_of_turn is None:
            return [*tokens, self.end_of_turn]
        return tokens[: len(tokens) - tokens[::-1].index(self.end_of_turn)] if self.end_of_turn in tokens else tokens

    def _wanted(self, history: list[Turn]) -> list[Turn]:
        system, rest = _system_and_rest(history)
        return system + rest[-(self._options.max_history or len(rest) or 1) :]

    def _recent(self, history: list[Turn]) -> list[Turn]:
        system, rest = _system_and_rest(self._wanted(history))
        lengths = list(itertools.accumulate(len(turn.text) + 1 for turn in reversed(rest)))
        count = bisect.bisect(lengths, _MOST_CHARACTERS_PER_TOKEN * self.max_length) + 1
        return system + rest[-count:]

    def _fitted(self, history: list[Turn], speaker: str, tools: Any, room: int) -> list[Message]:
        """The oldest turns go first, and then the start of the last one. The system prompt stays."""
        system, rest = _system_and_rest(self._recent(history))

        def fits(turns: list[Turn]) -> bool:
            return (
                len(self.template.tokens(self.template.prompt(self._messages(system + turns, speaker), tools))) <= room
            )

        dropped = bisect.bisect_left(range(len(rest)), True, key=lambda count: fits(rest[count:]))
        if dropped < len(rest) or not rest:
            return self._messages(system + rest[dropped:], speaker)
        last = rest[-1]
        cut = bisect.bisect_left(range(len(last.text)), True, key=lambda at: fits([replace(last, text=last.text[at:])]))
        return self._messages([*system, replace(last, text=last.text[cut:])], speaker)

    def _messages(self, turns: list[Turn], replier: str) -> list[Message]:
        """As `replier` sees them. The others are the user, numbered as they appear if they have names."""
        numbers: dict[str, int] = {}
        seen = []
        for turn in turns:
            is_other = turn.speaker not in (replier, "system", "tool")
            if is_other and turn.speaker not in ROLES and self._tags_speakers:
                number = numbers.setdefault(turn.speaker, len(numbers) + 1)
                tag = speaker_token(number) if number <= self._options.max_speakers else SHARED_SPEAKER
                turn = replace(turn, text=f"{tag} {turn.text}")
            role = "assistant" if turn.speaker == replier else "user" if is_other else turn.speaker
            seen.append(replace(turn, speaker=role, is_context=False))
        return [{"role": turn.speaker, "content": turn.text, **turn.extras} for turn in _merged(seen)]


def _merged(turns: Sequence[Turn]) -> list[Turn]:
    """Many templates refuse two turns of one role in a row."""
    merged: list[Turn] = []
    for turn in turns:
        last = merged[-1] if merged else None
        is_plain = last is not None and turn.speaker != "tool" and "tool_calls" not in last.extras
        if last is not None and is_plain and (last.speaker, last.is_context) == (turn.speaker, turn.is_context):
            merged[-1] = replace(turn, text=f"{last.text}\n{turn.text}".strip())
        else:
            merged.append(turn)
    return merged


def _system_and_rest(turns: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    count = int(bool(turns) and turns[0].speaker == "system")
    return turns[:count], turns[count:]
