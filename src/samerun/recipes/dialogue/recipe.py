"""Teach a language model to reply."""

import functools
import itertools
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from samerun import Parts
from samerun.config.parts import default_sample_logging
from samerun.config.preprocessing import saved_preprocessing
from samerun.readers.conversations.files import find_files
from samerun.recipes.language import adapters, experts, pretrained, routes, teacher, template
from samerun.recipes.language.packing import Example
from samerun.recipes.language.pretrained import Tokenizers

from . import data, step
from .config import DialogueConfig, Model
from .encoder import Encoder
from .replies import Scorer

_SHOWN = 2


def build(config: DialogueConfig, preprocessing: dict[str, Any] | None = None) -> Parts:
    """Teach a language model to reply. With no data given, it learns from a few real chats."""
    options, seed, is_training = config.data, config.train.seed, preprocessing is None
    files = functools.cache(lambda: find_files(options.train, options))
    if is_training:
        files()  # a wrong path is told before the model loads
    model, tokenizers = _load(config.model)
    known_tokens = len(tokenizers.prompt)
    if config.model.chat_template is not None:
        template.borrow(tokenizers.prompt, config.model.chat_template)
    if preprocessing is None:
        preprocessing = data.survey(files(), options, template.has_one(tokenizers.prompt))
        started_from = config.train.init_from and saved_preprocessing(config.train.init_from)
        had_roles = started_from and "tags_speakers" in started_from and started_from.get("separator") is None
        if had_roles and not template.has_one(tokenizers.prompt):
            preprocessing["separator"] = None  # those weights have rows for the role tokens
    if options.reply_as:
        preprocessing["reply_as"] = options.reply_as  # for whoever chats with an export
    separator = preprocessing.get("separator")
    encoder = Encoder.for_model(model, tokenizers, options, separator, preprocessing["tags_speakers"])
    pretrained.resize_embeddings(model, added_tokens := range(known_tokens, len(tokenizers.prompt)))
    packer = routes.packer_for(model, encoder.max_length, config.runtime.compile and is_training)
    tutor, router = None, None
    if is_training:
        tutor, packer = teacher.load(config.model, model, tokenizers, added_tokens, packer, encoder.max_length)
        router = experts.router_of(model, config.model)
    weight_format = adapters.add(model, config.model, added_tokens, is_training=is_training)
    if options.candidates > 1:
        step.add_choice_head(model, Path(config.model.name))
    handlers: list[Any] = [encoder.tokenizers, *adapters.guards(model, config.model, preprocessing)]
    scorer = Scorer(encoder.tokenizers, options.max_reply_tokens)
    datasets = data.Datasets(options, encoder, config.runtime.workers)

    def loader(examples: Any, shuffle: bool = False) -> DataLoader[Any] | None:
        return DataLoader(examples, shuffle=shuffle, collate_fn=packer) if len(examples) else None

    step_fn = step.Step(packer.route, config.model, scorer if options.word_f1 else None, config.runtime.compile, tutor)
    parts = Parts(
        model=model,
        step_fn=step_fn,
        count_fn=step.count,
        metrics=step.metrics(options.candidates > 1, options.word_f1),
        handlers=handlers,
        preprocessing=preprocessing,
        render_fn=scorer.samples,
        weight_format=weight_format,
        _encoder=encoder,
    )
    if router is not None:
        parts["update_fn"] = router.update_fn(step_fn, step.count, packer.route)
    if not is_training:
        parts["valid"] = lambda: loader(datasets.validation() if options.valid else datasets.split(files(), seed)[1])
        return parts
    train, valid = datasets.split(files(), seed)
    parts["train"], parts["valid"] = loader(train, shuffle=True), loader(valid)
    parts["fingerprint"] = train.fingerprint + valid.fingerprint
    parts["_describe"] = lambda index: _highlighted(train.as_stored(index), encoder)
    shown = list(map(parts["_describe"], range(min(_SHOWN, len(train)))))
    parts["summary"] = {"train": {**train.summary(), "shown": shown}, "valid": valid.summary()}
    handlers += default_sample_logging(config, parts, _SHOWN)
    return parts


def _load(options: Model) -> tuple[Any, Tokenizers]:
    if options.decoder is None:
        return pretrained.load(options)
    return pretrained.join_encoder_decoder(options, options.decoder)


def _highlighted(example: Example, encoder: Encoder) -> str:
    text = ""
    for is_target, run in itertools.groupby(zip(example.tokens, example.is_target, strict=True), lambda pair: pair[1]):
        tokens = [token for token, _ in run]
        text += f"⟦{encoder.tokenizers.reply.decode(tokens)}⟧" if is_target else encoder.tokenizer.decode(tokens)
    return text
