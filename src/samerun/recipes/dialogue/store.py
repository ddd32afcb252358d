"""A file's examples in the token cache, and a dataset of some of them."""

import functools
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from samerun.base import seeds
from samerun.checkpoint.sealed import sha256
from samerun.recipes.conversations.files import File, Reader
from samerun.recipes.conversations.types import Conversation
from samerun.recipes.dialogue.encoder import Encoder
from samerun.recipes.dialogue.template import Refused
from samerun.recipes.in_order import map_in_order
from samerun.recipes.language.cache import Cached, identity_of
from samerun.recipes.language.packing import Example
from samerun.recipes.records import BadRecord

_VERSION = 2  # raise it when the same input is to give other tokens
# A token is stored with its kind in the two lowest bits.
_CONTEXT, _TARGET, _DISTRACTOR_START, _DISTRACTOR = range(4)
_ROW = np.dtype(
    [(name, "<i8") for name in ("start", "end", "conversation", "group", "held_out", "tokens", "targets", "cut")]
)
_LEAVE_THE_TOKENS_ALONE = {"train", "valid", "valid_fraction", "candidates", "word_f1", "max_reply_tokens"}


class Store:
    def __init__(self, files: Sequence[File], encoder: Encoder, workers: int) -> None:
        self._cached = Cached.of(_key(files, encoder), functools.partial(_write, files, encoder, workers))
        self.skipped, self.fingerprint = self._cached.facts["skipped"], self._cached.fingerprint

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
        example, rng = self._store.example(self._rows[index]), seeds.rng()
        if len(example.distractors) > self._wanted and not self._is_ranking:
            example.distractors = [
                example.distractors[at] for at in rng.permutation(len(example.distractors))[: self._wanted]
            ]
        groups, start = self._store.rows["group"], example.is_target.index(True)
        while len(example.distractors) < self._wanted:
            other = self._rows[rng.integers(len(self))]
            if groups[other] != groups[self._rows[index]]:
                drawn = self._store.example(other)
                example.distractors.append(drawn.tokens[drawn.is_target.index(True) :][: self._max_length - start])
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


def _key(files: Sequence[File], encoder: Encoder) -> Any:
    contents = [(sha256(file.path), file.format, file.format in ("irc", "links") and file.path.name) for file in files]
    settings = encoder.options.model_dump(mode="json", exclude=_LEAVE_THE_TOKENS_ALONE)
    tokenizers = list(map(identity_of, vars(encoder.tokenizers).values()))
    return [
        _VERSION,
        contents,
        settings,
        encoder.options.candidates > 1,
        encoder.max_length,
        encoder.decoder_start,
        tokenizers,
    ]


def _write(files: Sequence[File], encoder: Encoder, workers: int, folder: Path) -> dict[str, int]:
    reader, end, number, thread = Reader(encoder.options), 0, 0, None
    with (folder / "tokens").open("wb") as tokens, (folder / "rows").open("wb") as rows:
        for each in map_in_order(functools.partial(_encoded, encoder), reader.read(files), workers, at_once=32):
            if isinstance(each, BadRecord):
                reader.rejects.add(each)
                continue
            number += each.thread is None or each.thread != thread
            thread = each.thread
            for packed, *sizes in each.examples:
                start, end = end, end + tokens.write(packed) // 4
                rows.write(np.array([(start, end, number, each.group, each.is_held_out, *sizes)], _ROW).tobytes())
    return {"skipped": reader.rejects.count}


def _encoded(encoder: Encoder, conversation: Conversation) -> _Encoded | BadRecord:
    try:
        examples = [(_packed(e), len(e.tokens), sum(e.is_target), e.is_cut) for e in encoder.examples(conversation)]
    except Refused as problem:
        return BadRecord(conversation.place, str(problem))
    return _Encoded(examples, conversation.thread, _group_of(conversation), conversation.is_held_out)


def _group_of(conversation: Conversation) -> int:
    """By content, so that copies of a conversation are never on both sides of a split."""
    content = conversation.thread or [turn.text for turn in conversation.turns]
    return int.from_bytes(hashlib.blake2b(json.dumps(content).encode(), digest_size=7).digest())


def _packed(example: Example) -> bytes:
    tokens, kinds = list(example.tokens), [_TARGET if each else _CONTEXT for each in example.is_target]
    for distractor in example.distractors:
        tokens += distractor
        kinds += [_DISTRACTOR_START, *[_DISTRACTOR] * (len(distractor) - 1)]
    return np.array([token << 2 | kind for token, kind in zip(tokens, kinds, strict=True)], "<i4").tobytes()
