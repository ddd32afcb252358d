"""The model that post-training starts from, set up to encode and to stop as it was taught to."""

import copy
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from samerun import ConfigError, Parts, frozen
from samerun.recipes.language import adapters, experts, pretrained, routes, template
from samerun.recipes.language.config import ChatData, ChatModel
from samerun.recipes.language.encoder import Encoder


class Policy:
    def __init__(
        self, options: ChatModel, data: ChatData, encoding: bool | dict[str, Any], *, is_scorer: bool = False
    ) -> None:
        """`encoding` is a run's saved preprocessing or, for a new run, whether its data are plain texts."""
        self._options = options
        self.model = model = pretrained.reward_model(options) if is_scorer else pretrained.model_of(options)
        if model.config.is_encoder_decoder:
            raise ConfigError(f"{options.name} is an encoder-decoder. Name a causal model such as GPT-2 or Llama.")
        tokenizer = pretrained.tokenizer("model.name", options.name, options.revision)
        known_tokens = len(tokenizer)
        if options.chat_template is not None:
            template.borrow(tokenizer, options.chat_template)
        if isinstance(encoding, bool):
            is_wanted = True if options.chat_template and data.use_chat_template is None else data.use_chat_template
            separator = separator_for(tokenizer, pretrained.preprocessing_of(options.name), is_wanted, encoding)
            encoding = {"tags_speakers": False, "separator": separator}
        self.preprocessing = encoding
        tokenizers = pretrained.Tokenizers(tokenizer, tokenizer)
        self.encoder = Encoder.for_model(model, tokenizers, data, encoding["separator"])
        self._added = range(known_tokens, len(tokenizer))
        pretrained.resize_embeddings(model, self._added)
        if is_scorer:  # transformers finds the end of a text by its padding
            tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
            model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        else:
            routes.require_known_logits(model, "model.name")
        _remove_dropout(model)

    def prepare(self, max_length: int, *, is_training: bool, is_compiled: bool = False) -> None:
        """Chooses how the model is run on sequences of up to that length."""
        self.route = routes.packer_for(self.model, max_length, is_compiled and is_training).route
        self.router = experts.router_of(self.model, self._options) if is_training else None

    def frozen_copy(self) -> Any:
        """Call it before `parts`. Under LoRA it shares the pretrained weights, and so takes no memory."""
        shared = () if self._options.lora.rank is None else self.model.parameters()
        return frozen(copy.deepcopy(self.model, {id(each): each for each in shared}))

    def parts(self, *, is_training: bool) -> Parts:
        """Adds the adapters, if LoRA is on."""
        weight_format = adapters.add(self.model, self._options, self._added, is_training=is_training)
        return Parts(
            model=self.model,
            handlers=[self.encoder.tokenizers, *adapters.guards(self.model, self._options, self.preprocessing)],
            preprocessing=self.preprocessing,
            weight_format=weight_format,
            _encoder=self.encoder,
        )


def separator_for(
    tokenizer: Any, trained_with: dict[str, Any], use_template: bool | None, is_plain: bool
) -> str | None:
    """What follows a prompt in the place of a chat template, or `None` to use one."""
    own = "" if is_plain else "\n"
    if use_template is not None:
        return None if use_template else own
    if "tags_speakers" in trained_with:  # one of our recipes has taught it to reply
        return trained_with.get("separator")
    return None if template.has_one(tokenizer) and not is_plain else own


def loader(groups: Any, *, shuffle: bool = False) -> DataLoader[Any] | None:
    return DataLoader(groups, shuffle=shuffle, collate_fn=list) if len(groups) else None


def _remove_dropout(model: nn.Module) -> None:
    """The losses compare log-probabilities between passes, in which dropout would be only noise."""
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for name in [name for name, each in vars(module).items() if "dropout" in name and type(each) is float]:
            setattr(module, name, 0.0)
