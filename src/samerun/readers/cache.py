"""A disk cache of prepared data. It is read in place, so neither its size nor the workers cost memory."""

import hashlib
import json
import logging
import mmap
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from samerun.base.errors import DataError
from samerun.base.files import writing
from samerun.checkpoint import sealed
from samerun.readers import changes

logger = logging.getLogger(__name__)

_HASH_CHUNK_BYTES = 1 << 20


class CacheEntry:
    """A folder of flat arrays with a checksummed manifest."""

    def __init__(self, folder: Path) -> None:
        self.folder, manifest = folder, sealed.read_manifest(folder)
        self.metadata: dict[str, Any] = manifest["facts"]
        self.fingerprint = "".join(entry["sha256"][:8] for entry in manifest["files"].values())
        self._files = {name: _File(folder / name, entry) for name, entry in manifest["files"].items()}
        for file in self._files.values():
            if problem := file.problem():
                raise sealed.DamageError(folder, problem)

    @classmethod
    def of(cls, kind: str, key: Any, write: Callable[[Path], dict[str, Any]]) -> "CacheEntry":
        """`key` is everything that decides the content, where a `Path` stands for the file's hash.

        On a cache miss, `write` fills a folder and returns the metadata to store with it. The changes that it
        notes are stored too, and noted again at every use.
        """
        paths: list[str] = []

        def hashed(path: Path) -> str:
            paths.append(str(path))
            return sealed.sha256(path)

        def write_with_changes(folder: Path) -> dict[str, Any]:
            with changes.recording() as noted:
                metadata = write(folder)
            return metadata | {"changes": noted, "paths": paths}

        digest = hashlib.sha256(json.dumps(key, sort_keys=True, default=hashed).encode()).hexdigest()[:32]
        entry = cls._found_or_made(kind, digest, write_with_changes)
        renamed = list(zip(entry.metadata.get("paths", ()), paths, strict=False))  # it may be made from a copy
        for change in entry.metadata.get("changes", ()):
            old, new = next((pair for pair in renamed if change["first"].startswith(pair[0])), ("", ""))
            changes.note(change["what"], new + change["first"].removeprefix(old), change["count"])
        return entry

    @classmethod
    def _found_or_made(cls, kind: str, digest: str, write: Callable[[Path], dict[str, Any]]) -> "CacheEntry":
        root = os.environ.get("SAMERUN_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "samerun")
        folder = Path(root).expanduser() / kind / digest
        if folder.exists():
            try:
                return cls(folder)
            except sealed.DamageError as error:
                logger.warning("The cache entry %s It is built again.", error)
        with writing(folder):
            folder.parent.mkdir(parents=True, exist_ok=True)
            # Another process may be building the same entry. The first to finish is kept.
            with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as scratch:
                drafts, made = Path(scratch, "drafts"), Path(scratch, "made")
                drafts.mkdir()
                with sealed.publishing(made, facts=write(drafts)) as staging:
                    for file in drafts.iterdir():
                        file.rename(staging / file.name)
                with suppress(sealed.DamageError):
                    return cls(folder)
                shutil.rmtree(folder, ignore_errors=True)
                made.rename(folder)
        return cls(folder)

    def array(self, name: str, dtype: Any) -> np.ndarray:
        """A whole file, memory-mapped. Do not keep it: reading a map whose file was cut short raises SIGBUS."""
        return np.frombuffer(self._files[name].mapped(), dtype)

    def read(self, name: str, dtype: Any, start: int, stop: int) -> np.ndarray:
        """A read-only copy of `array(name, dtype)[start:stop]`, which is safe whenever the file is changed."""
        size = np.dtype(dtype).itemsize
        return np.frombuffer(self._files[name].read(int(start) * size, int(stop - start) * size), dtype)


class _File:
    """A file of an entry. It stays open, so that a live run outlasts the deletion of the cache."""

    def __init__(self, path: Path, expected: sealed.Entry) -> None:
        self._path = path
        self._expected = expected
        self._descriptor: int | None = None
        self._map: mmap.mmap | None = None
        self._verified_mtime: int | None = None

    def problem(self) -> str | None:
        """How it differs from the manifest. That takes one `fstat`, and a new hash only after a write."""
        name, size = self._path.name, self._expected["bytes"]
        try:
            status = os.fstat(self._opened())
            if status.st_size != size:
                return f"{name} has {status.st_size} bytes instead of {size}"
            if status.st_mtime_ns != self._verified_mtime and self._sha256() != self._expected["sha256"]:
                return f"{name} does not match its checksum"
        except OSError as error:
            return f"{name} cannot be read ({error.strerror})"
        self._verified_mtime = status.st_mtime_ns
        return None

    def read(self, offset: int, count: int) -> bytes:
        try:
            return os.pread(self._opened(), count, offset)
        finally:
            self._require_intact()  # after the read, so that no write can slip in between

    def mapped(self) -> mmap.mmap | bytes:
        self._require_intact()
        if self._map is None and self._expected["bytes"]:  # an empty file cannot be mapped
            self._map = mmap.mmap(self._opened(), 0, access=mmap.ACCESS_READ)
        return self._map or b""

    def _require_intact(self) -> None:
        if problem := self.problem():
            raise DataError(
                f"The cache entry {self._path.parent} was changed while it was in use: {problem}. Start the same "
                "command again, which builds it anew. If this recurs, set SAMERUN_CACHE to a folder of your own."
            ) from None

    def _opened(self) -> int:
        if self._descriptor is None:
            self._descriptor = os.open(self._path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
        return self._descriptor

    def _sha256(self) -> str:
        """With `pread`, since forked workers share the descriptor's position."""
        digest = hashlib.sha256()
        for offset in range(0, self._expected["bytes"], _HASH_CHUNK_BYTES):
            digest.update(os.pread(self._opened(), _HASH_CHUNK_BYTES, offset))
        return digest.hexdigest()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_descriptor": None, "_map": None}  # a spawned worker opens the file again


def file_stamp(path: Path) -> Any:
    """Path, size and times: a cache key for a file that is too slow to hash at every start."""
    try:
        status = path.stat()
    except OSError:
        return str(path)
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
