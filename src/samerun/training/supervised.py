"""Plain engines for `(x, y)` batches, for a script that wants to own its loop."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from samerun.base import nested
from samerun.base.errors import ConfigError, require_choice, require_count
from samerun.engine.engine import Engine
from samerun.engine.events import Events, Phase
from samerun.metrics.adapters import as_collection
from samerun.training import modes

Device = str | torch.device | None


def _to_device(batch: Any, device: Device = None, non_blocking: bool = False) -> Any:
    return batch if device is None else nested.to_device(batch, torch.device(device))


def _unchanged(output: Any) -> Any:
    return output


def _call(model: nn.Module, x: Any) -> Any:
    return model(x)


def create_supervised_trainer(
    model: nn.Module,
    optimizer: Optimizer,
    loss_fn: Callable[[Any, Any], torch.Tensor],
    device: Device = None,
    non_blocking: bool = False,
    prepare_batch: Callable[..., Any] = _to_device,
    model_transform: Callable[[Any], Any] = _unchanged,
    output_transform: Callable[[Any, Any, Any, torch.Tensor], Any] = lambda x, y, y_pred, loss: loss.item(),
    deterministic: bool = False,
    amp_mode: str | None = None,
    scaler: bool | GradScaler = False,
    gradient_accumulation_steps: int = 1,
    model_fn: Callable[[nn.Module, Any], Any] = _call,
) -> Engine:
    """An engine that steps after each `gradient_accumulation_steps` batches. Its output is the loss, or transformed.

    As in Ignite, accumulated batches weigh the same whatever their size.
    """
    require_count("gradient_accumulation_steps", gradient_accumulation_steps)
    if deterministic:
        raise ConfigError("Leave out deterministic=True, and attach sr.handlers.Checkpoint, which resumes exactly.")
    if scaler and amp_mode is None:
        raise ConfigError('A scaler is for mixed precision. Set amp_mode="amp", or leave it out.')
    autocast, steps = _autocast(amp_mode), gradient_accumulation_steps
    scaling = GradScaler() if scaler is True else scaler or None

    def update(engine: Engine, batch: Any) -> Any:
        if not model.training:
            modes.enter_training(model)
        if (engine.state.iteration - 1) % steps == 0:
            optimizer.zero_grad()
        x, y = prepare_batch(batch, device=device, non_blocking=non_blocking)
        with autocast():
            y_pred = model_transform(model_fn(model, x))
            loss = loss_fn(y_pred, y)
        share = loss / steps if steps > 1 else loss
        (share if scaling is None else scaling.scale(share)).backward()
        if engine.state.iteration % steps == 0:
            if scaling is None:
                optimizer.step()
            else:
                scaling.step(optimizer)
                scaling.update()
        return output_transform(x, y, y_pred, loss)

    engine = Engine(update)
    engine.add_phase(Events.STARTED, Phase.PREPARE, lambda: modes.enter_training(model))
    if scaling is not None:
        engine.register("scaler", scaling)
        vars(engine.state)["scaler"] = scaling
    return engine


def create_supervised_evaluator(
    model: nn.Module,
    metrics: Mapping[str, Any] | None = None,
    device: Device = None,
    non_blocking: bool = False,
    prepare_batch: Callable[..., Any] = _to_device,
    model_transform: Callable[[Any], Any] = _unchanged,
    output_transform: Callable[[Any, Any, Any], Any] = lambda x, y, y_pred: (y_pred, y),
    amp_mode: str | None = None,
    model_fn: Callable[[nn.Module, Any], Any] = _call,
) -> Engine:
    """An engine that measures the model in eval mode, and leaves its modes and buffers as they were."""
    autocast = _autocast(amp_mode)

    def infer(engine: Engine, batch: Any) -> Any:
        x, y = prepare_batch(batch, device=device, non_blocking=non_blocking)
        with autocast():
            y_pred = model_transform(model_fn(model, x))
        return output_transform(x, y, y_pred)

    engine = Engine(infer)
    engine.attached_metrics.update(as_collection(metrics))
    engine.add_phase(Events.STARTED, Phase.PREPARE, lambda: engine.scope.enter_context(modes.evaluating(model)))
    return engine


def _autocast(amp_mode: str | None) -> Callable[[], AbstractContextManager[Any]]:
    require_choice("amp_mode", amp_mode, (None, "amp"))
    return nullcontext if amp_mode is None else lambda: torch.autocast("cuda")
