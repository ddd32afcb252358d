"""From the config to labelled rows for training and validation, and what is fitted on them."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np

from samerun import ConfigError, DataError, listing
from samerun.readers import changes, progress, splits
from samerun.readers.datasets import resolved

from . import inputs, labels, regression, rows
from .config import ClassifyConfig
from .rows import Rows


class Preprocessing(TypedDict):
    classes: dict[str, list[str]]  # by target. A numeric target has none.
    scales: NotRequired[dict[str, regression.Scale]]  # only in regression
    class_weights: dict[str, list[float]]
    kind: str  # of input
    features: Any  # what that kind has fitted
    ids: list[str]  # the columns that are copied into predictions
    training_data: str  # its fingerprint
    split: list[Any]


class Facts(TypedDict):
    fitted: Preprocessing
    fingerprint: str  # of the training and the validation data
    counts: dict[str, dict[str, Any]]  # of the examples and the skipped rows, for "train" and "valid"


def prepare(config: ClassifyConfig) -> tuple[Facts, dict[str, Rows]]:
    """What was fitted on the training rows alone, and the rows of "train" and "valid"."""
    data = config.data
    if data.valid is not None and data.folds is not None:
        raise ConfigError("data.folds holds out a part of data.train, so leave out data.valid.")
    whole, targets = _training_rows(config)
    kind = inputs.kind_for(whole, targets, config)
    whole = inputs.KINDS[kind].checked(labels.labelled(whole, targets, config.is_regression), config, None)
    with progress.doing("Examining the data"), ThreadPoolExecutor(1) as pool:
        hashed = pool.submit(whole.fingerprint)
        classes = {t: [] if config.is_regression else labels.classes_of(whole.table, t, data.task) for t in targets}
        train, valid = _split(whole, classes, config) if data.valid is None else (whole, whole.take([]))
        features, fingerprint = inputs.KINDS[kind].fit(train, targets, config), hashed.result()
    fitted = Preprocessing(
        classes=classes,
        class_weights=labels.weights_of(train.table, classes, config.model.class_weights),
        kind=kind,
        features=features,
        ids=inputs.id_columns(train, targets, features),
        training_data=fingerprint,
        split=_split_settings(config) if data.valid is None else [0.0, None, None],
    )
    if config.is_regression:
        fitted["scales"] = {target: regression.scale_of(train.table, target) for target in targets}
    if data.valid is not None:
        valid = _read_valid(data.valid, config, fitted)
        fingerprint += valid.fingerprint()
    parts = {"train": train, "valid": valid}
    counts = {split: {"examples": len(part), "skipped": part.skipped} for split, part in parts.items()}
    return Facts(fitted=fitted, fingerprint=fingerprint, counts=counts), parts


def validation_rows(config: ClassifyConfig, fitted: Preprocessing) -> Rows:
    """For a trained model: `data.valid`, or else exactly the rows that its training held out."""
    if config.data.valid is not None:
        return _read_valid(config.data.valid, config, fitted)
    whole, targets = _training_rows(config)
    whole = inputs.KINDS[fitted["kind"]].checked(
        labels.labelled(whole, targets, "scales" in fitted), config, fitted["features"]
    )
    splits.require_unchanged([whole.fingerprint(), _split_settings(config)], [fitted["training_data"], fitted["split"]])
    return _split(whole, fitted["classes"], config)[1]


def _read_valid(path: Path, config: ClassifyConfig, fitted: Preprocessing) -> Rows:
    kind, targets = inputs.KINDS[fitted["kind"]], list(fitted["classes"])
    expected = [*targets, *kind.columns(fitted["features"])]
    found = rows.read(resolved(path, "validation"), config.data, expected, targets)
    return kind.checked(labels.labelled(found, targets, "scales" in fitted), config, fitted["features"])


def _training_rows(config: ClassifyConfig) -> tuple[Rows, list[str]]:
    data = config.data
    if data.train is None:
        if data.target not in ([], [rows.DIGIT]):
            raise ConfigError(f"data.target is {listing(data.target)!r}, but no table was given. Add data.train=FILE.")
        return rows.digits(data), [rows.DIGIT]
    expected = [*data.target, *filter(None, (data.text, data.text_pair, data.image))]
    whole = rows.read(resolved(data.train, "train"), data, expected, data.target)
    if whole.table.lists_files:
        if len(data.target) > 1:
            raise ConfigError("A folder gives each image one label. For several, name a table of files and labels.")
        return whole, data.target or [rows.LABEL]
    if not data.target:
        columns = listing(whole.table.cells, most=30)
        raise ConfigError(f"Say which column to predict, with data.target=COLUMN. The columns are: {columns}.")
    with_comma = whole.table.find(",".join(data.target))  # a single name may have been taken for a list
    targets = [with_comma] if with_comma else [whole.table.require(name, "data.target names") for name in data.target]
    if len(set(targets)) < len(targets):
        raise ConfigError(f"data.target names a column twice: {listing(targets)}. Name each once.")
    return whole, targets


def _split_settings(config: ClassifyConfig) -> list[Any]:
    data = config.data
    return [data.valid_fraction, data.folds, data.fold if isinstance(data.fold, int) else 0]


def _split(whole: Rows, classes: dict[str, list[str]], config: ClassifyConfig) -> tuple[Rows, Rows]:
    """Stratified by the target that has the most classes, or by the first numeric one."""
    (fraction, folds, fold), finest = _split_settings(config), max(classes, key=lambda target: len(classes[target]))
    if classes[finest]:
        with changes.recording():  # they are noted for each part
            strata = np.maximum(labels.encode(whole.table, {finest: classes[finest]})[:, 0], -1)
    else:
        strata = regression.strata(whole.table, finest)
    strata -= strata.min()  # rows without that label are a class of their own
    if folds is not None:
        train, valid = map(np.array, splits.fold_split(strata, folds, fold, config.train.seed))
    elif fraction == 0:
        return whole, replace(whole.take([]), skipped=0)
    else:
        is_held = splits.held_out_rows(strata, fraction, config.train.seed)
        train, valid = np.flatnonzero(~is_held), np.flatnonzero(is_held)
    if not len(valid):
        raise DataError(
            f"{whole.table.source} has one row per class, so none can be held out. Set data.valid_fraction=0."
        )
    return whole.take(train), replace(whole.take(valid), skipped=0)
