"""A key-value cache for sampling several replies to each prompt, which holds each prompt's keys and values once.

The model gets one row with the newest token of each unfinished reply, so it computes nothing for padding.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class _Layer:
    prompts: Tensor  # (2, prompts, heads, longest prompt, head_dim), for keys and values
    replies: Tensor  # (2, prompts, heads, replies to each, longest reply, head_dim)


class ReplyCache:
    """Replies are numbered prompt by prompt, with `count` for each."""

    def __init__(self, prompt_lengths: list[int], count: int, max_tokens: int, device: torch.device) -> None:
        self._count, self._max_tokens = count, max_tokens
        self._is_prompt = (torch.arange(max(prompt_lengths)) < torch.tensor(prompt_lengths)[:, None]).to(device)
        self._held = list(range(len(prompt_lengths)))  # the prompts that the tensors have a row for
        self._layers: list[_Layer] = []
        self._length = 0

    def keep_prompts(self, key: Tensor, value: Tensor) -> None:
        """Each layer calls it with its (1, heads, tokens, head_dim) for the row of all prompts."""
        (prompts, longest), (_, heads, _, width) = self._is_prompt.shape, key.shape
        padded = key.new_zeros(2, prompts, heads, longest, width)
        padded.permute(1, 3, 0, 2, 4)[self._is_prompt] = torch.cat([key, value]).permute(2, 0, 1, 3)
        self._layers.append(_Layer(padded, key.new_empty(2, prompts, heads, self._count, self._max_tokens, width)))

    def advance(self, replies: list[int]) -> None:
        """The next forward pass has a token for each of these."""
        device, needed = self._is_prompt.device, sorted({reply // self._count for reply in replies})
        if 4 * len(needed) <= 3 * len(self._held):
            self._keep_only(torch.tensor([self._held.index(prompt) for prompt in needed], device=device))
            self._held = needed
        rows = {prompt: row for row, prompt in enumerate(self._held)}
        places = [(rows[reply // self._count], reply % self._count) for reply in replies]
        self._rows, self._columns = torch.tensor(places, device=device).T
        self._length += 1
        self._unvisited = iter(self._layers)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Takes (1, heads, replies, head_dim), and returns (1, replies, heads, head_dim)."""
        layer, rows, columns = next(self._unvisited), self._rows, self._columns
        _, prompts, heads, count, _, width = layer.replies.shape
        replies = layer.replies[..., : self._length, :]
        replies[:, rows, :, columns, -1] = torch.cat([key, value]).permute(2, 0, 1, 3)
        # The heads that share a key, and for a prompt's keys also all of its replies, are rows of one product.
        queries = query.new_zeros(prompts, heads, count, query.shape[1] // heads, width)
        queries[rows, :, columns] = query[0].transpose(0, 1).unflatten(1, (heads, -1)) * (scale or width**-0.5)
        to_prompt = (queries.flatten(2, 3) @ layer.prompts[0].mT).masked_fill_(
            ~self._is_prompt[:, None, None], -torch.inf
        )
        scores = torch.cat([to_prompt.unflatten(2, (count, -1)), queries @ replies[0].mT], dim=-1)
        on_prompt, on_reply = scores.softmax(-1).to(query.dtype).split([to_prompt.shape[-1], self._length], dim=-1)
        output: Tensor = (on_prompt.flatten(2, 3) @ layer.prompts[1]).unflatten(2, (count, -1)) + on_reply @ replies[1]
        return output[rows, :, columns].flatten(1, 2)[None]

    def _keep_only(self, rows: Tensor) -> None:
        self._is_prompt = self._is_prompt[rows]
        for layer in self._layers:
            replies = layer.replies.new_empty(2, len(rows), *layer.replies.shape[2:])
            replies[..., : self._length, :] = layer.replies[..., : self._length, :][:, rows]
            layer.prompts, layer.replies = layer.prompts[:, rows], replies
