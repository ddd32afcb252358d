"""The outcome of a sweep: as a table, as JSON and as a report."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun.sweeps.space import Space, as_overrides
from samerun.sweeps.trials import Record, Trial
from samerun.tracking import folds
from samerun.tracking.folder import RunFolder, without_passwords
from samerun.tracking.report.page import write_report

_MOST_OVERLAID = 8


@dataclass(frozen=True)
class Ranking:
    source: str
    space: Space
    record: Record
    folder: Path

    @property
    def report(self) -> Path:
        return self.folder / "report.html"

    def table(self) -> list[list[str]]:
        """The first row is the heading."""
        seeds = len(self.space.seeds)
        metric = self.space.metric + f" (mean ± std of {seeds} seeds)" * (seeds > 1)
        rows = [["rank", metric, *self.space.axes, "run"]]
        for rank, trial in enumerate(self.record.ranked(), 1):
            place = str(rank) if trial.status == "finished" else str(trial.status)
            rows.append([place, _score(trial), *trial.settings.values(), self._folders(trial)])
        return rows

    def notes(self) -> list[tuple[str, str]]:
        """Each is a title and a text."""
        errors = [
            (f"Why {name} failed", str(result.error))
            for trial in self.record.trials
            for (name, _), result in zip(trial.runs(), trial.results, strict=False)
            if result.status == "failed"
        ]
        best = self.record.best()
        others = {
            "Caution": self.space.caution(),
            "To train with the best settings": best and self._command(best),
        }
        return [*errors, *((title, text) for title, text in others.items() if text)]

    def as_json(self) -> dict[str, Any]:
        runs = [
            {"run_dir": str(self.folder / name), "settings": self.space.values(settings), "trial": trial.number}
            | result.model_dump(include={"value", "status", "error"})
            for trial in self.record.trials
            for (name, settings), result in zip(trial.runs(), trial.results, strict=False)
        ]
        winner = self.record.best()
        best = winner and {
            "run_dir": str(self.folder / winner.runs()[0][0]),
            "settings": self.space.values(winner.settings),
            "trial": winner.number,
            "value": winner.value,
            "std": winner.spread,
            "command": self._command(winner),
        }
        return {"metric": self.space.metric, "mode": self.record.mode, "trials": runs, "best": best}

    def write_report(self) -> None:
        """It overlays the first run of each of the best trials or, if there is only one trial, all its seeds."""
        ranked = self.record.ranked()
        names = [name for trial in ranked for name, _ in trial.runs()[: 1 if len(ranked) > 1 else None]]
        paths = [self.folder / name for name in names]
        runs = [folds.fold_of(path, 0) if folds.holds_folds(path) else RunFolder(path) for path in paths]
        if shown := [run for run in runs if run.holds_run][:_MOST_OVERLAID]:
            title = f"{self.folder.resolve().name}: {len(ranked)} trials by {self.space.metric}"
            notes = [(heading, without_passwords(text)) for heading, text in self.notes()]
            write_report(shown, self.report, {"title": title, "rows": self.table(), "notes": notes})

    def _command(self, trial: Trial) -> str:
        words = [word for word in self.space.overrides if not word.startswith("checkpoints.mirror=")]
        return shlex.join(["samerun", "train", self.source, *words, *as_overrides(trial.runs()[0][1])])

    def _folders(self, trial: Trial) -> str:
        return trial.runs()[0][0] if len(trial.results) == 1 else f"trial-{trial.number}-seed-*"


def _score(trial: Trial) -> str:
    if trial.value is None:
        return ""
    return f"{trial.value:.4g}" + ("" if trial.spread is None else f" ± {trial.spread:.2g}")
