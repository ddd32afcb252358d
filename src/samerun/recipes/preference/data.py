"""Preferences as groups of tokens: a prompt with a chosen and a rejected reply or, for KTO, a labelled one."""

import functools

import numpy as np

from samerun import DataError
from samerun.readers import changes
from samerun.readers.conversations import preferences
from samerun.readers.conversations.speakers import Speakers
from samerun.readers.records import Record, RecordError
from samerun.recipes.language import group_store
from samerun.recipes.language.config import ChatData
from samerun.recipes.language.encoder import Encoder
from samerun.recipes.language.group_store import Groups, Item, Source
from samerun.recipes.language.groups import Group
from samerun.recipes.language.oddities import Oddities


def is_plain(options: ChatData) -> bool:
    speakers = Speakers(options.roles)
    return group_store.is_plain(options, preferences.KEYS, lambda record: preferences.read(record, speakers).prompt)


def source(encoder: Encoder, loss: str, workers: int) -> Source:
    kind = loss if loss in ("kto", "reward") else "pairs"
    encode = functools.partial(_items, encoder, Speakers(encoder.options.roles), Oddities(encoder), kind)
    return Source(encoder.options, preferences.KEYS, encode, [kind, encoder.identity()], workers)


class WithMismatches:
    """For KTO. Each group's second reply is that to the prompt before it, by which the model's drift is measured."""

    def __init__(self, groups: Groups, max_length: int) -> None:
        prompts = groups.rows["prompt"]
        if len(np.unique(prompts)) == 1:
            raise DataError("KTO needs at least two prompts, in training and in validation. Give it more data.")
        # Going back by all of a prompt's replies takes the good and the bad one of a pair in turn.
        sizes = np.diff(np.flatnonzero(np.r_[True, prompts[1:] != prompts[:-1], True]))
        self._others = np.arange(len(groups)) - np.repeat(sizes, sizes) if len(groups) else []
        self._groups, self._max_length = groups, max_length

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: int) -> Group:
        own, (other,) = self._groups[index], self._groups[self._others[index] % len(self)].replies
        return own.with_replies([*own.replies, other[: self._max_length - len(own.prompt)]])


def _items(encoder: Encoder, speakers: Speakers, oddities: Oddities, kind: str, record: Record) -> list[Item]:
    conversation, turns, label = preferences.read(record, speakers)
    if label is not None and kind != "kto":
        raise RecordError("it has one reply with a label, and no pair of them. Only method.loss=kto takes that")
    if turns[1:] == turns[:1]:
        changes.note("pairs skipped, since their replies are equal", record.location)
        return []
    prompt, replies = encoder.alternatives(conversation, turns)
    if not replies:
        return []
    if replies[1:] == replies[:1]:
        changes.note("pairs skipped, since their replies are equal once they are tokenised and cut", record.location)
        return []
    oddities.note_group(conversation, turns, prompt + [token for reply in replies for token in reply])
    if kind == "reward":  # it is to score a whole chat, as its template writes it
        replies = [encoder.as_last_turn(prompt, reply) for reply in replies]
    if kind != "kto":
        return [{"prompt": prompt, "replies": replies}]
    labels = [True, False] if label is None else [label]
    return [{"prompt": prompt, "replies": [reply], "label": each} for reply, each in zip(replies, labels, strict=True)]
