"""One encoding for training and chat, with the templates of real models."""

import datetime
import importlib.util
import itertools
from pathlib import Path

import pytest
import talkers
from hypothesis import given
from hypothesis import strategies as st

from samerun.readers.conversations.types import Conversation, Turn
from samerun.recipes.dialogue.config import Data
from samerun.recipes.dialogue.encoder import Encoder
from samerun.recipes.language import template
from samerun.recipes.language.pretrained import Tokenizers

# By the name of TRL's copy of the template: its special tokens, of which the first ends a turn.
MARKS = {
    "none": ["</s>"],
    "smollm2": ["<|im_end|>", "<|im_start|>"],
    "qwen3": ["<|im_end|>", "<|im_start|>"],
    "qwen3_training": ["<|im_end|>", "<|im_start|>"],  # it has generation markers
    "gemma": ["<end_of_turn>", "<start_of_turn>"],
    "gemma3": ["<end_of_turn>", "<start_of_turn>"],
    "llama3_2": ["<|eot_id|>", "<|start_header_id|>", "<|end_header_id|>"],
    "phi3": ["<|end|>", "<|user|>", "<|assistant|>", "<|system|>"],
}
TEMPLATES = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")

CHAT = [
    Turn("system", "be a parrot"),
    Turn("assistant", "hello"),
    Turn("user", "say red"),
    Turn("user", "please"),
    Turn("assistant", "red", is_context=True),
    Turn("user", "say blue"),
    Turn("assistant", "blue"),
    Turn("assistant", "hat"),
]


def encoder(name="none", max_length=2000, tags=False, **options):
    tokenizer = talkers.tokenizer(None if name == "none" else (TEMPLATES / f"{name}.jinja").read_text(), MARKS[name])
    options = Data(**options)
    template.prepare(tokenizer, options.date, options.max_speakers * tags)
    return Encoder(Tokenizers(tokenizer, tokenizer), options, max_length, tags, None)


def examples(coder, turns):
    return list(coder.examples(Conversation(turns, "here")))


def targets(coder, found):
    runs = (
        run
        for each in found
        for run in itertools.groupby(zip(each.tokens, each.is_target, strict=True), lambda pair: pair[1])
    )
    return [coder.tokenizer.decode([token for token, _ in run]).strip() for is_target, run in runs if is_target]


@pytest.mark.parametrize("name", MARKS)
def test_the_targets_are_the_replies_and_their_end_tokens_and_nothing_else(name):
    coder = encoder(name)
    found = examples(coder, CHAT)
    assert targets(coder, found) == [f"hello{MARKS[name][0]}", f"blue\nhat{MARKS[name][0]}"]
    assert all(text in coder.tokenizer.decode(found[-1].tokens) for text in ("be a parrot", "hello", "say red\nplease"))


@pytest.mark.parametrize("name", MARKS)
def test_the_chat_prompt_is_the_start_of_the_training_tokens_with_one_start_token_at_most(name):
    coder, turns = encoder(name), [Turn("user", "say red"), Turn("assistant", "red"), Turn("user", "again")]
    *earlier, last = examples(coder, [*turns, Turn("assistant", "red")])
    assert len(earlier) == (name == "qwen3")  # which rewrites the first reply, so that it needs its own sequence
    prompt = coder.prompt(Conversation(turns, "here"), reply_length=10)
    assert last.tokens[: len(prompt)] == prompt
    assert last.is_target[len(prompt) - 1 :] == [False] + [True] * (len(last.tokens) - len(prompt))
    assert last.tokens.count(coder.tokenizer.bos_token_id) == (name in ("none", "gemma", "gemma3", "llama3_2"))
    messages = [{"role": turn.speaker, "content": turn.text} for turn in turns]
    assert coder.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"] == prompt


def test_the_date_in_a_template_is_the_runs_and_not_todays():
    coder = encoder("llama3_2", date=datetime.date(2020, 2, 3))
    assert "Today Date: 03 Feb 2020" in coder.tokenizer.decode(examples(coder, CHAT)[0].tokens)


@pytest.mark.parametrize("name", ["none", "qwen3"])
def test_a_tool_call_is_a_target_and_its_result_is_context(name):
    call = {"tool_calls": [{"type": "function", "function": {"name": "add", "arguments": {"a": 1}}}]}
    turns = [Turn("user", "sum"), Turn("assistant", "", extras=call), Turn("tool", "forty"), Turn("assistant", "done")]
    coder = encoder(name)
    first, second = targets(coder, found := examples(coder, turns))
    assert ('"add"' in first, second) == (True, f"done{MARKS[name][0]}")
    assert "forty" in coder.tokenizer.decode(found[-1].tokens)


@pytest.mark.parametrize("name", ["none", "gemma3"])
def test_over_the_limit_the_oldest_turns_go_while_the_persona_and_the_reply_stay(name):
    turns = [Turn("system", "pink"), *(Turn(("user", "assistant")[n % 2], f"turn {n:02}") for n in range(20))]
    coder = encoder(name, max_length=70)
    found = examples(coder, turns)
    assert targets(coder, found) == [f"turn {n:02}{MARKS[name][0]}" for n in range(1, 20, 2)]
    assert all(len(each.tokens) <= 70 and "pink" in coder.tokenizer.decode(each.tokens) for each in found)
    last = coder.tokenizer.decode(found[-1].tokens)
    assert ("turn 18" in last, "turn 00" in last, found[0].is_truncated, found[-1].is_truncated) == (
        True,
        False,
        False,
        True,
    )


def test_a_turn_that_is_too_long_by_itself_loses_its_start_and_a_reply_its_end():
    coder = encoder(max_length=40)
    (example,) = examples(coder, [Turn("user", "z" * 100 + " say red"), Turn("assistant", "red " + "q" * 100)])
    assert (len(example.tokens), example.is_truncated) == (40, True)
    assert "z say red</s><|assistant|> red qq" in coder.tokenizer.decode(example.tokens)
    assert example.tokens[-1] != coder.end_of_turn


def test_max_history_counts_turns_and_is_no_cut():
    coder = encoder(max_history=3)
    last = examples(coder, [Turn(("user", "assistant")[n % 2], str(n)) for n in range(8)])[-1]
    assert (
        coder.tokenizer.decode(last.tokens) == "<s><|user|> 4</s><|assistant|> 5</s><|user|> 6</s><|assistant|> 7</s>"
    )
    assert not last.is_truncated


def test_speakers_are_numbered_in_each_example_and_reply_as_chooses_among_them():
    turns = [Turn(name, name.lower()) for name in "ABCAD"]
    coder = encoder(tags=True, max_speakers=2, reply_as="d")
    (example,) = examples(coder, turns)
    others = "<|speaker1|> a\n<|speaker2|> b\n<|speaker|> c\n<|speaker1|> a"
    assert coder.tokenizer.decode(example.tokens) == f"<s><|user|> {others}</s><|assistant|> d</s>"
    everybody = encoder(tags=True)
    assert sorted(targets(everybody, examples(everybody, turns))) == [f"{name}</s>" for name in "abcd"]


def test_with_several_chosen_speakers_the_prompt_says_who_replies_in_training_and_in_chat():
    coder, turns = encoder(tags=True, reply_as="Ann,Bo"), [Turn("Cy", "hi"), Turn("bo", "ho")]
    (example,) = examples(coder, turns)
    assert coder.tokenizer.decode(example.tokens).startswith("<s><|system|> You are Bo.</s><|user|> <|speaker1|> hi")
    assert coder.prompt(Conversation(turns[:1], "here"), 10, "BO") == example.tokens[: example.replies()[0].start]


def test_a_long_system_prompt_leaves_room_for_the_question_in_training_and_in_chat():
    coder, turns = (
        encoder(max_length=80),
        [Turn("system", "z" * 40), Turn("user", "say red"), Turn("assistant", "q" * 60)],
    )
    (example,) = examples(coder, turns)
    assert "say red</s><|assistant|> qq" in coder.tokenizer.decode(example.tokens)
    assert coder.prompt(Conversation(turns[:2], "here"), 40) == example.tokens[: example.replies()[0].start]


@pytest.mark.parametrize("name", MARKS)
def test_a_reply_may_follow_one_that_is_only_context(name):
    coder, turns = (
        encoder(name),
        [Turn("user", "hi"), Turn("assistant", "red", is_context=True), Turn("assistant", "blue")],
    )
    assert targets(coder, examples(coder, turns)) == [f"blue{MARKS[name][0]}"]


@pytest.mark.parametrize("name", ["none", "llama3_2"])
def test_tokens_made_turn_by_turn_are_those_of_the_whole_text(name):
    coder = encoder(name)

    @given(st.lists(st.sampled_from([*MARKS[name], " ", "\n", "red", " cat", "<", "é"])).map("".join))
    def compare(text):
        assert coder.template.tokens(text) == coder.tokenizer(text, add_special_tokens=False).input_ids

    compare()
