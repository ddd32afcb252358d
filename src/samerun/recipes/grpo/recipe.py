"""Teach a language model to earn a reward."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from samerun import ConfigError, DataError, Parts
from samerun.config.parts import default_sample_logging
from samerun.metrics import Average, Metric, NotComputableError
from samerun.readers.conversations.prompts import fields_of
from samerun.readers.records import Record, RecordError
from samerun.recipes.language import prompts
from samerun.recipes.language.group_store import Item
from samerun.recipes.language.groups import Group
from samerun.recipes.language.policy import Policy, loader

from . import rewards
from .config import GrpoConfig
from .update import Grpo, Rollout, measured

_SHOWN = 2


def build(config: GrpoConfig, preprocessing: dict[str, Any] | None = None) -> Parts:
    """Teach a language model to earn a reward, by comparing several of its own replies to each prompt (GRPO)."""
    options, method, sampling, is_training = config.data, config.method, config.sampling, preprocessing is None
    if not options.train:
        raise ConfigError("Name the prompts to learn from, as in data.train=prompts.jsonl.")
    if is_training and (0 in (sampling.temperature, sampling.top_p) or sampling.top_k == 1):
        raise ConfigError("Greedy replies are all the same, and GRPO compares them. Change the sampling keys.")
    scorers = rewards.load(config) if is_training else {}  # only evaluating an opened run needs them
    policy = Policy(config.model, options, prompts.is_plain(options) if preprocessing is None else preprocessing)
    encoder, runtime = policy.encoder, config.runtime
    policy.prepare(encoder.max_length + sampling.max_tokens, is_training=is_training, is_compiled=runtime.compile)
    reference = policy.frozen_copy() if is_training and method.beta else None
    source = prompts.Prompts(options, (encoder, encoder), sampling.max_tokens).source(runtime.workers)
    if "exact_match" in method.reward:
        encode = functools.partial(_with_answer, method.answer, source.encode)
        source = dataclasses.replace(source, encode=encode, key=[source.key, method.answer])
    seed = config.train.seed if sampling.seed is None else sampling.seed
    rollout = Rollout(encoder.tokenizer, sampling, seed, scorers)
    sampled = functools.partial(rollout, 0, method.valid_generations)

    def to_evaluate() -> Any:
        scorers.update(rewards.load(config))
        return loader(source.validation(config.train.seed))

    def step_fn(model: Any, batch: Sequence[Group]) -> dict[str, list[float]]:
        return measured(sampled(model, batch))

    parts = policy.parts(is_training=is_training)
    parts.update({"step_fn": step_fn, "metrics": _metrics(), "valid": to_evaluate})
    parts["render_fn"] = lambda model, batch: list(map(rollout.described, sampled(model, batch)))
    if not is_training:
        return parts
    train, valid = source.split(config.train.seed)
    parts["train"], parts["valid"] = loader(train, shuffle=True), loader(valid)
    parts["update_fn"] = update = Grpo(rollout, method.generations, policy.route, method.beta, reference, policy.router)
    parts["fingerprint"] = train.fingerprint + valid.fingerprint
    parts["_describe"] = lambda index: encoder.tokenizer.decode(train[index].prompt)
    shown = list(map(parts["_describe"], range(min(_SHOWN, len(train)))))
    parts["summary"] = {"train": {**train.summary(), "shown": shown}, "valid": valid.summary()}
    parts["handlers"] = [*parts["handlers"], update, *default_sample_logging(config, parts, _SHOWN)]
    return parts


def _with_answer(key: str, encode: Callable[[Record], list[Item]], record: Record) -> list[Item]:
    items = encode(record)
    if record.value.get(key) in (None, "", []):
        raise RecordError(f'it has no "{key}" for exact_match, but {fields_of(record)}. Name it in method.answer')
    return items


class _MeanReward(Average):
    def compute(self) -> Any:
        try:
            return super().compute()
        except NotComputableError:
            raise DataError("method.reward gave None for every held-out reply. Have it score at least some.") from None


def _metrics() -> dict[str, Metric]:
    reward, cut_off = _MeanReward(itemgetter("reward")), Average(itemgetter("cut_off"))
    reward.higher_is_better, cut_off.higher_is_better = True, False
    return {"reward": reward, "length": Average(itemgetter("length")), "cut_off": cut_off}
