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
        return Spellings(*(_move(tensor, device) for tensor in self))


class Tokens(NamedTuple):
    """Rows of ids. Each ends in END, which its length counts, so no length is 0."""

    ids: Tensor  # (B, T) int64, padded with PAD
    lengths: Tensor  # (B,) int64
    spellings: Spellings | None = None  # only for mixed-unit queries
    origin: "Tokens | None" = None  # what `to` moved from the CPU
    # Only in a batch that keeps its padding, so that no shape follows its lengths: the places (N,) of its ids
    # in `ids.T.flatten()`, and after them some places of the padding.
    places: Tensor | None = None

    def to(self, device: torch.device | str) -> "Tokens":
        spellings = None if self.spellings is None else self.spellings.to(device)
        ids, lengths = _move(self.ids, device), _move(self.lengths, device)
        origin = None if ids.is_cpu else self if self.ids.is_cpu else self.origin
        return Tokens(
            ids, lengths, spellings, origin, None if self.places is None else _move(self.places, device)
        )

    def on_host(self) -> "Tokens":
        """These on the CPU. That waits for a GPU only if they were made there."""
        return self if self.ids.is_cpu else self.origin or self.to("cpu")


class Batch(NamedTuple):
    query: Tokens
    reply: Tokens

    def to(self, device: torch.device | str) -> "Batch":
        return Batch(self.query.to(device), self.reply.to(device))


def _move(tensor: Tensor, device: torch.device | str) -> Tensor:
    """A copy to a GPU need not be waited for, as the GPU's later work queues behind it."""
    return tensor.to(device, non_blocking=tensor.is_cpu and torch.device(device).type == "cuda")
