"""Frozen weights in four bits, through bitsandbytes, with the settings of the QLoRA paper."""

import functools
from typing import Any

import torch
from torch import nn

from samerun.base.errors import ConfigError
from samerun.modeling.hub import import_optional


def loading_options(dtype: str) -> dict[str, Any]:
    """For `from_pretrained`. The CPU does the quantizing, so the weights are the same on any machine."""
    import_optional("bitsandbytes")
    config = import_optional("transformers").BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": config, "device_map": "cpu"}


def prepared(model: Any) -> Any:
    """From now on transformers takes it for an ordinary model, which can be moved, and saved with merged weights."""
    if not (layers := _layers(model).values()):
        raise ConfigError(f"A {type(model).__name__} has no linear layer to quantize. Leave model.quantize out.")
    for layer in layers:  # on some processors an evaluation would repack the weights, and training then differ
        layer.support_avx512bf16_for_cpu = False
    for name in ("hf_quantizer", "hf_device_map", "is_quantized", "quantization_method"):
        vars(model).pop(name, None)
    del model.config.quantization_config
    return model


def in_full(model: Any) -> dict[str, Any]:
    """For each quantized weight by name, a function that gives the values that the model computes with."""
    return {f"{name}.weight": functools.partial(_dequantized, each) for name, each in _layers(model).items()}


def size_of(parameter: torch.Tensor) -> int:
    """The number of weights that it stands for."""
    return int(getattr(parameter, "quant_state", parameter).shape.numel())


def _layers(model: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in model.named_modules() if hasattr(getattr(each, "weight", None), "quant_state")}


def _dequantized(layer: Any) -> Any:
    weight = import_optional("bitsandbytes").functional.dequantize_4bit(layer.weight.data, layer.weight.quant_state)
    return weight.cpu() if layer.source_cls is nn.Linear else weight.T.contiguous().cpu()  # GPT-2's are transposed
