"""Teach a causal language model plain text."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from samerun import ConfigError, DataError, Parts
from samerun.config.parts import default_sample_logging
from samerun.modeling import hub
from samerun.recipes.language import adapters, experts, pretrained, routes, samples, teacher
from samerun.recipes.language.config import Sampling
from samerun.recipes.language.generation import generate
from samerun.recipes.language.packing import Batch, Example, Packer, Route
from samerun.recipes.language.perplexity import Perplexity
from samerun.recipes.language.teacher import Teacher

from . import corpus
from .config import LmConfig, Model
from .corpus import Span, Windows
from .speed import Throughput

_SHOWN, _TOKENS_IN_A_PROMPT = 2, 16
_SAMPLING = Sampling(max_tokens=48, temperature=0.8, top_k=40)


def build(config: LmConfig, preprocessing: dict[str, Any] | None = None) -> Parts:
    """Teach a causal language model plain text, from pretrained weights or from a config."""
    options, is_training = config.data, preprocessing is None
    if not options.train:
        raise ConfigError("Name the text to learn, as in data.train=corpus.txt.")
    model, tokenizer = _model_and_tokenizer(config.model)
    length = hub.max_length_for(model, options.max_length, pretrained.DEFAULT_MAX_LENGTH)
    tokenizers, preprocessing = pretrained.Tokenizers(tokenizer, tokenizer), preprocessing or {}
    packer = routes.packer_for(model, length, config.runtime.compile and is_training)
    tutor, router = None, None
    if is_training:
        tutor, packer = teacher.load(config.model, model, tokenizers, range(0), packer, length)
        router = experts.router_of(model, config.model)
    weight_format = adapters.add(model, config.model, range(0), is_training=is_training)
    handlers: list[Any] = [tokenizers, Throughput(model, length), *adapters.guards(model, config.model, preprocessing)]
    step_fn = functools.partial(_step, packer.route, config.model.label_smoothing, config.runtime.compile, tutor)

    def read(paths: list[Path], name: str) -> list[Span]:
        return [corpus.tokenised(path, name, options, tokenizer, config.runtime.workers) for path in paths]

    def loader(spans: list[Span], *, is_training: bool = False) -> DataLoader[Any] | None:
        windows: Any = Windows(spans, length, tokenizer)
        mixture = corpus.Mixture(windows.counts, options.weights) if is_training and options.weights else None
        shuffle, collate = is_training and mixture is None, functools.partial(_collate, packer)
        return DataLoader(windows, shuffle=shuffle, sampler=mixture, collate_fn=collate) if spans else None

    def split() -> tuple[list[Span], list[Span]]:
        whole = read(options.train, "train")
        return (whole, read(options.valid, "validation")) if options.valid else _held_out(whole, options.valid_fraction)

    parts = Parts(
        model=model,
        step_fn=step_fn,
        count_fn=lambda batch: len(batch.targets),
        metrics={"perplexity": Perplexity()},
        handlers=handlers,
        preprocessing=preprocessing,
        render_fn=functools.partial(_continuations, tokenizer),
        weight_format=weight_format,
    )
    if router is not None:
        parts["update_fn"] = router.update_fn(step_fn, parts["count_fn"], packer.route)
    if not is_training:
        parts["valid"] = lambda: loader(read(options.valid, "validation") or split()[1])
        return parts
    train, valid = split()
    parts["train"], parts["valid"] = loader(train, is_training=True), loader(valid)
    parts["fingerprint"] = "".join(span.corpus.fingerprint for span in train + valid)
    windows = parts["train"].dataset
    parts["_describe"] = lambda index: "".join(tokenizer.decode(each.tokens[1:]) for each in windows[index])
    shown = [parts["_describe"](0)[:500]]
    parts["summary"] = {
        "train": {**_summary(train, is_own=True), "shown": shown},
        "valid": _summary(valid, is_own=bool(options.valid)),
    }
    handlers += default_sample_logging(config, parts, _SHOWN)
    return parts


def _model_and_tokenizer(options: Model) -> tuple[Any, Any]:
    if options.tokenizer is None and options.name.endswith(".json"):
        raise ConfigError("A config file brings no tokenizer. Name one, as in model.tokenizer=openai-community/gpt2.")
    if options.tokenizer:
        tokenizer = pretrained.tokenizer("model.tokenizer", options.tokenizer)
    else:
        tokenizer = pretrained.tokenizer("model.name", options.name, options.revision)
    if options.pretrained:
        model = pretrained.model_of(options)
    else:
        own = {key: getattr(tokenizer, key) for key in ("bos_token_id", "eos_token_id", "pad_token_id")}
        own = {"vocab_size": len(tokenizer), **own}
        # The padding token's embedding gets no gradient, so it must not be the end token.
        own["pad_token_id"] = None if own["pad_token_id"] == own["eos_token_id"] else own["pad_token_id"]
        model = pretrained.untrained(options, (own if options.tokenizer else {}) | options.config)
    if model.config.is_encoder_decoder:
        raise ConfigError(f"{options.name} is an encoder-decoder, and lm needs a causal model such as GPT-2 or Llama.")
    if len(tokenizer) > (rows := model.get_input_embeddings().num_embeddings):
        raise ConfigError(f"The tokenizer has {len(tokenizer)} tokens and the model only {rows}. Use the model's own.")
    pretrained.set_eos_tokens(model, [tokenizer.eos_token_id])
    return model, tokenizer


def _held_out(spans: list[Span], fraction: float) -> tuple[list[Span], list[Span]]:
    """Holds out the end of each span."""
    train = [dataclasses.replace(span, stop=span.stop - math.ceil(fraction * span.stop)) for span in spans]
    if not all(span.stop for span in train):
        raise DataError("An entry of data.train is too short to hold any of it out. Lower data.valid_fraction.")
    valid = [dataclasses.replace(span, start=head.stop) for span, head in zip(spans, train, strict=True)]
    return train, valid if fraction else []


def _summary(spans: list[Span], is_own: bool) -> dict[str, int]:
    facts = {name: sum(span.corpus.metadata[name] for span in spans) for name in ("skipped", "documents") if is_own}
    return facts | {"tokens": sum(span.stop - span.start for span in spans)}


def _collate(packer: Packer, windows: Sequence[list[Example]]) -> Batch:
    batch = packer([example for window in windows for example in window])
    return dataclasses.replace(batch, examples=[window[0] for window in windows])  # one per sample, for LogSamples


def _step(
    route: Route, smoothing: float, is_compiled: bool, tutor: Teacher | None, model: Any, batch: Batch
) -> dict[str, Any]:
    if tutor is not None and model.training:
        losses = tutor(model, batch, route, smoothing)[1]
    else:
        losses = routes.run(model, batch, route, smoothing, is_compiled)[1]
    return {"loss": losses.smoothed, "cross_entropy": losses.exact, "targets": len(batch.targets)}


def _continuations(tokenizer: Any, model: Any, batch: Batch) -> list[str]:
    """The start of each window, and the model's continuation."""
    prompts = [example.tokens[: min(_TOKENS_IN_A_PROMPT, len(example.tokens) // 2)] for example in batch.examples]
    generated = generate(model, prompts, _SAMPLING)
    texts = ((tokenizer.decode(a), tokenizer.decode(b.tokens)) for a, b in zip(prompts, generated, strict=True))
    return [samples.shown([("Prompt", start), ("Continuation", rest)]) for start, rest in texts]
