"""Distillation: learning a frozen teacher's predictions at the target positions."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from samerun import ConfigError, frozen
from samerun.modeling import hub, loss
from samerun.recipes.language import pretrained, routes
from samerun.recipes.language.config import LanguageModel, SupervisedModel
from samerun.recipes.language.packing import Batch, Packer, Route
from samerun.recipes.language.pretrained import Tokenizers

logger = logging.getLogger(__name__)

_FASTEST_FIRST = ["blocks", "mask", "plain"]


@dataclass(frozen=True)
class Teacher:
    model: Any
    weight: float
    temperature: float

    def __call__(self, student: Any, batch: Batch, route: Route, smoothing: float) -> tuple[torch.Tensor, loss.Losses]:
        """As `routes.run`, with the KL divergence from the teacher to the student in the loss that trains."""
        with torch.no_grad():
            taught = routes.hidden_states(self.model, batch, route)[batch.sources]
        states = routes.hidden_states(student, batch, route)

        def per_token(own: torch.Tensor, taught: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
            logits, wanted = routes.logits_of(student, own), routes.logits_of(self.model, taught)
            width = min(logits.shape[1], wanted.shape[1])  # sizes of one family pad their vocabulary differently
            log_q, log_p = (loss.log_softmax(each[:, :width], self.temperature) for each in (logits, wanted))
            # The square keeps the gradient's size the same at any temperature.
            divergence = (log_p.exp() * (log_p - log_q)).sum(-1) * self.temperature**2
            plain = loss.log_softmax(logits)
            exact = -plain.gather(1, targets[:, None])[:, 0]
            return torch.stack([exact.lerp(-plain.mean(-1), smoothing).lerp(divergence, self.weight), exact], dim=1)

        size = student.config.get_text_config(decoder=True).vocab_size
        return states, loss.Losses(
            *loss.in_chunks(per_token, size, states[batch.sources], taught, batch.targets).mean(0)
        )


def load(
    options: SupervisedModel, student: Any, tokenizers: Tokenizers, added: range, packer: Packer, max_length: int
) -> tuple[Teacher | None, Packer]:
    """Also a packer that suits both models. `added` are the tokens that the recipe has given the student."""
    if (name := options.teacher) is None:
        return None, packer
    model, theirs = pretrained.load(LanguageModel.model_construct(name=name, dtype=options.dtype), "model.teacher")
    if model.config.is_encoder_decoder != student.config.is_encoder_decoder:
        raise ConfigError(f"Of model.teacher={name} and the student, only one is an encoder-decoder. Name two alike.")
    lacks_added = len(theirs.prompt) == added.start and bool(added)
    for own, other in ((tokenizers.prompt, theirs.prompt), (tokenizers.reply, theirs.reply)):
        expected = {token: at for token, at in own.get_vocab().items() if not (lacks_added and at in added)}
        _require_same_vocabulary(name, expected, other.get_vocab(), len(own))
    if lacks_added:
        if student.generation_config.eos_token_id[0] in added:
            raise ConfigError(
                f"model.teacher={name} lacks the token that ends a reply in model.chat_template, so the student would "
                "never learn to stop. First train the teacher with that template, and name its run."
            )
        logger.warning(
            "The teacher has never seen the %d tokens that mark who speaks in the student's chats.", len(added)
        )
        pretrained.resize_embeddings(model, added)
    routes.require_known_logits(student, "model.name")
    routes.require_known_logits(model, "model.teacher")
    if (limit := hub.max_positions(model)) is not None and limit < max_length:
        raise ConfigError(f"model.teacher={name} has only {limit} positions. Set data.max_length={limit}.")
    route = max(packer.route, routes.packer_for(model, max_length).route, key=_FASTEST_FIRST.index)
    weight = 1.0 if options.teacher_weight is None else options.teacher_weight
    return Teacher(frozen(model), weight, options.teacher_temperature or 1.0), Packer(route, packer.decoder_start)


def _require_same_vocabulary(name: str, own: dict[str, int], theirs: dict[str, int], size: int) -> None:
    if own != theirs:
        token = min({*own.items()} ^ {*theirs.items()}, key=lambda pair: (pair[1], pair[0]))[0]
        raise ConfigError(
            f"model.teacher={name} has another vocabulary than the student: {len(theirs):,} tokens against {size:,}, "
            f"and the first that differs is {token!r}. Name a teacher with the same tokenizer, or write its replies "
            "with samerun generate and train on those."
        )
