"""Loading a language model and its tokenizers. Remote code and pickles are never executed."""

import itertools
import json
import re
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from samerun import ConfigError, Handler, suggestion
from samerun.config.preprocessing import PREPROCESSING
from samerun.modeling import hub, quantized
from samerun.modeling.hub import loading, quiet_transformers
from samerun.recipes.language.config import LanguageModel

DECODER_TOKENIZER = "decoder_tokenizer"
DEFAULT_MAX_LENGTH = 1024

_SCORER = "AutoModelForSequenceClassification"


@dataclass
class Tokenizers(Handler):
    """The two differ only for a separate encoder and decoder. As a handler, it exports them with the weights."""

    prompt: Any
    reply: Any

    def write_beside_weights(self, folder: Path) -> None:
        self.prompt.save_pretrained(folder)
        if self.reply is not self.prompt:
            self.reply.save_pretrained(folder / DECODER_TOKENIZER)


def load(options: LanguageModel, key: str = "model.name") -> tuple[Any, Tokenizers]:
    model, prompt = model_of(options, key), tokenizer(key, options.name, options.revision)
    own = Path(options.name, DECODER_TOKENIZER)
    return model, Tokenizers(prompt, tokenizer(key, str(own)) if own.is_dir() else prompt)


def model_of(options: LanguageModel, key: str = "model.name") -> Any:
    """A causal model or an encoder-decoder."""

    def load_whole(name: str, revision: str | None) -> Any:
        config = hub.config_of(name, revision)
        if _is_reward_model(config) or adapter_task(options.name) == "SEQ_CLS":
            raise ConfigError(f"{key} is {options.name}, which scores text and writes none. Name a language model.")
        if not config.is_encoder_decoder and _is_only_an_encoder(config):
            raise ConfigError(
                f"{key} is {name}, an encoder that cannot generate text. Name a model such as GPT-2 or Llama "
                "or, in dialogue, give it a decoder, as in model.decoder=openai-community/gpt2."
            )
        auto_class = "AutoModelForSeq2SeqLM" if config.is_encoder_decoder else "AutoModelForCausalLM"
        return hub.load_model(auto_class, name, options.dtype, revision, **_loading_options(options))

    model = _with_adapters_merged(key, options.name, options.revision, options, load_whole)
    _check_objective(model, key, options.name)
    return model


def reward_model(options: LanguageModel, key: str = "model.name", *, is_trained: bool = False) -> Any:
    """A causal model with one output, which scores a text at its last token. Unless it `is_trained`, that is new."""

    def load_whole(name: str, revision: str | None) -> Any:
        config = hub.config_of(name, revision)
        if is_trained and not (_is_reward_model(config) or adapter_task(options.name) == "SEQ_CLS"):
            raise ConfigError(f"{key} is {options.name}, which is no reward model. Train one with method.loss=reward.")
        config.num_labels, more = 1, _loading_options(options)
        model, new = hub.load_with_new_weights(_SCORER, name, options.dtype, revision, config=config, **more)
        if not hasattr(model, "score") or config.is_encoder_decoder:
            raise ConfigError(f"{key} is {name}, and a reward model needs a causal model such as GPT-2 or Llama.")
        hub.refuse_new_weights(model, name, [each for each in new if not each.startswith("score.")])
        return model

    return _with_adapters_merged(key, options.name, options.revision, options, load_whole)


def preprocessing_of(name: str) -> dict[str, Any]:
    """What the run that wrote this folder has saved of its encoding. It is empty for a model from elsewhere."""
    path = Path(name, PREPROCESSING)
    return dict(json.loads(path.read_bytes())) if path.is_file() else {}


def _with_adapters_merged(
    key: str, name: str, revision: str | None, options: LanguageModel, load_whole: Callable[[str, str | None], Any]
) -> Any:
    """A LoRA run's folder holds only its adapters, and names its base model."""
    if adapter_task(name) is None:
        with loading(key, name, revision):
            model = load_whole(name, revision)
        return quantized.prepared(model) if options.quantize else model
    if options.quantize or preprocessing_of(name).get("quantize"):
        raise ConfigError(
            f"{key} is {name}, which holds only adapters, and 4-bit weights cannot take them in. Merge them with "
            "samerun export, and name that folder."
        )
    peft = hub.import_optional("peft")
    base = peft.PeftConfig.from_pretrained(name)
    model = _with_adapters_merged(key, base.base_model_name_or_path, base.revision, options, load_whole)
    base.task_type = None  # a language model's adapters also fit a reward model that starts from it
    with warnings.catch_warnings(action="ignore"), actual_ties_only(model):
        model = peft.PeftModel.from_pretrained(model, name, config=base, torch_device="cpu").merge_and_unload()
    vars(model).pop("peft_config", None)
    if Path(name, "generation_config.json").is_file() and model.can_generate():
        model.generation_config = type(model.generation_config).from_pretrained(name)
    return model.requires_grad_().eval()


def adapter_task(name: str) -> str | None:
    """`None` unless the folder has only adapters, and those as safetensors."""
    config, weights = Path(name, "adapter_config.json"), Path(name, "adapter_model.safetensors")
    if config.is_file() and weights.is_file() and not Path(name, "config.json").exists():
        return str(json.loads(config.read_bytes()).get("task_type"))
    return None


def _loading_options(options: LanguageModel) -> dict[str, Any]:
    return quantized.loading_options(options.dtype) if options.quantize else {}


def _is_reward_model(config: Any) -> bool:
    return config.num_labels == 1 and any("SequenceClassification" in each for each in config.architectures or ())


def join_encoder_decoder(options: LanguageModel, decoder_name: str) -> tuple[Any, Tokenizers]:
    """An encoder-decoder of two pretrained halves, with new cross-attention between them."""
    encoder_name = options.name
    with loading("model.name", encoder_name, options.revision):
        encoder, new = hub.load_with_new_weights("AutoModel", encoder_name, revision=options.revision)
    if encoder.config.is_encoder_decoder:
        raise ConfigError(f"{encoder_name} has a decoder of its own. Leave model.decoder out.")
    hub.refuse_new_weights(encoder, encoder_name, [key for key in new if "pooler" not in key])  # which is not used
    with loading("model.decoder", decoder_name):
        config = hub.config_of(decoder_name)
        if not hasattr(config, "add_cross_attention"):
            raise ConfigError(f"{decoder_name} cannot attend to an encoder. Set model.decoder to a GPT-2 or a BERT.")
        config.is_decoder = config.add_cross_attention = True
        decoder, new = hub.load_with_new_weights("AutoModelForCausalLM", decoder_name, config=config)
        hub.refuse_new_weights(decoder, decoder_name, [key for key in new if not re.search("cross|encoder_attn", key)])
        _check_objective(decoder, "model.decoder", decoder_name)
        model = hub.import_optional("transformers").EncoderDecoderModel(encoder=encoder, decoder=decoder)
    reply = tokenizer("model.decoder", decoder_name)
    start = reply.eos_token_id if reply.bos_token_id is None else reply.bos_token_id
    model.config.decoder_start_token_id = model.generation_config.decoder_start_token_id = start
    model.config.pad_token_id = reply.eos_token_id if reply.pad_token_id is None else reply.pad_token_id
    return model, Tokenizers(tokenizer("model.name", encoder_name, options.revision), reply)


def untrained(options: LanguageModel, changes: dict[str, Any]) -> Any:
    """A causal model with new weights, from the config of `model.name`."""
    name = options.name
    with loading("model.name", name, options.revision):
        given = hub.config_of(name, options.revision)
    known = given.to_dict().keys() | given.attribute_map.keys()
    if unknown := [key for key in changes if key not in known]:
        raise ConfigError(
            f"A {type(given).__name__} has no {unknown[0]}, which model.config sets. {suggestion(unknown[0], known)}"
        )
    changed = {given.attribute_map.get(key, key): value for key, value in changes.items()}
    try:
        with quiet_transformers(), torch.no_grad():
            config = type(given).from_dict(given.to_dict() | _derived_fields(given, changed) | changed)
            model = hub.import_optional("transformers").AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            model.eval()(torch.zeros(1, 2, dtype=torch.long))  # some size mismatches only show in a forward pass
    except Exception as error:  # configs are checked by several libraries, each with errors of its own
        raise ConfigError(f"{name} with model.config={changes} is not a valid causal model: {error}") from None
    _check_objective(model, "model.name", name)
    return model


def identity_of(tokenizer: Any) -> Any:
    return [hub.vocabulary_of(tokenizer), tokenizer.chat_template, tokenizer.special_tokens_map]


def tokenizer(key: str, name: str, revision: str | None = None) -> Any:
    found = hub.tokenizer(key, name, revision)
    if found.eos_token is None and found.sep_token is not None:  # as in BERT
        found.bos_token, found.eos_token = found.cls_token, found.sep_token
    if found.eos_token is None:
        raise ConfigError(f"The tokenizer of {name} has no end token, so a model could not learn to stop. Add one.")
    return found


def resize_embeddings(model: Any, added: range) -> None:
    """Added tokens start at the mean embedding, which keeps them unlikely, so the pretrained loss barely moves."""
    encoder = model.encoder if model.config.model_type == "encoder-decoder" else model
    if added.stop > encoder.get_input_embeddings().num_embeddings:
        with quiet_transformers(), actual_ties_only(encoder):
            encoder.resize_token_embeddings(added.stop, mean_resizing=False)
    tables = filter(None, (encoder.get_input_embeddings(), encoder.get_output_embeddings()))
    for parameter in {parameter for table in tables for parameter in table.parameters()} if added else ():
        parameter.detach()[added.start : added.stop] = parameter.detach()[: added.start].mean(0)


@contextmanager
def actual_ties_only(model: Any) -> Iterator[None]:
    """Declares only the weights that really are tied. Flan-T5 declares more, and resizing or peft would tie them."""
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


def set_eos_tokens(model: Any, ends: list[int]) -> None:
    model.generation_config.eos_token_id = list(dict.fromkeys(ends))
    if model.generation_config.pad_token_id is None:
        model.generation_config.pad_token_id = ends[-1]
    # transformers saves flags that it finds odd, such as a temperature without sampling, only as it has loaded them.
    with tempfile.TemporaryDirectory() as folder, quiet_transformers():
        model.generation_config.to_json_file(Path(folder, "generation_config.json"))
        model.generation_config = type(model.generation_config).from_pretrained(folder)


def _check_objective(model: Any, key: str, name: str) -> None:
    with quiet_transformers(), torch.random.fork_rng(devices=[]):
        sees_ahead = _sees_later_tokens(model)
    if sees_ahead:
        raise ConfigError(
            f"{key} is {name}, in which a token attends to later ones, as in a masked language model or a text "
            "encoder. It would learn to copy the next token instead of predicting it. Name a causal model such as "
            "GPT-2 or Llama, or set its config to causal attention."
        )


def _sees_later_tokens(model: Any) -> bool:
    """Whether the logits of the first two positions depend on the tokens after them. The model is in eval mode."""

    def early_logits(*later: int) -> Any:
        tokens = torch.tensor([[3, 4, *later]])
        decoder = {"input_ids": tokens[:, :2], "decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
        return model(**{"input_ids": tokens} | decoder, use_cache=False).logits[0, :2]

    with torch.no_grad():
        if torch.equal(early_logits(5, 6), early_logits(7, 2)):
            return False
    # That may be rounding, as when experts get other numbers of tokens. A causal model's gradient is exactly 0.
    embedded = []

    def keep(module: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    decoder = model.get_decoder() if model.config.is_encoder_decoder else model
    with decoder.get_input_embeddings().register_forward_hook(keep), torch.enable_grad():
        logits = early_logits(5, 6)
        (gradient,) = torch.autograd.grad(logits.float().logsumexp(-1).sum(), embedded[-1])
    return bool(gradient.flatten(0, -2)[-2:].nan_to_num().any())


def _derived_fields(config: Any, changed: dict[str, Any]) -> dict[str, Any]:
    """New values for the config fields that are derived from the changed sizes."""
    values, derived = config.to_dict(), dict[str, Any]()
    if values.get("layer_types") and "num_hidden_layers" in changed:
        pattern = itertools.cycle(values["layer_types"])
        derived["layer_types"] = list(itertools.islice(pattern, changed["num_hidden_layers"]))
    if values.get("head_dim") and values["head_dim"] == config.hidden_size // config.num_attention_heads:
        derived["head_dim"] = (values | changed)["hidden_size"] // (values | changed)["num_attention_heads"]
    return derived


def _is_only_an_encoder(config: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    return config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES and not getattr(config, "is_decoder", False)
