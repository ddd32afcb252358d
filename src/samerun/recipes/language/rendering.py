"""Rendering messages with a chat template, in the form that it accepts, and splitting a reply from its prompt."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from samerun import ConfigError
from samerun.readers.conversations.types import REASONING
from samerun.recipes.language import verification
from samerun.recipes.language.verification import END_THINK, THINK, Message

Options = dict[str, Any]

_SENTINEL = "Zyzzyva"
_THINKING = {"enable_thinking": True, "thinking": True}  # templates call the switch by either name
_EMPTY_USER_TURN = {"role": "user", "content": ""}
_CACHE_SIZE = 256


class TemplateRefusal(Exception):
    """These messages cannot be encoded. A second argument says what to do about it."""


class Rendered(NamedTuple):
    prompt: str
    reply: str
    left_out: str = ""  # the end of the generation prompt, if a finished reply does not follow it


class Template:
    """`source` replaces the tokenizer's own template."""

    def __init__(self, tokenizer: Any, source: str | None = None) -> None:
        self._tokenizer = tokenizer
        self.source = str(source or tokenizer.chat_template)
        self._override = source
        self._boundary = ""
        self._cache: dict[str, list[int]] = {}
        self._wants_parts = self._wants_json_text = False
        tokenizer("")  # turns off any padding and truncation that it was saved with
        user, reply = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": _SENTINEL}
        self._wants_parts = not self._renders([user, reply])  # as the templates of vision models do
        if not self._renders([user, reply]):
            raise ConfigError(self._why_unusable([user, reply]))
        call = {"type": "function", "id": "abcdefghi", "function": {"name": "f", "arguments": {"a": _SENTINEL}}}
        calling: list[Message] = [user, {"role": "assistant", "content": "", "tool_calls": [call]}]
        self._wants_json_text = not self._renders(calling)
        self._wants_json_text &= self._renders(calling)
        system = {"role": "system", "content": _SENTINEL}
        self._takes_system = self._renders([system, user])
        self._assistant_may_start = self._renders([reply, user]) and (self._renders([system]) or not self._takes_system)
        self.shows_names = self._renders([user | {"name": _SENTINEL}])
        self.end_of_turn = self._end_token([user, reply])
        # The history is rendered again for each reply. No token spans this one, so turns can be cached separately.
        end = tokenizer.added_tokens_decoder.get(self.end_of_turn)
        self._end_text = "" if end is None else end.content
        self._boundary = "" if end is None or end.lstrip or end.single_word else end.content
        ending = self._render([user, reply]).rpartition(_SENTINEL)[2]
        self.after_last_turn = ending.removeprefix(self._to_end(ending))  # such as a line break

    def tokens(self, text: str) -> list[int]:
        """The template writes any start token itself."""
        first, *others = text.split(self._boundary) if self._boundary else [text]
        pieces = [first, *(self._boundary + each for each in others)]
        return list(itertools.chain.from_iterable(map(self._cached_tokens, pieces)))

    def prompt(self, messages: list[Message], options: Options | None = None) -> str:
        return self._render(self._acceptable(messages), options, is_prompt=True)

    def prompt_and_reply(self, messages: list[Message], reply: Message, options: Options) -> Rendered:
        """The first rendering that has all of the reply or, failing that, the template's own."""
        renderings = self._renderings(self._acceptable(messages), reply, options)
        own = next(renderings)
        every = itertools.chain([own], renderings)
        return next((each for each in every if not verification.of_reply(reply, each.reply).lost), own)

    def _renderings(self, history: list[Message], reply: Message, options: Options) -> Iterator[Rendered]:
        thought, answer = verification.split_thought(reply)
        options = (_THINKING if thought else {}) | options
        prompt = self._render(history, options, is_prompt=True)
        whole = self._render([*history, reply], options)

        def around_the_text() -> tuple[str, str, str]:
            stand_in = reply | {"content": _SENTINEL, REASONING: None}
            return self._render([*history, stand_in], options).rpartition(_SENTINEL)

        if whole.startswith(prompt):
            yield Rendered(prompt, self._to_end(whole[len(prompt) :]))
        else:
            header = whole[: shared_length(whole, around_the_text()[0])]
            shared = header[: shared_length(header, prompt)]
            if verification.of_prompt(history, shared).lost:  # the history is written otherwise once it has a reply
                yield Rendered(prompt, self._to_end(whole[len(header) :]))
            else:  # the prompt opens a thought, or closes an empty one, that a finished reply does not have
                yield Rendered(shared, self._to_end(whole[len(shared) :]), prompt[len(shared) :])

        # Some templates delete the thought from every finished reply, although their model writes one.
        opens = prompt.rstrip().endswith(THINK)
        if thought and (opens or END_THINK in self.source):
            before, _, after = around_the_text()
            written = f"{THINK}\n{thought}\n{END_THINK}\n\n{answer}" if reply.get(REASONING) else reply["content"]
            if opens:
                written = written.lstrip().removeprefix(THINK).removeprefix(prompt.rpartition(THINK)[2])
            if opens or before == prompt:
                yield Rendered(prompt, self._to_end(written + after))

    def _to_end(self, reply: str) -> str:
        """Without whatever the template puts after the end-of-turn token."""
        text, end, _ = reply.rpartition(self._end_text) if self._end_text else ("", "", "")
        return text + end or reply

    def _end_token(self, exchange: list[Message]) -> int | None:
        """The first special token after a reply. If all that follows belongs to every reply, the last one."""
        after = self._render(exchange).rpartition(_SENTINEL)[2]
        special = [each for each in self.tokens(after) if each in self._tokenizer.added_tokens_decoder]
        is_in_every_reply = self._renders([*exchange, exchange[0]], _SENTINEL + after)
        return special[-is_in_every_reply] if special else None

    def _acceptable(self, messages: list[Message]) -> list[Message]:
        system = [message for message in messages[:1] if message["role"] == "system"]
        rest = messages[len(system) :]
        opens = not rest or rest[0]["role"] != "user"
        if opens and not (self._assistant_may_start and messages and (self._takes_system or not system)):
            rest = [_EMPTY_USER_TURN, *rest]
        if rest and rest[-1]["role"] == "assistant":  # templates want a user turn between two replies
            rest = [*rest, _EMPTY_USER_TURN]
        if system and not self._takes_system:
            content = "\n\n".join(filter(None, [system[0]["content"], rest[0]["content"]]))
            return [rest[0] | {"content": content}, *rest[1:]]
        return system + rest

    def _cached_tokens(self, text: str) -> list[int]:
        if text not in self._cache:
            if len(self._cache) >= _CACHE_SIZE:
                del self._cache[next(iter(self._cache))]
            self._cache[text] = self._tokenised(text)
        return self._cache[text]

    def _tokenised(self, text: str) -> list[int]:
        if self._tokenizer.is_fast:  # without the offsets and masks that take a third of the time
            return list(self._tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def _renders(self, messages: list[Message], wanted: str = _SENTINEL) -> bool:
        try:
            return wanted in self._render(messages)
        except TemplateRefusal:
            return False

    def _why_unusable(self, exchange: list[Message]) -> str:
        self._wants_parts, problem = False, "it leaves the reply out"
        try:
            self._render(exchange)
        except TemplateRefusal as refusal:
            problem = refusal.args[0]
        return f"A question and its reply cannot be rendered, since {problem}. Name another in model.chat_template."

    def _render(self, messages: list[Message], options: Options | None = None, is_prompt: bool = False) -> str:
        from jinja2 import TemplateError

        ours = {"chat_template": self._override, "add_generation_prompt": is_prompt, "tokenize": False}
        try:
            return str(
                self._tokenizer.apply_chat_template(list(map(self._spelled, messages)), **(options or {}) | ours)
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise TemplateRefusal(
                f"the chat template refuses it ({str(error).rstrip('.')})",
                "Fix it, name another template in model.chat_template",
            ) from None

    def _spelled(self, message: Message) -> Message:
        if self._wants_parts:
            message = message | {"content": [{"type": "text", "text": message["content"]}]}
        if self._wants_json_text and "tool_calls" in message:
            message = message | {"tool_calls": list(map(_with_json_text, message["tool_calls"]))}
        return message


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Of the start that the two have in common."""
    differences = (at for at, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return next(differences, min(len(one), len(other)))


def _with_json_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return call | {"function": call["function"] | {"arguments": text}}
