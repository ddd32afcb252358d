"""Loading a model and its tokenizer, and making room in the model for what the recipe adds."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from samerun.base.errors import ConfigError
from samerun.base.modules import quiet_transformers
from samerun.engine.engine import Engine
from samerun.recipes.dialogue.encoder import Encoder
from samerun.recipes.dialogue.step import CHOICE_HEAD

_USUAL_MAX_LENGTH = 1024


def load(name: str) -> tuple[Any, Any]:
    """Neither code nor a pickle that comes with a model is ever run."""
    try:
        import transformers
    except ImportError:
        raise ConfigError('The dialogue recipe needs transformers. Install samerun with its extra "text".') from None
    source = str(Path(name).expanduser()) if name.startswith("~") else name
    try:
        with quiet_transformers():
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            if config.is_encoder_decoder or any("MaskedLM" in kind for kind in config.architectures or ()):
                raise ConfigError(f"model.name is {name}, which is no causal language model such as GPT-2 or Llama.")
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
            options = {"dtype": torch.float32, "use_safetensors": True, "trust_remote_code": False}
            return transformers.AutoModelForCausalLM.from_pretrained(source, **options), tokenizer
    except (OSError, ValueError) as error:
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(
            f"Cannot load model.name={name}: {str(error).splitlines()[0].rstrip('.')}. Name a model on the Hugging "
            "Face hub, or a folder with its config, tokenizer and safetensors weights."
        ) from None


def max_length_for(model: Any, wanted: int | None) -> int:
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if wanted is not None and limit is not None and wanted > limit:
        raise ConfigError(f"data.max_length is {wanted}, and the model has only {limit} positions. Lower it.")
    return wanted or min(_USUAL_MAX_LENGTH, limit or _USUAL_MAX_LENGTH)


def adapt(model: Any, encoder: Encoder, has_candidates: bool) -> None:
    rows = model.get_input_embeddings().num_embeddings
    if len(encoder.tokenizer) > rows:
        with quiet_transformers():
            model.resize_token_embeddings(len(encoder.tokenizer), mean_resizing=False)
        # At the mean, a new token is less likely than the average one, so the pretrained loss barely moves.
        for parameter in {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}:
            parameter.detach()[rows:] = parameter.detach()[:rows].mean(0)
    if has_candidates:
        head = nn.Linear(model.get_output_embeddings().in_features, 1, bias=False)
        nn.init.zeros_(
            head.weight
        )  # a trunk's last states can be huge, and random scores would swamp the first updates
        model.add_module(CHOICE_HEAD, head)
    ends = list(dict.fromkeys([encoder.end_of_turn, encoder.tokenizer.eos_token_id]))
    model.generation_config.eos_token_id = ends
    model.generation_config.pad_token_id = model.generation_config.pad_token_id or ends[-1]


class TokenizerExport:
    """Puts the tokenizer, with its template, beside each set of weights."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def attach(self, engine: Engine) -> None:
        engine.parts.add_handler(self)

    def write_beside_weights(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)
