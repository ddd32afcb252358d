"""The token cache of encoded conversations, and a dataset over some of its examples."""

import functools
import hashlib
import itertools
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samerun import listing, rng
from samerun.readers import changes, progress
from samerun.readers.cache import CacheEntry
from samerun.readers.conversations.files import File, Reader
from samerun.readers.conversations.types import Conversation
from samerun.readers.parallel_map import map_in_order
from samerun.readers.records import BadRecord
from samerun.recipes.language.oddities import Oddities
from samerun.recipes.language.packing import Example
from samerun.recipes.language.pretrained import identity_of
from samerun.recipes.language.rendering import TemplateRefusal

from .encoder import Encoder

logger = logging.getLogger(__name__)

_MAX_DRAWS = 1000
_VERSION = 4  # bump it when the same input gives different tokens
# A token is stored with its kind in the two lowest bits.
_CONTEXT, _TARGET, _DISTRACTOR_START, _DISTRACTOR = range(4)
_ROW = np.dtype(
    [(name, "<i8") for name in ("start", "end", "conversation", "group", "held_out", "tokens", "targets", "cut")]
)
_NOT_IN_CACHE_KEY = {"train", "valid", "valid_fraction", "candidates", "word_f1", "max_reply_tokens"}


class Store:
    def __init__(self, files: Sequence[File], encoder: Encoder, workers: int) -> None:
        write = functools.partial(_write, files, encoder, workers)
        self._cached = CacheEntry.of("tokens", _cache_key(files, encoder), write)
        self.metadata, self.fingerprint = self._cached.metadata, self._cached.fingerprint
        self.skipped: int = self.metadata["skipped"]

    @property
    def rows(self) -> np.ndarray:
        return self._cached.array("rows", _ROW)

    def row(self, index: int) -> Any:
        return self._cached.read("rows", _ROW, index, index + 1)[0]

    def example(self, index: int) -> Example:
        row = self.row(index)
        packed = self._cached.read("tokens", "<i4", row["start"], row["end"])
        main, *others = np.split(packed, np.flatnonzero(packed & 3 == _DISTRACTOR_START))
        return Example((main >> 2).tolist(), (main & 3 == _TARGET).tolist(), [(each >> 2).tolist() for each in others])


class Examples:
    """A subset of a store. With several candidates, each has distractors: all that it stores, if `is_ranking`."""

    def __init__(self, store: Store, rows: np.ndarray, encoder: Encoder, is_ranking: bool, skipped: int) -> None:
        self._store = store
        self._rows = rows
        self._wanted = encoder.options.candidates - 1
        self._max_length = encoder.max_length
        self._skipped = skipped
        self.fingerprint = store.fingerprint
        self._is_ranking = is_ranking

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        example, generator = self._store.example(self._rows[index]), rng()
        if len(example.distractors) > self._wanted and not self._is_ranking:
            chosen = generator.permutation(len(example.distractors))[: self._wanted]
            example.distractors = [example.distractors[at] for at in chosen]
        start = example.is_target.index(True)
        for attempt in itertools.count():
            if len(example.distractors) >= self._wanted:
                break
            other = self._rows[generator.integers(len(self))]
            if self._store.row(other)["group"] != self._store.row(self._rows[index])["group"]:
                drawn = self._store.example(other)
                reply = drawn.tokens[drawn.is_target.index(True) :][: self._max_length - start]
                # A copy of the true reply would tie with it, and rounding would pick the winner.
                if reply[:-1] != example.tokens[start:-1] or attempt > _MAX_DRAWS:
                    example.distractors.append(reply)
        return example

    def as_stored(self, index: int) -> Example:
        return self._store.example(self._rows[index])

    def can_draw_distractors(self) -> bool:
        groups = self._store.rows["group"][self._rows]
        is_varied = bool((groups != groups[:1]).any())
        return is_varied or all(len(self.as_stored(at).distractors) >= self._wanted for at in range(len(self)))

    def summary(self) -> dict[str, int]:
        rows = self._store.rows
        columns = {"tokens": "tokens", "target_tokens": "targets", "truncated": "cut"}
        sums = {name: int(rows[column][self._rows].sum()) for name, column in columns.items()}
        return {"skipped": self._skipped, "conversations": len(np.unique(rows["conversation"][self._rows])), **sums}


class _Encoded(NamedTuple):
    """A conversation."""

    examples: list[tuple[bytes, int, int, bool]]  # the packed tokens, the token and target counts, and is_truncated
    thread: str | None
    group: int
    is_held_out: bool


def _cache_key(files: Sequence[File], encoder: Encoder) -> Any:
    contents = [(file.path, file.format, file.format in ("irc", "links") and file.path.name) for file in files]
    settings = encoder.options.model_dump(mode="json", exclude=_NOT_IN_CACHE_KEY)
    tokenizers = [identity_of(encoder.tokenizers.prompt), identity_of(encoder.tokenizers.reply)]
    has_candidates = encoder.options.candidates > 1
    encoding = [encoder.max_length, encoder.decoder_start, encoder.template.source, encoder.tags_speakers]
    return [_VERSION, contents, settings, has_candidates, encoding, tokenizers]


def _write(files: Sequence[File], encoder: Encoder, workers: int, folder: Path) -> dict[str, Any]:
    logger.info("Tokenising %s.", listing((file.path.name for file in files), most=3))
    reader, end, number, thread, unlearned = Reader(encoder.options), 0, 0, None, 0
    encode = functools.partial(_encoded, encoder, Oddities(encoder))
    encoded = map_in_order(encode, reader.read(files), workers, at_once=32)
    with (folder / "tokens").open("wb") as tokens, (folder / "rows").open("wb") as rows:
        for each in progress.counted(encoded, "Tokenising", "conversations"):
            if isinstance(each, BadRecord):
                reader.rejects.add(each)
                continue
            number += each.thread is None or each.thread != thread
            thread = each.thread
            unlearned += not each.examples and thread is None
            for packed, *sizes in each.examples:
                start, end = end, end + tokens.write(packed) // 4
                rows.write(np.array([(start, end, number, each.group, each.is_held_out, *sizes)], _ROW).tobytes())
    return {"skipped": reader.rejects.count + unlearned, "speakers": sorted(reader.speakers.seen)}


def _encoded(encoder: Encoder, oddities: Oddities, conversation: Conversation) -> _Encoded | BadRecord:
    try:
        with changes.recording() as noted:
            found = list(encoder.examples(conversation))
    except TemplateRefusal as refusal:
        return BadRecord(conversation.location, *refusal.args)
    changes.note_again(noted)
    oddities.note(conversation, found)
    examples = [(_packed(each), len(each.tokens), sum(each.is_target), each.is_truncated) for each in found]
    return _Encoded(examples, conversation.thread, _group_of(conversation), conversation.is_held_out)


def _group_of(conversation: Conversation) -> int:
    """A hash of the content, so that duplicates of a conversation land on the same side of a split."""
    content = conversation.thread or [turn.text.replace("\r\n", "\n").strip() for turn in conversation.turns]
    return int.from_bytes(hashlib.blake2b(json.dumps(content).encode(), digest_size=7).digest())


def _packed(example: Example) -> bytes:
    chunks = [np.array(example.tokens) << 2 | np.where(example.is_target, _TARGET, _CONTEXT)]
    for distractor in example.distractors:
        chunks.append(np.array(distractor) << 2 | np.where(np.arange(len(distractor)), _DISTRACTOR, _DISTRACTOR_START))
    return np.concatenate(chunks).astype("<i4").tobytes()
