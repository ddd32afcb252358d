"""A tokenizer's chat template: giving it one, pinning what it would make up, and finding out what it refuses."""

import datetime
import itertools
import json
import re
from typing import Any

from samerun import ConfigError
from samerun.readers.conversations.types import ROLES

Message = dict[str, Any]

SHARED_SPEAKER = "<|speaker|>"

_OURS = (
    "{%- if tools %}<|system|> {{ tools | tojson }}{{ eos_token }}{% endif %}"
    "{%- for message in messages %}<|{{ message.role }}|>{% if message.content %} {{ message.content }}{% endif %}"
    "{%- for call in message.tool_calls or [] %} {{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{%- if add_generation_prompt %}<|assistant|>{% endif %}"
)
# Otherwise such a template puts an empty train of thought between the prompt and the reply.
_NO_THINKING = "{%- set enable_thinking = enable_thinking if enable_thinking is defined else false %}"
_MARK = "Zyzzyva"
_SILENCE = {"role": "user", "content": ""}
_PIECES_KEPT = 256


class Refused(Exception):
    """The template cannot render these messages."""


def speaker_token(number: int) -> str:
    return f"<|speaker{number}|>"


def prepare(tokenizer: Any, date: datetime.date, speakers: int) -> range:
    """After this, the tokenizer's own template gives the training encoding. Returns the ids of the added tokens."""
    added = [*map(speaker_token, range(1, speakers + 1)), SHARED_SPEAKER] if speakers else []
    if tokenizer.chat_template is None:
        added += [f"<|{role}|>" for role in ROLES]
        starts_with_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        tokenizer.chat_template = "{{- bos_token }}" * starts_with_bos + _OURS
    else:
        template = re.sub(
            r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""",
            lambda call: json.dumps(date.strftime(call[2])),
            tokenizer.get_chat_template(),
        )
        is_thinker = "enable_thinking" in template and not template.startswith(_NO_THINKING)
        tokenizer.chat_template = _NO_THINKING * is_thinker + template
    known = len(tokenizer)
    tokenizer.add_tokens(added, special_tokens=True)
    return range(known, len(tokenizer))


class Template:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._seam = ""
        self._recent: dict[str, list[int]] = {}
        tokenizer("")  # which turns off any padding and truncation that it was saved with
        user, reply = {"role": "user", "content": "Hello"}, {"role": "assistant", "content": _MARK}
        self._takes_system = self._shows([{"role": "system", "content": _MARK}, user])
        self._may_open = self._shows([reply, user])
        if not self._shows([user, reply]):
            raise ConfigError(f"The chat template of {tokenizer.name_or_path} cannot render a question and its reply.")
        after = self.tokens(self._render([user, reply]).rpartition(_MARK)[2])
        self.end_of_turn: int | None = next((each for each in after if each in tokenizer.added_tokens_decoder), None)
        # A history is rendered again for each reply. No token reaches across this one, so a turn is tokenised once.
        end = tokenizer.added_tokens_decoder.get(self.end_of_turn)
        self._seam = "" if end is None or end.lstrip or end.single_word else end.content

    def tokens(self, text: str) -> list[int]:
        """The template writes any start token itself."""
        first, *others = text.split(self._seam) if self._seam else [text]
        return list(itertools.chain(self._piece(first), *(self._piece(self._seam + each) for each in others)))

    def _tokenised(self, text: str) -> list[int]:
        if self._tokenizer.is_fast:  # without the offsets and masks that take a third of the time
            return list(self._tokenizer.backend_tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False).input_ids)

    def _piece(self, text: str) -> list[int]:
        if text not in self._recent:
            if len(self._recent) >= _PIECES_KEPT:
                del self._recent[next(iter(self._recent))]
            self._recent[text] = self._tokenised(text)
        return self._recent[text]

    def prompt(self, messages: list[Message], tools: Any = None) -> str:
        return self._render(self._acceptable(messages), tools, add_generation_prompt=True)

    def prompt_and_reply(self, messages: list[Message], reply: Message, tools: Any) -> tuple[str, str]:
        history = self._acceptable(messages)
        whole = self._render([*history, reply], tools)
        for options in ({}, {"enable_thinking": True}):  # the reply may bring a train of thought
            if whole.startswith(prompt := self._render(history, tools, add_generation_prompt=True, **options)):
                return prompt, whole[len(prompt) :]
        raise Refused("the chat template's prompt is not the start of the conversation with the reply in it")

    def _acceptable(self, messages: list[Message]) -> list[Message]:
        system = [message for message in messages[:1] if message["role"] == "system"]
        rest = messages[len(system) :]
        opens = not rest or rest[0]["role"] != "user"
        if opens and not (self._may_open and messages and (self._takes_system or not system)):
            rest = [_SILENCE, *rest]
        if (
            rest and rest[-1]["role"] == "assistant"
        ):  # it is only context, and templates want a turn between two replies
            rest = [*rest, _SILENCE]
        if system and not self._takes_system:
            return [rest[0] | {"content": f"{system[0]['content']}\n\n{rest[0]['content']}".strip()}, *rest[1:]]
        return system + rest

    def _shows(self, messages: list[Message]) -> bool:
        try:
            return _MARK in self._render(messages)
        except Refused:
            return False

    def _render(self, messages: list[Message], tools: Any = None, **options: Any) -> str:
        from jinja2 import TemplateError

        try:
            return str(self._tokenizer.apply_chat_template(messages, tools=tools, tokenize=False, **options))
        except (TemplateError, TypeError, ValueError) as error:
            raise Refused(f"the chat template refuses it ({str(error).rstrip('.')})") from None
