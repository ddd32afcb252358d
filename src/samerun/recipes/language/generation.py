"""Letting a model write."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from samerun.modeling.hub import positions_of


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0


class Written(NamedTuple):
    tokens: list[int]
    is_cut_off: bool


def generate(model: Any, prompt: list[int], sampling: Sampling, streamer: Any = None) -> Written:
    """For one prompt at a time, so that no batch has a say in the result."""
    given = 1 if model.config.is_encoder_decoder else len(prompt)
    limit = positions_of(model)
    drawn = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
    is_drawn = sampling.temperature > 1e-5  # below that, the scores would overflow
    tokens = torch.tensor([prompt], device=model.device)
    whole = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=sampling.max_tokens if limit is None else min(sampling.max_tokens, limit - given),
        do_sample=is_drawn,
        streamer=streamer,
        use_cache=True,
        # A model may bring defaults of its own from another task, such as summarising.
        max_length=None,
        min_length=0,
        num_beams=1,
        **(drawn if is_drawn else {}),
    )
    written = whole[0, given:].tolist()
    return Written(written, written[-1] not in model.generation_config.eos_token_id)
