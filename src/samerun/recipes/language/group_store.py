"""The cache of a file's records as tokenised groups, and its split. A prompt is never on both sides."""

import functools
import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samerun import DataError, listing
from samerun.readers import changes, progress
from samerun.readers.cache import CacheEntry
from samerun.readers.conversations import prompts
from samerun.readers.conversations.types import Conversation
from samerun.readers.parallel_map import map_in_order
from samerun.readers.records import BadRecord, BadRecordPolicy, Record, RecordError
from samerun.readers.splits import held_out_groups
from samerun.recipes.language.config import ChatData
from samerun.recipes.language.groups import Group
from samerun.recipes.language.rendering import TemplateRefusal

Item = dict[str, Any]  # plain data with a "prompt", its "replies", and whatever else a `Group` is to have

_VERSION = 1  # bump it when the same input gives other items
_ROW = np.dtype([(name, "<i8") for name in ("start", "end", "prompt", "held_out", "tokens", "targets")])


class Groups:
    """A dataset of some of a cache entry's items."""

    def __init__(self, entry: CacheEntry, rows: np.ndarray, split: str, skipped: int) -> None:
        self._entry, self.rows, self._split, self._skipped = entry, rows, split, skipped
        self.fingerprint = entry.fingerprint

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Group:
        row = self.rows[index]
        item = json.loads(self._entry.read("items", np.uint8, row["start"], row["end"]).tobytes())
        return Group(self._split, index, **item)

    def subset(self, is_chosen: np.ndarray, split: str, *, keeps_skipped: bool = True) -> "Groups":
        return Groups(self._entry, self.rows[is_chosen], split, self._skipped * keeps_skipped)

    def summary(self) -> dict[str, int]:
        tokens, targets = (int(self.rows[column].sum()) for column in ("tokens", "targets"))
        sizes = {"tokens": tokens, "target_tokens": targets} if targets else {"prompt_tokens": tokens}
        return {"skipped": self._skipped, **sizes}


@dataclass(frozen=True)
class Source:
    """`encode` gives a record's items, and `key` is all that those depend on beside the record and `options`."""

    options: ChatData
    names: Sequence[str]  # of the columns that a table may have
    encode: Callable[[Record], list[Item]]
    key: Any
    workers: int

    def split(self, seed: int) -> tuple[Groups, Groups]:
        options, whole = self.options, self.read(self.options.train, "train")
        fraction = 0 if options.valid else options.valid_fraction
        is_held_out = held_out_groups(whole.rows["prompt"], whole.rows["held_out"] > 0, fraction, seed, "prompt")
        own = whole.subset(is_held_out & bool(options.valid_fraction), "valid", keeps_skipped=False)
        return whole.subset(~is_held_out, "train"), self.validation(seed) if options.valid else own

    def validation(self, seed: int) -> Groups:
        if not self.options.valid:
            return self.split(seed)[1]
        whole = self.read(self.options.valid, "validation")
        return whole.subset((is_held_out := whole.rows["held_out"] > 0) | (not is_held_out.any()), "valid")

    def read(self, paths: Sequence[Path], split: str) -> Groups:
        files = prompts.find_files(paths, split)
        settings = self.options.model_dump(mode="json", exclude={"train", "valid", "valid_fraction"})
        key = [_VERSION, [(file, file.suffixes) for file in files], settings, self.key]
        entry = CacheEntry.of("groups", key, functools.partial(self._write, files))
        rows, skipped = entry.array("rows", _ROW).copy(), entry.metadata["skipped"]
        if not len(rows):
            reasons = "".join(f" {changes.describe(change)}." for change in entry.metadata["changes"])
            names = listing((file.name for file in files), most=3)
            raise DataError(f"There is no record to use in {names}.{reasons or ' Export it again.'}")
        return Groups(entry, rows, split, skipped)

    def _write(self, files: Sequence[Path], folder: Path) -> dict[str, Any]:
        rejects, end, unused = BadRecordPolicy(self.options.on_error), 0, 0
        records = prompts.records_in(files, self.options.encoding, self.names)
        encoded = map_in_order(functools.partial(_encoded, self.encode), records, self.workers, at_once=32)
        with (folder / "items").open("wb") as items, (folder / "rows").open("wb") as rows:
            for found in progress.counted(encoded, "Tokenising", "records"):
                if isinstance(found, BadRecord):
                    rejects.add(found)
                    continue
                unused += not found
                for text, *facts in found:
                    start, end = end, end + items.write(text)
                    rows.write(np.array([(start, end, *facts)], _ROW).tobytes())
        return {"skipped": rejects.count + unused}


@changes.recording()  # what it meets is noted when the file is read
def is_plain(options: ChatData, names: Sequence[str], prompt_of: Callable[[Record], Conversation]) -> bool:
    """Whether the first sound record of data.train is a plain text, rather than a chat."""
    for record in prompts.records_in(prompts.find_files(options.train), options.encoding, names):
        with suppress(RecordError):
            if isinstance(record, Record):
                return prompt_of(record).is_plain
    return False


def _encoded(encode: Callable[[Record], list[Item]], record: Record | BadRecord) -> list[tuple[Any, ...]] | BadRecord:
    if isinstance(record, BadRecord):
        return record

    def as_text(value: Any) -> str:
        changes.note("values that JSON cannot hold, such as dates, which become text", record.location)
        return str(value)

    try:
        with changes.recording() as noted:
            items = encode(record)
    except (RecordError, TemplateRefusal) as problem:
        return BadRecord(record.location, *problem.args)
    changes.note_again(noted)
    rows = []
    for item in items:
        prompt = int.from_bytes(hashlib.blake2b(repr(item["prompt"]).encode(), digest_size=7).digest())
        targets = sum(map(len, item["replies"]))
        text = json.dumps(item, separators=(",", ":"), default=as_text).encode()
        rows.append((text, prompt, record.is_held_out, len(item["prompt"]) + targets, targets))
    return rows
