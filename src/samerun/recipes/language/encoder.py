"""Encoding turns as tokens, in the same way for training, evaluation and chat."""

import bisect
import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

from samerun.modeling import hub
from samerun.readers import changes
from samerun.readers.conversations.types import REASONING, ROLES, Conversation, Turn
from samerun.recipes.language import pretrained, template, verification
from samerun.recipes.language.config import ChatData
from samerun.recipes.language.pretrained import Tokenizers
from samerun.recipes.language.rendering import Options, Rendered, Template, TemplateRefusal, shared_length
from samerun.recipes.language.template import SHARED_SPEAKER, bare, speaker_token
from samerun.recipes.language.verification import Message

# An upper bound on the mean token length, so that turns too far back to fit are never rendered.
_MAX_CHARACTERS_PER_TOKEN = 16


class Encoded(NamedTuple):
    prompt: list[int]
    reply: list[int]
    text: Rendered
    is_truncated: bool = False


class Encoder:
    """`decoder_start` is set for an encoder-decoder, whose replies are tokenised without the chat template.

    With a `separator`, which then follows each request, the texts are joined without the tokenizer's chat template.
    """

    def __init__(
        self,
        tokenizers: Tokenizers,
        options: ChatData,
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
        # Only dialogue has these keys.
        self.reply_as: list[str] = getattr(options, "reply_as", [])
        self._has_distractors = getattr(options, "candidates", 1) > 1

    @classmethod
    def for_model(
        cls, model: Any, tokenizers: Tokenizers, options: Any, separator: str | None, tags_speakers: bool = False
    ) -> Self:
        """Also sets up the tokenizer and the model to encode and to stop as in training, once they are exported."""
        if separator is None:
            template.prepare(tokenizers.prompt, options.date, _max_speakers(options) if tags_speakers else 0)
        max_length = hub.max_length_for(model, options.max_length, pretrained.DEFAULT_MAX_LENGTH)
        start = model.generation_config.decoder_start_token_id if model.config.is_encoder_decoder else None
        encoder = cls(tokenizers, options, max_length, tags_speakers, start, separator)
        if not template.has_one(tokenizers.prompt):
            tokenizers.prompt.chat_template = encoder.template.source
        if model.can_generate():
            own = model.generation_config.eos_token_id  # a list may have the token that ends a tool call
            ends = [encoder.end_of_turn, *(own if isinstance(own, list) else ()), tokenizers.reply.eos_token_id]
            pretrained.set_eos_tokens(model, ends)
        return encoder

    def prompt(self, conversation: Conversation, reply_length: int, speaker: str = "assistant") -> list[int]:
        """The tokens that the next reply follows. They leave room for it, up to half of `max_length`."""
        history, options = merged(conversation.turns), _options_of(conversation)
        messages = self._truncated(history, speaker, options, min(reply_length, self.max_length // 2))
        self._note_cut_prompt(conversation, messages != self._messages(self._limit_turns(history), speaker))
        text = self.template.prompt(messages, options)
        self._refuse_unshown(lost := verification.of_prompt(messages, text).lost)
        for kind in dict.fromkeys(lost):
            changes.note(f"prompts without {kind}, which the chat template cannot show", conversation.location)
        return self._with_room(self.template.tokens(text))

    def replies(self, history: list[Turn], turns: Sequence[Turn], conversation: Conversation) -> list[Encoded]:
        """Alternative replies to one history, which is cut to suit the longest. Empty if one cannot be learned."""
        replies: list[Message] = [{"role": "assistant", "content": turn.text, **turn.extras} for turn in turns]
        options, speaker, recent = _options_of(conversation), turns[0].speaker, self._limit_characters(history)
        messages = self._messages(recent, speaker)
        found = [self._encoded(messages, reply, options) for reply in replies]
        longest = max(found, key=lambda each: len(each.prompt) + len(each.reply))
        lacks_turns = recent != self._limit_turns(history)
        if is_truncated := len(longest.prompt) + len(longest.reply) > self.max_length or lacks_turns:
            whole_prompt, messages = found[0].prompt, self._truncated(recent, speaker, options, len(longest.reply))
            found = [self._encoded(messages, reply, options) for reply in replies]
            self._note_cut_prompt(conversation, found[0].prompt != whole_prompt or lacks_turns)
        kept = []
        for reply, (prompt, target, text, _) in zip(replies, found, strict=True):
            left = self.max_length - len(self._with_room(prompt))
            if not self._is_shown(messages, reply, text, conversation):
                return []
            what = f"replies that lose their end to data.max_length={self.max_length}"
            changes.note(what, conversation.location, len(target) > left)
            kept.append(Encoded(prompt, target[:left], text, is_truncated))
        return kept

    def alternatives(self, conversation: Conversation, turns: Sequence[Turn]) -> tuple[list[int], list[list[int]]]:
        """The tokens that all the replies follow, and each reply's, which may start inside the prompt's last one."""
        found = self.replies(merged(conversation.turns), turns, conversation)
        shared = min((shared_length(found[0].prompt, each.prompt) for each in found), default=0)
        if found and not shared:
            raise TemplateRefusal("its replies have no token before them that they share")
        return found[0].prompt[:shared] if found else [], [each.prompt[shared:] + each.reply for each in found]

    def as_last_turn(self, prompt: list[int], reply: list[int]) -> list[int]:
        """The reply with what the template writes after a chat's last end-of-turn token, if there is room."""
        return (reply + self.template.tokens(self.template.after_last_turn))[: self.max_length - len(prompt)]

    def identity(self) -> Any:
        """Plain data that tells encoders with the same options apart, for the key of a cache."""
        vocabulary = pretrained.identity_of(self.tokenizer)
        return [self.max_length, self.decoder_start, self.reply_as, self.template.source, vocabulary]

    def _note_cut_prompt(self, conversation: Conversation, is_cut: bool) -> None:
        what = f"prompts that lose their start to data.max_length={self.max_length}"
        changes.note(what, conversation.location, is_cut)

    def _with_room(self, prompt: list[int]) -> list[int]:
        if not prompt:
            raise TemplateRefusal("its reply has nothing before it")
        if len(prompt) >= self.max_length:
            raise TemplateRefusal(
                f"its system prompt leaves none of the {self.max_length} tokens of data.max_length for a reply",
                "Raise data.max_length",
            )
        return prompt

    def _refuse_unshown(self, lost: list[str]) -> None:
        if lost and self.options.on_unshown != "drop":
            raise TemplateRefusal(
                f"the chat template cannot show {' or '.join(dict.fromkeys(lost))}",
                "Name one that can in model.chat_template (a Jinja file, or a model), "
                "train without that part with data.on_unshown=drop",
            )

    def _is_shown(self, messages: list[Message], reply: Message, text: Rendered, conversation: Conversation) -> bool:
        """Refuses or counts what the template has left out. Returns whether enough of the reply is left to learn."""
        place = conversation.location
        before, own = verification.of_prompt(messages, text.prompt), verification.of_reply(reply, text.reply)
        if (marked := verification.marked([*messages, reply])) != [*messages, reply]:
            again = self._rendered(marked[:-1], marked[-1], _options_of(conversation))
            before.lost.extend(verification.of_prompt(marked[:-1], again.prompt).lost)
            own.lost.extend(verification.of_reply(marked[-1], again.reply).lost)
        self._refuse_unshown(lost := list(dict.fromkeys([*own.lost, *before.lost])))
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

    def _encoded(self, messages: list[Message], reply: Message, options: Options) -> Encoded:
        text = self._rendered(messages, reply, options)
        prompt = self.template.tokens(text.prompt)
        if self.decoder_start is not None:
            return Encoded(prompt, self.tokenise_alone(text.reply), text)
        # Tokenise the reply in context if the prompt's tokens stay the same. With distractors, treat all alike.
        whole = self.template.tokens(text.prompt + text.reply) if not self._has_distractors else []
        if self.separator is not None:  # a completion may start inside a token, which is then its first target
            prompt = prompt[: shared_length(prompt, whole)] or prompt
        is_in_place = whole[: len(prompt)] == prompt
        tokens = self._with_end(whole[len(prompt) :]) if is_in_place else self.tokenise_alone(text.reply)
        return Encoded(prompt, tokens, text)

    def tokenise_alone(self, ending: str) -> list[int]:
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
        if len(self.reply_as) > 1:  # so that a chat can choose the speaker
            name = next((each for each in self.reply_as if each.casefold() == replier.casefold()), replier)
            seen.append(Turn("system", f"You are {name}."))
        for turn in turns:
            is_other = turn.speaker not in (replier, "system", "tool")
            if is_other and turn.speaker not in ROLES and self.tags_speakers:
                number = numbers.setdefault(turn.speaker, len(numbers) + 1)
                tag = speaker_token(number) if number <= _max_speakers(self.options) else SHARED_SPEAKER
                turn = replace(turn, text=f"{tag} {turn.text}")
            role = "assistant" if turn.speaker == replier else "user" if is_other else turn.speaker
            seen.append(replace(turn, speaker=role, is_context=False))
        return [{"role": turn.speaker, "content": turn.text, **turn.extras} for turn in merged(seen)]


def merged(turns: Sequence[Turn]) -> list[Turn]:
    """Joins consecutive turns of one speaker, which many templates refuse."""
    joined: list[Turn] = []
    for turn in turns:
        last = joined[-1] if joined else None
        is_plain = last is not None and turn.speaker != "tool" and "tool_calls" not in last.extras
        if last is not None and is_plain and (last.speaker, last.is_context) == (turn.speaker, turn.is_context):
            thought = "\n".join(filter(None, [last.extras.get(REASONING), turn.extras.get(REASONING)]))
            extras = last.extras | turn.extras | ({REASONING: thought} if thought else {})
            joined[-1] = replace(turn, text="\n".join(filter(None, [last.text, turn.text])), extras=extras)
        else:
            joined.append(turn)
    return joined


def _newest(turns: list[Turn], count: int) -> list[Turn]:
    """The last `count` turns. A result keeps its call, and a call the request for it, since templates need them."""
    start = max(len(turns) - count, 0)
    while 0 < start < len(turns) and turns[start].speaker == "tool":
        start -= 1
    speakers = {turn.speaker for turn in turns[start:]}
    requests = [turn for turn in turns[:start] if turn.speaker == "user"]
    return (requests[-1:] if "tool" in speakers and "user" not in speakers else []) + turns[start:]


def _max_speakers(options: ChatData) -> int:
    return getattr(options, "max_speakers", 1)  # in a chat there is one other speaker


def _options_of(conversation: Conversation) -> Options:
    return {"tools": conversation.tools, **conversation.template_options}


def _system_and_rest(turns: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    count = int(bool(turns) and turns[0].speaker == "system")
    return turns[:count], turns[count:]
