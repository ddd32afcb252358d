"""Opening a model to write text with: a run, an exported folder, or a model on the Hub."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from samerun.base.errors import ConfigError
from samerun.config import loading
from samerun.config.keys import keys_of
from samerun.config.parts import Parts
from samerun.config.recipe import Recipe
from samerun.config.schema import Train
from samerun.experiments.experiment import Experiment
from samerun.experiments.trained import TrainedRun
from samerun.modeling import hub
from samerun.recipes.language import pretrained, routes, template
from samerun.recipes.language.config import ChatModel, LanguageConfig, PromptData, Sampling
from samerun.recipes.language.encoder import Encoder
from samerun.recipes.language.policy import separator_for
from samerun.recipes.language.pretrained import Tokenizers
from samerun.tracking.folder import RunFolder, existing_run

_KEYS = ("data.", "runtime.", "sampling.", "train.batch_size=")


class _Model(ChatModel):
    @model_validator(mode="after")
    def _refuse_training_in_few_bits(self) -> Self:
        return self  # nothing trains here


class WriterConfig(LanguageConfig):
    data: PromptData = PromptData()
    model: _Model = _Model()
    sampling: Sampling = Sampling()
    train: Train = Train(batch_size=32)

    def dependent_defaults(self) -> dict[str, Any]:
        """Whoever says how to sample does not want the likeliest token."""
        samples = self.sampling.top_k or self.sampling.top_p < 1 or self.sampling.seed is not None
        return super().dependent_defaults() | ({"sampling": {"temperature": 1.0}} if samples else {})


class Writer:
    def __init__(self, source: str, overrides: Sequence[str], weights: str | None, recipe: str | None) -> None:
        folder = RunFolder(source)
        for text in overrides:
            if not text.startswith(
                _KEYS if folder.holds_run else (*_KEYS, "model.revision=", "model.dtype=", "model.quantize=")
            ):
                raise ConfigError(f"{text} cannot change a trained model. Give only data, runtime and sampling keys.")
        # A run checks the keys that only its own recipe has.
        known = keys_of(WriterConfig)
        own = [text for text in overrides if _key(text) in known or not (folder.holds_run and text.startswith("data."))]
        values = {"recipe": "generate", "model": {} if folder.holds_run else {"name": source}}
        self.config: Any = loading.validate(loading.apply_overrides(values, own, WriterConfig), WriterConfig)
        sizes = self.config.runtime.eval_batch_size, self.config.runtime.micro_batch_size, self.config.train.batch_size
        self.batch_size = next(size for size in sizes if isinstance(size, int))
        if folder.holds_run:
            theirs = [text for text in overrides if text not in own or text.startswith("runtime.")]
            run = TrainedRun(folder, [*theirs, f"runtime.eval_batch_size={self.batch_size}"], weights, recipe)
            self.trainer, self._parts = run.trainer, run.parts
            self.preprocessing = run.parts.get("preprocessing") or {}
        else:
            _require_model(source, weights)
            experiment = Experiment(Recipe("generate", _build), self.config, {})
            self.trainer, self._parts = experiment.trainer(), experiment.parts
            self.preprocessing = pretrained.preprocessing_of(self.config.model.name)
        model: Any = self.trainer.model
        self.model = model
        tokenizers = [each for each in self._parts.get("handlers", ()) if isinstance(each, Tokenizers)]
        if not (tokenizers and model.can_generate()):
            raise ConfigError(
                f"The model of {source} writes no text. A run of dialogue, lm, preference or grpo does, unless it is a "
                "reward model. For other runs there are `samerun predict`, `samerun evaluate` and `samerun export`."
            )
        self._tokenizers = tokenizers[0]

    def encoder(self, *, is_plain: bool) -> Encoder:
        """As in the model's training, if samerun has done that. Otherwise it depends on the kind of prompt."""
        given, trained = self.config.data, self._parts.get("_encoder")
        if trained is None:
            options = given.model_copy(update={"max_length": given.max_length or hub.max_positions(self.model)})
        else:
            changed = given.model_dump(exclude_unset=True, exclude={"field"})
            options = trained.options.model_copy(update=changed)
        separator = separator_for(self._tokenizers.prompt, self.preprocessing, given.use_chat_template, is_plain)
        if separator is None and not template.has_one(self._tokenizers.prompt):
            raise ConfigError("The model has no chat template. Leave data.use_chat_template out.")
        tags_speakers = self.preprocessing.get("tags_speakers", False)
        encoder = Encoder.for_model(self.model, self._tokenizers, options, separator, tags_speakers)
        encoder.reply_as = self.preprocessing.get("reply_as", encoder.reply_as)
        return encoder


def _build(config: WriterConfig) -> Parts:
    model, tokenizers = pretrained.load(config.model, "MODEL")
    routes.fastest_packer(model, 0)  # which installs our attention, if the model takes it
    return Parts(model=model, handlers=[tokenizers])


def _require_model(source: str, weights: str | None) -> None:
    path = Path(source).expanduser()
    if path.is_dir() and not any((path / name).exists() for name in ("config.json", "adapter_config.json")):
        raise ConfigError(f"{source} holds no run and no model. Name a run folder, an export, or a model on the Hub.")
    if not path.exists() and (path.is_absolute() or (path.parent != Path() and path.parent.is_dir())):
        existing_run(path)  # which suggests the runs beside it
    if weights is not None:
        raise ConfigError(f"--weights chooses among a run's weights, and {source} is no run. Leave it out.")


def _key(override: str) -> str:
    return ".".join(override.partition("=")[0].split(".")[:2])
