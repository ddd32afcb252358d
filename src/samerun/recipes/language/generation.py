"""Generating text."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from samerun.modeling.hub import max_positions


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0


class Generated(NamedTuple):
    tokens: list[int]
    is_cut_off: bool


def generate(model: Any, prompt: list[int], sampling: Sampling, streamer: Any = None) -> Generated:
    """One prompt at a time, so that the result does not depend on the batch."""
    prompt_length = 1 if model.config.is_encoder_decoder else len(prompt)
    limit = max_positions(model)
    options = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k}
    do_sample = sampling.temperature > 1e-5  # below that, the scaled logits would overflow
    tokens = torch.tensor([prompt], device=model.device)
    output = model.generate(
        tokens,
        attention_mask=torch.ones_like(tokens),
        max_new_tokens=sampling.max_tokens if limit is None else min(sampling.max_tokens, limit - prompt_length),
        do_sample=do_sample,
        streamer=streamer,
        use_cache=True,
        # A model may bring defaults of its own from another task, such as summarising.
        max_length=None,
        min_length=0,
        num_beams=1,
        **(options if do_sample else {}),
    )
    generated = output[0, prompt_length:].tolist()
    return Generated(generated, generated[-1] not in model.generation_config.eos_token_id)
