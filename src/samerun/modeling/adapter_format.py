"""The two export formats of a transformers model under LoRA: a peft adapter, or merged weights."""

import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from samerun.base.errors import ConfigError
from samerun.base.modules import quiet_transformers
from samerun.checkpoint.adapters import ADAPTER, PREFIX
from samerun.modeling import quantized
from samerun.parallel.place import rank

_TOKEN_DELTA = ".token_adapter.trainable_tokens_delta.default"

State = Mapping[str, torch.Tensor]


class AdapterFormat:
    """Writes a peft adapter. With `has_no_base` it also writes the merged model, since the adapter fits no other."""

    def __init__(
        self,
        model: Any,
        config: Any,
        base: Mapping[str, Any],
        added_tokens: range = range(0),
        has_no_base: bool = False,
    ) -> None:
        """`base` is from `base_weights`, and is needed only to merge."""
        self._model = model
        self._config = config
        self._base = base
        self._added = slice(added_tokens.start, added_tokens.stop)
        self._has_no_base = has_no_base

    def write(self, state: State, folder: Path, *, stands_alone: bool) -> None:
        if stands_alone or self._has_no_base:
            with quiet_transformers():
                self._model.save_pretrained(folder, state_dict=self._merged(state))
        else:
            self.write_config(folder)
        if not stands_alone:
            _save_adapter(state, folder)

    def write_config(self, folder: Path) -> None:
        with quiet_transformers():
            (self._model.config if self._has_no_base else self._adapter_config()).save_pretrained(folder)
            if self._model.can_generate():
                self._model.generation_config.save_pretrained(folder)

    def write_adapter(self, state: State, folder: Path) -> None:
        """With added tokens, peft's AutoPeftModel classes grow the embeddings to fit the tokenizer beside it."""
        base = Path(self._config.base_model_name_or_path)
        if (base / ADAPTER).exists() and not (base / "config.json").exists():
            raise ConfigError(
                f"This run started from the adapter in {base}, so its own fits no model that peft could load. "
                "Leave --adapter out."
            )
        self._adapter_config().save_pretrained(folder)
        _save_adapter(state, folder)
        if self._model.can_generate():
            with quiet_transformers():
                self._model.generation_config.save_pretrained(folder)

    def _adapter_config(self) -> Any:
        config = copy.copy(self._config)
        config.inference_mode, config.target_modules = True, sorted(config.target_modules)
        return config

    def read(self, folder: Path) -> State | None:
        if not (folder / ADAPTER).exists():
            return None
        names = {_peft_name(name): name for name in self._model.state_dict()}
        return {names.get(name, name): tensor for name, tensor in load_file(folder / ADAPTER).items()}

    def _merged(self, state: State) -> State:
        """Merges tensors directly: this runs beside training, and building a model would advance the global RNG."""
        base = {name: each() if callable(each) else each for name, each in self._base.items()}
        changed, others = {}, {}
        for name, tensor in state.items():
            if name.endswith(".lora_A.default.weight"):
                path = name.removesuffix(".lora_A.default.weight")
                layer = self._model.get_submodule(path)
                # The experts of a mixture are several parameters of one module, each with a wrapper around the last.
                parameter = getattr(layer, "parameter_name", "weight")
                weight = base[f"{path.replace('.base_layer', '')}.{parameter}"]
                delta = _delta(layer, {parameter: weight}, tensor, state[f"{path}.lora_B.default.weight"])
                if getattr(layer.get_base_layer(), "source_cls", nn.Linear) is not nn.Linear:
                    delta = delta.T  # quantizing has made a plain linear layer of one of GPT-2's
                changed[weight] = (weight + delta).to(weight.dtype)
            elif name.endswith(_TOKEN_DELTA):
                weight = base[f"{name.removesuffix(_TOKEN_DELTA)}.weight"]
                changed[weight] = weight.clone()
                changed[weight][self._added] = tensor
            elif ".lora_B." not in name:
                others[name] = tensor
        return {name: changed.get(weight, weight) for name, weight in base.items()} | others


def base_weights(model: Any) -> Mapping[str, Any]:
    """Call it before adapters are added. Rank 0 keeps these on the CPU, while the model may be sharded or moved."""
    detach = functools.cache(torch.Tensor.detach)  # so that tied weights stay one tensor
    packed = quantized.in_full(model)  # these are unpacked only to merge
    own = {name: each for name, each in model.state_dict(keep_vars=True).items() if name.split(".weight.")[0] == name}
    return {name: packed.get(name) or detach(tensor) for name, tensor in own.items() if rank() == 0}


def _delta(layer: Any, base: State, down: torch.Tensor, up: torch.Tensor) -> Any:
    """What peft would merge into a linear layer, a convolution or experts, if `layer` had these tensors."""
    view = copy.copy(layer)
    vars(view).update(
        lora_A={"default": SimpleNamespace(weight=down)},
        lora_B={"default": SimpleNamespace(weight=up)},
        get_base_layer=lambda: SimpleNamespace(**base, groups=1),
    )
    return view.get_delta_weight("default")


def _save_adapter(state: State, folder: Path) -> None:
    save_file({_peft_name(name): each for name, each in state.items()}, folder / ADAPTER, {"format": "pt"})


def _peft_name(name: str) -> str:
    return PREFIX + name.replace(".default", "")
