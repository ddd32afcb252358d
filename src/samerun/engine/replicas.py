"""Warnings for a plain engine on many processes, where nothing joins the ranks unless the script does.

An engine may run on some ranks only, so no check here is a collective: ranks leave notes in the process group's store.
"""

import hashlib
import json
import logging
import math
import os
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from samerun.base import torch_compat
from samerun.engine.state import State
from samerun.parallel import shards
from samerun.parallel.place import Place, rank

logger = logging.getLogger(__name__)

# Weights that the ranks average now and then agree at some step within this many.
_STEPS_WATCHED = 100
_ELEMENTS_COMPARED = 16  # of each parameter

_notes_left: Counter[str] = Counter()
_said: set[str] = set()


def has_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def process_count() -> int:
    """It is 1, which turns the checks off, on a backend whose collectives torch does not count."""
    if not has_group():
        return Place.of_this_process().size
    return dist.get_world_size() if any(name in str(dist.get_backend_config()) for name in ("gloo", "nccl")) else 1


def store() -> Any:
    """torchrun's store outlives a restart, so each start has its own keys."""
    everyone: Any = dist.group.WORLD
    prefix = f"samerun/engine/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    return dist.PrefixStore(prefix, everyone.get_group_store())


@dataclass
class _Watched:
    """The weights of one optimizer before each of its steps."""

    first_iteration: int
    collectives: int | None  # `None` without a process group
    digests: list[str] = field(default_factory=list)
    has_repeated: bool = False  # an optimizer that lives for one iteration, as in an inner loop, is each rank's own
    is_judged: bool = False


@contextmanager
def watching_optimizers(state: State) -> Iterator[None]:
    """Within this, warn if an optimizer trains weights that the ranks do not keep equal."""
    if process_count() == 1:
        yield
        return
    watched: weakref.WeakKeyDictionary[Optimizer, _Watched] = weakref.WeakKeyDictionary()

    @torch_compat.never_compiled
    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer not in watched:
            own = set(_weights(optimizer))
            is_inner = any(own <= set(_weights(other)) for other in watched)  # as ZeRO's, with this rank's share
            watched[optimizer] = _Watched(state.iteration, _collectives(), is_judged=is_inner or not own)
        if not (each := watched[optimizer]).is_judged:
            each.has_repeated |= state.iteration > each.first_iteration
            each.digests.append(_digest(optimizer))
            if each.has_repeated and (len(each.digests) > _STEPS_WATCHED or not has_group()):
                _judge(optimizer, each)

    with register_optimizer_step_pre_hook(before_step):
        yield
    for optimizer, each in watched.items():
        if each.has_repeated and not each.is_judged:
            each.digests.append(_digest(optimizer))
            _judge(optimizer, each)


def compare_metrics(values: Mapping[str, Any]) -> None:
    """Warn if the ranks end an epoch with different values of the same metrics."""
    numbers = {name: float(value) for name, value in values.items() if isinstance(value, Real)}
    if not (numbers and has_group() and process_count() > 1):
        return
    first, *others = _notes_of_all(f"metrics {sorted(numbers)}", numbers) or [{}]
    for number, other in enumerate(others, 1):
        for name, value in first.items():
            if not (math.isclose(value, other[name], rel_tol=1e-3) or math.isnan(value + other[name])):
                _warn_once(
                    "metrics",
                    f"The metric {name!r} is {value:.4g} on rank 0 and {other[name]:.4g} on rank {number}. A plain "
                    "Engine measures only the batches of its own process. For one value over all samples, give every "
                    "rank all of the data, or use sr.Trainer and its evaluate(), which merge the ranks' metrics.",
                )
                return


def _judge(optimizer: Optimizer, each: _Watched) -> None:
    each.is_judged = True
    trained = set(each.digests) - {each.digests[0]}  # equal seeds make the first weights equal anyway
    if not trained:
        return
    if (collectives := _collectives()) is not None:
        shapes = [tuple(weight.shape) for weight in _weights(optimizer)]
        has_communicated = collectives != each.collectives
        notes = _notes_of_all(f"weights {shapes}", [has_communicated, sorted(trained)])
        if notes is None or (notes[0][0] and any(set(notes[0][1]) & set(digests) for _, digests in notes[1:])):
            return
    elif rank() > 0 or each.collectives is not None:  # the script may have destroyed its group by now
        return
    _warn_once(
        "weights",
        f"This Engine runs on {process_count()} processes, and nothing has kept the weights of its "
        f"{type(optimizer).__name__} equal between them up to step {len(each.digests) - 1}: each process trains a "
        "copy of its own. Wrap the model in DistributedDataParallel and split the data, or move the step to "
        "sr.Trainer(update_fn=...), which does both. If the weights differ on purpose, ignore this.",
    )


def _weights(optimizer: Optimizer) -> list[torch.Tensor]:
    """Its parameters, without those that are sharded and so differ by design."""
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return [
        each
        for each in parameters
        if isinstance(each, nn.Parameter) and not (shards.is_sharded(each) or torch_compat.is_flattened_by_fsdp(each))
    ]


def _digest(optimizer: Optimizer) -> str:
    dense = [each.detach() for each in _weights(optimizer) if each.layout == torch.strided and not is_lazy(each)]
    starts = [each.flatten()[:_ELEMENTS_COMPARED].to(dense[0].device) for each in dense]
    return hashlib.blake2b(repr(torch.cat(starts).tolist() if starts else []).encode(), digest_size=8).hexdigest()


def _collectives() -> int | None:
    return torch_compat.collectives_begun_in_any_group() if has_group() else None


def _notes_of_all(topic: str, note: Any) -> list[Any] | None:
    """Leave a note. The last rank to do so gets those of all ranks, and the others do not wait for it."""
    _notes_left[topic] += 1
    key, notes = hashlib.sha256(f"{topic} {_notes_left[topic]}".encode()).hexdigest(), store()
    with suppress(RuntimeError):  # the store may have gone with a rank 0 that has finished
        notes.set(f"{key}/{rank()}", json.dumps(note))
        if notes.add(key, 1) == process_count():
            return [json.loads(notes.get(f"{key}/{each}")) for each in range(process_count())]
    return None


def _warn_once(topic: str, message: str) -> None:
    is_first = topic not in _said
    _said.add(topic)
    with suppress(RuntimeError):
        is_first = is_first and (not has_group() or store().add(f"said {topic}", 1) == 1)
    if is_first:
        logger.warning("%s", message)
