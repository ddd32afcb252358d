"""Predict one column of a table from the others."""

import functools
from pathlib import Path
from typing import Any

import torch
from torch import nn

from samerun.metrics import Accuracy
from samerun.recipes.classify import data
from samerun.recipes.classify.config import ClassifyConfig, Model
from samerun.recipes.classify.data import Labelled, Preprocessing
from samerun.recipes.parts import Parts
from samerun.recipes.tables.features import encode, width_of
from samerun.recipes.tables.writing import require_writable_format, write_table
from samerun.training.trainer import Trainer


def build(config: ClassifyConfig, preprocessing: Preprocessing | None = None) -> Parts:
    """Predict one column of a table from the others. With no data given, it learns handwritten digits."""
    if preprocessing is not None:
        parts = _model_parts(config, preprocessing)
        parts["valid"] = lambda: _tensors(data.validation_rows(config, preprocessing), preprocessing)
        return parts
    train, valid, fitted = data.prepare(config)
    parts = _model_parts(config, fitted)
    parts["train"], parts["valid"] = _tensors(train, fitted), _tensors(valid, fitted)
    parts["fingerprint"] = fitted["training_table"] + (valid.table.fingerprint() if config.data.valid else "")
    parts["summary"] = {"train": train.summary(fitted), "valid": valid.summary(fitted)}
    return parts


def _model_parts(config: ClassifyConfig, fitted: Preprocessing) -> Parts:
    return Parts(
        model=_mlp(config.model, width_of(fitted["features"]), len(fitted["classes"])),
        loss_fn=nn.CrossEntropyLoss(),
        metrics={"accuracy": Accuracy()},
        preprocessing=fitted,
        render_fn=functools.partial(_render, fitted["classes"]),
        predict_fn=functools.partial(_predict, config, fitted),
    )


def _tensors(rows: Labelled, fitted: Preprocessing) -> tuple[torch.Tensor, torch.Tensor] | None:
    return rows.tensors(fitted) if len(rows.table) else None


def _mlp(options: Model, inputs: int, classes: int) -> nn.Module:
    layers: list[nn.Module] = []
    for width in options.hidden:
        layers += [nn.Linear(inputs, width), nn.ReLU(), nn.Dropout(options.dropout)]
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, classes))


def _render(classes: list[str], model: nn.Module, batch: tuple[torch.Tensor, torch.Tensor]) -> list[str]:
    shares, guesses = model(batch[0]).softmax(dim=1).max(dim=1)
    rows = zip(batch[1].tolist(), guesses.tolist(), shares.tolist(), strict=True)
    return [f"{classes[label]}: predicted {classes[guess]} at {share:.0%}" for label, guess, share in rows]


def _predict(config: ClassifyConfig, fitted: Preprocessing, trainer: Trainer, path: Path, out: Path) -> None:
    """A row for each row of the input: its ids, the likeliest label, and the probability of every label."""
    require_writable_format(out)
    table = data.read(path, config.data, data.columns_needed(fitted))
    probabilities = trainer.predict(encode(table, fitted["features"])).double().softmax(dim=1)
    ids = [table.find(name) for name, reason in fitted["features"]["left_out"].items() if reason == "id-like"]
    columns: dict[str, Any] = {name: cells for name, cells in table.columns.items() if name in ids}
    columns[fitted["target"]] = [fitted["classes"][position] for position in probabilities.argmax(dim=1).tolist()]
    for label, shares in zip(fitted["classes"], probabilities.T.tolist(), strict=True):
        columns[f"probability_{label}"] = [float(f"{share:.8g}") for share in shares]
    write_table(out, columns)
