"""Learning from a column of text, or from a pair of them, with a pretrained model."""

import functools
import hashlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from torch.utils.data import DataLoader

from samerun import ConfigError, Parts, StorageError, listing
from samerun.modeling import hub
from samerun.readers import changes, progress
from samerun.readers.cache import CacheEntry
from samerun.readers.tables.kinds import kind_of

from .config import TEXT_MODEL, ClassifyConfig
from .kind import InputKind
from .pretrained import Pretrained
from .rows import Rows

logger = logging.getLogger(__name__)

_DEFAULT_MAX_LENGTH = 512
_TEXTS_AT_ONCE = 1000


class Texts(InputKind):
    def __init__(self, config: ClassifyConfig, features: Any) -> None:
        super().__init__(config, features)
        self._name = config.model.name or TEXT_MODEL

    @staticmethod
    def fit(rows: Rows, targets: list[str], config: ClassifyConfig) -> Any:
        table, data = rows.table, config.data
        if not config.is_pretrained:
            raise ConfigError(f"{config.model.name} cannot read text. Leave model.name out, or name a text model.")
        if data.text is not None:
            features, used_in = {}, dict.fromkeys(targets, "data.target")
            for feature, key, given in (("column", "data.text", data.text), ("pair", "data.text_pair", data.text_pair)):
                if given is not None:
                    column = features[feature] = table.require(given, f"{key} names")
                    if used_in.setdefault(column, key) != key:
                        raise ConfigError(f"Column {column!r} is in both {used_in[column]} and {key}. Keep one.")
            return features
        others = [name for name in table.columns if name not in (*targets, *map(table.find, data.ignore))]
        found = others if len(others) == 1 else [name for name in others if kind_of(table, name) == "free text"]
        if len(found) != 1:
            raise ConfigError(
                f"model.name={config.model.name} is neither mlp nor cnn, so it is taken for a pretrained model. Say "
                f"what it reads, with data.text=COLUMN or data.image=COLUMN. There are: {listing(others, most=30)}."
            )
        logger.info("Learning from the text in column %r.", found[0])
        return {"column": found[0]}

    @staticmethod
    def columns(features: Any) -> list[str]:
        return [features[key] for key in ("column", "pair") if key in features]

    def model(self, outputs: list[str]) -> Any:
        self._pretrained = Pretrained(self._name, self.config, "Sequence", outputs)
        model = self._pretrained.model
        self._tokenizer = tokenizer = hub.tokenizer("model.name", self._name, self.config.model.revision)
        if tokenizer.pad_token is None:  # GPT-2 has none, and needs it to find a text's last token
            tokenizer.pad_token = tokenizer.eos_token
        model.config.pad_token_id, tokenizer.padding_side = tokenizer.pad_token_id, "right"
        tokenizer.model_max_length = hub.max_length_for(model, self.config.data.max_length, _DEFAULT_MAX_LENGTH)
        return model

    def completed(self, parts: Parts, *, is_training: bool) -> Parts:
        return self._pretrained.with_lora(parts, is_training=is_training)

    def dataset(self, rows: Rows, y: torch.Tensor, *, is_training: bool) -> Any:
        table = rows.table
        names = [table.require(name, "the model needs") for name in self.columns(self.features)]
        texts = list(zip(*(table.cells[name].to_pylist() for name in names), strict=True))
        for name in names:
            table.note("texts that are empty or missing", name, np.asarray(pc.equal(table.cells[name], "")))
            is_list = np.asarray(pc.match_substring_regex(table.cells[name], r"^\['.*'\]$"))
            table.note("texts that are a list, and are read as it is printed", name, is_list)
        cut = _cached_too_long(self._tokenizer, texts) if is_training else _too_long(self._tokenizer, texts)
        if cut["count"]:
            limit, kind = self._tokenizer.model_max_length, "texts" if len(names) == 1 else "pairs of texts"
            what = f"{kind} cut to {limit} tokens, since they are longer than data.max_length"
            changes.note(what, table.location(names[0], cut["first"]), cut["count"])
        samples: Any = list(zip(texts, y.tolist(), strict=True))
        return DataLoader(samples, shuffle=is_training, collate_fn=functools.partial(_collate, self._tokenizer))

    def logits(self, model: Any, x: Any) -> torch.Tensor:
        return torch.as_tensor(model(**x).logits)

    def summary(self) -> dict[str, Any]:
        columns = dict(zip(("text", "text_pair"), self.columns(self.features), strict=False))
        return columns | {"max_length": self._tokenizer.model_max_length}

    def write_beside_weights(self, folder: Path) -> None:
        self._tokenizer.save_pretrained(folder)


def _collate(tokenizer: Any, samples: Sequence[tuple[tuple[str, ...], list[float]]]) -> Any:
    texts, y = zip(*samples, strict=True)
    tokens = _tokenised(tokenizer, texts, truncation=True, padding=True, return_tensors="pt")
    return dict(tokens), torch.tensor(y)


def _tokenised(tokenizer: Any, texts: Sequence[tuple[str, ...]], **options: Any) -> Any:
    """Each of `texts` is one text or a pair."""
    filled = [each if any(each) else (" ", *each[1:]) for each in texts]  # some tokenizers would make no token at all
    return tokenizer(*map(list, zip(*filled, strict=True)), **options)


def _too_long(tokenizer: Any, texts: Sequence[tuple[str, ...]]) -> dict[str, Any]:
    """How many of `texts` the tokenizer cuts, and the index of the first."""
    limit, cut = tokenizer.model_max_length, list[int]()
    with progress.doing("Measuring the texts", "rows", len(texts)) as activity:
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            tokens = _tokenised(tokenizer, texts[start : start + _TEXTS_AT_ONCE], verbose=False)["input_ids"]
            cut += [row for row, each in enumerate(tokens, start) if len(each) > limit]
            activity.done += len(tokens)
    return {"count": len(cut), "first": min(cut, default=None)}


def _cached_too_long(tokenizer: Any, texts: Sequence[tuple[str, ...]]) -> dict[str, Any]:
    """So that a resume need not tokenise all texts before its first step."""
    digest = hashlib.sha256()
    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        digest.update(json.dumps(texts[start : start + _TEXTS_AT_ONCE]).encode())
    key = [hub.vocabulary_of(tokenizer), tokenizer.model_max_length, digest.hexdigest()]
    try:
        return CacheEntry.of("text-lengths", key, lambda folder: _too_long(tokenizer, texts)).metadata
    except StorageError:  # the cache only saves time here
        return _too_long(tokenizer, texts)
