"""Loading a model and its tokenizers. Neither code nor a pickle that comes with them is ever run."""

import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from samerun import ConfigError, Handler, suggestion
from samerun.modeling import hub
from samerun.modeling.hub import SAFELY, library, loading, quiet_transformers

DECODER_TOKENIZER = "decoder_tokenizer"
USUAL_MAX_LENGTH = 1024


@dataclass
class Tokenizers(Handler):
    """They differ only where an encoder and a decoder were put together. As a handler, it exports them."""

    prompt: Any
    reply: Any

    def write_beside_weights(self, folder: Path) -> None:
        self.prompt.save_pretrained(folder)
        if self.reply is not self.prompt:
            self.reply.save_pretrained(folder / DECODER_TOKENIZER)


def load(name: str, dtype: str) -> tuple[Any, Tokenizers]:
    model, prompt, own = model_of(name, dtype), tokenizer("model.name", name), Path(name, DECODER_TOKENIZER)
    return model, Tokenizers(prompt, tokenizer("model.name", str(own)) if own.is_dir() else prompt)


def model_of(name: str, dtype: str) -> Any:
    """A causal model or an encoder-decoder."""
    transformers = library("transformers")
    with loading("model.name", name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
        if not config.is_encoder_decoder and _is_only_an_encoder(config):
            raise ConfigError(
                f"model.name is {name}, which is an encoder and cannot write. Name a model such as GPT-2 or Llama "
                "or, in dialogue, give it a decoder, as in model.decoder=openai-community/gpt2."
            )
        kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        return kind.from_pretrained(name, dtype=getattr(torch, dtype), **SAFELY)


def joined(encoder_name: str, decoder_name: str) -> tuple[Any, Tokenizers]:
    """An encoder-decoder of two pretrained halves, with new cross-attention between them."""
    transformers = library("transformers")
    with loading("model.name", encoder_name):
        encoder = transformers.AutoModel.from_pretrained(encoder_name, dtype=torch.float32, **SAFELY)
    if encoder.config.is_encoder_decoder:
        raise ConfigError(f"{encoder_name} has a decoder of its own. Leave model.decoder out.")
    with loading("model.decoder", decoder_name):
        config = transformers.AutoConfig.from_pretrained(decoder_name, trust_remote_code=False)
        if not hasattr(config, "add_cross_attention"):
            raise ConfigError(f"{decoder_name} cannot attend to an encoder. Set model.decoder to a GPT-2 or a BERT.")
        config.is_decoder = config.add_cross_attention = True
        decoder = transformers.AutoModelForCausalLM.from_pretrained(
            decoder_name, config=config, dtype=torch.float32, **SAFELY
        )
        model = transformers.EncoderDecoderModel(encoder=encoder, decoder=decoder)
    reply = tokenizer("model.decoder", decoder_name)
    start = reply.eos_token_id if reply.bos_token_id is None else reply.bos_token_id
    model.config.decoder_start_token_id = model.generation_config.decoder_start_token_id = start
    model.config.pad_token_id = reply.eos_token_id if reply.pad_token_id is None else reply.pad_token_id
    return model, Tokenizers(tokenizer("model.name", encoder_name), reply)


def untrained(name: str, changes: dict[str, Any]) -> Any:
    """A causal model with new weights, from the config of `name`."""
    transformers = library("transformers")
    with loading("model.name", name):
        given = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    known = given.to_dict().keys() | given.attribute_map.keys()
    if odd := [key for key in changes if key not in known]:
        raise ConfigError(
            f"A {type(given).__name__} has no {odd[0]}, which model.config sets. {suggestion(odd[0], known)}"
        )
    changed = {given.attribute_map.get(key, key): value for key, value in changes.items()}
    try:
        with quiet_transformers(), torch.no_grad():
            config = type(given).from_dict(given.to_dict() | _following(given, changed) | changed)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
            model(torch.zeros(1, 2, dtype=torch.long))  # some sizes are found to clash only now
        return model
    except Exception as error:  # configs are checked by several libraries, each with errors of its own
        raise ConfigError(f"{name} with model.config={changes} makes no causal model: {error}") from None


def identity_of(tokenizer: Any) -> Any:
    vocabulary = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
    return [vocabulary, tokenizer.chat_template, tokenizer.special_tokens_map]


def tokenizer(key: str, name: str) -> Any:
    found = hub.tokenizer(key, name)
    if found.eos_token is None and found.sep_token is not None:  # as BERT's
        found.bos_token, found.eos_token = found.cls_token, found.sep_token
    if found.eos_token is None:
        raise ConfigError(f"The tokenizer of {name} has no end token, so a model could not learn to stop. Add one.")
    return found


def make_room(model: Any, added: range) -> None:
    """At the mean, a new token is less likely than the average one, so the pretrained loss barely moves."""
    reader = model.encoder if model.config.model_type == "encoder-decoder" else model
    if added.stop > reader.get_input_embeddings().num_embeddings:
        with quiet_transformers(), stating_its_true_ties(reader):
            reader.resize_token_embeddings(added.stop, mean_resizing=False)
    tables = filter(None, (reader.get_input_embeddings(), reader.get_output_embeddings()))
    for parameter in {parameter for table in tables for parameter in table.parameters()} if added else ():
        parameter.detach()[added.start : added.stop] = parameter.detach()[: added.start].mean(0)


@contextmanager
def stating_its_true_ties(model: Any) -> Iterator[None]:
    """Resizing and peft both tie what a model says is tied, and Flan-T5 says so of an output layer that is not."""
    stated, flag = model._tied_weights_keys, getattr(model.config, "tie_word_embeddings", False)
    parameters = dict(model.named_parameters(remove_duplicate=False))
    uses = Counter(map(id, parameters.values()))
    tied = {name for name, parameter in parameters.items() if uses[id(parameter)] > 1}
    model._tied_weights_keys = {name: source for name, source in (stated or {}).items() if name in tied}
    model.config.tie_word_embeddings = bool(tied)
    try:
        yield
    finally:
        model._tied_weights_keys, model.config.tie_word_embeddings = stated, flag


def stop_at(model: Any, ends: list[int]) -> None:
    model.generation_config.eos_token_id = list(dict.fromkeys(ends))
    if model.generation_config.pad_token_id is None:
        model.generation_config.pad_token_id = ends[-1]


def _following(config: Any, changed: dict[str, Any]) -> dict[str, Any]:
    """What a config has derived from the sizes that are changed."""
    values, derived = config.to_dict(), dict[str, Any]()
    if values.get("layer_types") and "num_hidden_layers" in changed:
        derived["layer_types"] = list(
            itertools.islice(itertools.cycle(values["layer_types"]), changed["num_hidden_layers"])
        )
    if values.get("head_dim") and values["head_dim"] == config.hidden_size // config.num_attention_heads:
        derived["head_dim"] = (values | changed)["hidden_size"] // (values | changed)["num_attention_heads"]
    return derived


def _is_only_an_encoder(config: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
