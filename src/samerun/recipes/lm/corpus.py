"""Documents as one token stream, split into windows of equal length, and weighted mixtures of such streams."""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samerun import DataError, rng
from samerun.readers import changes, datasets, documents, progress
from samerun.readers.cache import CacheEntry
from samerun.readers.parallel_map import map_in_order
from samerun.readers.records import BadRecordPolicy
from samerun.recipes.language.packing import Example
from samerun.recipes.language.pretrained import identity_of

from .config import Data

_VERSION = 2  # bump it when the same input gives other tokens or other notes


@dataclass(frozen=True)
class Span:
    """A range of the tokens of a corpus."""

    corpus: CacheEntry
    start: int
    stop: int


def tokenised(given: Path, split: str, options: Data, tokenizer: Any, workers: int) -> Span:
    """The cached tokens of all documents under `given`, each followed by the end token."""
    files = documents.files_of(datasets.resolved(given, split))
    containers = [documents.container_of(file, options.format, options.encoding) for file in files]

    def write(folder: Path) -> dict[str, int]:
        rejects, count = BadRecordPolicy(options.on_error), 0
        read = functools.partial(documents.chunks, field=options.field, encoding=options.encoding, rejects=rejects)
        chunks = itertools.chain.from_iterable(map(read, files, containers))
        with (folder / "tokens").open("wb") as out, progress.doing(f"Tokenising {given.name}", "tokens") as activity:
            for tokens, ends in map_in_order(functools.partial(_encoded, tokenizer), chunks, workers, at_once=32):
                activity.done += out.write(tokens) // 4
                count += ends
        return {"skipped": rejects.count, "documents": count}

    contents = list(zip(containers, files, strict=True))
    reading = [options.field, options.encoding, options.on_error]
    with progress.doing(f"Reading {given.name}"):
        corpus = CacheEntry.of("tokens", ["lm", _VERSION, contents, reading, identity_of(tokenizer)], write)
    if not corpus.metadata["documents"]:
        raise DataError(f"There is no text to learn in {given}. Check the file, and data.field.")
    return Span(corpus, 0, len(corpus.array("tokens", "<i4")))


class Windows:
    """Each token is a target in exactly one window. A sample is the documents, or parts of them, in one window."""

    def __init__(self, spans: Sequence[Span], length: int, tokenizer: Any) -> None:
        self.spans = spans
        self.counts = [-(-(span.stop - span.start) // length) for span in spans]
        self._firsts = [0, *itertools.accumulate(self.counts)]
        self._length = length
        self._end: int = tokenizer.eos_token_id
        self._start: int = self._end if tokenizer.bos_token_id is None else tokenizer.bos_token_id

    def __len__(self) -> int:
        return self._firsts[-1]

    def __getitem__(self, index: int) -> list[Example]:
        which = bisect.bisect(self._firsts, index) - 1
        span = self.spans[which]
        start = span.start + (index - self._firsts[which]) * self._length
        tokens = span.corpus.read("tokens", "<i4", max(start - 1, 0), min(start + self._length, span.stop))
        targets = tokens[1:] if start else tokens
        before = self._start if start == 0 or tokens[0] == self._end else int(tokens[0])
        parts = np.split(targets, np.flatnonzero(targets[:-1] == self._end) + 1)
        return [
            Example([self._start if number else before, *part.tolist()], [False, *[True] * len(part)])
            for number, part in enumerate(parts)
        ]


class Mixture:
    """A sampler that gives each span its weighted share of an epoch, to within one window."""

    def __init__(self, counts: Sequence[int], weights: Sequence[float]) -> None:
        self._counts = counts
        self._bounds = np.cumsum([0, *weights]) / sum(weights) * sum(counts)

    def __len__(self) -> int:
        return sum(self._counts)

    def __iter__(self) -> Iterator[int]:
        generator, chosen, first = rng(), [], 0
        # Stochastic rounding, so that a share of less than one window still comes up in some epochs.
        shares = np.diff(np.floor(self._bounds.round(6) + generator.random())).astype(int)
        for count, share in zip(self._counts, shares, strict=True):
            chosen.append(first + np.resize(generator.permutation(count), share))
            first += count
        return map(int, generator.permutation(np.concatenate(chosen)))


def _encoded(tokenizer: Any, chunk: documents.Chunk) -> tuple[bytes, bool]:
    tokens = tokenizer(chunk.text, add_special_tokens=False, verbose=False).input_ids
    end, unknown = tokenizer.eos_token_id, tokenizer.unk_token_id
    changes.note("end tokens spelled out in a text, which end the document there", chunk.location, tokens.count(end))
    if unknown not in (None, end):
        changes.note("pieces of text that the tokenizer does not know", chunk.location, tokens.count(unknown))
    return np.array(tokens + [end] * chunk.ends_document, "<i4").tobytes(), chunk.ends_document
