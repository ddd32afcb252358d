"""Encoding turns as tokens, in the same way for training, evaluation and chat."""

import bisect
import itertools
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from samerun.readers import changes
from samerun.readers.conversations.types import REASONING, ROLES, Conversation, Turn
from samerun.recipes.language.packing import Example
from samerun.recipes.language.pretrained import Tokenizers

from . import verification
from .config import Data
from .rendering import Options, Rendered, Template, TemplateRefusal, shared_length
from .template import SHARED_SPEAKER, bare, speaker_token
from .verification import Message

# An upper bound on the mean token length, so that turns too far back to fit are never rendered.
_MAX_CHARACTERS_PER_TOKEN = 16


class _Encoded(NamedTuple):
    prompt: list[int]
    reply: list[int]
    text: Rendered


class Encoder:
    """`decoder_start` is set for an encoder-decoder, whose replies are tokenised without the chat template.

    With a `separator`, which then follows each request, the texts are joined without the tokenizer's chat template.
    """

    def __init__(
        self,
        tokenizers: Tokenizers,
        options: Data,
        max_length: int,
        tags_speakers: bool,
        decoder_start: int | None,
        separator: str | None = None,
    ) -> None:
        self.tokenizers, self.tokenizer = tokenizers, tokenizers.prompt
        self.separator = separator
        source = None if separator is None else bare(self.tokenizer, separator, has_encoder=decoder_start is not None)
        self.template = Template(self.tokenizer, source)
        self.options = options
        self.max_length = max_length
        self.decoder_start = decoder_start
        own_end = self.template.end_of_turn if decoder_start is None else None
        self.end_of_turn: int = tokenizers.reply.eos_token_id if own_end is None else own_end
        self.tags_speakers = tags_speakers

    def examples(self, conversation: Conversation) -> Iterator[Example]:
        """Each speaker's replies, as the assistant. They share an example while each prompt extends the last."""
        turns, place, used = _merged(conversation.turns), conversation.location, 0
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

    def prompt(self, history: Sequence[Turn], reply_length: int, speaker: str = "assistant") -> list[int]:
        """The tokens that the next reply follows."""
        messages = self._truncated(_merged(history), speaker, {}, reply_length)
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

    def _example(self, history: list[Turn], turn: Turn, conversation: Conversation) -> Example | None:
        reply: Message = {"role": "assistant", "content": turn.text, **turn.extras}
        options, place = _options_of(conversation), conversation.location
        recent = self._limit_characters(history)
        prompt, target, text = self._encoded(messages := self._messages(recent, turn.speaker), reply, options)
        lacks_turns = recent != self._limit_turns(history)
        is_truncated = len(prompt) + len(target) > self.max_length or lacks_turns
        if is_truncated:
            whole_prompt, messages = prompt, self._truncated(recent, turn.speaker, options, len(target))
            prompt, target, text = self._encoded(messages, reply, options)
            is_shorter = prompt != whole_prompt or lacks_turns
            changes.note(f"prompts that lose their start to data.max_length={self.max_length}", place, is_shorter)
        if not prompt:
            raise TemplateRefusal("its reply has nothing before it")
        if (left := self.max_length - len(prompt)) < 1:
            raise TemplateRefusal(
                f"its system prompt leaves none of the {self.max_length} tokens of data.max_length for a reply",
                "Raise data.max_length",
            )
        if not self._is_shown(messages, reply, text, conversation):
            return None
        changes.note(f"replies that lose their end to data.max_length={self.max_length}", place, len(target) > left)
        others = [each for each in turn.distractors if each != turn.text] if self.options.candidates > 1 else []
        distractors = [self._tokenise_alone(text.reply.replace(turn.text, each, 1))[:left] for each in others]
        target = target[:left]
        return Example(prompt + target, [False] * len(prompt) + [True] * len(target), distractors, is_truncated)

    def _is_shown(self, messages: list[Message], reply: Message, text: Rendered, conversation: Conversation) -> bool:
        """Refuses or counts what the template has left out. Returns whether enough of the reply is left to learn."""
        place = conversation.location
        before, own = verification.of_prompt(messages, text.prompt), verification.of_reply(reply, text.reply)
        if (marked := verification.marked([*messages, reply])) != [*messages, reply]:
            again = self._rendered(marked[:-1], marked[-1], _options_of(conversation))
            before.lost.extend(verification.of_prompt(marked[:-1], again.prompt).lost)
            own.lost.extend(verification.of_reply(marked[-1], again.reply).lost)
        lost = list(dict.fromkeys([*own.lost, *before.lost]))
        if lost and self.options.on_unshown != "drop":
            raise TemplateRefusal(
                f"the chat template cannot show {' or '.join(lost)}",
                "Name one that can in model.chat_template (a Jinja file, or a model), "
                "train without that part with data.on_unshown=drop",
            )
        has_more = reply["content"].strip() or "tool_calls" in reply
        if unlearned := [kind for kind in own.lost if kind != verification.THOUGHT or not has_more]:
            changes.note(f"replies not learned, since the chat template cannot show {unlearned[0]}", place)
            return False
        for kind in lost:
            changes.note(f"replies learned without {kind}, which the chat template cannot show", place)
        altered = len(before.altered) + len(set(own.altered) - set(own.lost))
        changes.note("texts whose white space or punctuation the chat template changes", place, altered)
        if not verification.lists_tools(conversation.tools or [], text.prompt):
            changes.note("replies learned without their list of tools, which the chat template cannot show", place)
        if text.left_out:
            what = "replies learned without the end of the prompt that the chat template writes for generating"
            changes.note(what, f"{place}: {text.left_out[:40]!r}")
        return True

    def _rendered(self, messages: list[Message], reply: Message, options: Options) -> Rendered:
        if self.decoder_start is None:
            return self.template.prompt_and_reply(messages, reply, options)
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in reply.get("tool_calls", ()))
        return Rendered(self.template.prompt(messages, options), " ".join(filter(None, [reply["content"], *calls])))

    def _encoded(self, messages: list[Message], reply: Message, options: Options) -> _Encoded:
        text = self._rendered(messages, reply, options)
        prompt = self.template.tokens(text.prompt)
        if self.decoder_start is not None:
            return _Encoded(prompt, self._tokenise_alone(text.reply), text)
        # Tokenise the reply in context if the prompt's tokens stay the same. With distractors, treat all alike.
        whole = self.template.tokens(text.prompt + text.reply) if self.options.candidates == 1 else []
        if self.separator is not None:  # a completion may start inside a token, which is then its first target
            prompt = prompt[: shared_length(prompt, whole)] or prompt
        is_in_place = whole[: len(prompt)] == prompt
        tokens = self._with_end(whole[len(prompt) :]) if is_in_place else self._tokenise_alone(text.reply)
        return _Encoded(prompt, tokens, text)

    def _tokenise_alone(self, ending: str) -> list[int]:
        if self.decoder_start is None:
            return self._with_end(self.template.tokens(ending))
        tokens = self.tokenizers.reply(text_target=ending, verbose=False).input_ids
        tokens = tokens[1:] if tokens[:1] == [self.decoder_start] else tokens
        return tokens if tokens[-1:] == [self.end_of_turn] else [*tokens, self.end_of_turn]

    def _with_end(self, tokens: list[int]) -> list[int]:
        """A template that writes no end-of-turn token would never teach the model to stop."""
        return [*tokens, self.end_of_turn] if self.template.end_of_turn is None else tokens

    def _limit_turns(self, history: list[Turn]) -> list[Turn]:
        system, rest = _system_and_rest(history)
        return system + _newest(rest, self.options.max_history or len(rest))

    def _limit_characters(self, history: list[Turn]) -> list[Turn]:
        system, rest = _system_and_rest(self._limit_turns(history))
        lengths = list(itertools.accumulate(len(turn.text) + 1 for turn in reversed(rest)))
        count = bisect.bisect(lengths, _MAX_CHARACTERS_PER_TOKEN * self.max_length) + 1
        return system + _newest(rest, count)

    def _truncated(self, history: list[Turn], speaker: str, options: Options, reply_length: int) -> list[Message]:
        """Truncates by dropping the oldest turns, then the start of the last one. The system prompt stays."""
        system, rest = _system_and_rest(self._limit_characters(history))

        def length(turns: list[Turn]) -> int:
            return len(self.template.tokens(self.template.prompt(self._messages(system + turns, speaker), options)))

        def fits(turns: list[Turn]) -> bool:
            return length(turns) <= room

        # However long the reply, the history keeps a quarter of the room that the system prompt leaves.
        fewest = _newest(rest, 1)
        fixed = length([replace(turn, text="") for turn in fewest])
        room = max(self.max_length - reply_length, fixed + (self.max_length - fixed) // 4)
        dropped = bisect.bisect_left(range(len(rest)), True, key=lambda count: fits(_newest(rest, len(rest) - count)))
        if dropped < len(rest) or not rest:
            return self._messages(system + _newest(rest, len(rest) - dropped), speaker)
        longest = max(fewest, key=lambda turn: len(turn.text))

        def cut(start: int) -> list[Turn]:
            return [replace(turn, text=turn.text[start:]) if turn is longest else turn for turn in fewest]

        starts = range(max(0, len(longest.text) - _MAX_CHARACTERS_PER_TOKEN * self.max_length), len(longest.text))
        start = starts.start + bisect.bisect_left(starts, True, key=lambda at: fits(cut(at)))
        return self._messages(system + cut(start), speaker)

    def _messages(self, turns: list[Turn], replier: str) -> list[Message]:
        """The turns from `replier`'s side. Other speakers become the user, and named ones get numbered tags."""
        numbers: dict[str, int] = {}
        seen = []
        if len(self.options.reply_as) > 1:  # so that a chat can choose the speaker
            name = next((each for each in self.options.reply_as if each.casefold() == replier.casefold()), replier)
            seen.append(Turn("system", f"You are {name}."))
        for turn in turns:
            is_other = turn.speaker not in (replier, "system", "tool")
            if is_other and turn.speaker not in ROLES and self.tags_speakers:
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
            thought = "\n".join(filter(None, [last.extras.get(REASONING), turn.extras.get(REASONING)]))
            extras = last.extras | turn.extras | ({REASONING: thought} if thought else {})
            merged[-1] = replace(turn, text="\n".join(filter(None, [last.text, turn.text])), extras=extras)
        else:
            merged.append(turn)
    return merged


def _newest(turns: list[Turn], count: int) -> list[Turn]:
    """The last `count` turns. A result keeps its call, and a call the request for it, since templates need them."""
    start = max(len(turns) - count, 0)
    while 0 < start < len(turns) and turns[start].speaker == "tool":
        start -= 1
    speakers = {turn.speaker for turn in turns[start:]}
    requests = [turn for turn in turns[:start] if turn.speaker == "user"]
    return (requests[-1:] if "tool" in speakers and "user" not in speakers else []) + turns[start:]


def _options_of(conversation: Conversation) -> Options:
    return {"tools": conversation.tools, **conversation.template_options}


def _system_and_rest(turns: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    count = int(bool(turns) and turns[0].speaker == "system")
    return turns[:count], turns[count:]
