"""Packing examples into rows with no padding. A context appears once, and its candidate replies branch off it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch

# "blocks": one row, in which attention runs example by example.
# "mask":   short rows with a dense mask, for a model whose attention cannot be replaced.
# "plain":  one row per candidate, which works with any model.
Route = Literal["blocks", "mask", "plain"]

# Masked attention is quadratic in this length, while shorter rows make the matmuls less efficient.
ROW_LENGTH = 512


class Example:
    """One sequence of tokens. Each distractor is an alternative to its first reply.

    It is not a dataclass, so that it stays on the CPU when its batch moves to a device.
    """

    def __init__(
        self,
        tokens: list[int],
        is_target: list[bool],
        distractors: Sequence[list[int]] = (),
        is_truncated: bool = False,
    ) -> None:
        self.tokens = tokens
        self.is_target = is_target
        self.distractors = list(distractors)
        self.is_truncated = is_truncated

    def replies(self) -> list[slice]:
        edges = np.flatnonzero(np.diff([False, *self.is_target, False])).tolist()
        return list(map(slice, edges[::2], edges[1::2]))


@dataclass
class Row:
    tokens: torch.Tensor
    positions: torch.Tensor
    examples: torch.Tensor  # the example that each token belongs to
    branches: torch.Tensor  # each token's candidate, or 0 for the shared context
    parts: list[list[int]]  # for each example, the length of its context and of each candidate
    targets: int = 0  # the number of target tokens
    prompts: "Row | None" = None  # what an encoder reads, if this row is a decoder's

    def visible(self) -> torch.Tensor:
        """Which tokens each one attends to."""
        examples, branches = self.examples, self.branches
        return (((branches == 0) | (branches[:, None] == branches)) & (examples[:, None] == examples)).tril()


@dataclass
class Batch:
    """Indices count through the concatenation of all rows."""

    rows: list[Row]
    sources: torch.Tensor  # the index of the token that predicts each target
    targets: torch.Tensor
    ends: torch.Tensor  # per example, the last index of the true reply and of each distractor, padded with -1
    examples: list[Example]

    def on(self, device: torch.device) -> "Batch":
        """For a batch that is packed within a step. The trainer moves one that a loader has packed."""

        def moved(part: Any) -> Any:
            tensors = {name: each for name, each in vars(part).items() if isinstance(each, torch.Tensor)}
            return replace(part, **{name: each.to(device) for name, each in tensors.items()})

        return Batch(**vars(moved(self)) | {"rows": list(map(moved, self.rows))})


@dataclass(frozen=True)
class Packer:
    route: Route
    decoder_start: int | None = None  # the decoder's start token, for an encoder-decoder
    targets_every_branch: bool = False  # then the tokens of the distractors are targets too, after the reply's

    def __call__(self, examples: Sequence[Example]) -> Batch:
        rows: list[_RowBuilder] = []
        sources, targets, ends, offset = [], [], [], 0
        for number, example in enumerate(examples):
            prompt, context, branches, is_target = self._parts(example)
            sources.append(offset + np.flatnonzero(is_target) - 1)
            targets.append(np.array(context + branches[0])[is_target])
            ends_of_distractors = [each[-1:] for each in branches[1:]]
            # Drop the end token: it predicts nothing, and GPT-2's state there is too reset to score a reply.
            branches = [each[:-1] for each in branches]
            own_ends: list[int] = []
            for group in [[each] for each in branches] if self.route == "plain" else [branches]:
                if not rows or self._is_full(rows[-1], len(prompt) + len(context) + sum(map(len, group))):
                    rows.append(_RowBuilder())
                rows[-1].add(number, prompt, context, group)
                if not own_ends:  # the true reply comes first
                    rows[-1].targets += len(targets[-1])
                offset = fork = offset + len(context)
                for each in group:
                    if own_ends and self.targets_every_branch:
                        sources.append(np.r_[fork - 1, offset : offset + len(each)])
                        targets.append(np.array(each + ends_of_distractors[len(own_ends) - 1]))
                        rows[-1].targets += len(targets[-1])
                    offset += len(each)
                    own_ends.append((offset if each else fork) - 1)
            ends.append(own_ends)
        width = max(map(len, ends))
        return Batch(
            [row.finished() for row in rows],
            torch.from_numpy(np.concatenate(sources)),
            torch.from_numpy(np.concatenate(targets)),
            torch.tensor([each + [-1] * (width - len(each)) for each in ends]),
            list(examples),
        )

    def _parts(self, example: Example) -> tuple[list[int], list[int], list[list[int]], np.ndarray]:
        """The encoder's input, the shared context, the candidates, and the target mask of the true sequence."""
        fork = example.is_target.index(True)
        prompt, replies = example.tokens[:fork], [example.tokens[fork:], *example.distractors]
        if self.decoder_start is None:
            return [], prompt, replies, np.array(example.is_target)
        # Each candidate has its own start token, since T5 uses distances in the row and ignores position ids.
        return prompt, [], [[self.decoder_start, *each] for each in replies], np.arange(len(replies[0]) + 1) > 0

    def _is_full(self, row: "_RowBuilder", more: int) -> bool:
        return self.route == "plain" or (self.route == "mask" and row.size + more > ROW_LENGTH)


class _RowBuilder:
    def __init__(self) -> None:
        self.size = self.targets = 0
        self._examples: list[np.ndarray] = []
        self._prompts: list[np.ndarray] = []
        self._parts: list[list[int]] = []

    def add(self, number: int, prompt: list[int], context: list[int], branches: list[list[int]]) -> None:
        chunks = [_columns(each, len(context), number, branch) for branch, each in enumerate(branches, 1)]
        self._examples.append(np.hstack([_columns(context, 0, number, 0), *chunks]))
        self._prompts += [_columns(prompt, 0, number, 0)] if prompt else []
        self._parts.append([len(context), *map(len, branches)])
        self.size += len(prompt) + self._examples[-1].shape[1]

    def finished(self) -> Row:
        def row(examples: list[np.ndarray], parts: list[list[int]], prompts: Row | None) -> Row:
            tokens, positions, numbers, branches = torch.from_numpy(np.hstack(examples))
            return Row(tokens, positions, numbers, branches, parts, self.targets, prompts)

        prompts = row(self._prompts, [[each.shape[1]] for each in self._prompts], None) if self._prompts else None
        return row(self._examples, self._parts, prompts)


def _columns(tokens: list[int], first_position: int, example: int, branch: int) -> np.ndarray:
    positions = np.arange(first_position, first_position + len(tokens))
    return np.stack(np.broadcast_arrays(np.array(tokens, np.int64), positions, example, branch))
