"""What a checkpoint holds, taken from the live objects and put back into them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from samerun.checkpoint import optimizers, weights
from samerun.checkpoint.codec import Snapshot, require_saveable
from samerun.checkpoint.format import Checkpoint
from samerun.engine.engine import Engine
from samerun.training import modes
from samerun.training.settings import KERNEL_OPTIONS
from samerun.training.state import Standing


@dataclass
class Contents:
    engine: Engine
    model: nn.Module
    optimizer: Optimizer
    scheduler: LRScheduler | None
    scaler: torch.GradScaler
    parts: dict[str, Any]  # handlers, and whatever else was registered
    standing: Standing
    unclaimed: dict[str, Any] = field(default_factory=dict)  # saved for a part that is not registered yet

    def gather(self) -> dict[str, Any]:
        state = self.engine.state
        return {
            "standing": self.standing.state_dict(),
            "counters": state.state_dict(),
            "results": {name: value for name, value in state.metrics.items() if isinstance(value, Real)},
            "model": weights.model_state(self.model),
            "frozen": modes.frozen_parts(self.model),
            "optimizer": optimizers.optimizer_state(self.model, self.optimizer),
            "scaler": self.scaler.state_dict(),
            **self._users_state(),
        }

    def require_saveable(self) -> None:
        """Fail now, rather than at the first checkpoint ten minutes in."""
        require_saveable(self._users_state(), "")

    def restore(self, checkpoint: Checkpoint, saved_model: dict[str, Any], changed: Collection[str]) -> None:
        """Load everything, except what would undo a setting that was changed on purpose."""
        state = self.engine.state
        self.standing.load_state_dict(checkpoint.section("standing"))
        state.load_state_dict(checkpoint.section("counters"))
        state.metrics.clear()
        state.metrics.update(checkpoint.section("results"))
        weights.load_model_state(self.model, saved_model)
        if not any(name.startswith(("frozen.", "model.")) for name in changed):
            modes.freeze_exactly(self.model, **checkpoint.section("frozen"))
        if "optimizer.class" not in changed:
            self._restore_optimizer(checkpoint.section("optimizer"), changed)
        if self.scheduler is not None and not restarts_scheduler(changed):
            self.scheduler.load_state_dict(checkpoint.section("scheduler"))
        if scaling := checkpoint.section("scaler"):
            self.scaler.load_state_dict(scaling)
        for name, saved in checkpoint.section("metrics").items():
            if name in self.engine.attached_metrics:
                self.engine.attached_metrics[name].load_state_dict(saved)
        self.unclaimed = checkpoint.section("parts")
        for name in self.parts:
            self.claim(name)

    def claim(self, name: str) -> None:
        if name in self.unclaimed and hasattr(self.parts[name], "load_state_dict"):
            self.parts[name].load_state_dict(self.unclaimed.pop(name))

    def export(self, source: Checkpoint | Snapshot, folder: Path) -> None:
        weights.export(self.model, source.section("model"), folder)
        for part in list(self.parts.values()):
            if hasattr(part, "write_beside_weights"):
                part.write_beside_weights(folder)

    def _users_state(self) -> dict[str, Any]:
        stateful = {name: part for name, part in self.parts.items() if hasattr(part, "state_dict")}
        return {
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
            "metrics": {name: metric.state_dict() for name, metric in self.engine.attached_metrics.items()},
            "parts": self.unclaimed | {name: part.state_dict() for name, part in stateful.items()},
        }

    def _restore_optimizer(self, saved: dict[str, Any], changed: Collection[str]) -> None:
        def names_under(section: str) -> set[str]:
            return {name.removeprefix(section) for name in changed if name.startswith(section)}

        keep = names_under("optimizer.") | set(KERNEL_OPTIONS)
        if restarts_scheduler(changed):
            keep |= {"lr", "initial_lr"}
        if "optimizer.groups" not in changed:
            optimizers.add_later_groups(self.model, self.optimizer, saved)
        optimizers.load_optimizer_state(
            self.model, self.optimizer, saved, keep_options=keep, unfit=names_under("model.")
        )


def restarts_scheduler(changed: Collection[str]) -> bool:
    """Whether a torch scheduler's saved state would bring an old rate back."""
    return any(name in changed for name in ("schedule", "optimizer.lr", "optimizer.class", "optimizer.groups"))
