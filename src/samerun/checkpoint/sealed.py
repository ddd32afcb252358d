"""Folders that are either whole or known not to be: a checksummed manifest is written last."""

import hashlib
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from samerun.base.errors import CheckpointError
from samerun.base.files import FORMAT_VERSION, require_readable_format, sync, writing

MANIFEST = "manifest.json"

Manifest = dict[str, Any]


class DamageError(CheckpointError):
    def __init__(self, folder: Path, problem: str) -> None:
        super().__init__(f"{folder} is damaged: {problem}.")


@contextmanager
def publishing(folder: Path, **facts: Any) -> Iterator[Path]:
    """Yield a staging folder to fill. It is then synced, sealed with `facts`, and takes `folder`'s place."""
    staging, replaced = _sibling(folder, "partial"), _sibling(folder, "replaced")
    try:
        with writing(folder):
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
            yield staging
            _seal(staging, facts)
            if folder.exists():
                folder.rename(replaced)
            staging.rename(folder)
            sync(folder.parent)
            if replaced.exists():
                _retire(replaced, folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)  # after a failure, give the space back


def remove(folder: Path) -> None:
    """Delete a folder in such a way that a kill cannot leave it looking damaged."""
    shutil.rmtree(folder.rename(_sibling(folder, "removed")))


def recover(parent: Path) -> list[Path]:
    """Settle what a kill interrupted in `parent`, and return the folders that were left half-written."""
    for removed in parent.glob(".*.removed"):
        shutil.rmtree(removed)
    for replaced in parent.glob(".*.replaced"):
        original = replaced.with_name(replaced.stem[1:])
        if original.exists():
            _retire(replaced, original)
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
    require_readable_format(manifest, folder)  # first, since a newer format may sum differently
    if manifest.get("checksum") != _checksum(manifest):
        raise DamageError(folder, f"{MANIFEST} does not match its own checksum")
    return manifest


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


def _retire(old: Path, new: Path) -> None:
    """Delete the folder that `new` has replaced, but hand on any files that the user put in it."""
    with suppress(DamageError):
        ours = {MANIFEST, *(name.partition("/")[0] for name in read_manifest(old)["files"])}
        for path in old.iterdir():
            if path.name not in ours and not (new / path.name).exists():
                path.rename(new / path.name)
    remove(old)


def _seal(folder: Path, facts: dict[str, Any]) -> None:
    files = {}
    for path in sorted(folder.rglob("*")):
        if path.is_file():
            path.chmod(folder.stat().st_mode & 0o666)  # safetensors ignores the umask
            files[path.relative_to(folder).as_posix()] = {"bytes": path.stat().st_size, "sha256": sha256(path)}
        sync(path)
    manifest = {"format_version": FORMAT_VERSION, **facts, "files": files}
    text = json.dumps({**manifest, "checksum": _checksum(manifest)}, indent=2)
    (folder / MANIFEST).write_text(text + "\n", encoding="utf-8")
    sync(folder / MANIFEST)
    sync(folder)


def _checksum(manifest: Manifest) -> str:
    content = {key: value for key, value in manifest.items() if key != "checksum"}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _sibling(folder: Path, role: str) -> Path:
    return folder.with_name(f".{folder.name}.{role}")
