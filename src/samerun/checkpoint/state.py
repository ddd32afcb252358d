"""What a checkpoint holds, taken from the live objects and put back into them.

The names of the sections are part of the format. A lone optimizer is named "", and its sections have no suffix.
"""

import tempfile
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from samerun.base import nested
from samerun.base.freezing import freeze_exactly, frozen_parts
from samerun.base.hidden import fingerprint
from samerun.base.modules import own_parameters
from samerun.checkpoint import optimizers, weights
from samerun.checkpoint.attributes import Attributes
from samerun.checkpoint.codec import Snapshot, is_saveable, require_saveable
from samerun.checkpoint.format import Checkpoint
from samerun.checkpoint.pieces import Piece
from samerun.checkpoint.trial_export import require_exportable
from samerun.engine.engine import Engine
from samerun.parallel import shards
from samerun.parallel.layout import Layout


@dataclass
class CheckpointState:
    engine: Engine
    layout: Layout
    model: nn.Module
    optimizers: Mapping[str, Optimizer]
    schedulers: Mapping[str, LRScheduler | None]
    carried_gradients: dict[torch.Tensor, torch.Tensor]  # by parameter, from an update that ended before its step
    evaluation_weights: Callable[[], Mapping[nn.Parameter, torch.Tensor]]
    progress: Any
    loss_scale: Any
    attributes: Attributes
    _changed: Collection[str] = ()  # the settings, at the last `restore`

    def snapshot(self, spare: dict[str, Piece]) -> Snapshot:
        """All ranks take it together."""
        state, replaced = self.engine.state, self.evaluation_weights()
        model = weights.model_state(self.model)
        optimizer_states = {
            qualified("optimizer", name): self._optimizer_state(each) for name, each in self.optimizers.items()
        }
        sections = {
            "standing": self.progress.state_dict(),
            "counters": state.state_dict(),
            "results": {name: value for name, value in sorted(state.metrics.items()) if is_saveable(value)},
            "model": model,
            # Usually the model's own tensors, which are stored only once.
            "exported": {
                name: replaced.get(value, value) if isinstance(value, nn.Parameter) else value
                for name, value in model.items()
            },
            "frozen": frozen_parts(self.model),
            "attributes": self.attributes.by_rank(),
            **optimizer_states,
            "loss_scale": self.loss_scale.state_dict(),
            **self._users_state(self.engine.attached_metrics.states_by_rank(self.layout)),
        }
        learned = nested.leaves([list(self.model.parameters()), list(replaced.values()), optimizer_states])
        tensors = (each for each in learned if isinstance(each, torch.Tensor))
        return Snapshot.of(sections, self.layout.peers, tensors, spare)

    def require_saveable(self) -> None:
        """Fail now, rather than at the first checkpoint ten minutes in, or at the export. All ranks call it."""
        require_saveable(self._users_state(self.engine.attached_metrics.state_dict()), "")
        require_exportable(self.model, self.engine.parts.values(), self.layout.peers)

    def restore(self, checkpoint: Checkpoint, saved_model: dict[str, Any], changed: Collection[str]) -> None:
        """Load everything but the attributes, except what would undo one of the `changed` settings."""
        state, self._changed = self.engine.state, changed
        self.progress.load_state_dict(checkpoint.section("standing"))
        state.load_state_dict(checkpoint.section("counters"))
        state.metrics.clear()
        state.metrics.update(checkpoint.section("results"))
        self._restore_model(checkpoint, saved_model)
        self._restore_optimizers(checkpoint)
        self.loss_scale.load_state_dict(checkpoint.section("loss_scale"))
        self.engine.attached_metrics.load_own_share(checkpoint.section("metrics"), self.layout)
        self._restore_parts(checkpoint)

    def restore_attributes(self, checkpoint: Checkpoint) -> None:
        """They may not suit a model that has changed. samerun 0.1.0 saved none."""
        if checkpoint.has_section("attributes") and not any(name.startswith("model.") for name in self._changed):
            self.attributes.load(checkpoint.section("attributes"))

    def fingerprints(self) -> dict[str, str]:
        """Of what `restore_again` can put back, by the name that a message gives it."""
        by_optimizer = [
            (list(each.state.values()), list(map(optimizers.options_of, each.param_groups)))
            for each in self.optimizers.values()
        ]
        schedulers = [each and each.state_dict() for each in self.schedulers.values()]
        return {
            "the model": fingerprint([weights.model_state(self.model), frozen_parts(self.model)]),
            "the optimizer": fingerprint([by_optimizer, schedulers]),
            **{name: fingerprint(state) for name, state in self.engine.parts.state_dict().items()},
        }

    def restore_again(self, checkpoint: Checkpoint, names: Collection[str]) -> None:
        if "the model" in names:
            saved = checkpoint.section("model", like=weights.model_state(self.model))
            weights.follow_pruning(self.model, saved)
            self._restore_model(checkpoint, saved)
        if "the optimizer" in names:
            self._restore_optimizers(checkpoint)
        if not self.engine.parts.keys().isdisjoint(names):
            self._restore_parts(checkpoint)

    def export(self, checkpoint: Checkpoint, folder: Path) -> None:
        """Write best/ or model/ from the checkpoint's files, so that no rank need hold a whole sharded model."""
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            weights.export(self.model, checkpoint.mapped_section("exported", Path(scratch)), folder)
        weights.write_beside(list(self.engine.parts.values()), folder)

    def _restore_model(self, checkpoint: Checkpoint, saved: dict[str, Any]) -> None:
        weights.load_model_state(self.model, saved)
        if not any(name.startswith(("frozen.", "model.")) for name in self._changed):
            freeze_exactly(self.model, **checkpoint.section("frozen"))

    def _restore_optimizers(self, checkpoint: Checkpoint) -> None:
        self.carried_gradients.clear()
        for name in self.optimizers:
            if not is_new_optimizer(name, self._changed):
                self._restore_optimizer(name, checkpoint, self._changed)
            if (scheduler := self.schedulers[name]) is not None and not restarts_scheduler(name, self._changed):
                scheduler.load_state_dict(checkpoint.section(qualified("scheduler", name)))

    def _restore_parts(self, checkpoint: Checkpoint) -> None:
        parts = self.engine.parts
        parts.load_state_dict(checkpoint.section("parts", parts.template() if self.layout.splits_weights else None))

    def _users_state(self, metrics: Any) -> dict[str, Any]:
        schedulers = {
            qualified("scheduler", name): each and each.state_dict() for name, each in self.schedulers.items()
        }
        return {**schedulers, "metrics": metrics, "parts": self.engine.parts.state_dict()}

    def _optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        state = optimizers.optimizer_state(self.model, optimizer)
        if carried := self.carried_gradients:
            named = optimizers.named_parameters(self.model, optimizer)
            state["gradients"] = {name: carried[each] for name, each in named.items() if each in carried}
        return state

    def _restore_optimizer(self, name: str, checkpoint: Checkpoint, changed: Collection[str]) -> None:
        def changed_under(section: str) -> set[str]:
            return {each.removeprefix(f"{section}.") for each in changed if each.startswith(f"{section}.")}

        optimizer, section = self.optimizers[name], qualified("optimizer", name)
        parameters = own_parameters(self.model)
        saved = checkpoint.section(section, like={"state": parameters, "gradients": parameters})
        options, unfit = changed_under(section), changed_under("model")
        if "groups" not in options:
            optimizers.add_later_groups(self.model, optimizer, saved)
        if restarts_scheduler(name, changed):
            options |= {"lr", "initial_lr"}
        kept = options | set(optimizers.KERNEL_OPTIONS)
        optimizers.load_optimizer_state(self.model, optimizer, saved, keep_options=kept, unfit=unfit)
        for key, parameter in optimizers.named_parameters(self.model, optimizer).items():
            if key not in unfit and (gradient := saved.get("gradients", {}).get(key)) is not None:
                placed = (
                    gradient.to(parameter.device) if gradient.is_sparse else shards.placed_like(parameter, gradient)
                )
                self.carried_gradients[parameter] = placed


def qualified(section: str, optimizer_name: str) -> str:
    """The name of a section or a setting that each optimizer has for itself: `optimizer` or `optimizer.critic`."""
    return f"{section}.{optimizer_name}" if optimizer_name else section


def is_new_optimizer(name: str, changed: Collection[str]) -> bool:
    return f"{qualified('optimizer', name)}.class" in changed


def restarts_scheduler(name: str, changed: Collection[str]) -> bool:
    """Whether the saved state of that optimizer's torch scheduler would bring an old learning rate back."""
    own = (f"{qualified('optimizer', name)}.{key}" for key in ("lr", "class", "groups"))
    return any(setting in changed for setting in (qualified("schedule", name), *own))
