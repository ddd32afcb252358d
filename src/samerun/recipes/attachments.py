"""The handlers and trackers that a config switches on."""

import functools
from typing import Any

from samerun import handlers
from samerun.base.durations import seconds_in
from samerun.base.errors import ConfigError
from samerun.recipes.config import Config
from samerun.recipes.parts import Parts

# The others only watch, so switching them on or off is the same experiment.
AFFECT_THE_RESULT = {"early_stopping", "reduce_on_plateau", "ema", "skip_non_finite", "roll_back_on_spike", "freeze"}


def usual_samples(config: Config, parts: Parts, count: int) -> list[Any]:
    """For a recipe that shows samples without being asked."""
    is_evaluated = parts.get("valid") is not None and config.train.evaluate_every != "never"
    is_wanted = is_evaluated and config.handlers.log_samples is None
    return [handlers.LogSamples(parts["render_fn"], count=count)] if is_wanted else []


def attachments(config: Config, parts: Parts, *, is_scratch: bool, seconds_spent: float) -> list[Any]:
    if config.handlers.log_samples is not None and "render_fn" not in parts:
        raise ConfigError(
            f"handlers.log_samples is on, but the recipe {config.recipe} does not say how to show a sample. "
            "Have it return render_fn, a function of (model, batch) that gives a text or an image for each."
        )
    kinds: dict[str, Any] = {
        "early_stopping": handlers.EarlyStopping,
        "reduce_on_plateau": handlers.ReduceOnPlateau,
        "ema": handlers.Ema,
        "skip_non_finite": handlers.SkipNonFinite,
        "roll_back_on_spike": handlers.RollBackOnSpike,
        "freeze": handlers.Freeze,
        "time_limit": lambda limit: handlers.TimeLimit(max(seconds_in(limit, "TimeLimit") - seconds_spent, 1e-9)),
        "log_samples": functools.partial(handlers.LogSamples, parts["render_fn"]) if "render_fn" in parts else None,
        "profile": handlers.Profile,
    }
    made = [kinds[name](**dict(options)) for name, options in config.handlers if options is not None]
    if not config.trackers.tensorboard:
        made.append(handlers.TensorBoard(enabled=False))
    if config.trackers.wandb is not None and not is_scratch:
        options = {name: value for name, value in config.trackers.wandb if value}
        made.append(handlers.WandB(**options, config=config.model_dump(mode="json"), allow_val_change=True))
    return [*parts.get("handlers", ()), *made]
