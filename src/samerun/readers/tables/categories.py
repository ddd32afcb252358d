"""The distinct values of a column, with rare misspellings merged into the usual spelling."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

from samerun.readers.tables.numbers import parse

logger = logging.getLogger(__name__)

# A spelling is a typo if the usual one is this many times as common. So "a" and "A" can both be labels.
_TYPO_RATIO = 10


def distinct_values(cells: Iterable[str], column: str) -> Counter[str]:
    """How often each value occurs, under its usual spelling, the most common first."""
    usual: dict[str, str] = {}
    counts: Counter[str] = Counter()
    for cell, count in sorted(Counter(cells).items(), key=lambda pair: (-pair[1], pair[0])):
        spelling = usual.setdefault(_normalised(cell), cell)
        is_typo = spelling != cell and counts[spelling] >= _TYPO_RATIO * count
        if is_typo:
            logger.info("In column %r, %r is read as %r.", column, cell, spelling)
        counts[spelling if is_typo else cell] += count
    return counts


def in_order(values: Iterable[str]) -> list[str]:
    """Numbers in numeric order, then text."""
    return sorted(values, key=lambda value: ((number := parse(value, ".")) is None, number or 0.0, value))


def positions(cells: Sequence[str], values: Sequence[str]) -> list[int | None]:
    """The index of each cell in `values`, matched exactly or else by its normalised spelling."""
    exact = {value: position for position, value in enumerate(values)}
    alike: dict[str, int | None] = {}
    for value, position in exact.items():
        alike[_normalised(value)] = None if _normalised(value) in alike else position
    found = {cell: exact.get(cell, alike.get(_normalised(cell))) for cell in set(cells)}
    return [found[cell] for cell in cells]


def _normalised(cell: str) -> str:
    number = parse(cell, ".")
    if number is not None and abs(number) < 2**53:
        return repr(number)
    text = unicodedata.normalize("NFKC", cell).casefold().translate({0x2019: "'", 0x2013: "-", 0x2014: "-"})
    return re.sub(r"\s+", " ", text).removesuffix(".")
