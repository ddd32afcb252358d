"""A key-value cache for sampling several replies to each prompt, which holds each prompt's keys and values once.

The model gets one row with the newest token of each unfinished reply, so it computes nothing for padding.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class _Stored:
    """The keys or the values of one layer. In some models they differ in width."""

    prompts: Tensor  # (prompts, heads, longest prompt, head_dim)
    replies: Tensor  # (prompts, heads, replies to each, longest reply, head_dim)


class ReplyCache:
    """Replies are numbered prompt by prompt, with `count` for each."""

    def __init__(self, prompt_lengths: list[int], count: int, max_tokens: int, device: torch.device) -> None:
        self._count, self._max_tokens = count, max_tokens
        self._is_prompt = (torch.arange(max(prompt_lengths)) < torch.tensor(prompt_lengths)[:, None]).to(device)
        self._held = list(range(len(prompt_lengths)))  # the prompts that the tensors have a row for
        self._stored: list[_Stored] = []  # keys and values in turn
        self._length = 0

    def keep_prompts(self, key: Tensor, value: Tensor) -> None:
        """Each layer calls it with its (1, heads, tokens, head_dim) for the row of all prompts."""
        prompts, longest = self._is_prompt.shape
        for (row,) in (key, value):
            heads, _, width = row.shape
            padded = row.new_zeros(prompts, heads, longest, width)
            padded.transpose(1, 2)[self._is_prompt] = row.transpose(0, 1)
            self._stored.append(_Stored(padded, row.new_empty(prompts, heads, self._count, self._max_tokens, width)))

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
        self._unvisited = iter(self._stored)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        """Takes (1, heads, replies, head_dim), and returns (1, replies, heads, head_dim)."""
        (prompt_keys, reply_keys), (prompt_values, reply_values) = self._extended(key), self._extended(value)
        (prompts, heads, count, length, width), live = reply_keys.shape, (self._rows, slice(None), self._columns)
        # The heads that share a key, and for a prompt's keys also all of its replies, are rows of one product.
        queries = query.new_zeros(prompts, heads, count, query.shape[1] // heads, width)
        queries[live] = query[0].transpose(0, 1).unflatten(1, (heads, -1)) * (scale or width**-0.5)
        to_prompt = (queries.flatten(2, 3) @ prompt_keys.mT).masked_fill_(~self._is_prompt[:, None, None], -torch.inf)
        scores = torch.cat([to_prompt.unflatten(2, (count, -1)), queries @ reply_keys.mT], dim=-1)
        on_prompt, on_reply = scores.softmax(-1).to(query.dtype).split([to_prompt.shape[-1], length], dim=-1)
        output: Tensor = (on_prompt.flatten(2, 3) @ prompt_values).unflatten(2, (count, -1)) + on_reply @ reply_values
        return output[live].flatten(1, 2)[None]

    def _extended(self, newest: Tensor) -> tuple[Tensor, Tensor]:
        stored = next(self._unvisited)
        stored.replies[self._rows, :, self._columns, self._length - 1] = newest[0].transpose(0, 1)
        return stored.prompts, stored.replies[..., : self._length, :]

    def _keep_only(self, rows: Tensor) -> None:
        self._is_prompt = self._is_prompt[rows]
        for stored in self._stored:
            replies = stored.replies.new_empty(len(rows), *stored.replies.shape[1:])
            replies[..., : self._length, :] = stored.replies[..., : self._length, :][rows]
            stored.prompts, stored.replies = stored.prompts[rows], replies
