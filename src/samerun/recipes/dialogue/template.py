"""A tokenizer's chat template: adding a default one, making it deterministic, and probing what it accepts."""

import datetime
import itertools
import json
import re
from typing import Any

from samerun import ConfigError
from samerun.readers.conversations.types import ROLES

Message = dict[str, Any]

SHARED_SPEAKER = "<|speaker|>"

_DEFAULT_TEMPLATE = (
    "{%- if tools %}<|system|> {{ tools | tojson }}{{ eos_token }}{% endif %}"
    "{%- for message in messages %}<|{{ message.role }}|>{% if message.content %} {{ message.content }}{% endif %}"
    "{%- for call in message.tool_calls or [] %} {{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{%- if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Otherwise such a template puts an empty reasoning block between the prompt and the reply.
_NO_THINKING = "{%- set enable_thinking = enable_thinking if enable_thinking is defined else false %}"
_SENTINEL = "Zyzzyva"
_EMPTY_USER_TURN = {"role": "user", "content": ""}
_CACHE_SIZE = 256


class TemplateRefusal(Exception):
    """The template cannot render these messages."""


def speaker_token(number: int) -> str:
    return f"<|speaker{number}|>"


def prepare(tokenizer: Any, date: datetime.date, speakers: int) -> range:
    """After this, the tokenizer's own template gives the training encoding. Returns the ids of the added tokens."""
    added = [*map(speaker_token, range(1, speakers + 1)), SHARED_SPEAKER] if speakers else []
    if tokenizer.chat_template is None:
        added += [f"<|{role}|>" for role in ROLES]
        starts_with_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        tokenizer.chat_template = "{{- bos_token }}" * starts_with_bos + _DEFAULT_TEMPLATE
    else:
        template = re.sub(
            r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""",
            lambda call: json.dumps(date.strftime(call[2])),
            tokenizer.get_chat_template(),
        )
        has_thinking = "enable_thinking" in template and not template.startswith(_NO_THINKING)
        tokenizer.chat_template = _NO_THINKING * has_thinking + template
    known = len(tokenizer)
    tokenizer.add_tokens(added, special_tokens=True)
    return range(known, len(tokenizer))


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._boundary = ""
        self._cache: dict[str, list[int]] = {}
        tokenizer("")  # turns off any padding and truncation that it was saved with
        user, reply = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": _SENTINEL}
        self._takes_system = self._renders([{"role": "system", "content": _SENTINEL}, user])
        self._assistant_may_start = self._renders([reply, user])
        if not self._renders([user, reply]):
            raise ConfigError(f"The chat template of {tokenizer.name_or_path} cannot render a question and its reply.")
        after = self.tokens(self._render([user, reply]).rpartition(_SENTINEL)[2])
        self.end_of_turn: int | None = next((each for each in after if each in tokenizer.added_tokens_decoder), None)
        # The history is rendered again for each reply. No token spans this one, so turns can be cached separately.
        end = tokenizer.added_tokens_decoder.get(self.end_of_turn)
        self._boundary = "" if end is None or end.lstrip or end.single_word else end.content

    def tokens(self, text: str) -> list[int]:
        """The template writes any start token itself."""
        first, *others = text.split(self._boundary) if self._boundary else [text]
        pieces = [first, *(self._boundary + each for each in others)]
        return list(itertools.chain.from_iterable(map(self._cached_tokens, pieces)))

    def _tokenised(self, text: str) -> list[int]:
        if self._tokenizer.is_fast:  # without the offsets and masks that take a third of the time
            return list(self._tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def _cached_tokens(self, text: str) -> list[int]:
        if text not in self._cache:
            if len(self._cache) >= _CACHE_SIZE:
                del self._cache[next(iter(self._cache))]
            self._cache[text] = self._tokenised(text)
        return self._cache[text]

    def prompt(self, messages: list[Message], tools: Any = None) -> str:
        return self._render(self._acceptable(messages), tools, add_generation_prompt=True)

    def prompt_and_reply(self, messages: list[Message], reply: Message, tools: Any) -> tuple[str, str]:
        history = self._acceptable(messages)
        whole = self._render([*history, reply], tools)
        for options in ({}, {"enable_thinking": True}):  # the reply may have a reasoning block
            if whole.startswith(prompt := self._render(history, tools, add_generation_prompt=True, **options)):
                return prompt, whole[len(prompt) :]
        raise TemplateRefusal("the chat template's prompt is not the start of the conversation with the reply in it")

    def _acceptable(self, messages: list[Message]) -> list[Message]:
        system = [message for message in messages[:1] if message["role"] == "system"]
        rest = messages[len(system) :]
        opens = not rest or rest[0]["role"] != "user"
        if opens and not (self._assistant_may_start and messages and (self._takes_system or not system)):
            rest = [_EMPTY_USER_TURN, *rest]
        if rest and rest[-1]["role"] == "assistant":  # templates want a user turn between two replies
            rest = [*rest, _EMPTY_USER_TURN]
        if system and not self._takes_system:
            return [rest[0] | {"content": f"{system[0]['content']}\n\n{rest[0]['content']}".strip()}, *rest[1:]]
        return system + rest

    def _renders(self, messages: list[Message]) -> bool:
        try:
            return _SENTINEL in self._render(messages)
        except TemplateRefusal:
            return False

    def _render(self, messages: list[Message], tools: Any = None, **options: Any) -> str:
        from jinja2 import TemplateError

        try:
            return str(self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options))
        except (TemplateError, TypeError, ValueError) as error:
            raise TemplateRefusal(f"the chat template refuses it ({str(error).rstrip('.')})") from None
