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
from samerun.readers import changes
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


def predict_command(runs: Runs, data: Path | None, out: Path, template: Path | None, id_column: str | None) -> None:
    join()
    first, *others = members = runs.opened()
    with tempfile.TemporaryDirectory() as scratch, changes.recording() as noted:
        path = Path(scratch, out.name) if rank() else out  # every rank has all predictions, and rank 0's are kept
        if others or template or "_classifier" in first.parts:
            ensemble = Ensemble(members)
            predictions = ensemble.predict(first.data_to_predict(data))
            require_writable_format(path)
            if template is None:
                write_table(path, ensemble.with_ids(predictions))
            else:
                write_table(path, SubmissionTemplate(template, ensemble.classes, id_column).filled(predictions))
        else:
            first.predict(data, path)
    changes.warn(noted)
    show(f"Wrote {out}")


def out_of_fold(runs: Runs) -> tuple[Mapping[str, Any], list[Columns]]:
    scores, predictions = Ensemble(runs.opened()).out_of_fold()
    return as_plain(scores), predictions
