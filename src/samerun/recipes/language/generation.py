"""Sampling replies in batches. Each has a random stream of its own, so its tokens do not depend on the batch."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from samerun import NonFiniteError, rng
from samerun.modeling import attention
from samerun.modeling.hub import import_optional, max_positions, quiet_transformers
from samerun.modeling.reply_cache import ReplyCache
from samerun.modeling.row_parts import parts_tensor
from samerun.readers.splits import keyed_generator
from samerun.recipes.language import routes
from samerun.recipes.language.config import Sampling

Key = tuple[int | str, ...]

# In a model's generation config, these restrict the next token. Only transformers applies them.
_RULES = (
    *("no_repeat_ngram_size", "bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"),
    *("forced_bos_token_id", "forced_eos_token_id", "min_new_tokens", "exponential_decay_length_penalty"),
)
_GREEDY_BELOW = 1e-5  # a lower temperature would make the logits overflow


class Generated(NamedTuple):
    tokens: list[int]  # with the end token
    is_cut_off: bool


@torch.no_grad()
def generate(
    model: Any,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    keys: Sequence[Key] | None = None,
    *,
    count: int = 1,
    follows_config: bool = True,
    on_token: Callable[[int], None] | None = None,
) -> list[Generated]:
    """`count` replies to each prompt in turn. A reply's random stream comes from its prompt's key and its number.

    `follows_config` applies the repetition penalty and the other rules in the model's generation config.
    """
    keys = keys or [(int(seed),) for seed in rng().integers(2**63, size=len(prompts))]
    limit = max_positions(model) or math.inf
    starts = [
        [model.generation_config.decoder_start_token_id] if model.config.is_encoder_decoder else each
        for each in prompts
    ]
    replies = [
        _Reply(start, int(min(sampling.max_tokens, limit - len(start))), keyed_generator(*key, number))
        for start, key in zip(starts, keys, strict=True)
        for number in range(count)
    ]
    sampler = _Sampler(model.generation_config, sampling, follows_config, on_token)
    has_rules = follows_config and any(getattr(model.generation_config, name, None) for name in _RULES)
    longest = max(len(each.start) + each.max_tokens for each in replies)
    if attention.is_installed(model) and not (has_rules or routes.unsupported_feature(model, longest)):
        _with_shared_prompts(model, prompts, replies, sampler)
    else:
        is_alone, batches = routes.rescales_positions(model, longest), dict[Any, list[int]]()
        for number, reply in enumerate(replies):  # a batch has one limit
            batches.setdefault(number // count if is_alone else reply.max_tokens, []).append(number)
        for numbers in batches.values():
            own = [prompts[number // count] for number in numbers], [replies[number] for number in numbers]
            _with_transformers(model, *own, sampler, follows_config)
    return [Generated(each.tokens, not each.has_ended) for each in replies]


class _Reply:
    def __init__(self, start: list[int], max_tokens: int, stream: np.random.RandomState) -> None:
        self.start, self.max_tokens, self.stream = start, max_tokens, stream
        self.tokens: list[int] = []
        self.has_ended = False

    @property
    def is_open(self) -> bool:
        return not self.has_ended and len(self.tokens) < self.max_tokens


class _Sampler:
    def __init__(
        self, config: Any, sampling: Sampling, follows_config: bool, on_token: Callable[[int], None] | None
    ) -> None:
        transformers = import_optional("transformers")
        self._ends, self._temperature, self._on_token = set(config.eos_token_id), sampling.temperature, on_token
        self._penalty = (follows_config and config.repetition_penalty) or 1
        self._filters = [transformers.TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []
        self._filters += [transformers.TopPLogitsWarper(sampling.top_p)] if sampling.top_p < 1 else []

    def extend(self, replies: Sequence[_Reply], logits: Tensor) -> None:
        """Adds a token to each reply."""
        logits = logits.float()
        for row, reply in zip(logits, replies, strict=True) if self._penalty != 1 else ():
            seen = torch.tensor(sorted({*reply.start, *reply.tokens}), device=logits.device)
            row[seen] = torch.where(row[seen] < 0, row[seen] * self._penalty, row[seen] / self._penalty)
        if self._temperature <= _GREEDY_BELOW:
            tokens = logits.argmax(-1)
        else:
            logits = logits / self._temperature
            for keep_likeliest in self._filters:
                logits = keep_likeliest(None, logits)
            tokens = _drawn(logits, [each.stream for each in replies])
        for reply, token in zip(replies, tokens.where(logits.amax(-1).isfinite(), -1).tolist(), strict=True):
            if token < 0:
                raise NonFiniteError("The model gives logits that are NaN or infinite, so it cannot generate.", 0)
            reply.tokens.append(token)
            reply.has_ended = token in self._ends
            if self._on_token is not None:
                self._on_token(token)


def _drawn(logits: Tensor, streams: list[np.random.RandomState]) -> Tensor:
    """A token for each row, by the Gumbel-max trick: first a block of the vocabulary, and then a token in it.

    Rounding then changes a draw only at a near tie, whereas it would shift all bounds of a cumulative distribution.
    Two levels need so few random numbers that they can come from the CPU, and so are the same on any device.
    """
    side = math.isqrt(logits.shape[1] - 1) + 1
    blocks = F.pad(logits, (0, side * side - logits.shape[1]), value=-torch.inf).unflatten(1, (side, side))
    noise = torch.from_numpy(np.array([each.gumbel(size=(2, side)) for each in streams], np.float32)).to(logits.device)
    block = (blocks.logsumexp(-1) + noise[:, 0]).argmax(-1)
    within: Tensor = (blocks[torch.arange(len(blocks), device=block.device), block] + noise[:, 1]).argmax(-1)
    return within.add_(block, alpha=side)


def _with_shared_prompts(model: Any, prompts: Sequence[list[int]], replies: list[_Reply], sampler: _Sampler) -> None:
    """Each prompt is run once, and a reply leaves the batch when it ends."""
    lengths, count = list(map(len, prompts)), len(replies) // len(prompts)
    cache = ReplyCache(lengths, count, max(each.max_tokens for each in replies), model.device)

    def states_of(tokens: list[int], positions: list[int], **layout: Any) -> Any:
        ids, places = torch.tensor([tokens, positions], device=model.device)
        inputs = attention.inputs(model, places, reply_cache=cache, **layout)
        return model.base_model(input_ids=ids[None], **inputs).last_hidden_state[0]

    positions = [position for length in lengths for position in range(length)]
    states = states_of([*itertools.chain(*prompts)], positions, row_parts=parts_tensor([[each, 0] for each in lengths]))
    states = states[[end - 1 for end in itertools.accumulate(lengths)]]
    sampler.extend(replies, routes.logits_of(model, states).repeat_interleave(count, 0))
    while unfinished := {number: each for number, each in enumerate(replies) if each.is_open}:
        cache.advance(list(unfinished))
        live = list(unfinished.values())
        states = states_of(
            [each.tokens[-1] for each in live], [len(each.start) + len(each.tokens) - 1 for each in live]
        )
        sampler.extend(live, routes.logits_of(model, states))


def _with_transformers(
    model: Any, prompts: list[list[int]], replies: Sequence[_Reply], sampler: _Sampler, follows_config: bool
) -> None:
    """For any model. Its `generate` runs a padded batch, and is left no choice but the tokens that we draw."""

    def only_ours(input_ids: Tensor, logits: Tensor) -> Tensor:
        live = [row for row, each in enumerate(replies) if each.is_open]
        sampler.extend([replies[row] for row in live], logits[live])
        chosen = torch.tensor([each.tokens[-1:] for each in replies], device=logits.device)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0)

    def padded(rows: list[Tensor], value: int) -> Tensor:
        side = "right" if model.config.is_encoder_decoder else "left"
        return torch.nn.utils.rnn.pad_sequence(rows, True, value, side).to(model.device)

    rows = list(map(torch.tensor, prompts))
    with quiet_transformers():
        model.generate(
            padded(rows, model.generation_config.pad_token_id),
            attention_mask=padded(list(map(torch.ones_like, rows)), 0),
            logits_processor=[only_ours],
            max_new_tokens=replies[0].max_tokens,
            use_cache=True,
            do_sample=False,
            repetition_penalty=1.0,  # transformers would count the padding
            # A model may bring defaults of its own from another task, such as summarising.
            max_length=None,
            min_length=0,
            num_beams=1,
            **({} if follows_config else dict.fromkeys(_RULES)),
        )
