"""Batches of ids, as the models take them."""

from typing import NamedTuple

import torch
from torch import Tensor


class Spellings(NamedTuple):
    """The N open words of a batch of mixed-unit queries. N may be 0."""

    rows: Tensor  # (N,); word n stands at ids[rows[n], columns[n]], which holds UNK
    columns: Tensor  # (N,)
    syllables: Tensor  # (N, L), L >= 1, ids of the vocabulary, padded with PAD

    def to(self, device: torch.device | str) -> "Spellings":
        return Spellings(*(tensor.to(device) for tensor in self))


class Tokens(NamedTuple):
    """Rows of ids. Each ends in END, which its length counts, so no length is 0."""

    ids: Tensor  # (B, T) int64, padded with PAD
    lengths: Tensor  # (B,) int64
    spellings: Spellings | None = None  # only for mixed-unit queries

    def to(self, device: torch.device | str) -> "Tokens":
        spellings = None if self.spellings is None else self.spellings.to(device)
        return Tokens(self.ids.to(device), self.lengths.to(device), spellings)


class Batch(NamedTuple):
    query: Tokens
    reply: Tokens

    def to(self, device: torch.device | str) -> "Batch":
        return Batch(self.query.to(device), self.reply.to(device))
