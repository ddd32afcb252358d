"""Examples as rows of tokens with no padding. A context is there once, and its candidates branch off it."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from samerun.recipes.dialogue.encoder import Example

# Attention costs the square of this, and a shorter row leaves the matrix products less efficient.
ROW_LENGTH = 512


@dataclass
class Row:
    tokens: torch.Tensor
    positions: torch.Tensor
    examples: torch.Tensor  # which one each token belongs to
    branches: torch.Tensor  # and which of its candidates, or 0 for the context that they share

    def mask(self, dtype: torch.dtype) -> torch.Tensor:
        """Additive, since a boolean one is silently misread by some kinds of attention."""
        is_ancestor = (self.branches == 0) | (self.branches[:, None] == self.branches)
        visible = (is_ancestor & (self.examples[:, None] == self.examples)).tril()
        return torch.zeros_like(visible, dtype=dtype).masked_fill(~visible, torch.finfo(dtype).min)[None, None]


@dataclass
class Batch:
    """Places count through all rows, one after the other."""

    rows: list[Row]
    sources: torch.Tensor  # the place from which each target is predicted
    targets: torch.Tensor
    ends: torch.Tensor  # for each example, the last place of the true reply and of each distractor, and then -1
    prompts: list[torch.Tensor]


def collate(examples: Sequence[Example], *, is_packed: bool) -> Batch:
    """Unless `is_packed`, each candidate has a row of its own, which any causal model takes."""
    rows: list[list[tuple[int, int, int, int]]] = []
    ends: list[list[int]] = []
    sources, targets, prompts, place = [], [], [], 0
    for number, example in enumerate(examples):
        fork = example.is_target.index(True)
        context = [(token, at, number, 0) for at, token in enumerate(example.tokens[:fork])]
        replies = [example.tokens[fork:], *example.distractors]
        if is_packed and (not rows or len(rows[-1]) + fork + sum(map(len, replies)) > ROW_LENGTH):
            rows.append([])
        sources += [place + at - 1 for at, is_target in enumerate(example.is_target) if is_target]
        targets += [token for token, is_target in zip(example.tokens, example.is_target, strict=True) if is_target]
        prompts.append(torch.tensor(example.tokens[:fork]))
        ends.append([])
        for branch, reply in enumerate(replies, 1):
            if not is_packed:
                rows.append([])
            piece = context * (branch == 1 or not is_packed) + [
                (each, at, number, branch) for at, each in enumerate(reply, fork)
            ]
            rows[-1] += piece
            place += len(piece)
            ends[-1].append(place - 1)
    width = max(map(len, ends))
    return Batch(
        [Row(*torch.tensor(row).T.contiguous()) for row in rows],
        torch.tensor(sources),
        torch.tensor(targets),
        torch.tensor([each + [-1] * (width - len(each)) for each in ends]),
        prompts,
    )
