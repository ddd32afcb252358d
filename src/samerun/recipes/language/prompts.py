"""Prompts as groups without replies. Each keeps its record, for a reward to read or for `generate` to write back."""

from samerun.readers.conversations import prompts
from samerun.readers.conversations.speakers import Speakers
from samerun.readers.conversations.types import Conversation
from samerun.readers.records import Record
from samerun.recipes.language import group_store
from samerun.recipes.language.config import PromptData
from samerun.recipes.language.encoder import Encoder
from samerun.recipes.language.group_store import Item, Source
from samerun.recipes.language.oddities import Oddities


def is_plain(options: PromptData) -> bool:
    def conversation_of(record: Record) -> Conversation:
        return prompts.read(record, Speakers(options.roles), options.field).conversation

    return group_store.is_plain(options, _names(options), conversation_of)


class Prompts:
    """Encodes records. `encoders` has one for a chat and one for a plain text, which may be the same."""

    def __init__(self, options: PromptData, encoders: tuple[Encoder, Encoder], max_tokens: int) -> None:
        self._options, self._encoders, self._max_tokens = options, encoders, max_tokens
        self._speakers, self._oddities = Speakers(options.roles), list(map(Oddities, encoders))

    def source(self, workers: int) -> Source:
        key = [self._max_tokens, [each.identity() for each in self._encoders]]
        return Source(self._options, _names(self._options), self.items, key, workers)

    def items(self, record: Record) -> list[Item]:
        conversation, key = prompts.read(record, self._speakers, self._options.field)
        encoder = self._encoders[conversation.is_plain]
        tokens = encoder.prompt(conversation, self._max_tokens, next(iter(encoder.reply_as), "assistant"))
        self._oddities[conversation.is_plain].note_group(conversation, [], tokens)
        place = record.location.rpartition(", ")[2]  # without the file's name, which is no part of the experiment
        return [{"prompt": tokens, "replies": [], "fields": record.value, "key": key, "place": place}]


def _names(options: PromptData) -> list[str]:
    return [options.field] if options.field else list(prompts.KEYS)
