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
    """What a recipe's `build` returns. It is a dict with these keys, of which only `model` is required.

    - `model`, `train`, `valid`, `step_fn`, `loss_fn`, `count_fn`, `metrics`, `handlers`: as for `Trainer` and its
      `fit`. `valid` may be a function that loads it.
    - `optimizer`, `update_fn`: in place of the config's optimizer. Read `config.train.lr` and `config.optimizer`
      yourself. `train.schedule` and `train.max_grad_norm` still apply.
    - `preprocessing`: plain data that was fitted on the training set. It is saved with the weights, and comes back as
      `build(config, preprocessing)` when a run is opened.
    - `fingerprint`: a text that stands for the data's content. Without it, the files that `data` names are hashed.
    - `summary`: more facts for `samerun inspect`, under "train" and "valid".
    - `render_fn(model, batch)`: a text or an image for each sample, for `handlers.log_samples`.
    - `predict_fn(trainer, data, out)`: what `samerun predict` runs, with two paths.
    - `weight_format`: for a library with its own file layout. `write(state, folder, *, stands_alone)` exports, and
      `read(folder)` returns the state dict, or `None` for another format. `write_config(folder)`, which is tried before
      a large model trains, and `write_adapter(state, folder)`, for `export --adapter`, are optional.
    """

    model: Required[nn.Module]
    train: Any
    valid: Any
    optimizer: Optimizer | Sequence[Optimizer] | Mapping[str, Optimizer]
    update_fn: Callable[[Update], Any]
    step_fn: Callable[[Any, Any], Any]
    loss_fn: Callable[[Any, Any], Any]
    count_fn: Callable[[Any], Any]
    metrics: Mapping[str, Any]
    handlers: Iterable[Any]
    preprocessing: Any
    fingerprint: str
    summary: Mapping[str, Mapping[str, Any]]
    render_fn: Callable[[Any, Any], Any]
    predict_fn: Callable[[Trainer, Path, Path], None]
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
