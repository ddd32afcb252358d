"""The bytes and the text of a file, however it was compressed or encoded.

xopen goes by the content, where fsspec and pyarrow go by the file's name. chardet, limited to Unicode and Windows-1252,
read all of 472 test files in those encodings. charset-normalizer misread 7 with the same limit.
"""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import chardet
import numpy as np
from xopen import xopen

from samerun.base.errors import DataError, SamerunError
from samerun.readers import changes
from samerun.readers.paths import missing

LONGEST_LINE = 1 << 29
BLOCK_BYTES = 1 << 20
LONE_SURROGATE = re.compile("[\ud800-\udfff]")

# Given more to choose from, chardet takes a table with a few accents for Big5 or Cyrillic.
_DETECTED = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252")
_NOT_ASCII = re.compile(rb"(?s)\A.{0,63}\0|[\x80-\xff]")  # UTF-16 has null bytes from its start
_FIX = "Save it as UTF-8 or, for a data file, name its encoding, as in data.encoding=cp1251."


@contextmanager
def opened(path: Path) -> Iterator[BinaryIO]:
    """The file's bytes, decompressed."""
    try:
        file: Any = path.open("rb")
    except FileNotFoundError:
        raise missing(path) from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}. Name a file that you can read.") from None
    file.raw.name = ""  # so that xopen goes by the content: a browser may unpack a download and keep its name
    try:
        with file, xopen(file, "rb", threads=0) as content:
            yield content
    except SamerunError:
        raise
    except Exception as error:  # each decompressor has a kind of its own
        raise DataError(f"{path} is cut short or damaged ({error}). Copy it again.") from None


def lines(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Streams lines without their endings."""
    return (line for block in blocks(path, encoding) for line in block[:-1].split("\n"))


def blocks(path: Path, encoding: str | None = None) -> Iterator[str]:
    """Streams whole lines, many at a time. Each ends with a line feed."""
    number, rest = 1, ""
    with opened(path) as file:
        for piece in _decoded(file, path, encoding):
            if len(rest) + (piece.find("\n") if "\n" in piece else len(piece)) > LONGEST_LINE:
                raise DataError(
                    f"{path}, line {number}, has over {LONGEST_LINE:,} characters. Save it with a record on each line."
                )
            if end := piece.rfind("\n") + 1:
                yield (rest + piece[:end]).lstrip("\ufeff").replace("\n\ufeff", "\n")  # files may be concatenated
                number, rest = number + piece.count("\n"), ""
            rest += piece[end:]
    yield from [rest.lstrip("\ufeff") + "\n"] * bool(rest)


def decode(content: bytes, path: Path) -> str:
    return "".join(_decoded(io.BytesIO(content), path, None))


def sanitised(text: str) -> str:
    """Normalises line endings and replaces lone surrogates, which JSON allows and tokenizers refuse."""
    return LONE_SURROGATE.sub("\ufffd", text).replace("\r\n", "\n")


def _decoded(file: BinaryIO, path: Path, encoding: str | None) -> Iterator[str]:
    """chardet is shown the first bytes that are not ASCII. A byte order mark overrules `encoding`."""
    encoding = None if (piece := file.read(4)).startswith((codecs.BOM_UTF8, b"\xff\xfe", b"\xfe\xff")) else encoding
    newlines, number, guessed_at = io.IncrementalNewlineDecoder(None, translate=True), 1, ""
    try:
        decoder = codecs.getincrementaldecoder(encoding or "ascii")()
        while piece := piece + file.read(min(BLOCK_BYTES, LONGEST_LINE)):
            if not encoding and (0 in piece[:64] or not piece.isascii()) and (odd := _NOT_ASCII.search(piece)):
                piece += file.read(512)
                sample, line = piece[odd.start() // 256 * 256 :][:512], number + piece.count(b"\n", 0, odd.start())
                encoding = chardet.detect(sample, include_encodings=_DETECTED)["encoding"] or "utf-8"
                decoder = codecs.getincrementaldecoder(encoding)()
                guessed_at = f"{path}, line {line}" * (encoding == "Windows-1252")
            if guessed_at and (run := re.search(rb"[\x80-\xff]{4}", piece)):  # another script, and not accents
                raise UnicodeDecodeError("cp1252", piece, *run.span(), "")
            yield newlines.decode(decoder.decode(piece))
            number, piece = number + int(np.count_nonzero(np.frombuffer(piece, np.uint8) == 10)), b""
        yield newlines.decode(decoder.decode(b"", final=True), final=True)
    except LookupError:
        raise DataError(f"{encoding!r} is not an encoding. Name one such as utf-8, cp1252 or gbk.") from None
    except UnicodeDecodeError as error:
        line = number + error.object.count(b"\n", 0, error.start)
        raise DataError(f"{path} is not a text file in {encoding}: see line {line}. {_FIX}") from None
    changes.note("files read as Windows-1252, which is a guess (see data.encoding)", guessed_at, bool(guessed_at))
