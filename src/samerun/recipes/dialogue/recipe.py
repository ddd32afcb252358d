"""Teach a causal language model to reply."""

import functools
import itertools
import logging
from typing import Any

from torch.utils.data import DataLoader

from samerun.handlers import LogSamples
from samerun.recipes.conversations.files import find_files
from samerun.recipes.dialogue import chat, data, pretrained, step, template
from samerun.recipes.dialogue.config import DialogueConfig
from samerun.recipes.dialogue.encoder import Encoder, Example
from samerun.recipes.dialogue.packing import collate
from samerun.recipes.parts import Parts

logger = logging.getLogger(__name__)

_SHOWN = 2


def build(config: DialogueConfig, preprocessing: dict[str, Any] | None = None) -> Parts:
    """Teach a language model to reply. With no data given, it learns from a few real chats."""
    options, is_training = config.data, preprocessing is None
    if preprocessing is None:
        files = find_files(options.train, options)
        preprocessing = {"tags_speakers": any(file.has_named_speakers for file in files)}
    model, tokenizer = pretrained.load(config.model.name)
    template.prepare(tokenizer, options.date, options.max_speakers * preprocessing["tags_speakers"])
    max_length = pretrained.max_length_for(model, options.max_length)
    encoder = Encoder(tokenizer, options, max_length, preprocessing["tags_speakers"])
    pretrained.adapt(model, encoder, options.candidates > 1)
    if reason := step.why_not_fast(model, max_length):
        logger.warning("%s runs each sequence by itself, which is slower, since %s.", type(model).__name__, reason)

    def loader(part: data.Part, shuffle: bool = False) -> DataLoader[Any] | None:
        examples: Any = part.examples
        packer = functools.partial(collate, is_packed=reason is None)
        return DataLoader(examples, shuffle=shuffle, collate_fn=packer) if len(examples) else None

    def split() -> tuple[data.Part, data.Part]:
        return data.split(
            files if is_training else find_files(options.train, options), options, encoder, config.train.seed
        )

    parts = Parts(
        model=model,
        step_fn=step.Step(reason is None, config.model.lm_weight, config.model.choice_weight),
        count_fn=step.count,
        metrics=step.metrics(options.candidates > 1),
        preprocessing=preprocessing,
        render_fn=functools.partial(chat.sample_replies, encoder),
        chat_fn=functools.partial(chat.Chat, encoder),
    )
    if not is_training:
        parts["valid"] = lambda: loader(data.named_validation(options, encoder) if options.valid else split()[1])
        return parts
    train, valid = split()
    parts["train"], parts["valid"] = loader(train, shuffle=True), loader(valid)
    parts["fingerprint"] = train.fingerprint + valid.fingerprint
    shown = [_highlighted(train.examples.as_stored(at), tokenizer) for at in range(min(_SHOWN, len(train.examples)))]
    parts["summary"] = {"train": {**train.summary(), "shown": shown}, "valid": valid.summary()}
    is_evaluated = parts["valid"] is not None and config.train.evaluate_every != "never"
    samples = [LogSamples(parts["render_fn"], count=_SHOWN)] * (is_evaluated and config.handlers.log_samples is None)
    parts["handlers"] = [pretrained.TokenizerExport(tokenizer), *samples]
    return parts


def _highlighted(example: Example, tokenizer: Any) -> str:
    runs = itertools.groupby(zip(example.tokens, example.is_target, strict=True), key=lambda pair: pair[1])
    texts = ((is_target, tokenizer.decode([token for token, _ in run])) for is_target, run in runs)
    return "".join(f"⟦{text}⟧" if is_target else text for is_target, text in texts)
