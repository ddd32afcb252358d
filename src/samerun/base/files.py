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

_guarded: dict[Path, tuple[Path, int, int]] = {}  # by run folder: its lock file, open descriptor and process


def require_readable_format(record: dict[str, Any], path: Path) -> None:
    version = record.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} is in format {version}, and this samerun reads formats up to {FORMAT_VERSION}. "
            "It was written by a newer samerun: upgrade to open it."
        )


@contextmanager
def guarding(folder: Path, lock: Path, descriptor: int) -> Iterator[None]:
    """Within this, `writing` under `folder` is refused once `lock` is no longer the file that `descriptor` has open."""
    if is_open_as(lock, descriptor):  # some network file systems have no stable inode numbers
        _guarded[folder] = lock, descriptor, os.getpid()
    try:
        yield
    finally:
        _guarded.pop(folder, None)


def is_open_as(path: Path, descriptor: int) -> bool:
    try:
        return os.path.samestat(path.stat(), os.fstat(descriptor))
    except OSError as error:
        return error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ESTALE)


def require_still_locked(path: Path) -> None:
    for folder, (lock, descriptor, owner) in list(_guarded.items()):
        if owner == os.getpid() and path.is_relative_to(folder) and not is_open_as(lock, descriptor):
            raise StorageError(
                f"The run folder {folder}, or its lock file, was moved or deleted during the run. Another run may "
                "own that path now, so this one stops and writes nothing more. If the folder was moved, start the "
                "run again with its new path as run_dir."
            )


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write under `path` into a `StorageError`."""
    require_still_locked(path)
    try:
        yield
    except StorageError:
        raise
    except (OSError, SafetensorError) as error:
        require_still_locked(path)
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
            require_still_locked(path)
            scratch.replace(path)
    finally:
        with suppress(OSError), writing(path):
            scratch.unlink(missing_ok=True)


def follow_umask(folder: Path) -> None:
    """Gives all in a new folder the modes of new files. safetensors writes 0600, and a copy has its source's mode."""
    mode = folder.stat().st_mode  # Python can read the umask only by setting it, which other threads would see
    for path in folder.rglob("*"):
        if not path.is_symlink():
            path.chmod(mode & (0o7777 if path.is_dir() else 0o666))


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
