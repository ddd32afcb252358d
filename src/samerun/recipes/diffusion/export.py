"""Exporting and reading weights in diffusers' folder layout."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from samerun import ConfigError
from samerun.modeling.hub import import_optional

from .config import INDEX
from .denoiser import Denoiser
from .pipeline import Pipeline

State = Mapping[str, torch.Tensor]

_WEIGHTS, _ADAPTERS = "diffusion_pytorch_model.safetensors", "pytorch_lora_weights.safetensors"
_NEW_DDPM, _NEW_FLOW = ("DDIMPipeline", "DDIMScheduler"), ("DDPMPipeline", "FlowMatchEulerDiscreteScheduler")
_NOT_COPIED = shutil.ignore_patterns(
    ".*", "*.bin", "*.pt", "*.ckpt", "*.msgpack", "*.onnx", "*.py", "*.fp16.*", "*.non_ema.*"
)


class PipelineFormat:
    """A trained network is written as a whole pipeline. Adapters and a ControlNet are only if `stands_alone`."""

    def __init__(self, model: Denoiser, pipeline: Pipeline) -> None:
        self._model = model
        self._pipeline, self._network = pipeline, pipeline.family.network

    def write(self, state: State, folder: Path, *, stands_alone: bool) -> None:
        model = self._model
        if model.lora is not None:
            self._write_adapters(state, folder, stands_alone)
        elif model.controlnet is not None:
            self._write_controlnet(_under("controlnet.", state), folder, stands_alone)
        else:
            self._write_pipeline(_under(f"{self._network}.", state), folder)

    def write_adapter(self, state: State, folder: Path) -> None:
        if self._model.lora is None and self._model.controlnet is None:
            raise ConfigError("This run has trained neither LoRA nor a ControlNet. Leave --adapter out.")
        self.write(state, folder, stands_alone=False)

    def write_config(self, folder: Path) -> None:
        """The part of an export that is tried before a large model trains."""
        (self._model.controlnet or self._model.network).save_config(folder)
        _write_json(folder / "scheduler_config.json", self._pipeline.schedule)

    def read(self, folder: Path) -> State | None:
        if (folder / _ADAPTERS).exists():
            adapters = load_file(folder / _ADAPTERS)
            return {name.replace(".weight", ".default.weight"): each for name, each in adapters.items()}
        folders = {folder: "controlnet", folder / "controlnet": "controlnet", folder / self._network: self._network}
        for subfolder, part in folders.items():
            if (subfolder / _WEIGHTS).exists():
                return {f"{part}.{name}": each for name, each in load_file(subfolder / _WEIGHTS).items()}
        return None

    def _write_adapters(self, state: State, folder: Path, stands_alone: bool) -> None:
        model: Any = self._model
        if stands_alone:
            self._write_pipeline(_merged(model.network), folder)
            return
        # diffusers loads adapters in training mode, so their dropout would act on every image that it generates.
        own = {f"{self._network}.{key}": each for key, each in (model.lora.to_dict() | {"lora_dropout": 0.0}).items()}
        metadata = {"format": "pt", "lora_adapter_metadata": json.dumps(own, default=sorted, sort_keys=True)}
        save_file({name.replace(".default.", "."): each for name, each in state.items()}, folder / _ADAPTERS, metadata)

    def _write_controlnet(self, weights: State, folder: Path, stands_alone: bool) -> None:
        _write_part(self._model.controlnet, weights, folder / "controlnet" if stands_alone else folder)
        if stands_alone:
            index = self._write_pipeline(self._model.network.state_dict(), folder)
            if index["_class_name"] != "StableDiffusionPipeline":
                raise ConfigError(f"diffusers has no {index['_class_name']} with a ControlNet. Use the run's model/.")
            own = {"_class_name": "StableDiffusionControlNetPipeline", "controlnet": ["diffusers", "ControlNetModel"]}
            _write_json(folder / INDEX, index | own)

    def _write_pipeline(self, weights: State, folder: Path) -> dict[str, Any]:
        """The frozen parts are copied as files, so that no rank need hold them whole."""
        source, schedule, network = self._pipeline.folder, self._pipeline.schedule, self._model.network
        _write_part(network, weights, folder / self._network)
        if source is None:
            # DDIMPipeline would replace a flow scheduler with its own.
            kind, scheduler = _NEW_FLOW if self._pipeline.is_flow else _NEW_DDPM
            getattr(import_optional("diffusers"), scheduler).from_config(schedule).save_config(folder / "scheduler")
            parts = {"unet": ["diffusers", type(network).__name__], "scheduler": ["diffusers", scheduler]}
            index: dict[str, Any] = {"_class_name": kind, **parts}
        else:
            index = json.loads((source / INDEX).read_bytes())
            for part in {part for part, kind in index.items() if isinstance(kind, list) and kind[0]} - {self._network}:
                if (source / part).is_dir():
                    shutil.copytree(source / part, folder / part, ignore=_NOT_COPIED, copy_function=shutil.copyfile)
            _write_json(folder / "scheduler" / "scheduler_config.json", schedule)
        _write_json(folder / INDEX, index)
        return index


def _write_part(part: Any, weights: State, folder: Path) -> None:
    part.save_config(folder)
    save_file({name: each.contiguous() for name, each in weights.items()}, folder / _WEIGHTS, {"format": "pt"})


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2))


def _under(prefix: str, state: State) -> State:
    return {name.removeprefix(prefix): each for name, each in state.items()}


def _merged(network: Any) -> State:
    """In float32, since half precision would round most of a small change away."""
    for layer in nn.Module.float(network).modules():
        if hasattr(layer, "lora_A"):
            layer.merge()
    own = {name: each for name, each in network.state_dict().items() if ".lora_" not in name}
    return {name.replace(".base_layer.", "."): each for name, each in own.items()}
