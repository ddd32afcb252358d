"""Plain engines for `(x, y)` batches, for a script that wants to own its loop."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from samerun.base import nested
from samerun.engine.engine import Engine
from samerun.engine.events import Events, Phase
from samerun.metrics.adapters import as_collection
from samerun.training import modes

Device = str | torch.device | None


def _to_device(batch: Any, device: Device = None, non_blocking: bool = False) -> Any:
    return batch if device is None else nested.to_device(batch, torch.device(device))


def create_supervised_trainer(
    model: nn.Module,
    optimizer: Optimizer,
    loss_fn: Callable[[Any, Any], torch.Tensor],
    device: Device = None,
    *,
    non_blocking: bool = False,
    prepare_batch: Callable[..., Any] = _to_device,
    output_transform: Callable[[Any, Any, Any, torch.Tensor], Any] = lambda x, y, y_pred, loss: loss.item(),
) -> Engine:
    """An engine that makes one update for each batch. Its output is the loss, unless transformed."""

    def update(engine: Engine, batch: Any) -> Any:
        if not model.training:
            modes.enter_training(model)
        optimizer.zero_grad()
        x, y = prepare_batch(batch, device=device, non_blocking=non_blocking)
        y_pred = model(x)
        loss = loss_fn(y_pred, y)
        loss.backward()
        optimizer.step()
        return output_transform(x, y, y_pred, loss)

    engine = Engine(update)
    engine.add_phase(Events.STARTED, Phase.PREPARE, lambda: modes.enter_training(model))
    return engine


def create_supervised_evaluator(
    model: nn.Module,
    metrics: Mapping[str, Any] | None = None,
    device: Device = None,
    *,
    non_blocking: bool = False,
    prepare_batch: Callable[..., Any] = _to_device,
    output_transform: Callable[[Any, Any, Any], Any] = lambda x, y, y_pred: (y_pred, y),
) -> Engine:
    """An engine that measures the model in eval mode, and leaves its modes and buffers as they were."""

    def infer(engine: Engine, batch: Any) -> Any:
        x, y = prepare_batch(batch, device=device, non_blocking=non_blocking)
        return output_transform(x, y, model(x))

    engine = Engine(infer)
    engine.attached_metrics.update(as_collection(metrics))
    engine.add_phase(Events.STARTED, Phase.PREPARE, lambda: engine.scope.enter_context(modes.evaluating(model)))
    return engine
