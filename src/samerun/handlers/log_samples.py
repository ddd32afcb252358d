"""Showing what the model makes of a few fixed samples."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from samerun.base.errors import ConfigError, require_count
from samerun.base.log_buffer import log
from samerun.engine.engine import Engine
from samerun.training.handler import Handler
from samerun.training.setup import Job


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

    def prepare(self, job: Job) -> None:
        if not job.valid:
            raise ConfigError("LogSamples runs at each evaluation, and this run has none. Give fit() validation data.")
        self._evaluator = job.setup.evaluator
        source = (
            next(iter(job.valid.values())) if self._data is None else self._evaluator.source(self._data, self._count)
        )
        size = source.batch_size and min(source.batch_size, self._count)
        needed = -(-self._count // (size or 1))  # or every rank would render a batch of its own
        self._source = replace(source, batch_size=size, loader_options={}, max_batches=needed)

    def after_evaluation(self, engine: Engine) -> None:
        rendered = self._evaluator.predict(self._source, self._render, first=self._count)
        groups = rendered.items() if isinstance(rendered, Mapping) else [("", rendered)]
        for group, samples in groups:
            if samples is None:
                raise ConfigError(
                    "LogSamples' render returned None. It must return a text or an image for each sample."
                )
            for number, sample in enumerate(samples[: self._count]):
                log("/".join(filter(None, (self._name, group, str(number)))), sample)
