"""Every chat template that TRL ships, against what transformers renders with it.

`pytest -s` prints how many templates learn each kind of conversation, and why the others are refused.
"""

import copy
import importlib.util
import json
import re
from collections import Counter
from pathlib import Path

import jinja2
import pytest
import talkers

from samerun.readers import changes
from samerun.readers.conversations.files import Reader, find_files
from samerun.recipes.dialogue.config import Data
from samerun.recipes.dialogue.encoder import Encoder
from samerun.recipes.language import template
from samerun.recipes.language.pretrained import Tokenizers
from samerun.recipes.language.rendering import TemplateRefusal

TEMPLATES = sorted(Path(importlib.util.find_spec("trl").origin).with_name("chat_templates").glob("*.jinja"))
SPECIAL = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]?>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?INST]|</assistant>")

ARGUMENTS = {"harbour": "Brest", "note": 'a "spring"\ntide'}
CALL = {"type": "function", "id": "abc123xyz", "function": {"name": "high_water", "arguments": ARGUMENTS}}
PARAMETERS = {"type": "object", "properties": {key: {"type": "string", "description": "d"} for key in ARGUMENTS}}
TOOLS = [{"type": "function", "function": {"name": "high_water", "description": "Tides", "parameters": PARAMETERS}}]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def two_exchanges(first, second):
    return {"messages": [said("user", "Socks?"), first, said("user", "Shoes?"), second]}


RECORDS = {
    "plain": two_exchanges(said("assistant", "Twelve."), said("assistant", "Fourteen.")),
    "reasoning in a field": two_exchanges(
        said("assistant", "Twelve.", thinking="Sixfold."), said("assistant", "Fourteen.", reasoning="Sevenfold.")
    ),
    "reasoning in the text": two_exchanges(
        said("assistant", "<think>\nSixfold.\n</think>\n\nTwelve."),
        said("assistant", "<think>\nSevenfold.\n</think>\n\nFourteen."),
    ),
    "tools": {
        "tools": TOOLS,
        "messages": [
            said("user", "Socks?"),
            said("assistant", "", tool_calls=[CALL]),
            said("tool", "Daybreak", tool_call_id=CALL["id"], name="high_water"),
            said("assistant", "Twelve."),
        ],
    },
}
WORDS = {
    "Socks": "the text of a request",
    "Shoes": "the text of a request",
    "Twelve": "the text of a reply",
    "Fourteen": "the text of a reply",
    "Sixfold": "reasoning",
    "Sevenfold": "reasoning",
    "Brest": "tool calls",
    "Daybreak": "tool results",
}


def words_in(value):
    return {word for word in WORDS if word in str(value)}


def encoder_for(path, plain):
    tokenizer, source = copy.deepcopy(plain), path.read_text()
    tokenizer.add_tokens(sorted({*SPECIAL.findall(source)}), special_tokens=True)
    tokenizer.chat_template = source
    template.prepare(tokenizer, Data().date, 0)
    return Encoder(Tokenizers(tokenizer, tokenizer), Data(), 100_000, False, None)


def stock(tokenizer, messages, **options):
    """By transformers, from the messages as they are or else as a template of DeepSeek or of a vision model wants."""
    in_parts = [each | {"content": [{"type": "text", "text": each["content"]}]} for each in messages]
    call = CALL | {"function": CALL["function"] | {"arguments": json.dumps(ARGUMENTS)}}
    as_text = [each | {"tool_calls": [call]} if "tool_calls" in each else each for each in messages]
    errors = []
    for spelled in (messages, as_text, in_parts):
        try:
            if "Socks" in (text := tokenizer.apply_chat_template(spelled, tokenize=False, **options)):
                return text
        except (jinja2.TemplateError, TypeError) as error:
            errors.append(error)
    raise jinja2.TemplateError(str(errors))


def replies_of(record):
    messages = record["messages"]
    for at in (at for at, each in enumerate(messages) if each["role"] == "assistant"):
        thinks = {"enable_thinking": True, "thinking": True} if "fold" in str(messages[at]) else {}
        yield messages[:at], messages[at], {"tools": record.get("tools"), **thinks}


def true_causes(tokenizer, record):
    """What transformers leaves out of the first reply that it cannot render whole, or its error."""
    for history, reply, options in replies_of(record):
        try:
            whole = stock(tokenizer, [*history, reply], **options)
            stock(tokenizer, history, add_generation_prompt=True, **options)
        except jinja2.TemplateError as error:
            return str(error)
        earlier = {word for word in words_in(history) if WORDS[word] != "reasoning"}
        if lost := (earlier | words_in(reply)) - words_in(whole):
            return {WORDS[word] for word in lost}
    return None


def outcome(encoder, record, conversation):
    tokenizer = encoder.tokenizer
    try:
        examples = list(encoder.examples(conversation))
    except TemplateRefusal as refusal:
        (problem, fix), causes = refusal.args, true_causes(tokenizer, record)
        assert "model.chat_template" in fix
        if isinstance(causes, str):
            assert re.fullmatch(r"the chat template refuses it \((.*)\)", problem, re.S)[1][:20] in causes
            return "refused by the template's own error"
        assert set(problem.removeprefix("the chat template cannot show ").split(" or ")) == causes
        return f"refused, since {problem}"
    learned = [(each.tokens[: span.start], each.tokens[span]) for each in examples for span in each.replies()]
    result = "equal"
    for (history, reply, options), tokens in zip(replies_of(record), learned, strict=True):
        prompt, target = map(tokenizer.decode, tokens)
        whole = stock(tokenizer, [*history, reply], **options)
        generating = stock(tokenizer, history, add_generation_prompt=True, **options)
        assert words_in(target) == words_in(reply)
        assert words_in(prompt) >= {word for word in words_in(history) if WORDS[word] != "reasoning"}
        assert generating.startswith(prompt)
        assert tokens[1][-1] in tokenizer.added_tokens_decoder  # so that the model learns to stop
        if words_in(reply) <= words_in(whole):
            if encoder.template.end_of_turn is None:
                target = target.removesuffix(tokenizer.eos_token)
            before, _, rest = whole.rpartition(target)
            # A few templates write the history otherwise once a reply follows it.
            assert before == prompt or (prompt == generating and before[-9:] == prompt[-9:])
            assert SPECIAL.sub("", rest).strip() in ("", "</s>", "assistant")
        else:
            assert prompt == generating
            assert re.search(r"<think>\s*\w+fold\.\s*</think>\s*(Twelve|Fourteen)\.", prompt + target)
            result = "learned with the reasoning that the template deletes"
    return result


def conversation_of(record):
    Path("chat.jsonl").write_text(json.dumps(record))
    return next(Reader(Data()).read(find_files([Path("chat.jsonl")], Data())))


@pytest.mark.long
def test_the_targets_are_what_transformers_renders_or_the_template_is_refused_with_its_true_cause():
    conversations, plain = {kind: conversation_of(record) for kind, record in RECORDS.items()}, talkers.tokenizer()
    with_system = conversation_of(RECORDS["plain"] | {"system": "Whisper."})
    outcomes, failures = {kind: Counter() for kind in RECORDS}, []
    with changes.recording():
        for path in TEMPLATES:
            encoder = encoder_for(path, plain)
            for kind, record in RECORDS.items():
                try:
                    outcomes[kind][outcome(encoder, record, conversations[kind])] += 1
                except AssertionError as error:
                    failures.append(f"{path.stem}, {kind}: {error}")
            assert all("Whisper." in encoder.tokenizer.decode(each.tokens) for each in encoder.examples(with_system))
    print(f"\n{len(TEMPLATES)} templates: {json.dumps(outcomes, indent=2)}")
    assert not failures, "\n".join(failures)
    assert outcomes["plain"] == {"equal": len(TEMPLATES)}
    assert not any("refused" in each for each in outcomes["reasoning in the text"])
