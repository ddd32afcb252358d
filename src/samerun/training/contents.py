"""What a checkpoint holds, taken from the live objects and put back into them."""

import tempfile
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from samerun.base import nested
from samerun.base.modules import own_parameters
from samerun.checkpoint import optimizers, weights
from samerun.checkpoint.codec import Snapshot, is_saveable, require_saveable
from samerun.checkpoint.format import Checkpoint
from samerun.checkpoint.pieces import Piece
from samerun.engine.engine import Engine
from samerun.parallel.layout import Layout
from samerun.training import modes
from samerun.training.gradients import LossScale
from samerun.training.handler import evaluation_weights
from samerun.training.settings import KERNEL_OPTIONS
from samerun.training.state import Standing


@dataclass
class Contents:
    engine: Engine
    model: nn.Module
    optimizer: Optimizer
    scheduler: LRScheduler | None
    scale: LossScale
    standing: Standing
    layout: Layout

    def snapshot(self, spare: dict[str, Piece]) -> Snapshot:
        """All ranks take it together."""
        state, replaced = self.engine.state, evaluation_weights(self.engine)
        model = weights.model_state(self.model)
        sections = {
            "standing": self.standing.state_dict(),
            "counters": state.state_dict(),
            "results": {name: value for name, value in sorted(state.metrics.items()) if is_saveable(value)},
            "model": model,
            # The same tensors, stored once, unless a handler averages them.
            "exported": {
                name: replaced.get(value, value) if isinstance(value, nn.Parameter) else value
                for name, value in model.items()
            },
            "frozen": modes.frozen_parts(self.model),
            "optimizer": optimizers.optimizer_state(self.model, self.optimizer),
            "loss_scale": self.scale.state_dict(),
            **self._users_state(self.engine.attached_metrics.states_by_rank(self.layout)),
        }
        learned = nested.leaves([list(self.model.parameters()), list(replaced.values()), sections["optimizer"]])
        tensors = (each for each in learned if isinstance(each, torch.Tensor))
        return Snapshot.of(sections, self.layout.peers, tensors, spare)

    def require_saveable(self) -> None:
        """Fail now, rather than at the first checkpoint ten minutes in."""
        require_saveable(self._users_state(self.engine.attached_metrics.state_dict()), "")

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
            self._restore_optimizer(checkpoint.section("optimizer", {"state": own_parameters(self.model)}), changed)
        if self.scheduler is not None and not restarts_scheduler(changed):
            self.scheduler.load_state_dict(checkpoint.section("scheduler"))
        self.scale.load_state_dict(checkpoint.section("loss_scale"))
        self.engine.attached_metrics.load_own_share(checkpoint.section("metrics"), self.layout)
        parts = self.engine.parts
        parts.load_state_dict(checkpoint.section("parts", parts.template() if self.layout.splits_weights else None))

    def export(self, checkpoint: Checkpoint, folder: Path) -> None:
        """From the files, so that no rank need hold the whole of a sharded model."""
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            weights.export(self.model, checkpoint.mapped_section("exported", Path(scratch)), folder)
        for part in list(self.engine.parts.values()):
            if hasattr(part, "write_beside_weights"):
                part.write_beside_weights(folder)

    def _users_state(self, metrics: Any) -> dict[str, Any]:
        return {
            "scheduler": None if self.scheduler is None else self.scheduler.state_dict(),
            "metrics": metrics,
            "parts": self.engine.parts.state_dict(),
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
