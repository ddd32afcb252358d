"""Atomic writes, and write errors that say what to do, such as on a full disk."""

import errno
import itertools
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from samerun.base.errors import CheckpointError, StorageError

# The format of run folders and checkpoints. Raise it only together with a migration from the version before.
FORMAT_VERSION = 1


def require_readable_format(record: dict[str, Any], path: Path) -> None:
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} is in format {version}, and this samerun reads formats up to {FORMAT_VERSION}. "
            "It was written by a newer samerun: upgrade to open it."
        )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write under `path` into a `StorageError`."""
    try:
        yield
    except StorageError:
        raise
    except (OSError, SafetensorError) as error:
        quoted = re.search(r"os error (\d+)", str(error))  # safetensors gives the number only as text
        number = int(quoted[1]) if quoted else getattr(error, "errno", None)
        if number in (errno.ENOSPC, errno.EDQUOT):
            problem = f"the disk is full ({os.strerror(number)}). Free some space"
        else:
            problem = f"{os.strerror(number) if number else error}. Fix that"
        raise StorageError(
            f"Could not write {path}: {problem} and start the same command again. "
            "Everything that was saved before is intact."
        ) from error


def sync(path: Path) -> None:
    """`fsync` a file or a folder."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # some network file systems cannot sync folders
            raise
    finally:
        os.close(descriptor)


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Iterator[Path]:
    """Yield a temporary path to write, which then replaces `path` atomically."""
    scratch = path.with_name(f".{path.name}.partial")
    try:
        with writing(path):
            yield scratch
            if durable:  # a file that can be regenerated need not survive a power cut
                sync(scratch)
            scratch.replace(path)
    finally:
        with suppress(OSError):
            scratch.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def unused_path(wanted: Path) -> Path:
    """`wanted`, with a number after it if that name is taken."""
    numbered = (wanted.with_name(f"{wanted.name}-{number}") for number in itertools.count(2))
    return next(path for path in itertools.chain([wanted], numbered) if not os.path.lexists(path))


def set_aside(path: Path, destination: Path, reason: str) -> Path:
    """Move a file or folder into `destination` instead of deleting it, and return its new path."""
    with writing(destination):
        destination.mkdir(exist_ok=True)
        return path.rename(unused_path(destination / f"{reason}-{path.name.lstrip('.')}"))
