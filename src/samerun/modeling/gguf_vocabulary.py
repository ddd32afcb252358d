"""A tokenizer and its chat template as GGUF describes them. One that llama.cpp cannot imitate is refused."""

import json
import logging
import re
from typing import Any

from gguf import TokenType

from samerun.base.errors import ConfigError

logger = logging.getLogger(__name__)

_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER, _LEAD = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]", r"[^\r\n\p{L}\p{N}]?"
_WORDS = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
# llama.cpp has a name for each way in which a byte-level tokenizer splits text into words.
_SPLITS = {
    ("GPT-2's words",): "gpt-2",
    ("single digits", "GPT-2's words"): "smollm",
    (_CONTRACTIONS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES, "bytes"): "llama-bpe",
    (_CONTRACTIONS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES, "bytes"): "qwen2",
    (_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES, "bytes"): "tekken",
}
# SentencePiece's ways to mark spaces, and whether each puts one after every special token or only at the start.
_SPACE_MARKS: dict[tuple[str, ...], str] = {
    ("Prepend", "Replace"): "always",
    ("Replace",): "never",
    **{(f"Metaspace {scheme}",): scheme for scheme in ("always", "first", "never")},
}
_CHAT = [{"role": "user", "content": "Hello"}]


class Vocabulary:
    def __init__(self, tokenizer: Any, model: Any) -> None:
        self._tokenizer, self._size = tokenizer, model.config.vocab_size
        ends = model.generation_config.eos_token_id
        self._ends = [each for each in (ends if isinstance(ends, list) else [ends]) if each is not None]
        described = json.loads(tokenizer.backend_tokenizer.to_str()) if tokenizer.is_fast else {}
        self._bpe = described.get("model", {})
        steps = (*_steps(described.get("normalizer")), *_steps(described.get("pre_tokenizer")))
        self._split, self._space_mark = _SPLITS.get(steps), _SPACE_MARKS.get(steps)
        if self._bpe.get("type") != "BPE" or not (self._split or (self._space_mark and self._bpe["byte_fallback"])):
            raise ConfigError(
                f"llama.cpp would not split text as this model's tokenizer does ({self._bpe.get('type')} after "
                f"{', '.join(steps) or 'nothing'}), so its replies would be wrong. Export a folder, with --out DIR."
            )

    def add_to(self, writer: Any) -> None:
        tokenizer = self._tokenizer
        by_id = {number: token for token, number in tokenizer.get_vocab().items()}
        tokens = [by_id.get(number, f"[PAD{number}]") for number in range(self._size)]
        added = tokenizer.added_tokens_decoder
        writer.add_token_list(tokens)
        writer.add_token_types([self._type_of(at, by_id.get(at), added.get(at)) for at in range(self._size)])
        chat = self._chat_tokens()
        if self._split:
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(self._split)
            writer.add_token_merges([" ".join(pair) for pair in self._bpe["merges"]])
        else:
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(self._bpe["merges"])))}
            writer.add_tokenizer_model("llama")
            writer.add_token_scores([-float(ranks.get(token, len(self._bpe["merges"]))) for token in tokens])
            writer.add_add_space_prefix(self._adds_spaces(chat))
        self._add_special_tokens(writer, chat)
        if isinstance(template := tokenizer.chat_template, dict):
            template = [{"name": name, "template": each} for name, each in template.items()]
        if template:
            writer.add_chat_template(template)

    def _type_of(self, number: int, token: str | None, added: Any) -> Any:
        if token is None:
            return TokenType.UNUSED
        if self._space_mark and re.fullmatch("<0x[0-9A-F]{2}>", token):
            return TokenType.BYTE
        if self._space_mark and number == self._tokenizer.unk_token_id:
            return TokenType.UNKNOWN
        return TokenType.NORMAL if added is None else TokenType.CONTROL if added.special else TokenType.USER_DEFINED

    def _chat_tokens(self) -> list[int]:
        has_template = self._tokenizer.chat_template is not None
        return self._tokenizer.apply_chat_template(_CHAT, return_dict=True)["input_ids"] if has_template else []

    def _adds_spaces(self, chat: list[int]) -> bool:
        """llama.cpp adds a space at the start and after each special token, or else nowhere."""
        if self._space_mark != "first":
            return self._space_mark == "always"
        if chat and chat[0] in self._tokenizer.added_tokens_decoder:
            return False
        if chat:
            logger.warning(
                "llama.cpp adds a space after each special token of a chat, and this tokenizer does not. "
                "Its replies may differ a little from those of transformers."
            )
        return True

    def _add_special_tokens(self, writer: Any, chat: list[int]) -> None:
        tokenizer, ends = self._tokenizer, self._ends or [self._tokenizer.eos_token_id]
        # With a chat, transformers adds no start token that the template does not write.
        starts = [tokens[0] for tokens in (tokenizer("a").input_ids, chat) if tokens]
        writer.add_add_bos_token(all(token == tokenizer.bos_token_id for token in starts))
        writer.add_add_eos_token(False)
        # A template's eos_token must stay the tokenizer's. llama.cpp also stops at an end of turn or of message.
        others = [each for each in ends if each != tokenizer.eos_token_id]
        special = {name: getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "unk", "pad")}
        for name, number in (special | dict(zip(("eot", "eom"), others, strict=False))).items():
            if number is not None:
                getattr(writer, f"add_{name}_token_id")(number)
        if unnamed := tokenizer.convert_ids_to_tokens(others[2:]):
            logger.warning("GGUF names at most three end tokens. Give llama.cpp %s as stop words.", ", ".join(unnamed))


def _steps(part: dict[str, Any] | None) -> list[str]:
    """What a normalizer or a pre-tokenizer does, in the words of the tables above."""
    match part:
        case None | {"type": "NFC"}:  # it leaves nearly all text as it is
            return []
        case {"normalizers": inner} | {"pretokenizers": inner}:
            return [step for each in inner for step in _steps(each)]
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": uses_regex}:
            return ["GPT-2's words" if uses_regex else "bytes"]
        case {"type": "ByteLevel"}:
            return ["ByteLevel with add_prefix_space"]
        case {"type": "Digits", "individual_digits": True}:
            return ["single digits"]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
            return [pattern]
        case {"type": "Metaspace", "prepend_scheme": scheme}:
            return [f"Metaspace {scheme}"]
    return [str(part and part["type"])]
