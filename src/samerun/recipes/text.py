"""The bytes and the text of a file, however it was compressed or encoded."""

import bz2
import codecs
import gzip
import logging
import lzma
import re
import zlib
from collections.abc import Callable
from pathlib import Path

from samerun.base.errors import DataError, closest

logger = logging.getLogger(__name__)

_COMPRESSIONS: dict[bytes, Callable[[bytes], bytes]] = {
    rb"\x1f\x8b": gzip.decompress,
    rb"BZh\d1AY&SY": bz2.decompress,
    rb"\xfd7zXZ": lzma.decompress,
}
# UTF-32 first, because its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


def read_bytes(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        match = closest(path.name, (other.name for other in path.parent.glob("*")))
        offer = f"Did you mean {path.with_name(match)}?" if match else "Check the path."
        raise DataError(f"There is no file {path}. {offer}") from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Name a file that you can read.") from None
    for magic, decompress in _COMPRESSIONS.items():
        if re.match(magic, content):
            try:
                return decompress(content)
            except (OSError, EOFError, ValueError, zlib.error, lzma.LZMAError) as error:
                raise DataError(f"{path} is compressed, but cut short or damaged ({error}). Copy it again.") from None
    return content


def decode(content: bytes, path: Path, encoding: str | None = None) -> str:
    chosen = next((name for mark, name in _MARKS.items() if content.startswith(mark)), encoding or _guess(content))
    try:
        text = content.decode(chosen)
    except LookupError:
        raise DataError(f"{encoding!r} is not an encoding. Name one such as utf-8, cp1252 or gbk.") from None
    except UnicodeDecodeError as error:
        raise _undecodable(path, content, error.start, f"is not valid {chosen}") from None
    if re.search(r"[\x01-\x08\x0e-\x19]", text[:4096]):
        raise DataError(f"{path} is not a text file. Save it as text, such as CSV for a table.")
    if chosen == "cp1252" and encoding is None:
        # Western text has an accent here and there. Runs of such bytes are another script, or UTF-8.
        if run := re.search(rb"[\x80-\xff]{4}|[\xc2\xc3][\x80-\xbf]", content):
            raise _undecodable(path, content, run.start(), "is neither all UTF-8 nor all Windows-1252")
        logger.info("%s is not UTF-8, and is read as Windows-1252.", path.name)
    return text


def _guess(content: bytes) -> str:
    head = content[:4096]
    if head.count(0) > len(head) // 4:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        content.decode("utf-8")
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def _undecodable(path: Path, content: bytes, offset: int, problem: str) -> DataError:
    line = content.count(b"\n", 0, offset) + 1
    return DataError(
        f"{path} {problem}: see line {line}. Save it as UTF-8 or, for a data file, "
        "name its encoding, as in data.encoding=cp1251."
    )
