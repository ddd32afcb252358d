"""Learning from a column of text, with a pretrained model."""

import functools
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader

from samerun import ConfigError, listing
from samerun.modeling import hub
from samerun.readers.tables.kinds import kind_of

from . import networks
from .config import ClassifyConfig
from .kind import InputKind
from .rows import Rows

logger = logging.getLogger(__name__)

_DEFAULT_MODEL, _DEFAULT_MAX_LENGTH = "distilbert/distilbert-base-uncased", 512


class Texts(InputKind):
    def __init__(self, config: ClassifyConfig, features: Any) -> None:
        super().__init__(config, features)
        self._name = config.model.name or _DEFAULT_MODEL

    @staticmethod
    def fit(rows: Rows, targets: list[str], config: ClassifyConfig) -> Any:
        table, data = rows.table, config.data
        if not config.is_pretrained:
            raise ConfigError(f"{config.model.name} cannot read text. Leave model.name out, or name a text model.")
        if data.text is not None:
            if (column := table.require(data.text, "data.text names")) in targets:
                raise ConfigError(f"Column {column!r} is in both data.target and data.text. Keep one.")
            return {"column": column}
        others = [name for name in table.columns if name not in (*targets, *map(table.find, data.ignore))]
        found = others if len(others) == 1 else [name for name in others if kind_of(table, name) == "free text"]
        if len(found) != 1:
            raise ConfigError(
                f"model.name={config.model.name} is neither mlp nor cnn, so it is taken for a pretrained model. Say "
                f"what it reads, with data.text=COLUMN or data.image=COLUMN. There are: {listing(others, most=30)}."
            )
        logger.info("Learning from the text in column %r.", found[0])
        return {"column": found[0]}

    def model(self, outputs: list[str]) -> Any:
        model = networks.pretrained(self._name, "Sequence", outputs)
        self._tokenizer = tokenizer = hub.tokenizer("model.name", self._name)
        if tokenizer.pad_token is None:  # GPT-2 has none, and needs it to find a text's last token
            tokenizer.pad_token = tokenizer.eos_token
        model.config.pad_token_id, tokenizer.padding_side = tokenizer.pad_token_id, "right"
        tokenizer.model_max_length = hub.max_length_for(model, self.config.data.max_length, _DEFAULT_MAX_LENGTH)
        return model

    def dataset(self, rows: Rows, y: torch.Tensor, *, is_training: bool) -> Any:
        texts = rows.table.columns[rows.table.require(self.features["column"], "the model needs")]
        samples: Any = list(zip(texts, y.tolist(), strict=True))
        return DataLoader(samples, shuffle=is_training, collate_fn=functools.partial(_collate, self._tokenizer))

    def logits(self, model: Any, x: Any) -> torch.Tensor:
        return torch.as_tensor(model(**x).logits)

    def summary(self) -> dict[str, Any]:
        return {"text": self.features["column"], "max_length": self._tokenizer.model_max_length}

    def write_beside_weights(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)


def _collate(tokenizer: Any, samples: Sequence[tuple[str, list[int]]]) -> Any:
    texts, y = zip(*samples, strict=True)
    # Some tokenizers make no token at all of an empty text.
    tokens = tokenizer([text or " " for text in texts], truncation=True, padding=True, return_tensors="pt")
    return dict(tokens), torch.tensor(y, dtype=torch.int64)
