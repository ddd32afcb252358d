"""A torchmetrics metric as one of ours."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from samerun.base import nested
from samerun.engine.metric_collection import StepOutput
from samerun.metrics.merging import in_order
from samerun.metrics.metric import Metric, Transform, pair_if_any


class TorchMetric(Metric):
    def __init__(self, metric: Any, output_transform: Transform) -> None:
        self._metric = metric
        self.higher_is_better = getattr(metric, "higher_is_better", None)
        super().__init__(output_transform)

    @property
    def depends_on_order(self) -> bool:
        return not all(isinstance(each, list) for part in self._parts().values() for each in part._defaults.values())

    def reset(self) -> None:
        self._metric.reset()
        self._is_on_device = self._has_samples = False
        self._positions: dict[str, list[int]] = {}

    def update(self, output: Any) -> None:
        arguments = pair_if_any(output)
        if not self._is_on_device:
            tensors = (leaf for leaf in nested.leaves(arguments) if isinstance(leaf, torch.Tensor))
            self._metric.to(next(tensors, torch.empty(0)).device)
        if isinstance(arguments, Mapping):
            self._metric.update(**arguments)
        else:
            self._metric.update(*(arguments if isinstance(arguments, tuple | list) else [arguments]))
        self._is_on_device = self._has_samples = True

    def observe(self, step: StepOutput) -> None:
        super().observe(step)
        for name, part in self._parts().items():
            for key, value in part.metric_state.items():
                if isinstance(value, list):
                    positions = self._positions.setdefault(f"{name}/{key}", [])
                    positions += [step.position] * (len(value) - len(positions))

    def compute(self) -> Any:
        if not self._has_samples:
            raise self._not_computable()
        return self._metric.compute()

    def prepare_to_merge(self) -> None:
        """Turn off torchmetrics' own sync in `compute`. `_merged` applies its reductions instead."""
        for part in self._parts().values():
            part.sync_on_compute = part._to_sync = False

    def state_dict(self) -> dict[str, Any]:
        """torchmetrics' own `state_dict` leaves out the accumulated state."""
        states = {name: _running_state(part) for name, part in self._parts().items()}
        return {"states": states, "has_samples": self._has_samples, "positions": nested.copied(self._positions)}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.reset()
        self._metric.to("cpu")  # where the state is, until the next batch
        self._has_samples, self._positions = saved["has_samples"], nested.copied(saved["positions"])
        for name, part in self._parts().items():
            for key, value in saved["states"].get(name, {}).items():
                # Copied, because the metrics of a collection may have been saved sharing one tensor.
                setattr(part, key, nested.copied(value))

    def _merged(self, states: Sequence[dict[str, Any]]) -> dict[str, Any]:
        self.prepare_to_merge()
        states = [state for state in states if state["has_samples"]] or states[:1]
        merged = nested.copied(states[0])
        for name, part in self._parts().items() if len(states) > 1 else ():
            for key, reduction in part._reductions.items():
                values, path = [state["states"][name][key] for state in states], f"{name}/{key}"
                joined: Any
                if isinstance(values[0], list):
                    positions = (state["positions"].get(path, []) for state in states)
                    merged["positions"][path], joined = in_order(zip(positions, values, strict=True))
                elif getattr(reduction, "__name__", "") == "dim_zero_cat":
                    joined = reduction(values)
                else:  # without a reduction, its `compute` expects a row for each rank
                    joined = (reduction or torch.clone)(torch.stack(torch.broadcast_tensors(*values)))
                merged["states"][name][key] = joined
        return dict(merged)

    def _parts(self) -> dict[str, Any]:
        return {name: part for name, part in self._metric.named_modules() if hasattr(part, "_defaults")}


def _running_state(metric: Any) -> dict[str, Any]:
    undeclared = {name: value for name, value in vars(metric).items() if torch.is_tensor(value) and name[0] != "_"}
    return {**undeclared, **metric.metric_state, "_update_count": metric._update_count}
