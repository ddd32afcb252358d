"""Showing what the model makes of a few fixed samples."""

from collections.abc import Callable, Mapping
from typing import Any

from samerun.base.errors import ConfigError, require_count
from samerun.base.log_buffer import log
from samerun.training.handler import Handler
from samerun.training.trainer import Trainer


class LogSamples(Handler):
    """At each evaluation, logs `render(model, batch)` for the first `count` samples of `data` or of the validation set.

    `render` returns a text or an image for each sample of the batch, or a dict of those by name.
    """

    def __init__(
        self, render: Callable[[Any, Any], Any], *, count: int = 4, data: Any = None, name: str = "samples"
    ) -> None:
        if not callable(render):
            raise TypeError(f"render must be a function of (model, batch), not {render!r}.")
        require_count("count", count)
        self._render = render
        self._count = count
        self._data = data
        self._name = name

    def before_fit(self, trainer: Trainer) -> None:
        if not trainer.valid_data:
            raise ConfigError("LogSamples runs at each evaluation, and this run has none. Give fit() validation data.")

    def after_evaluation(self, trainer: Trainer) -> None:
        data = next(iter(trainer.valid_data.values())) if self._data is None else self._data
        rendered = trainer.predict(data, self._render, limit=self._count)
        groups = rendered.items() if isinstance(rendered, Mapping) else [("", rendered)]
        for group, samples in groups:
            if samples is None:
                raise ConfigError(
                    "LogSamples' render returned None. It must return a text or an image for each sample."
                )
            for number, sample in enumerate(samples[: self._count]):
                log("/".join(filter(None, (self._name, group, str(number)))), sample)
