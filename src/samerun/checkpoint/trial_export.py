"""Trying the export before training, so that no run trains to its end and then cannot be exported."""

import logging
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from samerun.base import seeds
from samerun.base.errors import ConfigError, SamerunError
from samerun.base.modules import is_pretrained, is_users, quiet_transformers, unwrap
from samerun.checkpoint import adapters, weights
from samerun.checkpoint.codec import identity_of
from samerun.parallel import shards
from samerun.parallel.peers import Peers

logger = logging.getLogger(__name__)

MOST_BYTES = 16 << 20  # of weights that the trial copies and writes


def require_exportable(model: nn.Module, parts: Iterable[Any], peers: Peers) -> None:
    """All ranks call this together. Rank 0 exports to a temporary folder, which is no part of the run."""
    state = {name: each for name, each in weights.model_state(model).items() if weights.is_exportable(each)}

    def attempt() -> None:
        try:
            scratch = tempfile.TemporaryDirectory()
        except OSError as error:
            logger.warning("The export is not tried before training, since there is no temporary folder (%s).", error)
            return
        with seeds.preserved(), scratch as folder:
            try:
                _write_weights(unwrap(model), state, Path(folder))
            except Exception as error:  # each library has errors of its own
                raise _refusal("the model", error) from error
            for part in parts:
                if hasattr(part, "write_beside_weights"):
                    _write_beside(part, Path(folder))

    peers.from_first("trying the export", attempt)


def _write_weights(module: Any, state: Mapping[str, torch.Tensor], folder: Path) -> None:
    stand_ins = _stand_ins(state)
    if sum(map(_bytes, [*module.parameters(), *module.buffers()])) <= MOST_BYTES:
        weights.export(module, stand_ins, folder)
    elif (own := weights.format_of(module)) is not None:  # which may need true shapes, or copy frozen weights
        if hasattr(own, "write_config"):
            own.write_config(folder)
    elif is_pretrained(module) and not adapters.has_adapters(module):
        with quiet_transformers():  # converting to an older layout needs true shapes
            module.save_pretrained(folder, state_dict=stand_ins, save_original_format=False)
    else:
        weights.export(module, stand_ins, folder)


def _bytes(tensor: torch.Tensor) -> float:
    return float("inf") if nn.parameter.is_lazy(tensor) else tensor.numel() * tensor.element_size()


def _stand_ins(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Copies on the CPU, first of what trains. Once `MOST_BYTES` are used up, each has one element. Ties are kept."""
    keys = {name: name if nn.parameter.is_lazy(each) else identity_of(each) for name, each in state.items()}
    distinct, made, total = {keys[name]: each for name, each in state.items()}, {}, 0.0
    for key, tensor in sorted(distinct.items(), key=lambda pair: (not pair[1].requires_grad, _bytes(pair[1]))):
        if (total := total + _bytes(tensor)) > MOST_BYTES:
            made[key] = torch.ones([1] * (1 if nn.parameter.is_lazy(tensor) else tensor.ndim), dtype=tensor.dtype)
        elif shards.is_sharded(tensor):  # gathering it would need the other ranks
            made[key] = torch.ones(tensor.shape, dtype=tensor.dtype)
        else:
            made[key] = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
    return {name: made[key] for name, key in keys.items()}


def _write_beside(part: Any, folder: Path) -> None:
    name = f"{type(part).__name__}.write_beside_weights"
    try:
        part.write_beside_weights(folder)
    except Exception as error:
        if not is_users(type(part)):
            raise _refusal(f"the files of {name}", error) from error
        # It may write what only training brings, such as a score.
        logger.warning(
            "%s was tried before training, and raised %s: %s. Unless it only lacks results of training, the export "
            "will fail in the same way: stop now and fix it.",
            name,
            type(error).__name__,
            error,
        )


def _refusal(what: str, error: Exception) -> SamerunError:
    return ConfigError(
        f"The run does not start, since {what} could not be exported after it. A trial export raised "
        f"{type(error).__name__}: {error}"
    )
