"""The examples to train and to evaluate on. A conversation is never on both sides."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from samerun.base import seeds
from samerun.base.errors import DataError, listing
from samerun.recipes.conversations.files import File, find_files
from samerun.recipes.dialogue import chitchat
from samerun.recipes.dialogue.config import Data
from samerun.recipes.dialogue.encoder import Encoder
from samerun.recipes.dialogue.store import Examples, Store


@dataclass(frozen=True)
class Part:
    examples: Examples
    skipped: int
    fingerprint: str

    def summary(self) -> dict[str, int]:
        return {"skipped": self.skipped, **self.examples.summary()}


def split(files: list[File], options: Data, encoder: Encoder, seed: int) -> tuple[Part, Part]:
    """With no `files`, of the demo's data."""
    with tempfile.TemporaryDirectory() as scratch:
        store = _store(files or find_files([chitchat.written_to(Path(scratch))], options), options, encoder)
    is_held_out = store.rows["held_out"] > 0
    if not is_held_out.any() and not options.valid and options.valid_fraction:
        groups = np.random.RandomState(seeds.derive((seed, "split"))).permutation(np.unique(store.rows["group"]))
        if len(groups) == 1:
            raise DataError(
                "The data has one conversation, so none can be held out. Set data.valid, or data.valid_fraction=0."
            )
        is_held_out = np.isin(
            store.rows["group"], groups[: min(math.ceil(options.valid_fraction * len(groups)), len(groups) - 1)]
        )
    train = _part(store, ~is_held_out, options, encoder, is_valid=False, skipped=store.skipped)
    if options.valid:
        return train, named_validation(options, encoder)
    return train, _part(store, is_held_out & bool(options.valid_fraction), options, encoder, is_valid=True, skipped=0)


def named_validation(options: Data, encoder: Encoder) -> Part:
    """Of a file that has parts of its own, the one that it holds out."""
    store = _store(find_files(options.valid, options), options, encoder)
    is_held_out = store.rows["held_out"] > 0
    return _part(store, is_held_out | (not is_held_out.any()), options, encoder, is_valid=True, skipped=store.skipped)


def _store(files: list[File], options: Data, encoder: Encoder) -> Store:
    store = Store.of(files, options, encoder)
    if not len(store.rows):
        raise DataError(
            f"There is no reply to learn in {listing((file.path.name for file in files), most=3)}, read as "
            f"{files[0].format}{f', with {store.skipped} bad records skipped' * bool(store.skipped)}. "
            "Check data.format, and that data.roles, data.reply_as and data.replies leave somebody to reply."
        )
    return store


def _part(store: Store, chosen: np.ndarray, options: Data, encoder: Encoder, *, is_valid: bool, skipped: int) -> Part:
    examples = Examples(store, np.flatnonzero(chosen), options.candidates, encoder.max_length, is_ranking=is_valid)
    if not examples.can_draw_distractors():
        raise DataError(
            f"The {'validation' if is_valid else 'training'} data has one conversation, so there is no other to draw "
            "distractors from. Give it more, or set data.candidates=1."
        )
    return Part(examples, skipped, store.fingerprint)
