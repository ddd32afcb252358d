"""Teach a language model which replies are preferred."""

import functools
from collections.abc import Sequence
from typing import Any

from samerun import ConfigError, Parts, Runtime, Trainer
from samerun.config.parts import default_sample_logging
from samerun.modeling import lora
from samerun.recipes.language import groups, samples
from samerun.recipes.language.config import Sampling
from samerun.recipes.language.generation import generate
from samerun.recipes.language.group_store import Groups
from samerun.recipes.language.groups import Group
from samerun.recipes.language.policy import Policy, loader

from . import data, losses
from .config import PreferenceConfig
from .reference import Reference

_SHOWN = 2
_SAMPLING = Sampling(max_tokens=100)


def build(config: PreferenceConfig, preprocessing: dict[str, Any] | None = None) -> Parts:
    """Teach a language model which replies are preferred: DPO, IPO, SimPO, KTO, or a reward model."""
    options, method, seed, is_training = config.data, config.method, config.train.seed, preprocessing is None
    if not options.train:
        raise ConfigError("Name the preferences to learn, as in data.train=pairs.jsonl.")
    encoding = data.is_plain(options) if preprocessing is None else preprocessing
    policy = Policy(config.model, options, encoding, is_scorer=method.loss == "reward")
    encoder, saved = policy.encoder, policy.preprocessing
    policy.prepare(encoder.max_length, is_training=is_training, is_compiled=config.runtime.compile)
    if is_training and method.has_reference:
        start = config.model.model_dump(include={"name", "revision", "chat_template"})
        saved["reference"] = {"model": start, "digest": lora.digest_of(policy.model.parameters())}
    source = data.source(encoder, method.loss, config.runtime.workers)
    reference = Reference(functools.partial(_reference_trainer, config, saved), policy.route)
    objective = losses.Objective(method, policy.route, reference, policy.router)

    def dataset(found: Groups) -> Any:
        return data.WithMismatches(found, encoder.max_length) if method.loss == "kto" else found

    def to_evaluate() -> Any:
        valid = dataset(source.validation(seed))
        if method.has_reference:
            reference.cover(None, valid=valid)
            reference.compute({"valid": range(len(valid))})
        return loader(valid)

    parts = policy.parts(is_training=is_training)
    parts.update({"step_fn": objective.step_fn(), "metrics": losses.metrics(), "valid": to_evaluate})
    parts["render_fn"] = functools.partial(_scored if method.loss == "reward" else _replies, policy)
    if not is_training:
        return parts
    train, valid = source.split(seed)
    datasets = {"train": dataset(train), "valid": dataset(valid)}
    parts["train"], parts["valid"] = loader(datasets["train"], shuffle=True), loader(datasets["valid"])
    if method.loss == "kto" or policy.router is not None:  # which first take a statistic of the global batch
        parts["update_fn"] = objective.update
    parts["fingerprint"] = train.fingerprint + valid.fingerprint
    parts["_describe"] = lambda index: _described(train[index], encoder.tokenizer)
    shown = list(map(parts["_describe"], range(min(_SHOWN, len(train)))))
    parts["summary"] = {"train": {**train.summary(), "shown": shown}, "valid": valid.summary()}
    parts["handlers"] = [*parts["handlers"], *default_sample_logging(config, parts, _SHOWN)]
    if method.has_reference:
        split = [seed, options.valid_fraction, method.loss == "kto"]
        reference.cover([parts["fingerprint"], *split, saved["reference"]["digest"]], **datasets)
        parts["handlers"] = [*parts["handlers"], reference]
    return parts


def _reference_trainer(config: PreferenceConfig, saved: dict[str, Any]) -> Trainer:
    options = config.model.model_copy(update=saved["reference"]["model"])
    policy = Policy(options, config.data, saved)
    if lora.digest_of(policy.model.parameters()) != saved["reference"]["digest"]:
        raise ConfigError(f"This run's reference is {options.name}, whose weights have changed since. Put those back.")
    policy.prepare(policy.encoder.max_length, is_training=False)
    runtime = Runtime(**config.runtime.model_dump(exclude={"workers", "compile", "recompute"}))
    return Trainer(policy.model, batch_size=config.train.batch_size, runtime=runtime)


def _described(group: Group, tokenizer: Any) -> str:
    replies = (
        f"{name}: ⟦{tokenizer.decode(reply)}⟧" for name, reply in zip(_names(group), group.replies, strict=False)
    )
    return "\n".join([tokenizer.decode(group.prompt), *replies])


def _replies(policy: Policy, model: Any, batch: Sequence[Group]) -> list[str]:
    """Each prompt, its greedy reply, and the replies in the data."""
    tokenizer, replies = policy.encoder.tokenizer, generate(model, [each.prompt for each in batch], _SAMPLING)
    own = [samples.reply(tokenizer.decode(each.tokens, skip_special_tokens=True), each.is_cut_off) for each in replies]
    return [_shown(group, tokenizer, reply) for group, reply in zip(batch, own, strict=True)]


def _scored(policy: Policy, model: Any, batch: Sequence[Group]) -> list[str]:
    return [
        _shown(each, policy.encoder.tokenizer, ("Scores", f"{chosen:.3f} and {rejected:.3f}"))
        for each, (chosen, rejected) in zip(batch, groups.scores(model, batch, policy.route).tolist(), strict=True)
    ]


def _shown(group: Group, tokenizer: Any, result: tuple[str, str]) -> str:
    given = zip(_names(group), tokenizer.batch_decode(group.replies, skip_special_tokens=True), strict=False)
    return samples.shown([samples.prompt(tokenizer, group.prompt), *((n.title(), text) for n, text in given), result])


def _names(group: Group) -> list[str]:
    return ["chosen", "rejected"] if "label" not in group.more else ["good" if group.more["label"] else "bad"]
