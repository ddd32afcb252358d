"""`samerun predict` and `samerun evaluate`, for one run or for several."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samerun.cli.output import show
from samerun.experiments.ensemble import Ensemble
from samerun.experiments.submission import SubmissionTemplate
from samerun.experiments.trained import TrainedRun, as_plain
from samerun.parallel.place import rank
from samerun.parallel.world import join
from samerun.readers.tables.writing import Columns, require_writable_format, write_table
from samerun.tracking.folder import RunFolder


@dataclass(frozen=True)
class Runs:
    folders: Sequence[RunFolder]
    overrides: Sequence[str] = ()
    weights: str | None = None
    recipe: str | None = None

    def opened(self) -> list[TrainedRun]:
        return [TrainedRun(folder, self.overrides, self.weights, self.recipe) for folder in self.folders]


@dataclass(frozen=True)
class Request:
    data: Path | None
    out: Path
    template: Path | None
    id_column: str | None


def predict_command(runs: Runs, request: Request) -> None:
    join()
    first, *others = members = runs.opened()
    with tempfile.TemporaryDirectory() as scratch:  # every rank has all predictions, and only rank 0's file is kept
        out = Path(scratch, request.out.name) if rank() else request.out
        if others or request.template or "_classifier" in first.parts:
            _classify(Ensemble(members), first.data_to_predict(request.data), out, request)
        else:
            first.predict(request.data, out)
    show(f"Wrote {request.out}")


def out_of_fold(runs: Runs) -> tuple[Mapping[str, Any], list[Columns]]:
    scores, predictions = Ensemble(runs.opened()).out_of_fold()
    return as_plain(scores), predictions


def _classify(ensemble: Ensemble, data: Path, out: Path, request: Request) -> None:
    require_writable_format(out)
    if request.template is None:
        write_table(out, (chunk.columns() for chunk in ensemble.predict(data)))
    else:
        write_table(
            out,
            SubmissionTemplate(request.template, ensemble.classes, request.id_column).filled(ensemble.predict(data)),
        )
