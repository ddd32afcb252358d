"""A copy of the run folder under a URL: what is there, taking a run from it, and bringing it up to date.

If the folder and the mirror have each had a start that the other has missed, the one that has come further goes on and
the other is set aside. A mirror that denies deletes is not pruned. If the run then goes back to an earlier checkpoint,
the mirror gets no uploads until the run has reached its step again.
"""

import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from samerun.base.errors import CheckpointError, ConfigError, listing
from samerun.base.files import require_readable_format, set_aside, writing
from samerun.checkpoint import sealed
from samerun.checkpoint.format import Needs
from samerun.checkpoint.remote import DeleteDenied, Remote
from samerun.checkpoint.store import Store, steps_to_keep
from samerun.tracking.folder import RunFolder

logger = logging.getLogger(__name__)

_RECORD = "run.json"
_LOGS = ("metrics.jsonl", "train.log", "config.yaml", "tensorboard", "samples", "wandb/samerun.json", _RECORD)
_EXPORTS = ("best", "model")
_ENTRIES = ("checkpoints", *_EXPORTS, *_LOGS)
DENIAL_FIX = "Allow deletes there, or use another mirror."

Sealed = dict[str, sealed.Manifest | None]  # by folder. One that is not whole has `None`.


class Mirror:
    def __init__(self, url: str | os.PathLike[str], folder: RunFolder) -> None:
        self.remote = Remote(os.fspath(url))
        self._folder = folder
        self._sent: dict[str, tuple[int, int]] = {}  # the size and time of each log when it was uploaded
        self._damaged: set[str] = set()  # checkpoints there that could not be set aside
        there, here = self.remote.local_path, folder.path.resolve()
        if there is not None and (there.is_relative_to(here) or here.is_relative_to(there)):
            raise ConfigError(f"The mirror {there} and the run folder {here} overlap. Choose a mirror elsewhere.")

    def restore(self, step_here: int | None) -> None:
        """Take the run from the mirror if this folder has no whole checkpoint, or has missed a start elsewhere."""
        with self.remote.reaching():
            files = self.remote.sizes()
            theirs, ours = self._starts_of_same_run(files, is_new_here=True)
            names = sorted(name for name in _checkpoint_names(files) if f"{name}/{sealed.MANIFEST}" in files)[::-1]
            if not names or (step_here is not None and _leads_to(theirs, ours)):
                return
            # If each has had a start that the other has missed, the one that has come further goes on.
            if step_here is None or _leads_to(ours, theirs) or _step_of(names[0]) > step_here:
                self._download(files, names)

    def update(self, store: Store, keep: int, has_news: Callable[[], bool]) -> None:
        """Upload what the mirror lacks. Once `has_news()` tells of a newer checkpoint, older ones are skipped."""
        with self.remote.reaching():
            files = self.remote.sizes()
            if not _leads_to(*self._starts_of_same_run(files)):
                self._supersede(files)
                files = self.remote.sizes()
            theirs = {name: self.remote.manifest(name) for name in _checkpoint_names(files)}
            theirs |= dict.fromkeys(self._damaged)
            exports = {name: self.remote.manifest(name) for name in _EXPORTS if f"{name}/{sealed.MANIFEST}" in files}
            store.in_use = set(store.steps())
            try:
                ours = dict(_manifests(store))
                newest = max(ours, default=-1)
                self._set_aside_after(newest, theirs, exports)
                self._send_logs(files)  # first, so that the history covers every checkpoint there
                first = (
                    [step for step in (*sorted(Needs.of(ours[newest]).steps - {newest}), newest) if step in ours]
                    if ours
                    else []
                )
                for step in dict.fromkeys([*first, *sorted(ours, reverse=True)]):
                    if step in first or ours[step]["permanent"] or not has_news():
                        self._send_checkpoint(store.path(step), ours[step], theirs)
            finally:
                store.in_use = set()
            self._prune(theirs, ours, keep)
            self._send_exports(exports)

    def record(self) -> dict[str, Any]:
        """The mirror's run.json."""
        with self.remote.reaching():
            return self._record(self.remote.sizes())

    def set_aside(self, reason: str = "old") -> None:
        with self.remote.reaching():
            if "id" in self._record(self.remote.sizes()):
                shelf = self.remote.set_aside(list(_ENTRIES), reason)
                logger.info("The run that was in the mirror is set aside as %s.", shelf)

    def _supersede(self, files: dict[str, int]) -> None:
        """Make way for this folder, which has not come from the starts that the mirror has."""
        try:
            self.set_aside("superseded")
        except DeleteDenied as error:
            if _checkpoint_names(files):
                raise DeleteDenied(f"{error}, so it keeps a superseded start of the run. {DENIAL_FIX}") from None
            # With no checkpoint, nothing there can come back, and its logs may be overwritten.
            shelf = self.remote.copy_aside(list(_ENTRIES), "superseded")
            logger.info("The logs that were in the mirror are copied to %s.", shelf)

    def _record(self, files: dict[str, int]) -> dict[str, Any]:
        with suppress(ValueError):
            if _RECORD in files and isinstance(record := json.loads(self.remote.read(_RECORD)), dict):
                require_readable_format(record, Path(self.remote.url))
                return record
        return {}

    def _starts_of_same_run(self, files: dict[str, int], is_new_here: bool = False) -> tuple[list[Any], list[Any]]:
        """The starts in the mirror's run.json and in this folder's. Refuses a mirror that holds another run."""
        theirs, ours = self._record(files), self._folder.read_record()
        if "id" not in theirs and (in_the_way := [name for name in files if _is_under(name, _ENTRIES)]):
            raise ConfigError(
                f"The mirror {self.remote.url} has no {_RECORD} of a samerun run, but has "
                f"{listing(in_the_way, most=3)} in it, which a run would overwrite. Choose an empty or new mirror."
            )
        if _checkpoint_names(files) and theirs["id"] != ours.get("id") and (ours.get("starts") or not is_new_here):
            raise ConfigError(
                f"The mirror {self.remote.url} holds another run than {self._folder.path} does. Give each run a "
                "mirror of its own or, to go on with the one that is there, use an empty run_dir."
            )
        return theirs.get("starts", []), ours.get("starts", [])

    def _download(self, files: dict[str, int], names: list[str]) -> None:
        folder, staging = self._folder, sealed.staging_for(self._folder.path / "mirror")
        shutil.rmtree(staging, ignore_errors=True)
        try:
            step = self._download_newest_whole(names, staging)
            for name in filter(lambda name: _is_under(name, _LOGS), files):
                self.remote.get(name, staging / name)
            # The record goes last, so that a kill before then leads here again.
            with writing(folder.path):
                for name in _ENTRIES:
                    if (folder.path / name).exists() and (name != _RECORD or "starts" in folder.read_record()):
                        set_aside(folder.path / name, folder.shelf, "superseded")
                    if (staging / name).exists():
                        (folder.path / name).parent.mkdir(exist_ok=True)
                        (staging / name).replace(folder.path / name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        logger.info("Took the run from the mirror %s, where it stands at step %d.", self.remote.url, step)

    def _download_newest_whole(self, names: list[str], staging: Path) -> int:
        """Download the newest undamaged checkpoint and those that it refers to. Returns its step."""
        store, problems = Store(staging / "checkpoints", staging), []

        def fetch(name: str) -> sealed.Manifest | None:
            manifest, scratch = self.remote.manifest(name), staging / "arriving"
            shutil.rmtree(scratch, ignore_errors=True)
            try:
                if manifest is None:
                    raise sealed.DamageError(f"{self.remote.url}/{name}", f"{sealed.MANIFEST} cannot be read")
                self.remote.get_sealed(name, manifest, scratch)
            except sealed.DamageError as error:
                problems.append((name, error))
                return None
            store.folder.mkdir(exist_ok=True)
            scratch.rename(store.path(manifest["step"]))
            return manifest

        newest = next(filter(None, map(fetch, names)), None)
        if newest is None:
            raise CheckpointError(
                f"The mirror {self.remote.url} has checkpoints, but no whole one."
                + "".join(f"\n  {error}" for _, error in problems)
                + "\nNothing was changed. To train from the start, use another mirror (on the command line, --fresh)."
            )
        for step in Needs.of(newest).steps - {newest["step"]}:
            any(fetch(name) for name in names if _step_of(name) == step)
        for name, error in problems:
            try:
                logger.warning("%s It is set aside in %s.", error, self.remote.set_aside([name], "damaged"))
            except DeleteDenied as denial:
                logger.warning("%s It is passed over. %s.", error, denial)
                self._damaged.add(name)
        return int(newest["step"])

    def _set_aside_after(self, step: int, *kinds: Sealed) -> None:
        """Set aside the checkpoints and exports of steps that the run has been rewound from."""
        for theirs in kinds:
            if later := [name for name, manifest in theirs.items() if manifest and manifest["step"] > step]:
                try:
                    shelf = self.remote.set_aside(later, "superseded")
                except DeleteDenied as error:  # uploading on would mix two histories
                    raise DeleteDenied(
                        f"{error}, so another machine would resume the steps after {step} that this run has gone "
                        f"back from. {DENIAL_FIX}"
                    ) from None
                logger.info("The mirror's %s, from after step %d, are set aside in %s.", listing(later), step, shelf)
                for name in later:
                    del theirs[name]

    def _send_logs(self, files: dict[str, int]) -> None:
        root = self._folder.path
        paths = [
            path for name in _LOGS for path in (root / name, *sorted((root / name).glob("**/*"))) if path.is_file()
        ]
        ours = {path.relative_to(root).as_posix(): path for path in paths}
        for name in sorted(ours, key=lambda name: name != _RECORD):  # first, since it identifies the run
            with tempfile.NamedTemporaryFile() as copy:  # the log itself may grow during the upload
                try:
                    stat = ours[name].stat()
                    is_there = (
                        name.startswith("samples/") and name not in self._sent and files.get(name) == stat.st_size
                    )
                    if is_there or (name in files and self._sent.get(name) == (stat.st_size, stat.st_mtime_ns)):
                        continue
                    shutil.copyfile(ours[name], copy.name)
                except FileNotFoundError:
                    continue
                self.remote.put(Path(copy.name), name)
            self._sent[name] = (stat.st_size, stat.st_mtime_ns)
        for name in files:
            if _is_under(name, ("tensorboard", "samples")) and name not in ours:  # a resume has cut it back
                self.remote.discard(name)

    def _send_checkpoint(self, path: Path, manifest: sealed.Manifest, theirs: Sealed) -> None:
        if manifest not in theirs.values():
            name = f"checkpoints/{path.name}"
            # Earlier ones of the same step stay at least until this one is whole, so its name must sort after theirs.
            if earlier := [other for other, each in theirs.items() if each and each["step"] == manifest["step"]]:
                name += f"-{int(max(earlier).removeprefix(name)[1:] or '0', 16) + 1:08x}"
            self.remote.put_sealed(path, name)
            self._damaged.discard(name)
            theirs[name] = manifest

    def _prune(self, theirs: Sealed, ours: dict[int, sealed.Manifest], keep: int) -> None:
        """By the mirror's own list, which may have checkpoints that this machine never had."""
        whole = [manifest for manifest in theirs.values() if manifest]
        whole = [each for each in whole if ours.get(each["step"]) not in whole or each == ours[each["step"]]]
        needed = steps_to_keep([(each["step"], Needs.of(each)) for each in whole], keep)
        for name, manifest in theirs.items():
            if manifest is None or manifest not in whole or manifest["step"] not in needed:
                self.remote.discard(name)

    def _send_exports(self, theirs: Sealed) -> None:
        for name in _EXPORTS:
            with suppress(sealed.DamageError):  # there is none yet, or it is being replaced
                manifest = sealed.read_manifest(self._folder.path / name)
                if theirs.get(name) != manifest:
                    self.remote.put_sealed(self._folder.path / name, name)


def _leads_to(earlier: list[Any], later: list[Any]) -> bool:
    return later[: len(earlier)] == earlier


def _manifests(store: Store) -> Iterator[tuple[int, sealed.Manifest]]:
    for step in sorted(store.in_use):
        with suppress(sealed.DamageError, FileNotFoundError):  # it may have been pruned just now
            store.open(step)
            yield step, sealed.read_manifest(store.path(step))


def _checkpoint_names(files: dict[str, int]) -> set[str]:
    return {match[0] for name in files if (match := re.match(r"checkpoints/step-\d{8,}(-[0-9a-f]{8})?(?=/)", name))}


def _step_of(name: str) -> int:
    return int(name.split("-")[1])


def _is_under(name: str, entries: tuple[str, ...]) -> bool:
    return any(f"{name}/".startswith(f"{entry}/") for entry in entries)
