"""Logging tokens per second and model FLOPs utilisation (MFU)."""

import logging
import re
import time
from typing import Any

import torch
from torch import nn

from samerun import Engine, Events, Handler, Trainer, log
from samerun.modeling import quantized

logger = logging.getLogger(__name__)

# Dense 16-bit TFLOP/s from NVIDIA's data sheets, by the whole of `torch.cuda.get_device_name()`. A part of the name
# would also match other cards, such as the RTX A1000 for the A100, and MIG slices, which have a fraction of the peak.
_PEAKS = {
    "NVIDIA GB200": 2500,
    "NVIDIA B200": 2250,
    "NVIDIA GH200 120GB": 989,
    "NVIDIA GH200 480GB": 989,
    "NVIDIA GH200 144G HBM3e": 989,
    "NVIDIA H200": 989,  # SXM
    "NVIDIA H200 NVL": 835,
    "NVIDIA H100 80GB HBM3": 989,  # SXM
    "NVIDIA H100 NVL": 835,
    "NVIDIA H100 PCIe": 756,
    "NVIDIA A100-SXM4-40GB": 312,
    "NVIDIA A100-SXM4-80GB": 312,
    "NVIDIA A100-PCIE-40GB": 312,
    "NVIDIA A100 80GB PCIe": 312,
    "NVIDIA A40": 150,
    "NVIDIA A30": 165,
    "NVIDIA A10": 125,
    "NVIDIA L40S": 362,
    "NVIDIA L40": 181,
    "NVIDIA L4": 121,
    "Tesla V100-SXM2-16GB": 125,
    "Tesla V100-SXM2-32GB": 125,
    "Tesla V100-PCIE-16GB": 112,
    "Tesla V100-PCIE-32GB": 112,
    "Tesla T4": 65,
}

_EXPERT_COUNTS = ("num_local_experts", "num_experts", "n_routed_experts")
_EXPERT = re.compile(
    r"\.(experts|block_sparse_moe\.(input|output)_linear)\."
)  # not shared_experts, which all tokens use


class Throughput(Handler):
    def __init__(self, model: Any, length: int) -> None:
        self._flops = flops_per_token(model, length)

    def attach(self, engine: Engine) -> None:
        super().attach(engine)
        engine.add_event_handler(Events.GET_BATCH_STARTED, self._start_clock)
        engine.add_event_handler(Events.STARTED, self._find_peak)

    def _start_clock(self) -> None:
        self._started = time.perf_counter()

    def _find_peak(self, trainer: Trainer) -> None:
        """The precision is known only after the start, since a resumed run keeps its own."""
        device, precision = torch.device(trainer.runtime.device), trainer.runtime.mixed_precision
        name = torch.cuda.get_device_name(device) if device.type == "cuda" and precision else ""
        stated = data_sheet_peak(name)
        dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision or "", torch.float32)
        self._peak = stated or _measured_peak(device, dtype)
        source = "its data sheet" if stated else "the time of a large matrix product"
        logger.info("MFU is measured against %.3g TFLOP/s for each device, from %s.", self._peak / 1e12, source)
        self._peak *= torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1

    def after_update(self, engine: Any) -> None:
        tokens = sum(count for name, count in engine.state.counts.items() if name != "router")
        speed = tokens / (time.perf_counter() - self._started)
        log("speed/tokens_per_second", round(speed, 1))
        log("speed/mfu", round(speed * self._flops / self._peak, 4))


def flops_per_token(model: Any, length: int) -> int:
    """As in the PaLM paper: 6 FLOPs per matmul weight, plus attention over the whole window.

    A frozen weight counts 4, since its gradient is not computed. Of a mixture's experts, only those that a token
    goes through are counted.
    """
    looked_up = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    looked_up -= set(model.get_output_embeddings().parameters())
    config = model.config.get_text_config()
    experts = next(filter(None, (getattr(config, name, None) for name in _EXPERT_COUNTS)), 1)
    active = (getattr(config, "num_experts_per_tok", None) or experts) / experts
    weights = sum(
        quantized.size_of(each) * (6 if each.requires_grad else 4) * (active if _EXPERT.search(name) else 1)
        for name, each in model.named_parameters()
        if each.ndim > 1 and each not in looked_up
    )
    heads = getattr(config, "num_attention_heads", 0)
    width = heads and heads * (getattr(config, "head_dim", None) or config.hidden_size // heads)
    return int(weights + 12 * config.num_hidden_layers * width * length)


def data_sheet_peak(device_name: str) -> float | None:
    """In FLOP/s, or `None` for a device that is not listed."""
    return _PEAKS[device_name] * 1e12 if device_name in _PEAKS else None


def _measured_peak(device: torch.device, dtype: torch.dtype) -> float:
    side, seconds = 512 if device.type == "cpu" else 8192, []
    matrix = torch.full((side, side), 0.01, dtype=dtype, device=device)
    for _ in range(8):
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return 2 * side**3 / min(seconds)
