"""The training and validation examples. A conversation is never in both."""

import logging
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samerun import DataError, listing, suggestion
from samerun.readers import changes, progress
from samerun.readers.cache import CacheEntry, file_stamp
from samerun.readers.conversations import chitchat
from samerun.readers.conversations.files import File, Reader, find_files
from samerun.readers.conversations.types import ROLES, Conversation
from samerun.readers.splits import held_out_groups

from .config import Data
from .encoder import Encoder
from .store import Examples, Store

logger = logging.getLogger(__name__)

_VERSION = 1  # bump it when the same files give another survey


def survey(files: list[File], options: Data, has_template: bool) -> dict[str, Any]:
    """What the encoding depends on, and what a trained run therefore saves as its preprocessing.

    `tags_speakers` is whether those who are replied to have names. `separator` is what follows a request if there is
    no chat template, and `None` if there is one.
    """

    def write(folder: Path) -> dict[str, Any]:
        with changes.recording(), progress.doing("Looking through the conversations"):  # tokenising notes them
            if _have_named_speakers(files, options):
                return {"found": {"tags_speakers": True, "separator": None}}
            separator = _separator(Reader(options).read(files), options.use_chat_template, has_template)
        return {"found": {"tags_speakers": False, "separator": separator}}

    key = [_VERSION, [file_stamp(file.path) for file in files], options.model_dump(mode="json"), has_template]
    return dict(CacheEntry.of("surveys", key, write).metadata["found"])


def _have_named_speakers(files: list[File], options: Data) -> bool:
    if any(file.format in ("irc", "tree") for file in files):
        return True
    only_replier = options.reply_as[0].casefold() if len(options.reply_as) == 1 else None
    conversations = Reader(options).read([file for file in files if file.format == "table"])
    return any(turn.speaker.casefold() not in (*ROLES, only_replier) for each in conversations for turn in each.turns)


def _separator(conversations: Iterator[Conversation], use_chat_template: bool | None, has_template: bool) -> str | None:
    separators = set()
    for each in () if use_chat_template else conversations:
        said = [turn.speaker for turn in each.turns if turn.speaker != "system"]
        has_more = each.tools or each.template_options or any(turn.extras for turn in each.turns)
        is_exchange = said in (["user", "assistant"], ["user"], []) and not has_more
        separators.add("" if each.is_plain else "\n")
        suits = each.is_plain or (is_exchange and not has_template)
        if use_chat_template is None and not (suits and len(separators) == 1):
            return None
    return max(separators, default=None)


@dataclass(frozen=True)
class Datasets:
    options: Data
    encoder: Encoder
    workers: int

    def split(self, files: list[File], seed: int) -> tuple[Examples, Examples]:
        """With no `files`, it uses the demo data."""
        options = self.options
        with tempfile.TemporaryDirectory() as scratch:
            store = self._store(files or find_files([chitchat.write_demo(Path(scratch))], options))
        _check(store.metadata, options)
        fraction = 0 if options.valid else options.valid_fraction
        is_held_out = held_out_groups(store.rows["group"], store.rows["held_out"] > 0, fraction, seed, "conversation")
        train = self._subset(store, ~is_held_out, is_valid=False, skipped=store.skipped)
        if options.valid:
            return train, self.validation()
        return train, self._subset(store, is_held_out & bool(options.valid_fraction), is_valid=True, skipped=0)

    def validation(self) -> Examples:
        """The examples of `data.valid`, or only its validation split if the file has one."""
        store = self._store(find_files(self.options.valid, self.options, "validation"))
        is_held_out = store.rows["held_out"] > 0
        return self._subset(store, is_held_out | (not is_held_out.any()), is_valid=True, skipped=store.skipped)

    def _store(self, files: list[File]) -> Store:
        store = Store(files, self.encoder, self.workers)
        if not len(store.rows):
            raise DataError(
                f"There is no reply to learn in {listing((file.path.name for file in files), most=3)}, read as "
                f"{files[0].format}{f', with {store.skipped} records skipped' * bool(store.skipped)}. "
                "Check data.format, and that data.roles, data.reply_as and data.replies leave somebody to reply."
            )
        return store

    def _subset(self, store: Store, chosen: np.ndarray, *, is_valid: bool, skipped: int) -> Examples:
        examples = Examples(store, np.flatnonzero(chosen), self.encoder, is_valid, skipped)
        if not examples.can_draw_distractors():
            raise DataError(
                f"The {'validation' if is_valid else 'training'} data has one conversation, so there is no other to "
                "draw distractors from. Give it more, or set data.candidates=1."
            )
        return examples


def _check(metadata: dict[str, Any], options: Data) -> None:
    known = {name.casefold() for name in (*metadata["speakers"], *options.roles.values(), *ROLES)}
    if silent := [name for name in options.reply_as if name.casefold() not in known]:
        raise DataError(
            f"data.reply_as names {silent[0]}, who never speaks. {suggestion(silent[0], metadata['speakers'])}"
        )
    for name in (name for name in options.roles if name.casefold() not in known):
        logger.warning("data.roles names %s, who never speaks. %s", name, suggestion(name, metadata["speakers"]))
