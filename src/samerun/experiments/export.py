"""`samerun export`: a run's model as a folder that stands alone, as its adapter, or as a GGUF file."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from samerun.base import nested
from samerun.base.errors import ConfigError, require_choice, require_package
from samerun.base.files import writing
from samerun.base.modules import unwrap
from samerun.checkpoint import adapters, weights
from samerun.experiments.experiment import RecipeRecord
from samerun.experiments.model_card import model_card
from samerun.experiments.trained import TrainedRun
from samerun.readers.paths import new_folder, require_unused
from samerun.recipes.language.pretrained import Tokenizers

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_DTYPES |= {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Export:
    def __init__(self, out: Path, dtype: str | None, only_adapter: bool) -> None:
        """Refuses what it can before the model is loaded."""
        if dtype is not None:
            require_choice("--dtype", dtype, _DTYPES)
        self._out, self._dtype, self._only_adapter = out, _DTYPES.get(dtype or ""), only_adapter
        self._is_gguf = out.suffix.lower() == ".gguf"
        if not self._is_gguf:
            require_unused(out)
        elif only_adapter:
            raise ConfigError("A GGUF file holds a whole model. Leave --adapter out, or name a folder with --out.")
        elif out.exists():
            raise ConfigError(f"--out {out} exists, and is not overwritten. Name a new file.")
        else:
            require_package("gguf", "gguf")

    def write(self, run: TrainedRun) -> None:
        if self._is_gguf:
            self._write_gguf(run)
            return
        with new_folder(self._out) as staging:
            self._write_weights(run, staging)
            card = model_card(run, self._only_adapter)
            (staging / "README.md").write_text(card, encoding="utf-8", errors="backslashreplace")
            record = RecipeRecord({}, run.parts.get("preprocessing"))
            weights.write_beside([*run.parts.get("handlers", ()), record], staging)

    def _write_gguf(self, run: TrainedRun) -> None:
        from samerun.modeling import gguf_file, gguf_vocabulary

        model: Any = unwrap(run.trainer.model)
        gguf_file.require_convertible(model)
        if not (found := [each for each in run.parts.get("handlers", ()) if isinstance(each, Tokenizers)]):
            raise ConfigError("This run's recipe keeps no tokenizer, which a GGUF file needs. Export a folder.")
        vocabulary = gguf_vocabulary.Vocabulary(found[0].prompt, model)
        with writing(self._out):
            self._out.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._out.parent, prefix=".") as scratch:
                self._write_weights(run, Path(scratch))
                gguf_file.convert(Path(scratch), model, vocabulary, draft := Path(scratch, self._out.name))
                draft.rename(self._out)

    def _write_weights(self, run: TrainedRun, folder: Path) -> None:
        model = run.trainer.model.cpu()
        state = nested.detach(weights.model_state(model))
        if not self._only_adapter:
            weights.export(model, state, folder, stands_alone=True)
        elif write_adapter := getattr(weights.format_of(unwrap(model)), "write_adapter", None):
            write_adapter(state, folder)
        elif adapters.has_adapters(unwrap(model)):
            adapters.write(unwrap(model), state, folder)
        else:
            raise ConfigError("This run has trained no adapter: it had no model.lora.rank. Leave --adapter out.")
        if self._dtype is not None:
            _convert(folder, self._dtype)


def _convert(folder: Path, dtype: torch.dtype) -> None:
    """The files are converted, not the model, so that every format is covered and adapters merge at full precision."""
    for file in sorted(folder.rglob("*.safetensors")):
        with safe_open(file, "pt") as opened:
            metadata = opened.metadata()
        converted = {name: _converted(name, tensor, dtype) for name, tensor in load_file(file).items()}
        save_file(converted, draft := file.with_suffix(".draft"), metadata)
        draft.replace(file)
    for path in folder.rglob("config.json"):  # transformers loads a model in the type that this names
        config = json.loads(path.read_bytes())
        named = {key: str(dtype).removeprefix("torch.") for key in ("dtype", "torch_dtype") if config.get(key)}
        path.write_text(json.dumps(config | named, indent=2))


def _converted(name: str, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    result = tensor.to(dtype) if tensor.is_floating_point() else tensor
    if dtype == torch.float16 and (result.isinf() & tensor.isfinite()).any():
        raise ConfigError(f"{name} has values that are too large for float16. Use --dtype bfloat16.")
    return result
