"""The losses of a batch of dialogue, and what is measured on it."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from safetensors.torch import load_file
from torch import nn

from samerun.metrics import Average, Metric
from samerun.recipes.language import routes
from samerun.recipes.language.packing import Batch, Route
from samerun.recipes.language.perplexity import Perplexity
from samerun.recipes.language.teacher import Teacher

from .config import Model
from .replies import CutOff, Scorer


@dataclass(frozen=True)
class Step:
    route: Route
    options: Model
    scorer: Scorer | None = None
    is_compiled: bool = False
    teacher: Teacher | None = None

    def __call__(self, model: Any, batch: Batch) -> dict[str, Any]:
        if self.teacher is not None and model.training:
            states, language = self.teacher(model, batch, self.route, self.options.label_smoothing)
        else:
            states, language = routes.run(model, batch, self.route, self.options.label_smoothing, self.is_compiled)
        output = {"loss": language.smoothed, "cross_entropy": language.exact, "targets": len(batch.targets)}
        if self.scorer is not None and not model.training:
            output |= self.scorer(model, batch)
        if not hasattr(model, "choice_head"):
            return output
        scores = model.choice_head(states[batch.ends].float()).squeeze(-1).masked_fill(batch.ends < 0, -math.inf)
        choice = F.cross_entropy(scores, batch.ends.new_zeros(len(scores)))
        terms = {"language": self.options.lm_weight * language.smoothed, "choice": self.options.choice_weight * choice}
        return output | {"loss": terms, "hits": scores[:, 0] > scores[:, 1:].amax(1)}  # a tie is no hit


def add_choice_head(model: Any, source: Path) -> None:
    """Loads the head's trained weights, if `source` is an export that has them."""
    head = model.choice_head = nn.Linear(model.get_output_embeddings().weight.shape[1], 1, bias=False)
    nn.init.normal_(head.weight, std=0.02)
    for path in source.glob("model*.safetensors"):
        if (trained := load_file(path).get("choice_head.weight")) is not None:
            head.weight.detach().copy_(trained)


def count(batch: Batch) -> Any:
    """The choice loss is a mean over examples, which is the default count."""
    return {"language": len(batch.targets)} if batch.ends.shape[1] > 1 else len(batch.targets)


def metrics(has_candidates: bool, generates: bool) -> dict[str, Metric]:
    found: dict[str, Metric] = {"perplexity": Perplexity()}
    if has_candidates:
        found["hits_at_1"] = _mean_of("hits")
    return found | ({"word_f1": _mean_of("word_f1"), "cut_off_replies": CutOff()} if generates else {})


def _mean_of(key: str) -> Metric:
    mean = Average(lambda output: output[key])
    mean.higher_is_better = True
    return mean
