"""Splitting samples into training and validation sets."""

import math
from typing import Any

import numpy as np

from samerun.base import seeds
from samerun.base.errors import DataError

Split = tuple[list[int], list[int]]  # the rows to train on, and the rows to hold out


def stratified_split(labels: np.ndarray, fraction: float, seed: int) -> Split:
    is_held = held_out_rows(labels, fraction, seed)
    return np.flatnonzero(~is_held).tolist(), np.flatnonzero(is_held).tolist()


def held_out_rows(labels: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """A mask. Every class keeps a row to train on, however rare."""
    sizes = np.bincount(labels)
    exact = sizes * fraction
    held = np.minimum(exact.astype(int), sizes - 1).clip(0)
    missing = max(round(len(labels) * fraction), 1) - held.sum()
    by_remainder = [label for label in np.argsort(held - exact, kind="stable") if held[label] < sizes[label] - 1]
    held[by_remainder[:missing]] += 1
    shuffled = np.random.RandomState(seed % 2**32).permutation(len(labels))
    is_held, shuffled_labels = np.zeros(len(labels), dtype=bool), labels[shuffled]
    for label, count in enumerate(held):
        is_held[shuffled[np.flatnonzero(shuffled_labels == label)[:count]]] = True
    return is_held


def random_split(count: int, fraction: float, seed: int) -> Split:
    if fraction and count == 1:
        raise DataError("The data has one sample, so none can be held out. Set data.valid, or data.valid_fraction=0.")
    return stratified_split(np.zeros(count, np.int64), fraction, seed) if fraction else (list(range(count)), [])


def fold_split(labels: np.ndarray, folds: int, fold: int, seed: int) -> Split:
    """Rows are assigned class by class, so fold sizes differ by at most one, overall and within each class."""
    if len(labels) < folds:
        raise DataError(f"The data has {len(labels)} rows, which is fewer than data.folds. Lower it.")
    shuffled = np.random.RandomState(seed % 2**32).permutation(len(labels))
    held = shuffled[np.argsort(labels[shuffled], kind="stable")][fold::folds]
    return np.delete(np.arange(len(labels)), held).tolist(), np.sort(held).tolist()


def held_out_groups(groups: np.ndarray, own_split: np.ndarray, fraction: float, seed: int, noun: str) -> np.ndarray:
    """A mask of the rows to hold out: those of the file's `own_split`, or else whole groups, but never all of them."""
    if own_split.any() or not fraction:
        return own_split
    shuffled = keyed_generator(seed, "split").permutation(np.unique(groups))
    if len(shuffled) == 1:
        raise DataError(f"The data has one {noun}, so none can be held out. Set data.valid, or data.valid_fraction=0.")
    return np.isin(groups, shuffled[: min(math.ceil(fraction * len(shuffled)), len(shuffled) - 1)])


def keyed_generator(*key: int | str) -> np.random.RandomState:
    """A generator that depends only on `key`. NumPy keeps the stream of `RandomState` the same in every version."""
    return np.random.RandomState(seeds.derive(key))


def require_unchanged(now: list[Any], in_training: list[Any]) -> None:
    """Each list holds the data's fingerprint and the settings of its split."""
    if now != in_training:
        raise DataError(
            "data.train or its split is not what the model was trained with, so the samples that it never saw "
            "cannot be found. To evaluate on data of your choice, add data.valid=PATH."
        )
