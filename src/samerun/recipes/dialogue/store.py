"""Examples on disk, tokenised once and then mapped, so that neither the data's size nor the workers cost memory."""

import hashlib
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from samerun.base import seeds
from samerun.base.files import writing
from samerun.checkpoint import sealed
from samerun.recipes.conversations.files import File, Reader
from samerun.recipes.conversations.types import BadRecord, Conversation
from samerun.recipes.dialogue.config import Data
from samerun.recipes.dialogue.encoder import Encoder, Example
from samerun.recipes.dialogue.template import Refused

logger = logging.getLogger(__name__)

_VERSION = 1  # raise it when the same input is to give other tokens
# A token is stored with its kind in the two lowest bits.
_CONTEXT, _TARGET, _DISTRACTOR_START, _DISTRACTOR = range(4)
_ROW = np.dtype(
    [(name, "<i8") for name in ("start", "end", "conversation", "group", "held_out", "tokens", "targets", "cut")]
)


class Store:
    def __init__(self, folder: Path) -> None:
        manifest = sealed.verify(folder)
        self.skipped: int = manifest["skipped"]
        self.fingerprint = "".join(entry["sha256"][:8] for entry in manifest["files"].values())
        self.rows, self._tokens = _mapped(folder / "rows", _ROW), _mapped(folder / "tokens", np.dtype("<i4"))
        self._folder = folder

    @classmethod
    def of(cls, files: Sequence[File], options: Data, encoder: Encoder) -> "Store":
        root = os.environ.get("SAMERUN_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "samerun")
        folder = Path(root).expanduser() / "tokens" / _key(files, options, encoder)
        with suppress(sealed.DamageError):
            return cls(folder)
        logger.info("Tokenising into %s", folder)
        with writing(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            # Apart from any other process that is making the same one. Whichever is first is kept.
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
                _write(Path(scratch, "made"), Reader(options), files, encoder)
                with suppress(sealed.DamageError):
                    return cls(folder)
                shutil.rmtree(folder, ignore_errors=True)
                Path(scratch, "made").rename(folder)
        return cls(folder)

    def example(self, row: int) -> Example:
        packed = np.array(self._tokens[self.rows[row]["start"] : self.rows[row]["end"]])
        main, *others = np.split(packed, np.flatnonzero(packed & 3 == _DISTRACTOR_START))
        return Example((main >> 2).tolist(), (main & 3 == _TARGET).tolist(), [(each >> 2).tolist() for each in others])

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self._folder,)  # a spawned worker maps the files again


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


def _key(files: Sequence[File], options: Data, encoder: Encoder) -> str:
    tokenizer = encoder.tokenizer
    vocabulary = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    settings = options.model_dump(mode="json", exclude={"train", "valid", "valid_fraction", "candidates"})
    contents = [
        (sealed.sha256(file.path), file.format, file.format in ("irc", "links") and file.path.name) for file in files
    ]
    all_of_it = [_VERSION, contents, settings, options.candidates > 1, encoder.max_length, vocabulary]
    all_of_it += [tokenizer.chat_template, tokenizer.special_tokens_map]
    return hashlib.sha256(json.dumps(all_of_it, sort_keys=True).encode()).hexdigest()[:32]


def _write(folder: Path, reader: Reader, files: Sequence[File], encoder: Encoder) -> None:
    drafts = folder.with_name("drafts")
    drafts.mkdir()
    with (drafts / "tokens").open("wb") as tokens, (drafts / "rows").open("wb") as rows:
        end, number, thread = 0, 0, None
        for conversation in reader.read(files):
            number += conversation.thread is None or conversation.thread != thread
            thread, group = conversation.thread, _group_of(conversation)
            try:
                examples = list(encoder.examples(conversation))
            except Refused as problem:
                reader.reject(BadRecord(conversation.place, str(problem)))
                continue
            for example in examples:
                start, end = end, end + tokens.write(_packed(example).tobytes()) // 4
                sizes = len(example.tokens), sum(example.is_target), example.is_truncated
                rows.write(np.array([(start, end, number, group, conversation.is_held_out, *sizes)], _ROW).tobytes())
    with sealed.publishing(folder, skipped=reader.skipped) as staging:
        for name in ("rows", "tokens"):
            (drafts / name).rename(staging / name)


def _group_of(conversation: Conversation) -> int:
    """By content, so that copies of a conversation are never on both sides of a split."""
    content = conversation.thread or [turn.text for turn in conversation.turns]
    return int.from_bytes(hashlib.blake2b(json.dumps(content).encode(), digest_size=7).digest())


def _packed(example: Example) -> np.ndarray:
    tokens, kinds = list(example.tokens), [_TARGET if each else _CONTEXT for each in example.is_target]
    for distractor in example.distractors:
        tokens += distractor
        kinds += [_DISTRACTOR_START, *[_DISTRACTOR] * (len(distractor) - 1)]
    return np.array([token << 2 | kind for token, kind in zip(tokens, kinds, strict=True)], "<i4")


def _mapped(path: Path, dtype: np.dtype) -> np.ndarray:
    return np.memmap(path, dtype, mode="r") if path.stat().st_size else np.empty(0, dtype)
