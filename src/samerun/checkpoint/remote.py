"""Files and checkpoint folders under an fsspec URL. As on disk, a folder is valid only once it has a manifest."""

import json
import logging
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from samerun.base.errors import ConfigError, SamerunError, StorageError, install_hint
from samerun.checkpoint import sealed

logger = logging.getLogger(__name__)


class DeleteDenied(StorageError):
    """The storage has kept something that it was asked to delete."""


class Remote:
    """Every `name` and `folder` is a path relative to the URL, with forward slashes."""

    def __init__(self, url: str) -> None:
        import fsspec

        self.url = re.sub(r"//[^/@]*@", "//", url).rstrip("/")  # without a password, for messages
        try:
            self._fs, root = fsspec.url_to_fs(url)
        except (ImportError, ValueError) as error:
            fix = install_hint("s3") if url.startswith("s3") else "Name a folder or an fsspec URL."
            raise ConfigError(f"Cannot use {self.url} as a mirror: {str(error).rstrip('.')}. {fix}") from None
        self._root = str(root).rstrip("/")
        # Object stores write files atomically and have no folders: `makedirs` would create a bucket.
        self._is_object_store = self._fs.async_impl
        self._undeletable: set[str] = set()  # not tried again, since every update would pay for it
        self._has_warned = False

    @property
    def local_path(self) -> Path | None:
        return Path(self._root).resolve() if "file" in self._fs.protocol else None

    @contextmanager
    def reaching(self) -> Iterator[None]:
        """Turn the errors of any fsspec backend into a `StorageError`."""
        try:
            yield
        except SamerunError:
            raise
        except Exception as error:
            raise StorageError(f"The mirror {self.url} failed with {type(error).__name__}: {error}") from error

    def sizes(self) -> dict[str, int]:
        """The size in bytes of every file, by name."""
        self._fs.invalidate_cache()
        found = self._fs.find(self._root, detail=True)
        names = {path.removeprefix(self._root).lstrip("/"): facts["size"] for path, facts in found.items()}
        return {name: size for name, size in names.items() if name and not name.endswith("/") and _stays_inside(name)}

    def read(self, name: str) -> bytes:
        return bytes(self._fs.cat_file(f"{self._root}/{name}"))

    def manifest(self, folder: str) -> sealed.Manifest | None:
        with suppress(FileNotFoundError, ValueError):
            manifest = json.loads(self.read(f"{folder}/{sealed.MANIFEST}"))
            if isinstance(manifest, dict) and sealed.is_intact(manifest, Path(self.url, folder)):
                return manifest
        return None

    def put(self, path: Path, name: str) -> None:
        target = f"{self._root}/{name}"
        if self._is_object_store:
            self._fs.put_file(str(path), target)
        else:
            self._fs.makedirs(target.rpartition("/")[0], exist_ok=True)
            self._fs.put_file(str(path), f"{target}.partial")
            self._fs.mv(f"{target}.partial", target)

    def get(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._fs.get_file(f"{self._root}/{name}", str(path))

    def put_sealed(self, path: Path, folder: str) -> None:
        manifest = sealed.read_manifest(path)
        self.discard(folder)  # if it stays it is overwritten, and fails its checksums until that is done
        for name in (*manifest["files"], sealed.MANIFEST):
            self.put(path / name, f"{folder}/{name}")

    def get_sealed(self, folder: str, manifest: sealed.Manifest, path: Path) -> None:
        """Download a folder, and raise `DamageError` unless it matches its manifest."""
        for name in filter(_stays_inside, (*manifest["files"], sealed.MANIFEST)):
            with suppress(FileNotFoundError):
                self.get(f"{folder}/{name}", path / name)
        try:
            sealed.verify(path)
        except sealed.DamageError as error:
            raise sealed.DamageError(f"{self.url}/{folder}", error.problem) from None

    def discard(self, name: str) -> None:
        """Delete something that does no harm if it stays. The first denial is a warning."""
        try:
            self._remove(name)
        except DeleteDenied as error:
            if not self._has_warned:
                logger.warning("%s. Old checkpoints stay there, so it grows. Allow deletes to have it pruned.", error)
            self._has_warned = True

    def set_aside(self, names: list[str], reason: str) -> str:
        """Move files or folders out of the way, and return where they are now. After a denial, all are as before."""
        self._require_deletes(names)
        files, shelf = self._copy_aside(names, reason)
        try:
            for name in names:
                self._remove(name)
        except DeleteDenied:
            for file in sorted(set(files) - self.sizes().keys(), key=lambda file: file.endswith(sealed.MANIFEST)):
                self._copy(f"{shelf}/{file}", file)
            with suppress(DeleteDenied):
                for file in files:  # not the whole shelf, which another move in the same second shares
                    self._remove(f"{shelf}/{file}")
            raise
        return f"{self.url}/{shelf}"

    def copy_aside(self, names: list[str], reason: str) -> str:
        """Like `set_aside`, but the originals stay."""
        return f"{self.url}/{self._copy_aside(names, reason)[1]}"

    def _copy_aside(self, names: list[str], reason: str) -> tuple[list[str], str]:
        shelf = f"set-aside/{reason}-{time.strftime('%Y%m%d-%H%M%S')}"
        files = [file for file in self.sizes() if any(f"{file}/".startswith(f"{name}/") for name in names)]
        for file in files:
            self._copy(file, f"{shelf}/{file}")
        return files, shelf

    def _copy(self, name: str, new_name: str) -> None:
        target = f"{self._root}/{new_name}"
        if not self._is_object_store:
            self._fs.makedirs(target.rpartition("/")[0], exist_ok=True)
        self._fs.cp_file(f"{self._root}/{name}", target)

    def _remove(self, name: str) -> None:
        """The manifest is deleted first, so that a half-deleted folder is never taken for a valid one."""
        if name in self._undeletable:
            raise self._denial(name)
        for path in (f"{self._root}/{name}/{sealed.MANIFEST}", f"{self._root}/{name}"):
            self._fs.invalidate_cache()
            if self._fs.exists(path):
                with suppress(PermissionError):
                    self._fs.rm(path, recursive=True)
                self._fs.invalidate_cache()
                if self._fs.find(path):  # S3 reports a denied key in a successful response, which s3fs ignores
                    self._undeletable.add(name)
                    raise self._denial(name)

    def _require_deletes(self, names: list[str]) -> None:
        """Fail before making copies that could not be deleted either. A bucket also denies deleting a missing key."""
        if known := self._undeletable.intersection(names):
            raise self._denial(min(known))
        if self._is_object_store:
            try:
                with suppress(FileNotFoundError):
                    self._fs.rm_file(f"{self._root}/checkpoints/.delete-probe")
            except PermissionError:
                raise self._denial("files") from None

    def _denial(self, what: str) -> DeleteDenied:
        return DeleteDenied(f"The mirror {self.url} does not let samerun delete {what}")


def _stays_inside(name: str) -> bool:
    path = PurePosixPath(name)
    return not path.is_absolute() and ".." not in path.parts
