"""A batch's word types, so that what depends on the word alone is computed once for each."""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor


class WordTypes(NamedTuple):
    """The distinct `ids` (U,) among N tokens on the CPU."""

    ids: Tensor
    of_token: Tensor  # (N,): each token's place in `ids`
    tokens: Tensor  # (N,): the tokens, grouped by type
    starts: Tensor  # (U,): where each type's group starts

    @classmethod
    def of(cls, words: Tensor) -> "WordTypes":
        tokens = np.argsort(words.numpy(), kind="stable")
        grouped = words.numpy()[tokens]
        first = np.diff(grouped, prepend=-1) > 0
        of_token = np.empty_like(tokens)
        of_token[tokens] = first.cumsum() - 1
        return cls(*map(torch.from_numpy, (grouped[first], of_token, tokens, np.flatnonzero(first))))

    def spread(self, rows: Tensor) -> Tensor:
        """A row for each token (N, W), from one for each type (U, W)."""
        return _Spread.apply(rows, self)


class _Spread(torch.autograd.Function):
    """index_select, whose own backward pass would add up a common word's gradients in 16 bits."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, types: WordTypes) -> Tensor:
        ctx.types = types
        return rows.index_select(0, types.of_token)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return F.embedding_bag(ctx.types.tokens, grad, ctx.types.starts, mode="sum"), None
