"""A file's examples in the token cache, and a dataset of some of them."""

import functools
import hashlib
import itertools
import json
import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samerun import listing, rng
from samerun.readers.cache import Cached
from samerun.readers.conversations.files import File, Reader
from samerun.readers.conversations.types import Conversation
from samerun.readers.parallel_map import map_in_order
from samerun.readers.records import BadRecord
from samerun.recipes.language.packing import Example
from samerun.recipes.language.pretrained import identity_of

from .encoder import Encoder
from .template import Refused

logger = logging.getLogger(__name__)

_MOST_DRAWS = 1000
_VERSION = 3  # raise it when the same input is to give other tokens
# A token is stored with its kind in the two lowest bits.
_CONTEXT, _TARGET, _DISTRACTOR_START, _DISTRACTOR = range(4)
_ROW = np.dtype(
    [(name, "<i8") for name in ("start", "end", "conversation", "group", "held_out", "tokens", "targets", "cut")]
)
_LEAVE_THE_TOKENS_ALONE = {"train", "valid", "valid_fraction", "candidates", "word_f1", "max_reply_tokens"}


class Store:
    def __init__(self, files: Sequence[File], encoder: Encoder, workers: int) -> None:
        self._cached = Cached.of("tokens", _key(files, encoder), functools.partial(_write, files, encoder, workers))
        self.facts, self.fingerprint = self._cached.facts, self._cached.fingerprint
        self.skipped: int = self.facts["skipped"]

    @property
    def rows(self) -> np.ndarray:
        return self._cached.array("rows", _ROW)

    def example(self, row: int) -> Example:
        packed = np.array(self._cached.array("tokens", "<i4")[self.rows[row]["start"] : self.rows[row]["end"]])
        main, *others = np.split(packed, np.flatnonzero(packed & 3 == _DISTRACTOR_START))
        return Example((main >> 2).tolist(), (main & 3 == _TARGET).tolist(), [(each >> 2).tolist() for each in others])


class Examples:
    """Some rows of a store. With `candidates` above 1, each comes with distractors: all the file's, if `is_ranking`."""

    def __init__(self, store: Store, rows: np.ndarray, candidates: int, max_length: int, is_ranking: bool) -> None:
        self._store = store
        self._rows = rows
        self._wanted = candidates - 1
        self._max_length = max_length
        self._is_ranking = is_ranking

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        example, generator = self._store.example(self._rows[index]), rng()
        if len(example.distractors) > self._wanted and not self._is_ranking:
            example.distractors = [
                example.distractors[at] for at in generator.permutation(len(example.distractors))[: self._wanted]
            ]
        groups, start = self._store.rows["group"], example.is_target.index(True)
        for attempt in itertools.count():
            if len(example.distractors) >= self._wanted:
                break
            other = self._rows[generator.integers(len(self))]
            if groups[other] != groups[self._rows[index]]:
                drawn = self._store.example(other)
                reply = drawn.tokens[drawn.is_target.index(True) :][: self._max_length - start]
                # A copy of the true reply would tie with it, and rounding would pick the winner.
                if reply[:-1] != example.tokens[start:-1] or attempt > _MOST_DRAWS:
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
        sums = {
            name: int(rows[key][self._rows].sum())
            for name, key in (("tokens", "tokens"), ("target_tokens", "targets"), ("truncated", "cut"))
        }
        return {"conversations": len(np.unique(rows["conversation"][self._rows])), **sums}


class _Encoded(NamedTuple):
    """A conversation."""

    examples: list[tuple[bytes, int, int, bool]]  # each with its tokens, its targets and whether it was cut
    thread: str | None
    group: int
    is_held_out: bool
    oddities: dict[str, int]


def _key(files: Sequence[File], encoder: Encoder) -> Any:
    contents = [(file.path, file.format, file.format in ("irc", "links") and file.path.name) for file in files]
    settings = encoder.options.model_dump(mode="json", exclude=_LEAVE_THE_TOKENS_ALONE)
    tokenizers = [identity_of(encoder.tokenizers.prompt), identity_of(encoder.tokenizers.reply)]
    return [
        _VERSION,
        contents,
        settings,
        encoder.options.candidates > 1,
        encoder.max_length,
        encoder.decoder_start,
        tokenizers,
    ]


def _write(files: Sequence[File], encoder: Encoder, workers: int, folder: Path) -> dict[str, Any]:
    logger.info("Tokenising %s.", listing((file.path.name for file in files), most=3))
    reader, end, number, thread = Reader(encoder.options), 0, 0, None
    oddities: Counter[str] = Counter()
    with (folder / "tokens").open("wb") as tokens, (folder / "rows").open("wb") as rows:
        for each in map_in_order(functools.partial(_encoded, encoder), reader.read(files), workers, at_once=32):
            if isinstance(each, BadRecord):
                reader.rejects.add(each)
                continue
            number += each.thread is None or each.thread != thread
            thread = each.thread
            oddities.update(each.oddities)
            for packed, *sizes in each.examples:
                start, end = end, end + tokens.write(packed) // 4
                rows.write(np.array([(start, end, number, each.group, each.is_held_out, *sizes)], _ROW).tobytes())
    return {"skipped": reader.rejects.count, "speakers": sorted(reader.speakers), **oddities}


def _encoded(encoder: Encoder, conversation: Conversation) -> _Encoded | BadRecord:
    try:
        found = list(encoder.examples(conversation))
    except Refused as problem:
        return BadRecord(conversation.place, str(problem))
    unknown = encoder.unknown_token
    oddities = {
        "special": sum(bool(encoder.special_tokens.search(turn.text)) for turn in conversation.turns),
        "unknown": 0
        if unknown is None
        else sum(e.tokens[reply].count(unknown) for e in found for reply in e.replies()),
    }
    examples = [(_packed(each), len(each.tokens), sum(each.is_target), each.is_cut) for each in found]
    return _Encoded(examples, conversation.thread, _group_of(conversation), conversation.is_held_out, oddities)


def _group_of(conversation: Conversation) -> int:
    """By content, so that copies of a conversation are never on both sides of a split."""
    content = conversation.thread or [turn.text for turn in conversation.turns]
    return int.from_bytes(hashlib.blake2b(json.dumps(content).encode(), digest_size=7).digest())


def _packed(example: Example) -> bytes:
    pieces = [np.array(example.tokens) << 2 | np.where(example.is_target, _TARGET, _CONTEXT)]
    for distractor in example.distractors:
        pieces.append(np.array(distractor) << 2 | np.where(np.arange(len(distractor)), _DISTRACTOR, _DISTRACTOR_START))
    return np.concatenate(pieces).astype("<i4").tobytes()
