"""The bytes and the text of a file, however it was compressed or encoded."""

import bz2
import codecs
import gzip
import io
import logging
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from samerun.base.errors import DataError
from samerun.readers.paths import missing

logger = logging.getLogger(__name__)

LONGEST_LINE = 1 << 29

_BYTES_TO_SNIFF = 1 << 20
_COMPRESSIONS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh\d1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
}
# UTF-32 first, because its little-endian byte order mark starts with UTF-16's.
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """The file's bytes, decompressed."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        raise missing(path) from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Name a file that you can read.") from None
    with file:
        unpack = next((each for magic, each in _COMPRESSIONS.items() if re.match(magic, file.peek(10))), None)
        try:
            yield file if unpack is None else unpack(file)
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            how = "cannot be read to its end" if unpack is None else "is compressed, but cut short or damaged"
            raise DataError(f"{path} {how} ({error}). Copy it again.") from None


def lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Streams lines without their endings. The encoding is detected from the first non-ASCII text."""
    with opened(path) as file:
        head = file.read(_BYTES_TO_SNIFF)
        has_nulls = head.count(0) > 0
        head += b"" if has_nulls else file.readline(_BYTES_TO_SNIFF * 64)  # so that no character is split
        chosen = _encoding_of(head, encoding)
        if not has_nulls or len(head) < _BYTES_TO_SNIFF:
            decode(head, path, encoding)
        file.seek(0)
        is_undecided, is_cp1252 = encoding is None and head.isascii() and not has_nulls, False
        decoded = io.TextIOWrapper(file, chosen, errors="surrogateescape")
        for number, line in enumerate(iter(lambda: decoded.readline(LONGEST_LINE + 1), ""), 1):
            if len(line) > LONGEST_LINE:
                raise DataError(
                    f"{path}, line {number}, has over {LONGEST_LINE:,} characters. Save it with a record on each line."
                )
            if not line.isascii():
                if is_undecided:
                    is_undecided, is_cp1252 = False, _guess(line.encode("utf-8", "surrogateescape")) == "cp1252"
                if is_cp1252:
                    line = _decode_cp1252(line.encode("utf-8", "surrogateescape"), path, number)
                if re.search("[\udc80-\udcff]", line):
                    raise _undecodable(path, number, f"is not valid {chosen}")
            yield line.rstrip("\n").lstrip("\ufeff")  # concatenated files have a byte order mark each


def decode(content: bytes, path: Path, encoding: str | None = None) -> str:
    chosen = _encoding_of(content, encoding)
    try:
        text = content.decode(chosen)
    except LookupError:
        raise DataError(f"{encoding!r} is not an encoding. Name one such as utf-8, cp1252 or gbk.") from None
    except UnicodeDecodeError as error:
        raise _undecodable(path, content.count(b"\n", 0, error.start) + 1, f"is not valid {chosen}") from None
    if re.search(r"[\x01-\x06\x0e-\x19]", text[:4096]):
        raise DataError(f"{path} is not a text file. Save it as text, such as CSV for a table.")
    if chosen == "cp1252" and encoding is None:
        _decode_cp1252(content, path, 1)
        logger.info("%s is not UTF-8, and is read as Windows-1252.", path.name)
    return text


def sanitised(text: str) -> str:
    """Normalises line endings and replaces lone surrogates, which JSON allows and tokenizers refuse."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text).replace("\r\n", "\n")


def _decode_cp1252(content: bytes, path: Path, first_line: int) -> str:
    # Windows-1252 text has isolated accents. A run of high bytes means another script, or UTF-8.
    if run := re.search(rb"[\x80-\xff]{4}|[\xc2\xc3][\x80-\xbf]", content):
        line = first_line + content.count(b"\n", 0, run.start())
        raise _undecodable(path, line, "is neither all UTF-8 nor all Windows-1252")
    return content.decode("cp1252", "surrogateescape")


def _encoding_of(content: bytes, stated: str | None) -> str:
    return next((name for bom, name in _BYTE_ORDER_MARKS.items() if content.startswith(bom)), stated or _guess(content))


def _guess(content: bytes) -> str:
    head = content[:4096]
    if head.count(0) > len(head) // 4:
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    try:
        content.decode("utf-8")
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def _undecodable(path: Path, line: int, problem: str) -> DataError:
    return DataError(
        f"{path} {problem}: see line {line}. Save it as UTF-8 or, for a data file, "
        "name its encoding, as in data.encoding=cp1251."
    )
