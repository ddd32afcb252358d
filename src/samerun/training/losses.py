"""Loss terms and their counts. A term is a mean over a count, and the division happens once."""

import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from samerun.base import nested
from samerun.base.denominators import IGNORED_LABEL
from samerun.base.errors import ConfigError
from samerun.data.batches import GlobalBatch, MicroBatch
from samerun.training.steps import CountFn

# The name of a loss that is a single tensor, and of the count for terms that have none of their own.
UNNAMED = ""

Counts = dict[str, float]
_MAPPINGS = (dict, Mapping)  # the first is far quicker to test for


class Losses(dict[str, float]):
    """`loss` is the sum of the terms, and `loss/NAME` one of them, which its bare name finds too."""

    def __missing__(self, name: str) -> float:
        if f"loss/{name}" not in self:
            raise KeyError(name)
        return self[f"loss/{name}"]


class Counter:
    _has_warned = False

    def count_each(self, count_fn: CountFn | None, batch: GlobalBatch) -> list[Counts]:
        return [self.count(count_fn, micro, batch.parts > 1) for micro in batch.micro_batches]

    def count(self, count_fn: CountFn | None, micro: MicroBatch, is_split: bool) -> Counts:
        counted = None if count_fn is None else count_fn(micro.data)
        if type(counted) is int and counted >= 0:
            return {UNNAMED: counted}
        if isinstance(counted, Mapping):
            return {UNNAMED: micro.size, **{name: _number(count) for name, count in counted.items()}}
        if counted is not None:
            return {UNNAMED: _number(counted)}
        if is_split and not self._has_warned and _holds_ignored_labels(micro.data):
            self._has_warned = True
            warnings.warn(
                f"The data holds ignored labels ({IGNORED_LABEL}), but the loss is taken for a mean over samples, "
                "so the result depends on how it is split into batches. Say what the loss is a mean over: "
                f"Trainer(count_fn=lambda batch: (labels != {IGNORED_LABEL}).sum()).",
                stacklevel=1,
            )
        return {UNNAMED: micro.size}


def add_up(counts: Iterable[Counts]) -> Counts:
    totals: Counts = {}
    for each in counts:
        for name, count in each.items():
            totals[name] = totals.get(name, 0.0) + count
    return totals


def counted_terms(output: Any, counts: Counts, named: Counts) -> dict[str, tuple[torch.Tensor, str]]:
    """Each term whose count is not 0, with the name of that count. `named` has every name in use."""
    terms, counted = terms_of(output), {}
    for name, count in counts.items():
        if count and name != UNNAMED and name not in terms:
            returned = "a single loss" if UNNAMED in terms else f"the terms {list(terms)}"
            strays = [name for name in counts if name != UNNAMED and name not in terms]
            raise ConfigError(
                f"count_fn counts {strays}, but the step returns {returned}. Use the same names in both. "
                "In an update_fn, each u.backward can have a count_fn of its own."
            )
    for name, term in terms.items():
        key = name if name in named else UNNAMED
        if counts.get(key):  # the mean over nothing is NaN, and even 0 times it would poison the gradient
            counted[name] = term, key
    return counted


def has_loss(output: Any) -> bool:
    return not isinstance(output, Mapping) or output.get("loss") is not None


def summarise(values: Mapping[str, float]) -> Losses:
    """`loss`, and `loss/NAME` for each named term."""
    summary = Losses(loss=sum(values.values())) if values else Losses()
    for name in filter(None, sorted(values)):
        summary[f"loss/{name}"] = values[name]
    return summary


def terms_of(output: Any) -> dict[str, torch.Tensor]:
    if isinstance(output, _MAPPINGS):
        if (loss := output.get("loss")) is None:
            raise ConfigError(f'The step returned a dict with {list(output)}. It needs a "loss" entry.')
    else:
        loss = output[0] if isinstance(output, tuple | list) and output else output
    terms: dict[str, Any] = (
        dict(loss) if not isinstance(loss, torch.Tensor) and isinstance(loss, Mapping) else {UNNAMED: loss}
    )
    for name, term in terms.items():
        if not isinstance(term, torch.Tensor) or term.numel() != 1:
            what = f"of shape {tuple(term.shape)}" if isinstance(term, torch.Tensor) else f"a {type(term).__name__}"
            raise ConfigError(
                f"The loss{name and f' term {name!r}'} is {what}, and must be a tensor with one number in it. "
                "Return the mean over the micro-batch, without .item()."
            )
        if term.ndim or term.element_size() < 4:  # half precision would round the weighting
            terms[name] = term.reshape(()).to(torch.promote_types(term.dtype, torch.float32))
    return terms


def _number(count: Any) -> float:
    try:
        number = float(count)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise ConfigError(f"count_fn gave {count!r}. It must give a number of 0 or more, or a dict of them by term.")
    return number


def _holds_ignored_labels(batch: Any) -> bool:
    tensors = (leaf for leaf in nested.leaves(batch) if isinstance(leaf, torch.Tensor))
    return any(
        tensor.dtype in (torch.int64, torch.int32) and bool((tensor == IGNORED_LABEL).any()) for tensor in tensors
    )
