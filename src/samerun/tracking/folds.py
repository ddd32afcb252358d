"""The folder of a cross-validation: a run for each fold, and a record that says how many there are."""

import json
from pathlib import Path
from typing import Any

from samerun.base.errors import ConfigError
from samerun.base.files import FORMAT_VERSION, require_readable_format, write_text, writing
from samerun.tracking.folder import RunFolder, existing_run

PREDICTIONS = "out_of_fold.csv"

_RECORD = "folds.json"


def holds_folds(path: Path) -> bool:
    return (path / _RECORD).is_file()


def fold_of(path: Path, number: int) -> RunFolder:
    return RunFolder(path / f"fold-{number}")


def record(path: Path, folds: int, **facts: Any) -> None:
    with writing(path):
        path.mkdir(parents=True, exist_ok=True)
    write_text(path / _RECORD, json.dumps({"format_version": FORMAT_VERSION, "folds": folds, **facts}, indent=2))


def folds_in(path: Path) -> list[RunFolder]:
    try:
        found = json.loads((path / _RECORD).read_bytes())
        require_readable_format(found, path / _RECORD)
        return [fold_of(path, number) for number in range(found["folds"])]
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ConfigError(f"{path / _RECORD} is damaged. Start the same training command again to repair it.") from None


def out_of_fold(path: Path) -> dict[str, dict[str, Any]]:
    """The scores of the "best" and the "final" models."""
    return dict(json.loads((path / _RECORD).read_bytes()).get("out_of_fold", {}))


def count_in(path: Path) -> int | None:
    try:
        return len(folds_in(path))
    except (OSError, ConfigError):
        return None


def set_aside(path: Path, old: Path) -> Path:
    """Move the folds and their results to `old`. The user's own files stay."""
    runs = [run for run in map(RunFolder, sorted(path.glob("fold-*"))) if run.holds_run]
    if live := next((run for run in runs if run.is_live), None):
        raise live.in_use()
    with writing(old):
        old.mkdir()
        for entry in (*(run.path for run in runs), path / PREDICTIONS, path / "report.html", path / _RECORD):
            if entry.exists():
                entry.rename(old / entry.name)
    return old


def started_runs_in(path: Path) -> list[RunFolder]:
    return [fold for fold in folds_in(path) if fold.holds_run] if holds_folds(path) else [existing_run(path)]


def runs_in(path: Path) -> list[RunFolder]:
    """The run at `path`, or all of its folds."""
    if not holds_folds(path):
        return [existing_run(path)]
    if unfinished := [fold for fold in folds_in(path) if not fold.final.is_dir()]:
        raise ConfigError(f"{unfinished[0].path} has not finished. Start the same training command again to go on.")
    return [existing_run(fold.path) for fold in folds_in(path)]
