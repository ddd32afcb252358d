"""Converting a folder with a Llama-family model into one GGUF file, which llama.cpp and Ollama run."""

import logging
import math
from pathlib import Path
from typing import Any

import gguf
import torch
from safetensors.torch import load_file

from samerun.base.errors import ConfigError, listing
from samerun.modeling.gguf_vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_FAMILY = ("llama", "mistral")
_FILE_TYPES = {
    torch.float32: gguf.LlamaFileType.ALL_F32,
    torch.float16: gguf.LlamaFileType.MOSTLY_F16,
    torch.bfloat16: gguf.LlamaFileType.MOSTLY_BF16,
}


def require_convertible(model: Any) -> None:
    config: Any = getattr(model, "config", None)
    if getattr(config, "model_type", None) not in _FAMILY or not model.can_generate():
        problem = f"is a {type(model).__name__}"
    elif config.hidden_act != "silu":
        problem = f"has the activation {config.hidden_act}"
    elif (kind := config.rope_parameters["rope_type"]) not in ("default", "linear", "llama3"):
        problem = f"scales its rotary positions with {kind}"
    else:
        return
    raise ConfigError(
        "A GGUF file is written only for a language model of the Llama family (LlamaForCausalLM or "
        f"MistralForCausalLM), and this model {problem}. Export it as a folder, with --out DIR. From that, "
        "llama.cpp's convert_hf_to_gguf.py converts many other language models."
    )


def convert(folder: Path, model: Any, vocabulary: Vocabulary, out: Path) -> None:
    """The weights are those in `folder`, in the type that they have there."""
    tensors = _renamed(folder, model.config)
    writer = gguf.GGUFWriter(out, "llama")
    writer.add_name(out.stem)
    writer.add_file_type(_FILE_TYPES[tensors["token_embd.weight"].dtype])
    _add_architecture(writer, model.config)
    vocabulary.add_to(writer)
    for name, tensor in tensors.items():
        kind = {torch.bfloat16: "BF16", torch.float16: "F16"}.get(tensor.dtype, "F32")
        stored = tensor.view(torch.int16) if kind == "BF16" else tensor  # NumPy has no bfloat16
        writer.add_tensor(name, stored.numpy(), raw_dtype=gguf.GGMLQuantizationType[kind])
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()


def _add_architecture(writer: Any, config: Any) -> None:
    # llama.cpp's Llama has no sliding window, so it agrees with the model only within one.
    writer.add_context_length(min(config.max_position_embeddings, getattr(config, "sliding_window", None) or math.inf))
    writer.add_vocab_size(config.vocab_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(config.head_dim)
    writer.add_value_length(config.head_dim)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])


def _renamed(folder: Path, config: Any) -> dict[str, torch.Tensor]:
    """Under llama.cpp's names and in its layout. It takes the embeddings for an output layer that is absent."""
    saved = {name: each for file in sorted(folder.glob("model*.safetensors")) for name, each in load_file(file).items()}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    tensors, unknown = _rope_factors(config), []
    for name, tensor in saved.items():
        if ".q_proj." in name or ".k_proj." in name:
            # transformers rotates each dimension of a head with the one half a head on, and llama.cpp with the next.
            tensor = tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if own := names.get_name(name, try_suffixes=(".weight", ".bias")):
            tensors[own] = tensor.float() if tensor.ndim == 1 else tensor  # llama.cpp has vectors only in float32
        else:
            unknown.append(name)
    if unknown:
        logger.warning("The GGUF file is without %s, which llama.cpp has no use for.", listing(unknown))
    return tensors


def _rope_factors(config: Any) -> dict[str, torch.Tensor]:
    """What llama.cpp divides each rotary frequency by, for a model whose context was extended."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if (kind := config.rope_parameters["rope_type"]) == "default":
        return {}
    plain = config.rope_parameters["rope_theta"] ** -(torch.arange(0, config.head_dim, 2) / config.head_dim)
    return {"rope_freqs.weight": plain / ROPE_INIT_FUNCTIONS[kind](config)[0]}
