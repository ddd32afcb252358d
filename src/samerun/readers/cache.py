"""A disk cache of prepared data. It is memory-mapped, so neither its size nor the workers cost memory."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from samerun.base.files import writing
from samerun.checkpoint import sealed


class CacheEntry:
    """A folder of flat arrays with a checksummed manifest."""

    def __init__(self, folder: Path) -> None:
        manifest = sealed.verify(folder)
        self.metadata: dict[str, Any] = manifest["facts"]
        self.fingerprint = "".join(entry["sha256"][:8] for entry in manifest["files"].values())
        self._folder = folder
        self._maps: dict[str, np.ndarray] = {}

    @classmethod
    def of(cls, kind: str, key: Any, write: Callable[[Path], dict[str, Any]]) -> "CacheEntry":
        """`key` is everything that decides the content, where a `Path` stands for the file's hash.

        On a cache miss, `write` fills a folder and returns the metadata to store with it.
        """
        root = os.environ.get("SAMERUN_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "samerun")
        digest = hashlib.sha256(json.dumps(key, sort_keys=True, default=sealed.sha256).encode()).hexdigest()[:32]
        folder = Path(root).expanduser() / kind / digest
        with suppress(sealed.DamageError):
            return cls(folder)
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
        if name not in self._maps:
            path = self._folder / name
            self._maps[name] = np.memmap(path, dtype, mode="r") if path.stat().st_size else np.empty(0, dtype)
        return self._maps[name]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_maps": {}}  # a spawned worker maps the files again


def file_stamp(path: Path) -> Any:
    """Path, size and times: a cache key for a file that is too slow to hash at every start."""
    try:
        status = path.stat()
    except OSError:
        return str(path)
    return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
