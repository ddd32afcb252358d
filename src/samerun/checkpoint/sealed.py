"""Atomic writes of folders. A folder is sealed by writing a checksummed manifest of its files last."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from samerun.base.errors import CheckpointError
from samerun.base.files import FORMAT_VERSION, require_readable_format, require_still_locked, sync, writing

MANIFEST = "manifest.json"

Manifest = dict[str, Any]
Entry = dict[str, Any]  # a file's size and checksum


class DamageError(CheckpointError):
    def __init__(self, folder: Path | str, problem: str) -> None:
        super().__init__(folder, problem)  # unformatted, so that it can be pickled for another rank
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.args[0]} is damaged: {self.problem}."


@contextmanager
def publishing(folder: Path, synced: Mapping[str, Entry] | None = None, /, **fields: Any) -> Iterator[Path]:
    """Yield a staging folder to fill. It is then synced, gets a manifest with `fields`, and replaces `folder`.

    `synced` holds the results of `sync_and_hash` for files whose writers called it, so they are not read again.
    """
    staging, replaced = staging_for(folder), _sibling(folder, "replaced")
    try:
        with writing(folder):
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
            yield staging
            require_still_locked(folder)  # again, since filling the folder takes long
            _seal(staging, synced or {}, fields)
            require_still_locked(folder)
            if folder.exists():
                folder.rename(replaced)
            staging.rename(folder)
            sync(folder.parent)
            if replaced.exists():
                _remove_replaced(replaced, folder)
    finally:
        with suppress(OSError), writing(folder):
            shutil.rmtree(staging)  # after a failure, give the space back


def staging_for(folder: Path) -> Path:
    return _sibling(folder, "partial")


def sync_and_hash(path: Path) -> Entry:
    """`fsync` a file, and return its entry for the manifest."""
    path.chmod(path.parent.stat().st_mode & 0o666)  # safetensors ignores the umask
    sync(path)
    return {"bytes": path.stat().st_size, "sha256": sha256(path)}


def remove(folder: Path) -> None:
    """Delete a folder in such a way that a kill cannot leave it looking damaged."""
    shutil.rmtree(folder.rename(_sibling(folder, "removed")))


def recover(parent: Path) -> list[Path]:
    """Finish or undo the renames that a kill interrupted in `parent`, and return the half-written folders."""
    for removed in parent.glob(".*.removed"):
        shutil.rmtree(removed)
    for replaced in parent.glob(".*.replaced"):
        original = replaced.with_name(replaced.stem[1:])
        if original.exists():
            _remove_replaced(replaced, original)
        else:
            replaced.rename(original)
    return sorted(path for path in parent.glob(".*.partial") if path.is_dir())


def read_manifest(folder: Path) -> Manifest:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        raise DamageError(folder, f"{MANIFEST} is missing") from None
    except ValueError:
        manifest = None
    if not isinstance(manifest, dict):
        raise DamageError(folder, f"{MANIFEST} cannot be read")
    if not is_intact(manifest, folder):
        raise DamageError(folder, f"{MANIFEST} does not match its own checksum")
    return manifest


def is_intact(manifest: Manifest, folder: Path) -> bool:
    require_readable_format(manifest, folder)  # first, since a newer format may use another checksum
    return manifest.get("checksum") == _checksum(manifest)


def verify(folder: Path) -> Manifest:
    """The manifest, once every file has been read and found to match it."""
    manifest = read_manifest(folder)
    for name, expected in manifest["files"].items():
        path = folder / name
        if not path.is_file():
            raise DamageError(folder, f"{name} is missing")
        if path.stat().st_size != expected["bytes"]:
            raise DamageError(folder, f"{name} has {path.stat().st_size} bytes instead of {expected['bytes']}")
        if sha256(path) != expected["sha256"]:
            raise DamageError(folder, f"{name} does not match its checksum")
    return manifest


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _remove_replaced(old: Path, new: Path) -> None:
    """Delete the folder that `new` has replaced, after moving over any files that the user put in it."""
    with suppress(DamageError):
        ours = {MANIFEST, *(name.partition("/")[0] for name in read_manifest(old)["files"])}
        for path in old.iterdir():
            if path.name not in ours and not (new / path.name).exists():
                path.rename(new / path.name)
    remove(old)


def _seal(folder: Path, synced: Mapping[str, Entry], fields: dict[str, Any]) -> None:
    files = dict(sorted(synced.items()))  # a network file system may not list another host's files yet
    for path in sorted(folder.rglob("*")):
        if path.is_dir():
            sync(path)
        elif (name := path.relative_to(folder).as_posix()) not in files:
            files[name] = sync_and_hash(path)
    manifest = {"format_version": FORMAT_VERSION, **fields, "files": files}
    text = json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=2)
    (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")
    sync(folder / MANIFEST)
    sync(folder)


def _checksum(manifest: Manifest) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _sibling(folder: Path, role: str) -> Path:
    return folder.with_name(f".{folder.name}.{role}")
