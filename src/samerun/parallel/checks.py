"""What cannot work on many processes: refusing it, or explaining the error that torch gives for it."""

import math

import torch
from torch import nn
from torch.optim import Optimizer

from samerun.base import nested, torch_compat
from samerun.base.errors import ConfigError, listing
from samerun.base.scalars import to_floats
from samerun.parallel import shards
from samerun.parallel.layout import Layout
from samerun.parallel.peers import on_every_rank

OUTSIDE_ITS_BLOCK = (
    "A sharded block has its weights only while it is being called, and the step uses one at another time. "
    "Name the classes of the blocks that are always called whole, as in model._no_split_modules = ['Block']. "
    "With an empty list, the model is gathered as one. In place of torch's checkpoint, use Runtime(recompute=True)."
)
REPLACED = (
    "The step uses {} as it was before the Trainer placed the model, and that is no longer part of it. "
    "Read parameters off the model within the step."
)
_EXPLANATIONS = {
    "mixed torch.Tensor and DTensor": OUTSIDE_ITS_BLOCK,
    "out of bounds for storage of size 0": OUTSIDE_ITS_BLOCK,
    "ready twice": "In place of torch's reentrant checkpoint, use Runtime(recompute=True) or use_reentrant=False.",
    "modified by an inplace operation": "If Runtime(recompute=True) is on, no block may change its own input, "
    "as one that begins with ReLU(inplace=True) does. Set inplace=False there.",
    "more than 1 value per channel": "BatchNorm got a micro-batch of one sample, as the last of a batch or of an "
    "epoch can be. Choose a batch size and a micro-batch size that leave no single sample over.",
}


def explain(error: BaseException) -> None:
    for sign, note in _EXPLANATIONS.items():
        if sign in str(error) and note not in getattr(error, "__notes__", ()):
            error.add_note(note)


def refuse_gradients(parameter: torch.Tensor, message: str) -> None:
    def refuse(gradient: torch.Tensor) -> None:
        raise ConfigError(message)

    if parameter.requires_grad:
        parameter.register_hook(refuse)


def require_placeable(model: nn.Module, layout: Layout) -> None:
    is_wrapped = any(
        isinstance(each, nn.DataParallel | nn.parallel.DistributedDataParallel) for each in model.modules()
    )
    if is_wrapped or any(map(shards.is_sharded, model.parameters())):
        raise ConfigError(
            "The model is wrapped or split for many processes already, and the Trainer does that itself. "
            "Pass the plain model, and choose the layout with Runtime(shard=..., tensor_parallel=...)."
        )
    parameters = dict(model.named_parameters())
    if lazy := [name for name, parameter in parameters.items() if nn.parameter.is_lazy(parameter)]:
        raise ConfigError(
            f"The lazy parameters {listing(lazy, most=3)} have no values to share between the processes yet. "
            "Run one batch through the model before you give it to the Trainer."
        )
    tables = {name: each for name, each in model.named_modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)}
    if renormed := [name or "The model" for name, table in tables.items() if table.max_norm is not None]:
        raise ConfigError(
            f"{listing(renormed, most=3)} has max_norm, by which each rank would change the rows that it looks up. "
            "Leave it out, and renormalise what the embedding returns."
        )
    hooked = [name for name, each in parameters.items() if torch_compat.has_gradient_hooks(each)]
    if hooked and layout.splits_weights:
        raise ConfigError(
            f"{listing(hooked, most=3)} has a gradient hook, which would be lost when the model is split. "
            "Hook an activation in the forward pass instead, or train without shard and tensor_parallel."
        )


def require_splittable(optimizer: Optimizer, layout: Layout) -> None:
    if layout.splits_weights and any(isinstance(each, Optimizer) for each in nested.leaves(vars(optimizer))):
        raise ConfigError(
            f"{type(optimizer).__name__} wraps other optimizers, which would lose their parameters when the model "
            "is split. Pass those as a list instead: Trainer(model, [muon, adamw])."
        )
    if layout.splits_weights and isinstance(optimizer, torch.optim.Adafactor | torch.optim.Rprop):
        raise ConfigError(
            f"torch's {type(optimizer).__name__} cannot update parameters that are split. "
            "Use another, such as AdamW, or train without shard and tensor_parallel."
        )


def require_equal_gradients(modules: nn.Module, layout: Layout) -> bool:
    """A parameter that a tensor plan leaves whole has one gradient on all the ranks that share its samples.

    Returns whether that could be told.
    """
    whole = {
        name: shards.local(each.grad)
        for name, each in modules.named_parameters()
        if each.grad is not None and not each.grad.is_sparse
        if not (shards.is_sharded(each) and "tensor" in each.device_mesh.mesh_dim_names)  # type: ignore[attr-defined]
    }
    norms = dict(zip(whole, to_floats([gradient.norm() for gradient in whole.values()]), strict=True))
    by_rank = layout.peers.gather("the check of the tensor plan", norms)
    if not all(math.isfinite(norm) for each in by_rank for norm in each.values()):
        return False
    noise = 1e-5 * max((norm for each in by_rank for norm in each.values()), default=0)
    for rank, own in enumerate(by_rank):
        first = by_rank[rank - rank % layout.tensor_size]
        if odd := [
            name for name in own if not math.isclose(own[name], first.get(name, 0), rel_tol=1e-2, abs_tol=noise)
        ]:
            error = ConfigError(
                f"{listing(odd, most=3)} sees only a part of the features on each tensor-parallel rank, and so gets "
                'only a part of its gradient. Give its layer the style "replicated_with_grad_allreduce" in tensor_plan.'
            )
            raise on_every_rank(error)
    return True
