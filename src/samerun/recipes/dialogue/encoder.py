"""Encoding turns as tokens, in the same way for training, evaluation and chat."""

import bisect
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from samerun.readers.conversations.types import ROLES, Conversation, Turn
from samerun.recipes.language.packing import Example
from samerun.recipes.language.pretrained import Tokenizers

from .config import Data
from .template import SHARED_SPEAKER, Message, Template, TemplateRefusal, speaker_token

# An upper bound on the mean token length, so that turns too far back to fit are never rendered.
_MAX_CHARACTERS_PER_TOKEN = 16


class _Encoded(NamedTuple):
    prompt: list[int]
    reply: list[int]
    ending: str  # the text of the reply, with what the template puts around it


class Encoder:
    """`decoder_start` is set for an encoder-decoder, whose replies are tokenised without the chat template."""

    def __init__(
        self, tokenizers: Tokenizers, options: Data, max_length: int, tags_speakers: bool, decoder_start: int | None
    ) -> None:
        self.tokenizers, self.tokenizer = tokenizers, tokenizers.prompt
        self.template = Template(self.tokenizer)
        self.options = options
        self.max_length = max_length
        self.decoder_start = decoder_start
        own_end = self.template.end_of_turn if decoder_start is None else None
        self.end_of_turn: int = tokenizers.reply.eos_token_id if own_end is None else own_end
        unknown = tokenizers.reply.unk_token_id
        self.unknown_token = None if unknown == tokenizers.reply.eos_token_id else unknown  # GPT-2 reuses its end token
        added = self.tokenizer.added_tokens_decoder.values()
        self.special_tokens = re.compile("|".join(re.escape(each.content) for each in added if each.special))
        self._tags_speakers = tags_speakers

    def examples(self, conversation: Conversation) -> Iterator[Example]:
        """Each speaker's replies, as the assistant. They share an example while each prompt extends the last."""
        turns = _merged(conversation.turns)
        for speaker in self._repliers(turns):
            earlier: Example | None = None
            for at, turn in enumerate(turns):
                if turn.speaker != speaker or turn.is_context or (at == 0 and speaker != "assistant"):
                    continue
                example = self._example(turns[:at], turn, conversation.tools)
                if earlier is not None and self._extends(earlier, example):
                    example.is_target[: len(earlier.tokens)] = earlier.is_target
                elif earlier is not None:
                    yield earlier
                earlier = example
            if earlier is not None:
                yield earlier

    def prompt(self, history: Sequence[Turn], reply_length: int, speaker: str = "assistant") -> list[int]:
        """The tokens that the next reply follows."""
        messages = self._truncated(_merged(history), speaker, None, reply_length)
        return self.template.tokens(self.template.prompt(messages))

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

    def _example(self, history: list[Turn], turn: Turn, tools: Any) -> Example:
        reply: Message = {"role": "assistant", "content": turn.text, **turn.extras}
        recent = self._limit_characters(history)
        prompt, target, ending = self._encoded(self._messages(recent, turn.speaker), reply, tools)
        is_truncated = len(prompt) + len(target) > self.max_length or recent != self._limit_turns(history)
        if is_truncated:
            prompt, target, _ = self._encoded(self._truncated(recent, turn.speaker, tools, len(target)), reply, tools)
        if (left := self.max_length - len(prompt)) < 1:
            raise TemplateRefusal(
                f"its system prompt leaves none of the {self.max_length} tokens of data.max_length for a reply"
            )
        others = [each for each in turn.distractors if each != turn.text] if self.options.candidates > 1 else []
        distractors = [self._tokenise_alone(ending.replace(turn.text, each, 1))[:left] for each in others]
        target = target[:left]
        return Example(prompt + target, [False] * len(prompt) + [True] * len(target), distractors, is_truncated)

    def _encoded(self, messages: list[Message], reply: Message, tools: Any) -> _Encoded:
        if self.decoder_start is not None:
            calls = (json.dumps(call["function"]) for call in reply.get("tool_calls", ()))
            ending = " ".join([reply["content"], *calls]).strip()
            prompt = self.template.tokens(self.template.prompt(messages, tools))
            return _Encoded(prompt, self._tokenise_alone(ending), ending)
        text, ending = self.template.prompt_and_reply(messages, reply, tools)
        prompt = self.template.tokens(text)
        # Tokenise the reply in context if the prompt's tokens stay the same. With distractors, treat all alike.
        whole = self.template.tokens(text + ending) if self.options.candidates == 1 else []
        is_in_place = whole[: len(prompt)] == prompt
        tokens = self._trim_to_end(whole[len(prompt) :]) if is_in_place else self._tokenise_alone(ending)
        return _Encoded(prompt, tokens, ending)

    def _tokenise_alone(self, ending: str) -> list[int]:
        if self.decoder_start is None:
            return self._trim_to_end(self.template.tokens(ending))
        tokens = self.tokenizers.reply(text_target=ending, verbose=False).input_ids
        tokens = tokens[1:] if tokens[:1] == [self.decoder_start] else tokens
        return tokens if tokens[-1:] == [self.end_of_turn] else [*tokens, self.end_of_turn]

    def _trim_to_end(self, tokens: list[int]) -> list[int]:
        """Up to the end-of-turn token, without whatever the template puts after that."""
        if self.template.end_of_turn is None:
            return [*tokens, self.end_of_turn]
        return tokens[: len(tokens) - tokens[::-1].index(self.end_of_turn)] if self.end_of_turn in tokens else tokens

    def _limit_turns(self, history: list[Turn]) -> list[Turn]:
        system, rest = _system_and_rest(history)
        return system + rest[-(self.options.max_history or len(rest) or 1) :]

    def _limit_characters(self, history: list[Turn]) -> list[Turn]:
        system, rest = _system_and_rest(self._limit_turns(history))
        lengths = list(itertools.accumulate(len(turn.text) + 1 for turn in reversed(rest)))
        count = bisect.bisect(lengths, _MAX_CHARACTERS_PER_TOKEN * self.max_length) + 1
        return system + rest[-count:]

    def _truncated(self, history: list[Turn], speaker: str, tools: Any, reply_length: int) -> list[Message]:
        """Truncates by dropping the oldest turns, then the start of the last one. The system prompt stays."""
        system, rest = _system_and_rest(self._limit_characters(history))

        def length(turns: list[Turn]) -> int:
            return len(self.template.tokens(self.template.prompt(self._messages(system + turns, speaker), tools)))

        def fits(turns: list[Turn]) -> bool:
            return length(turns) <= room

        # However long the reply, the history keeps a quarter of the room that the system prompt leaves.
        fixed = length([replace(turn, text="") for turn in rest[-1:]])
        room = max(self.max_length - reply_length, fixed + (self.max_length - fixed) // 4)
        dropped = bisect.bisect_left(range(len(rest)), True, key=lambda count: fits(rest[count:]))
        if dropped < len(rest) or not rest:
            return self._messages(system + rest[dropped:], speaker)
        last = rest[-1]
        starts = range(max(0, len(last.text) - _MAX_CHARACTERS_PER_TOKEN * self.max_length), len(last.text))
        cut = starts.start + bisect.bisect_left(starts, True, key=lambda at: fits([replace(last, text=last.text[at:])]))
        return self._messages([*system, replace(last, text=last.text[cut:])], speaker)

    def _messages(self, turns: list[Turn], replier: str) -> list[Message]:
        """The turns from `replier`'s side. Other speakers become the user, and named ones get numbered tags."""
        numbers: dict[str, int] = {}
        seen = []
        if len(self.options.reply_as) > 1:  # so that a chat can choose the speaker
            name = next((each for each in self.options.reply_as if each.casefold() == replier.casefold()), replier)
            seen.append(Turn("system", f"You are {name}."))
        for turn in turns:
            is_other = turn.speaker not in (replier, "system", "tool")
            if is_other and turn.speaker not in ROLES and self._tags_speakers:
                number = numbers.setdefault(turn.speaker, len(numbers) + 1)
                tag = speaker_token(number) if number <= self.options.max_speakers else SHARED_SPEAKER
                turn = replace(turn, text=f"{tag} {turn.text}")
            role = "assistant" if turn.speaker == replier else "user" if is_other else turn.speaker
            seen.append(replace(turn, speaker=role, is_context=False))
        return [{"role": turn.speaker, "content": turn.text, **turn.extras} for turn in _merged(seen)]


def _merged(turns: Sequence[Turn]) -> list[Turn]:
    """Joins consecutive turns of one speaker, which many templates refuse."""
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
