"""Giving a tokenizer the chat template that it is trained with: its own, another's, or one of ours."""

import datetime
import json
import re
from pathlib import Path
from typing import Any

from samerun import ConfigError
from samerun.modeling import hub
from samerun.readers import text
from samerun.readers.conversations.types import ROLES

SHARED_SPEAKER = "<|speaker|>"

_WITH_ROLE_TOKENS = (
    "{%- if tools %}<|system|> {{ tools | tojson }}{{ eos_token }}{% endif %}"
    "{%- for message in messages %}<|{{ message.role }}|>"
    "{%- if message.reasoning_content %} <think>{{ message.reasoning_content }}</think>{% endif %}"
    "{%- if message.content %} {{ message.content }}{% endif %}"
    "{%- for call in message.tool_calls or [] %} {{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{%- if add_generation_prompt %}<|assistant|>{% endif %}"
)
_BARE = "{#- The texts alone, with no roles. #}"
# Otherwise such a template puts an empty reasoning block between the prompt and the reply.
_NO_THINKING = "{%- set enable_thinking = enable_thinking if enable_thinking is defined else false %}"


def speaker_token(number: int) -> str:
    return f"<|speaker{number}|>"


def has_one(tokenizer: Any) -> bool:
    """A bare template, which an earlier run exported, knows no roles and so does not count."""
    return tokenizer.chat_template is not None and not str(tokenizer.chat_template).startswith(_BARE)


def borrow(tokenizer: Any, source: str) -> None:
    """Takes the template of a Jinja file, or that of a model with the special tokens that it writes."""
    if Path(source).is_file():
        tokenizer.chat_template = "\n".join(text.lines(Path(source)))
        return
    if source.endswith((".jinja", ".j2", ".jinja2")):
        raise ConfigError(f"model.chat_template is {source}, and there is no such file. Check the path.")
    lender = hub.tokenizer("model.chat_template", source)
    if lender.chat_template is None:
        raise ConfigError(f"model.chat_template is {source}, which has none. Name a chat model, or a Jinja file.")
    tokenizer.chat_template = lender.chat_template
    names = "".join(_variants(lender).values())
    # A template may build a token, as in '<|' + role + '|>'.
    spelled = names + "".join(f"<|{role}|>" for role in ROLES)
    tokenizer.add_tokens([each for each in lender.added_tokens_decoder.values() if each.content in spelled])


def bare(tokenizer: Any, separator: str, has_encoder: bool) -> str:
    """A template that adds only what the tokenizer would, `separator` after a request and the end token."""
    tokens, own = tokenizer("a").input_ids, tokenizer("a", add_special_tokens=False).input_ids
    start = tokens.index(own[0])
    before, after = (
        "".join(tokenizer.convert_ids_to_tokens(ids)) for ids in (tokens[:start], tokens[start + len(own) :])
    )
    return (
        f"{_BARE}{{{{ {json.dumps(before)} }}}}"
        "{%- for message in messages %}{{ message.content }}"
        "{%- if message.role == 'system' %}{{ '\\n\\n' }}"
        f"{{%- elif message.role != 'assistant' %}}{{{{ {json.dumps(after if has_encoder else separator)} }}}}"
        "{%- elif not message.content.endswith(eos_token) %}{{ eos_token }}{% endif %}{% endfor %}"
    )


def prepare(tokenizer: Any, date: datetime.date, speakers: int) -> None:
    """After this, the tokenizer's own template gives the training encoding, on any day."""
    added = [*map(speaker_token, range(1, speakers + 1)), SHARED_SPEAKER] if speakers else []
    if has_one(tokenizer):
        fixed = {name: _repeatable(each, date) for name, each in _variants(tokenizer).items()}
        tokenizer.chat_template = fixed if len(fixed) > 1 else fixed.popitem()[1]
    else:
        added += [f"<|{role}|>" for role in ROLES]
        starts_with_bos = tokenizer("a").input_ids[0] == tokenizer.bos_token_id
        tokenizer.chat_template = "{{- bos_token }}" * starts_with_bos + _WITH_ROLE_TOKENS
    tokenizer.add_tokens(added, special_tokens=True)


def _variants(tokenizer: Any) -> dict[str, str]:
    """Some tokenizers have a second template, for conversations with tools."""
    template = tokenizer.chat_template
    return template if isinstance(template, dict) else {"default": template}


def _repeatable(template: str, date: datetime.date) -> str:
    dated = re.sub(
        r"""strftime_now\(\s*(['"])(.*?)\1\s*\)""", lambda call: json.dumps(date.strftime(call[2])), template
    )
    return _NO_THINKING * ("enable_thinking" in dated and not dated.startswith(_NO_THINKING)) + dated
