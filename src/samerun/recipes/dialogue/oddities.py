"""Counting what a tokenizer or a template makes of a conversation that its author would not expect."""

import re

from samerun.readers import changes
from samerun.readers.conversations.types import Conversation
from samerun.recipes.language.packing import Example

from .encoder import Encoder

_LAYOUT = re.compile(r"[\n\t]|  ")


class Oddities:
    def __init__(self, encoder: Encoder) -> None:
        self._encoder, tokenizer = encoder, encoder.tokenizers.reply
        # GPT-2 reuses its end token for unknown ones.
        self._unknown = None if tokenizer.unk_token_id == tokenizer.eos_token_id else tokenizer.unk_token_id
        added = encoder.tokenizer.added_tokens_decoder.values()
        self._special = re.compile("|".join(re.escape(each.content) for each in added if each.special))
        self._keeps_layout = "\n  " in tokenizer.decode(tokenizer("a\n  b").input_ids)

    def note(self, conversation: Conversation, examples: list[Example]) -> None:
        place, template = conversation.location, self._encoder.template
        if not examples:
            is_meant = all(turn.is_context or turn.speaker == "system" for turn in conversation.turns)
            is_one_path = conversation.thread is not None and len(conversation.turns) > 1
            what = "conversations skipped, since they have no reply to learn"
            changes.note(what, place, not is_one_path and not (is_meant and conversation.turns))
            return
        turns = [turn for turn in conversation.turns if not (turn.is_context and conversation.thread)]
        replies = [each.tokens[reply] for each in examples for reply in each.replies()]
        counts: dict[str, int] = {
            "turns that spell a special token, which is read as that token": sum(
                bool(self._special.search(turn.text)) for turn in turns
            ),
            "tokens of replies that the tokenizer does not know": sum(
                token == self._unknown for reply in replies for token in reply
            ),
            "turns whose line breaks or indentation the tokenizer cannot keep": not self._keeps_layout
            and sum(bool(_LAYOUT.search(turn.text)) for turn in turns),
            'messages with the field "name", which the chat template does not show': not template.shows_names
            and sum("name" in turn.extras and turn.speaker != "tool" for turn in turns),
            "plain prompts and completions that are put in the chat template": conversation.is_plain
            and not (self._encoder.is_bare or self._encoder.options.use_chat_template),
        }
        for key in conversation.template_options:
            is_unread = key not in template.source
            counts[f'records with "{key}" in chat_template_kwargs, which the chat template does not read'] = is_unread
        for what, count in counts.items():
            changes.note(what, place, count)
