"""Predictions of one `classify` run or the mean of several, computed a chunk of the data at a time."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from samerun.base.errors import ConfigError, DataError, listing
from samerun.experiments.trained import TrainedRun
from samerun.readers import changes
from samerun.readers.tables.kinds import NAMED_AS_ID, kind_of
from samerun.readers.tables.writing import Columns
from samerun.recipes.classify.classifier import Classifier
from samerun.recipes.classify.rows import FILE, Rows

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Predicted:
    rows: Rows
    ids: list[str]  # the columns that identify a row
    classes: dict[str, list[str]]  # a numeric target has none
    values: dict[str, np.ndarray]  # a column of probabilities for each class, or the one column of a numeric target

    def labels(self, target: str) -> list[Any]:
        if not self.classes[target]:
            return list(self.values[target][:, 0].tolist())
        return [self.classes[target][at] for at in self.values[target].argmax(1)]

    def by_class(self, target: str) -> dict[str, list[float]]:
        each = zip(self.classes[target], self.values[target].T.tolist(), strict=False)
        return {label: [float(f"{probability:.8g}") for probability in by_class] for label, by_class in each}

    def columns(self) -> Columns:
        """The ids, the predicted numbers or likeliest labels, and the probability of every label."""
        cells, gaps = self.rows.table.cells, [""] * len(self.rows)
        columns: dict[str, Any] = {name: cells[name].to_pylist() if name in cells else gaps for name in self.ids}
        columns |= {target: self.labels(target) for target in self.classes}
        for target in self.classes:
            prefix = "probability_" + f"{target}_" * (len(self.classes) > 1)
            columns |= {prefix + label: by_class for label, by_class in self.by_class(target).items()}
        return columns


class Ensemble:
    def __init__(self, runs: Sequence[TrainedRun]) -> None:
        if other := next((run for run in runs if "_classifier" not in run.parts), None):
            raise ConfigError(f"{other.folder.path} is not a run of classify, which ensembles and --template need.")
        self._members: list[tuple[TrainedRun, Classifier]] = [(run, run.parts["_classifier"]) for run in runs]
        first, self.classes = runs[0].folder.path, dict(self._members[0][1].heads.classes)
        for run, member in self._members[1:]:
            own = member.heads.classes
            if own.keys() != self.classes.keys():
                raise ConfigError(
                    f"{first} predicts {listing(self.classes)} and {run.folder.path} predicts {listing(own)}. "
                    "The runs of an ensemble must have the same targets."
                )
            self.classes = {t: _union(t, known, own[t], run.folder.path) for t, known in self.classes.items()}

    def predict(self, path: Path) -> Iterator[Predicted]:
        """The mean of the members' numbers or probabilities. A member gives 0 to a class that it never saw."""
        streams = [member.chunks(path) for _, member in self._members]
        for chunks in zip(streams[0], *map(_without_notes, streams[1:]), strict=True):
            if len(set(map(len, chunks))) > 1:
                raise ConfigError(
                    "Only some of these runs skip broken images. Remove those rows, or repair the images."
                )
            totals = {target: np.zeros((len(chunks[0]), len(labels) or 1)) for target, labels in self.classes.items()}
            for (run, member), chunk in zip(self._members, chunks, strict=True):
                with nullcontext() if chunk is chunks[0] else changes.recording():
                    logits = member.logits(run.trainer, chunk)
                for target, by_class in member.heads.predictions(logits).items():
                    columns = list(map(self.classes[target].index, member.heads.classes[target])) or [0]
                    totals[target][:, columns] += by_class
            yield self._predicted(chunks[0], {target: each / len(chunks) for target, each in totals.items()})

    def with_ids(self, predictions: Iterable[Predicted]) -> Iterator[Columns]:
        """Carries over the ids that training saw, and any that the first chunk of the new data has."""
        ids = None
        for chunk in predictions:
            ids = self._ids_in(chunk) if ids is None else ids
            yield replace(chunk, ids=ids).columns()

    def _ids_in(self, chunk: Predicted) -> list[str]:
        table, member = chunk.rows.table, self._members[0][1]
        ids, inputs = set(chunk.ids), set(map(table.find, member.kind.columns(member.fitted["features"])))
        for name in table.cells.keys() - map(table.find, self.classes):
            with suppress(DataError):  # its numbers are ambiguous, and the model does not read them
                if NAMED_AS_ID.search(name) or (name not in inputs and kind_of(table, name) == "id-like"):
                    ids.add(name)
        return [name for name in table.cells if name in ids]

    def out_of_fold(self) -> tuple[dict[str, Any], list[Columns]]:
        """For the folds of one run: the metrics, and each row's prediction by the fold that held it out."""
        first = self._members[0][1].heads
        metrics, chunks = first.metrics(), list[Any]()
        sources = {source: None for metric in metrics.values() for source in metric.sources()}
        for fold, (run, member) in enumerate(self._members):
            if member.config.data.valid is not None:
                raise ConfigError(
                    f"Folds are scored on the rows that they held out. For data.valid, name one of them, such as "
                    f"{run.folder.path}, or use samerun predict."
                )
            with changes.recording():  # training has reported them
                rows = member.validation_rows()
                logits = member.logits(run.trainer, rows)
                output = first.scored(member.heads, logits, rows.table)
            for source in sources:
                source.update(source.output_transform(output))  # type: ignore[misc]
            predicted = self._predicted(rows, member.heads.predictions(logits))
            truth = {f"true_{t}": rows.table.columns[rows.table.require(t, "holds the labels")] for t in self.classes}
            lines = {} if rows.table.lists_files else {"line": rows.table.lines.tolist()}
            chunks.append({**lines, "fold": [fold] * len(rows), **truth, **predicted.columns()})
        return {name: metric.compute() for name, metric in metrics.items()}, chunks

    def _predicted(self, rows: Rows, values: dict[str, np.ndarray]) -> Predicted:
        fitted = self._members[0][1].fitted
        wanted = [FILE] if rows.table.lists_files else list(fitted["ids"])
        if fitted["kind"] == "images":
            wanted += filter(None, [fitted["features"]["column"], rows.image_column()])
        for target, scale in fitted.get("scales", {}).items():  # the model's float32 has no further digits
            values = values | {target: values[target].round(7 - math.floor(math.log10(scale["std"])))}
        found = set(map(rows.table.find, wanted))
        return Predicted(rows, [name for name in rows.table.cells if name in found], self.classes, values)


def _without_notes(chunks: Iterator[Rows]) -> Iterator[Rows]:
    """All members read the same file, and only the first says what was changed in it."""
    while True:
        with changes.recording():
            chunk = next(chunks, None)
        if chunk is None:
            return
        yield chunk


def _union(target: str, known: list[str], more: list[str], run: Path) -> list[str]:
    if bool(known) != bool(more):
        raise ConfigError(f"{run} has another data.task than the runs before it. An ensemble's runs must agree on it.")
    if known and set(known).isdisjoint(more):
        raise ConfigError(
            f"The classes of {target} in {run} ({listing(more)}) are none of those in the runs before it "
            f"({listing(known)}). The runs of an ensemble must agree on their labels."
        )
    if missing := sorted(set(known) ^ set(more)):
        logger.warning(
            "Not every run knows %s of %s. Those that do not give it a probability of 0.", listing(missing), target
        )
    return list(dict.fromkeys(known + more))
