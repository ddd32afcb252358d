"""What a recipe's `build` returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Required, TypedDict

from torch import nn
from torch.optim import Optimizer

from samerun.checkpoint.weights import Format
from samerun.config.schema import Config
from samerun.handlers import LogSamples
from samerun.training.trainer import Trainer
from samerun.training.update import Update


class Parts(TypedDict, total=False):
    """A dict. The keys up to `handlers` go to the `Trainer` and its `fit` under the same names."""

    model: Required[nn.Module]
    train: Any
    valid: Any  # or a function that loads it on demand
    optimizer: Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]  # in place of the one in the config
    update_fn: Callable[[Update], Any]
    step_fn: Callable[[Any, Any], Any]
    loss_fn: Callable[[Any, Any], Any]
    count_fn: Callable[[Any], Any]
    metrics: Mapping[str, Any]
    handlers: Iterable[Any]
    # Plain data that was fitted on the training set. It is saved with the weights, and comes back as
    # `build(config, preprocessing)` when a run is opened to evaluate or predict.
    preprocessing: Any
    # Identifies the content of the data. Without it, the files that the config's `data` names are hashed.
    fingerprint: str
    # What `samerun inspect` shows under "train" and "valid".
    summary: Mapping[str, Mapping[str, Any]]
    # `render_fn(model, batch)` gives a text or an image for each sample, for `handlers.log_samples`.
    render_fn: Callable[[Any, Any], Any]
    # `predict_fn(trainer, data, out)` is what `samerun predict` runs.
    predict_fn: Callable[[Trainer, Path, Path], None]
    # Writes and reads the model's weights in its own library's format.
    weight_format: Format | None
    # Private to the built-in recipes.
    _classifier: Any
    _describe: Callable[[Any], str]  # describes a training sample, given its index
    _encoder: Any  # encodes a chat as in training
    _needs_no_data: bool  # `predict_fn` may be given `None` for its data


def default_sample_logging(config: Config, parts: Parts, count: int) -> list[Any]:
    """A `LogSamples` handler, unless the config has its own or the run never evaluates."""
    is_evaluated = parts.get("valid") is not None and config.train.evaluate_every != "never"
    return [LogSamples(parts["render_fn"], count=count)] if is_evaluated and not config.handlers.log_samples else []
