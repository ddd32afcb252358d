"""Scoring the replies to one prompt. A function gets one group at a time, so no split of the batch can change it."""

import asyncio
import copy
import inspect
import math
import re
import traceback
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from samerun import ConfigError, DataError, frozen, log
from samerun.config.recipe import import_function
from samerun.modeling import hub
from samerun.readers import changes
from samerun.readers.conversations import prompts
from samerun.readers.conversations.speakers import Speakers
from samerun.readers.conversations.types import Turn
from samerun.readers.records import Record
from samerun.recipes.language import groups, pretrained, routes, template
from samerun.recipes.language.config import ChatData, LanguageModel
from samerun.recipes.language.encoder import Encoder
from samerun.recipes.language.groups import Group

from .config import GrpoConfig, Method, is_function

# Gives a number for each text, or `None` where it does not apply.
Reward = Callable[[Group, list[str], torch.device], Any]

_SHOWN_CHARACTERS = 200


def load(config: GrpoConfig) -> dict[str, Reward]:
    """By the name that each is logged under."""
    method, found = config.method, dict[str, Reward]()
    if not method.reward:
        raise ConfigError("Say what to reward, as in method.reward=exact_match or method.reward=my_module:function.")
    if "regex" in method.reward and method.pattern is None:
        raise ConfigError("The reward regex needs a pattern, as in method.pattern='<answer>(.*)</answer>'.")
    for name in method.reward:
        reward: Reward
        if name in ("exact_match", "regex"):
            label, reward = name, _BuiltIn(method, name == "regex")
        elif is_function(name):
            label, reward = name.rpartition(":")[2], _Function(name, import_function(name, "reward"))
        elif "/" in name:
            label, reward = "model", _RewardModel(name, config.data)
        else:
            raise ConfigError(
                f"method.reward has {name}, which is not exact_match or regex, and no folder. A function of your own "
                "is written as my_module:function."
            )
        found[f"{label}_{len(found) + 1}" if label in found else label] = reward
    return found


def digests(rewards: dict[str, Reward]) -> dict[str, int]:
    """Of the file that each of the user's functions is in."""
    modules = {name: inspect.getmodule(each.function) for name, each in rewards.items() if isinstance(each, _Function)}
    files = {name: getattr(module, "__file__", None) for name, module in modules.items()}
    return {name: zlib.crc32(Path(file).read_bytes()) for name, file in files.items() if file}


@dataclass(frozen=True)
class _BuiltIn:
    method: Method
    is_regex: bool

    def __call__(self, group: Group, texts: list[str], device: torch.device) -> list[bool]:
        pattern = re.compile(self.method.pattern or "", re.DOTALL)
        if self.is_regex:
            return [pattern.search(text) is not None for text in texts]
        given = group.more["fields"][self.method.answer]
        answers = {str(each).strip() for each in (given if isinstance(given, list) else [given])}
        if pattern.groups:  # a reply may think aloud, so its last match counts
            texts = [["", *(match[1] or "" for match in pattern.finditer(text))][-1] for text in texts]
        return [text.strip() in answers for text in texts]


@dataclass(frozen=True)
class _Function:
    """Calls a user's function as TRL does, but with only the arguments that it takes."""

    name: str
    function: Callable[..., Any]

    def __call__(self, group: Group, texts: list[str], device: torch.device) -> list[float | None]:
        fields, key = group.more["fields"], group.more["key"]
        is_chat = not isinstance(fields[key], str)
        arguments = {name: [value] * len(texts) for name, value in fields.items() if name != "prompt"} | {
            "prompts": [fields[key]] * len(texts),
            "completions": [[{"role": "assistant", "content": text}] if is_chat else text for text in texts],
            "completion_ids": group.replies,
        }
        taken = inspect.signature(self.function).parameters
        if not any(each.kind is each.VAR_KEYWORD for each in taken.values()):
            arguments = {name: value for name, value in arguments.items() if name in taken}
        try:
            found = self.function(**copy.deepcopy(arguments))
            found = asyncio.run(found) if inspect.iscoroutine(found) else found
        except Exception as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f" in {Path(frame.filename).name}, line {frame.lineno}," * (frame.filename != __file__)
            raise self._error(group, f"raised {error!r}{place}") from error
        try:
            numbers = [None if each is None else float(each) for each in found]
        except (TypeError, ValueError):
            numbers = []
        if len(numbers) != len(texts) or isinstance(found, str):
            raise self._error(group, f"returned {found!r:.{_SHOWN_CHARACTERS}} for {len(texts)} replies")
        for text, number in zip(texts, numbers, strict=True):
            if number is not None and not math.isfinite(number):
                raise self._error(group, f"returned {number} for the reply {text!r:.{_SHOWN_CHARACTERS}}")
        return numbers

    def _error(self, group: Group, what: str) -> DataError:
        prompt = group.more["fields"][group.more["key"]]
        return DataError(
            f"The reward {self.name} {what} on the prompt {prompt!r:.{_SHOWN_CHARACTERS}} ({group.more['place']}). "
            "It must give a finite number for each reply, or None where it does not apply. Fix it, and start the same "
            "command again."
        )


class _RewardModel:
    def __init__(self, name: str, data: ChatData) -> None:
        self.model = frozen(pretrained.reward_model(LanguageModel(name=name), "method.reward", is_trained=True))
        tokenizer, self._data = pretrained.tokenizer("method.reward", name), data
        self.model.config.get_text_config().pad_token_id = tokenizer.pad_token_id
        separator = pretrained.preprocessing_of(name).get("separator", None if template.has_one(tokenizer) else "")
        options = data.model_copy(update={"max_length": hub.max_positions(self.model), "on_unshown": "drop"})
        self._encoder = Encoder.for_model(self.model, pretrained.Tokenizers(tokenizer, tokenizer), options, separator)
        self._route = routes.packer_for(self.model, self._encoder.max_length).route

    def __call__(self, group: Group, texts: list[str], device: torch.device) -> Any:
        with changes.recording() as noted:
            record = Record(group.more["fields"], group.more["place"])
            conversation = prompts.read(record, Speakers(self._data.roles), group.more["key"]).conversation
            prompt, replies = self._encoder.alternatives(conversation, [Turn("assistant", text) for text in texts])
        log(f"{group.split}/cut_for_reward_model", any("data.max_length" in each["what"] for each in noted))
        if not replies:
            return [None] * len(texts)
        whole = Group(group.split, group.index, prompt, [self._encoder.as_last_turn(prompt, each) for each in replies])
        return groups.scores(self.model.to(device), [whole], self._route)[0].tolist()
