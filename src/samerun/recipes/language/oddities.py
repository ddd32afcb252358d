"""Counting what a tokenizer or a template makes of a conversation that its author would not expect."""

import re
from collections.abc import Sequence
from dataclasses import replace

from samerun.readers import changes
from samerun.readers.conversations.types import Conversation, Turn
from samerun.recipes.language.encoder import Encoder
from samerun.recipes.language.packing import Example
from samerun.recipes.language.template import has_one

_LAYOUT = re.compile(r"[\n\t]|  ")


class Oddities:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder, tokenizers = encoder, (encoder.tokenizers.prompt, encoder.tokenizers.reply)
        # Outside the targets and in them. GPT-2 reuses its end token for unknown ones.
        self._unknown = [None if each.unk_token_id == each.eos_token_id else each.unk_token_id for each in tokenizers]
        added = encoder.tokenizer.added_tokens_decoder.values()
        self._special = re.compile("|".join(re.escape(each.content) for each in added if each.special))
        self._keeps_layout = all("\n  " in each.decode(each("a\n  b").input_ids) for each in tokenizers)

    def note(self, conversation: Conversation, examples: list[Example]) -> None:
        def note(what: str, count: int) -> None:
            changes.note(what, conversation.location, count)

        encoder, spoken = self._encoder, [turn for turn in conversation.turns if turn.speaker != "system"]
        if not examples:
            is_meant = bool(spoken) and all(turn.is_context for turn in spoken)  # and so is noted already
            is_one_path = conversation.thread is not None and len(spoken) > 1
            note("conversations skipped, since they have no reply to learn", not (is_meant or is_one_path))
            return
        turns = [turn for turn in conversation.turns if not (turn.is_context and conversation.thread)]
        spelled = sum(bool(self._special.search(turn.text)) for turn in turns)
        note("turns that spell a special token, which is read as that token", spelled)
        note("examples with text that the tokenizer does not know", sum(map(self._has_unknown_token, examples)))
        if not self._keeps_layout:
            laid_out = sum(bool(_LAYOUT.search(turn.text)) for turn in turns)
            note("turns whose line breaks or indentation the tokenizer cannot keep", laid_out)
        if not encoder.template.shows_names:
            named = sum("name" in turn.extras and turn.speaker != "tool" for turn in turns)
            note('messages with the field "name", which the chat template does not show', named)
        for key in (key for key in conversation.template_options if key not in encoder.template.source):
            note(f'records with "{key}" in chat_template_kwargs, which the chat template does not read', 1)
        if encoder.options.use_chat_template is None and conversation.is_plain:
            note(
                "plain prompts and completions that are encoded as a chat, like the other data", encoder.separator != ""
            )
        elif encoder.options.use_chat_template is None and encoder.separator is not None:
            note(
                "chats that are encoded without roles, like the training data", len(spoken) > 2 or not encoder.separator
            )

    def note_group(self, prompt: Conversation, replies: Sequence[Turn], tokens: list[int]) -> None:
        """Of a prompt with alternative replies, or with none."""
        turns = [*prompt.turns, Turn("assistant", " ".join(each.text for each in replies))]
        encoder = self._encoder
        self.note(replace(prompt, turns=turns), [Example(tokens, [False] * len(tokens))])
        if encoder.separator == "" and encoder.options.use_chat_template is None and has_one(encoder.tokenizer):
            what = "plain prompts that the model continues without its chat template (see data.use_chat_template)"
            changes.note(what, prompt.location, prompt.is_plain)

    def _has_unknown_token(self, example: Example) -> bool:
        pairs = zip(example.tokens, example.is_target, strict=True)
        return self._unknown != [None, None] and any(token == self._unknown[is_target] for token, is_target in pairs)
