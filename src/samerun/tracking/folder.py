"""The run folder: its paths, its lock, and its record in `run.json`."""

import errno
import json
import logging
import os
import re
import threading
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import yaml

from samerun.base.dotted import dotted, spelled
from samerun.base.errors import ConfigError, ResumeError, suggestion
from samerun.base.files import FORMAT_VERSION, guarding, require_readable_format, write_text

logger = logging.getLogger(__name__)

# The locks that this process holds. lockf cannot test those, and closing any descriptor would release one.
_owned: set[tuple[int, Path]] = set()


class RunFolder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.log = self.path / "train.log"
        self.history = self.path / "metrics.jsonl"
        self.tensorboard = self.path / "tensorboard"
        self.samples = self.path / "samples"
        self.checkpoints = self.path / "checkpoints"
        self.best = self.path / "best"
        self.final = self.path / "model"
        self.report = self.path / "report.html"
        self.shelf = self.path / "set-aside"
        self._record = self.path / "run.json"
        self._lock = self.path / ".lock"
        self._record_lock = threading.Lock()

    @property
    def holds_run(self) -> bool:
        return self._record.is_file() or any(self.checkpoints.glob("step-*/manifest.json"))

    def entries(self) -> list[Path]:
        """What a run puts in its folder, as opposed to what the user keeps there. `run.json` is last."""
        files = (self.checkpoints, self.best, self.final, self.history, self.tensorboard, self.samples, self.shelf)
        rest = (self.path / "wandb", self.path / "profile", self.report, self.log, self.config, self._record)
        return [path for path in (*files, *rest) if path.exists()]

    @property
    def is_live(self) -> bool:
        if (os.getpid(), self._lock.resolve()) in _owned:
            return True
        try:
            with self._lock.open("rb") as file:
                os.lockf(file.fileno(), os.F_TEST, 0)
        except OSError as error:
            return error.errno in (errno.EACCES, errno.EAGAIN) and error.filename is None
        return False

    def read_record(self) -> dict[str, Any]:
        """`run.json`, or nothing if it is missing or garbled: the checkpoints are what a resume needs."""
        try:
            record = json.loads(self._record.read_bytes())
        except (OSError, ValueError):
            return {}
        if not isinstance(record, dict):
            return {}
        require_readable_format(record, self.path)
        return record

    def settings(self, config: Path | None = None) -> dict[str, str]:
        """As text, by dotted key: the run's config or another or, for a script, what the trainer was given."""
        with suppress(OSError, ValueError, yaml.YAMLError, AttributeError):
            return flat_settings(yaml.safe_load((config or self.config).read_bytes()))
        return {} if config else flat_settings(self.read_record().get("settings", {}))

    def record(self, **facts: Any) -> None:
        with self._record_lock:
            record = {"format_version": FORMAT_VERSION, **self.read_record(), **facts}
            write_text(self._record, json.dumps(record, indent=2) + "\n")

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Lock the folder against other runs. The operating system releases the lock if the process dies."""
        self._refuse_foreign_files()
        self.read_record()
        if self.is_live:
            raise self.in_use()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            file = self._lock.open("ab")
        except OSError as error:
            raise ConfigError(f"Cannot use {self.path} as run_dir: {error.strerror}. Choose another folder.") from None
        owner = (os.getpid(), self._lock.resolve())
        with file:
            if not try_lock(file, self.path):
                raise self.in_use()
            _owned.add(owner)
            try:
                if not self.read_record():
                    self.record(id=uuid.uuid4().hex[:12], status="new")
                with guarding(self.path, self._lock, file.fileno()):
                    yield
            finally:
                _owned.discard(owner)

    def in_use(self) -> ResumeError:
        last = (self.read_record().get("starts") or [{}])[-1]
        owner = f" (process {last['pid']} on {last['host']})" if last else ""
        return ResumeError(f"Another run is using {self.path}{owner}. Stop it first, or choose another run_dir.")

    def _refuse_foreign_files(self) -> None:
        in_the_way = [
            path.name for path in (self.best, self.final, self.history, *self.samples.glob("step-*")) if path.exists()
        ]
        if in_the_way and not self.holds_run:
            raise ConfigError(
                f"{self.path} is not a samerun run, but has {' and '.join(in_the_way)} in it, which a run "
                "would overwrite. Choose an empty or new run_dir."
            )


def try_lock(file: IO[bytes], folder: Path) -> bool:
    """`False` if another process has the lock. Not flock, which loader workers would inherit."""
    try:
        os.lockf(file.fileno(), os.F_TLOCK, 0)
    except (BlockingIOError, PermissionError):
        return False
    except OSError:
        logger.warning("%s cannot be locked, so a second run in it would not be noticed.", folder)
    return True


def flat_settings(values: Mapping[str, Any]) -> dict[str, str]:
    return {key: without_passwords(spelled(value)) for key, value in dotted(values).items()}


def without_passwords(text: str) -> str:
    """For what others will read: a URL, such as a tracking server's, may hold a user's name and password."""
    return re.sub(r"(?<=://)[^/\s]+@", "***@", text)


def existing_run(path: str | os.PathLike[str]) -> RunFolder:
    folder = RunFolder(path)
    if not folder.holds_run:
        nearby = sorted(
            str(record.parent) for parent in (folder.path, folder.path.parent) for record in parent.glob("*/run.json")
        )
        hint = suggestion(str(path), nearby) if nearby else "Name the folder that `samerun train` printed."
        if (folder.path / "fold-0").is_dir():
            hint = f"It holds folds, so name one of them, such as {folder.path / 'fold-0'}."
        raise ConfigError(f"There is no run in {folder.path}. {hint}")
    folder.read_record()  # refuses a newer format
    return folder
