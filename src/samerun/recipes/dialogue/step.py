"""The loss of a batch, by the fast path where that gives what the model's own forward pass would."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import nn

from samerun.metrics import Average, Metric
from samerun.parallel import shards
from samerun.recipes.dialogue.encoder import Example
from samerun.recipes.dialogue.packing import Batch, collate

CHOICE_HEAD = "choice_head"
# torch's own choice is a few rows, for each of which it reads the whole output layer.
TARGETS_AT_ONCE = 256

_CHANGE_THE_LOGITS = {"final_logit_softcapping": None, "logit_scale": 1, "logits_scaling": 1}


@dataclass(frozen=True)
class Step:
    is_fast: bool
    lm_weight: float = 1.0
    choice_weight: float = 1.0

    def __call__(self, model: Any, batch: Batch) -> dict[str, Any]:
        hidden, language = (_fast if self.is_fast else _plain)(model, batch)
        output = {"loss": language, "language": language, "targets": len(batch.targets)}
        if not hasattr(model, CHOICE_HEAD):
            return output
        scores = model.choice_head(hidden[batch.ends]).squeeze(-1).masked_fill(batch.ends < 0, -math.inf)
        choice = F.cross_entropy(scores, batch.ends.new_zeros(len(scores)))
        terms = {"language": self.lm_weight * language, "choice": self.choice_weight * choice}
        return output | {"loss": terms, "hits": scores[:, 0] > scores[:, 1:].amax(1)}  # a tie is no hit


def count(batch: Batch) -> Any:
    """The choice is a mean over examples."""
    return {"language": len(batch.targets)} if batch.ends.shape[1] > 1 else len(batch.targets)


def metrics(has_candidates: bool) -> dict[str, Metric]:
    hits = Average(lambda output: output["hits"])
    hits.higher_is_better = True
    return {"perplexity": _Perplexity()} | ({"hits_at_1": hits} if has_candidates else {})


def why_not_fast(model: Any, max_length: int) -> str | None:
    """What the config gives away, and then whether a small batch really comes out the same both ways."""
    config = model.config.get_text_config()
    for name, neutral in _CHANGE_THE_LOGITS.items():
        if getattr(config, name, None) not in (None, neutral):
            return f"its logits are capped or scaled ({name})"
    windows = (getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    if any(window and window < max_length for window in windows) or "local" in getattr(config, "attention_layers", ()):
        return "its attention has a sliding window"
    examples = [
        Example([1, 2, 3, 4, 5], [False, False, False, True, True], [[6, 7]]),
        Example([7, 5, 3], [False, True, True]),
    ]
    packed, apart = (collate(examples, is_packed=is_packed) for is_packed in (True, False))
    with torch.no_grad():
        expected, expected_loss = _plain(model, apart)
        try:
            hidden, loss = _fast(model, packed)
        except (RuntimeError, TypeError, ValueError, AttributeError, IndexError) as error:
            return f"it does not take a mask of its own with positions ({type(error).__name__})"
    gap = (hidden[packed.ends] - expected[apart.ends])[packed.ends >= 0].norm() / expected[apart.ends].norm()
    return None if gap < 1e-4 and abs(loss - expected_loss) < 1e-3 else "packed rows give it another result"


def _fast(model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """The last hidden state at every place, and the language loss. The logits never exist all at once."""
    trunk, head = model.base_model, model.get_output_embeddings()
    outputs = [
        trunk(
            input_ids=row.tokens[None],
            position_ids=row.positions[None],
            attention_mask=row.mask(model.dtype),
            use_cache=False,
        )
        for row in batch.rows
    ]
    hidden = torch.cat([output.last_hidden_state[0] for output in outputs])
    if len(batch.targets) <= TARGETS_AT_ONCE or shards.is_sharded(head.weight):  # chunks cannot be tensor-parallel
        return hidden, F.cross_entropy(head(hidden[batch.sources]), batch.targets)
    chunked = nn.LinearCrossEntropyOptions(batch_chunk_size=TARGETS_AT_ONCE, chunking_method=None)
    return hidden, F.linear_cross_entropy(
        hidden[batch.sources], head.weight, batch.targets, linear_bias=head.bias, options=chunked
    )


def _plain(model: Any, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
    hidden, logits, start = [], [], 0
    for row in batch.rows:
        output = model(input_ids=row.tokens[None], output_hidden_states=True, use_cache=False)
        end = start + len(row.tokens)
        hidden.append(output.hidden_states[-1][0])
        logits.append(output.logits[0, batch.sources[(batch.sources >= start) & (batch.sources < end)] - start])
        start = end
    return torch.cat(hidden), F.cross_entropy(torch.cat(logits), batch.targets)


class _Perplexity(Metric):
    """Per target token."""

    merge: ClassVar[Mapping[str, Any]] = {"_total": "sum", "_count": "sum"}
    higher_is_better = False

    def reset(self) -> None:
        self._total: Any = 0.0
        self._count = 0

    def update(self, output: Any) -> None:
        self._add(_total=output["language"].cpu().double() * output["targets"], _count=output["targets"])

    def compute(self) -> float:
        if not self._count:
            raise self._not_computable()
        return float(torch.exp(self._total / self._count))
