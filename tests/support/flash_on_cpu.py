"""A stand-in for the variable-length flash kernel, so that all that is around it can be tested without a GPU."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from samerun.base import torch_compat
from samerun.modeling import varlen


@pytest.fixture
def kernel_on_cpu(monkeypatch):
    """torch has its variable-length kernel for GPUs only. This does by hand what it is documented to do."""

    def install(is_lower_right):
        calls = []

        def by_hand(query, key, value, query_edges, key_edges, most_queries, most_keys, scale):
            assert (query_edges.diff().max(), key_edges.diff().max()) == (most_queries, most_keys)
            assert (query_edges[-1], key_edges[-1]) == (len(query), len(key))
            outputs = []
            for own, seen in zip(
                *(itertools.pairwise(each.tolist()) for each in (query_edges, key_edges)), strict=True
            ):
                pieces = query[slice(*own)], key[slice(*seen)], value[slice(*seen)]
                rows, columns = len(pieces[0]), len(pieces[1])
                mask = torch.ones(rows, columns, dtype=torch.bool).tril((columns - rows) * is_lower_right)
                by_head = (each.transpose(0, 1) for each in pieces)
                outputs.append(F.scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=True))
            return torch.cat(outputs, dim=1).transpose(0, 1)

        def forward(query, *rest, dropout, scale):
            calls.append(len(query))
            return (
                by_hand(query, *rest, scale),
                torch.zeros(query.shape[1], len(query)),
                torch.zeros(2, dtype=torch.uint64),
            )

        def backward(gradient, query, key, value, output, logsumexp, *bounds, dropout, rng_state, scale):
            return torch.func.vjp(lambda *inputs: by_hand(*inputs, *bounds, scale), query, key, value)[1](gradient)

        monkeypatch.setattr(torch_compat, "causal_flash_attention", forward)
        monkeypatch.setattr(torch_compat, "causal_flash_attention_backward", backward)
        varlen._passes_a_trial.cache_clear()
        return calls

    yield install
    varlen._passes_a_trial.cache_clear()
