"""A prompt with its replies, which is the sample of post-training, and what a model makes of the replies."""

from collections.abc import Sequence
from typing import Any

import torch

from samerun.modeling import loss
from samerun.recipes.language import routes
from samerun.recipes.language.packing import Batch, Example, Packer, Route


class Group:
    """It is not a dataclass, so that a list of them stays a list of samples when a batch is split or moved."""

    def __init__(self, split: str, index: int, prompt: list[int], replies: list[list[int]], **more: Any) -> None:
        self.split, self.index, self.prompt, self.replies = split, index, prompt, replies
        self.more = more  # a recipe's own, such as a label or rewards

    def with_replies(self, replies: list[list[int]], **more: Any) -> "Group":
        return Group(self.split, self.index, self.prompt, replies, **self.more | more)


def hidden_states(model: Any, groups: Sequence[Group], route: Route) -> tuple[torch.Tensor, Batch]:
    """A prompt is run once for all of its replies, unless the route is the plain one."""
    examples = [
        Example(each.prompt + first, [False] * len(each.prompt) + [True] * len(first), others)
        for each in groups
        for first, *others in [each.replies]
    ]
    batch = Packer(route, targets_every_branch=True)(examples).on(model.device)
    return routes.hidden_states(model, batch, route), batch


def log_probabilities(model: Any, groups: Sequence[Group], route: Route, temperature: float = 1.0) -> torch.Tensor:
    """Of every token of every reply, in their order."""

    def per_token(states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        return loss.log_softmax(routes.logits_of(model, states), temperature).gather(1, targets[:, None])[:, 0]

    states, batch = hidden_states(model, groups, route)
    return loss.in_chunks(per_token, model.config.get_text_config().vocab_size, states[batch.sources], batch.targets)


def scores(model: Any, groups: Sequence[Group], route: Route) -> torch.Tensor:
    """A reward model's, with a row for each group. As in transformers, at the last token that is no padding."""
    padding = model.config.get_text_config().pad_token_id

    def to_score(reply: list[int]) -> list[int]:
        length = max((at for at, token in enumerate(reply, 1) if token != padding), default=0)
        return [*reply[:length], 0]  # packing leaves the last token out, since it predicts nothing

    states, batch = hidden_states(
        model, [each.with_replies(list(map(to_score, each.replies))) for each in groups], route
    )
    return model.score(states[batch.ends].to(model.score.weight.dtype)).squeeze(-1).float()  # type: ignore[no-any-return]
