"""The log-probabilities of the replies under the model that the run starts from. They are computed once."""

import bisect
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils.data import Subset

from samerun import Engine, Events, Handler, Trainer
from samerun.readers import progress
from samerun.recipes.language import groups
from samerun.recipes.language.groups import Group
from samerun.recipes.language.packing import Route
from samerun.recipes.language.policy import loader


def summed_log_probabilities(model: Any, batch: Sequence[Group], route: Route) -> torch.Tensor:
    """Of each reply, with a row for each group."""
    lengths = [len(reply) for each in batch for reply in each.replies]
    by_reply = groups.log_probabilities(model, batch, route).split(lengths)
    return torch.stack([each.sum() for each in by_reply]).view(len(batch), -1)


class Reference(Handler):
    """Before the first update the model is its own reference. From then on, the values are in every checkpoint.

    `reload` gives a trainer of the reference model, for samples that come later, as when a run is made longer.
    """

    def __init__(self, reload: Callable[[], Trainer], route: Route) -> None:
        self._reload, self._route = reload, route
        self._to_save: dict[str, torch.Tensor] = {}
        self.cover(None)

    def cover(self, identity: Any, **data: Any) -> None:
        """`data` are the datasets by their split. `identity` changes with them, and with the reference model."""
        self._identity, self._data = identity, data
        self._values = {split: torch.full((len(each), 2), torch.nan) for split, each in data.items()}

    def of(self, batch: Sequence[Group]) -> torch.Tensor:
        return self._values[batch[0].split][[each.index for each in batch]]

    def attach(self, trainer: Engine) -> None:
        super().attach(trainer)
        trainer.add_event_handler(Events.STARTED, self._prepare)

    def before_update(self, trainer: Trainer) -> None:
        self._to_save = self._values  # not at once, since a resume undoes what a handler of STARTED does to its state

    def state_dict(self) -> dict[str, Any]:
        return {"identity": self._identity, "values": self._to_save}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Values that the checkpoint lacks stay, as they must after a rollback."""
        self._to_save = saved["values"] if saved["identity"] == self._identity else {}
        for split, values in self._to_save.items():
            self._values[split] = values.where(~values.isnan(), self._values[split])

    def compute(self, wanted: Mapping[str, Sequence[int]], untrained: Trainer | None = None) -> None:
        """For those of the samples, which are in ascending order, that have no values yet."""
        scorer = functools.cache(lambda: untrained or self._reload())
        for split, indices in wanted.items():
            is_missing = self._values[split][:, 0].isnan().tolist()
            if missing := [index for index in indices if is_missing[index]]:
                self._values[split][missing] = self._computed(scorer(), split, missing)

    def _prepare(self, trainer: Trainer) -> None:
        if trainer.state.status != "finished":
            self.compute(trainer.samples_to_come(), trainer if trainer.state.iteration == 0 else None)

    def _computed(self, scorer: Trainer, split: str, indices: list[int]) -> Any:
        name = f"Scoring the {'training' if split == 'train' else 'validation'} data with the reference model"
        with progress.shown(name), progress.doing(name, "samples", len(indices)) as activity:

            def step(model: Any, batch: Sequence[Group]) -> torch.Tensor:
                activity.done = bisect.bisect_left(indices, batch[0].index)
                return summed_log_probabilities(model, batch, self._route)

            return scorer.predict(loader(Subset(self._data[split], indices)), step)
