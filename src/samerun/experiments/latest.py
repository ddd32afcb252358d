"""`runs/latest`, the link to the run that was started last.

A command may start from that run, as with `model.name=runs/latest`. The link then moves to the new run, and the same
command must still continue that one, and not start a third from it.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from samerun.base import nested
from samerun.base.files import write_text
from samerun.config.schema import Config
from samerun.tracking.folder import RunFolder

RUNS = Path("runs")

_LATEST, _NOTE = RUNS / "latest", RUNS / ".latest.json"


def point_latest_at(folder: RunFolder) -> None:
    if folder.path.parent.resolve() == RUNS.resolve() and folder.path.name != "latest":
        with suppress(OSError):  # a convenience, and not every file system has links
            link = RUNS / f".latest.{folder.path.name}"
            link.unlink(missing_ok=True)
            link.symlink_to(folder.path.name)
            link.replace(_LATEST)


def models_within(folder: Path, config: Config) -> list[str]:
    """Those that the config starts from, learns from or is rewarded by."""
    values = nested.leaves(config.model_dump(mode="json", include={"model", *config._EXPERIMENT}))
    return [each for each in values if isinstance(each, str) and Path(each).parent == folder.resolve()]


def note_use_of_latest(words: Sequence[str], config: Config, folder: RunFolder) -> None:
    if _LATEST.is_symlink() and models_within(_LATEST, config):
        write_text(_NOTE, json.dumps({"key": _key(words, folder.path), "was": _LATEST.resolve().name}))


def rewind_latest(words: Sequence[str]) -> None:
    """If this very command has moved the link, it points again where it did then."""
    if _NOTE.is_file() and (note := json.loads(_NOTE.read_bytes()))["key"] == _key(words, _LATEST):
        point_latest_at(RunFolder(RUNS / note["was"]))


def _key(words: Sequence[str], run: Path) -> list[str]:
    return [run.resolve().name, *sorted(word for word in words if not word.startswith("runtime."))]
