"""What beam search and sampling on a GPU share: the encoder, each row's words, and what those forbid."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor

from aelfast.decoding.config import DecodeConfig
from aelfast.decoding.gpu.loop import Loop, bucket, fill, kept, room
from aelfast.decoding.rules import blocked_after
from aelfast.decoding.scorer import Tables
from aelfast.text.batches import Tokens
from aelfast.text.vocabulary import GO, PAD, SPECIALS


def spare_words(length: int, config: DecodeConfig) -> int:
    """At least as many words as can be forbidden after `length` units."""
    if not config.no_repeat_ngram:
        return SPECIALS
    # But for one, the places where a run of units recurs with a new successor are two or more apart.
    return SPECIALS + bucket(max(4, length if config.no_repeat_ngram == 1 else length // 2 + 1))


class Replies(Loop, ABC):
    """`count` rows for each query. `replies` has their words, padded on the left."""

    def __init__(self, tables: Tables, queries: Tokens, config: DecodeConfig, count: int) -> None:
        shape, openers = room(*queries.ids.shape), tables.models[0].openers
        super().__init__(tables.start(queries, config), shape, shape[0] * count)
        self.config, self.blocks = config, bool(config.no_repeat_ngram or openers)
        self.openers = torch.tensor(openers, dtype=torch.int64, device=self.device)
        self.queries = torch.arange(self.rows, device=self.device) // count
        self.asked = Tokens(self.zeros(*shape), self.zeros(shape[0]))
        self.replies = self.zeros(self.rows, config.max_length)
        self.totals = self.zeros(self.rows, dtype=torch.float64)

    @classmethod
    @contextmanager
    def begun(cls, tables: Tables, queries: Tokens, config: DecodeConfig, *settings: Any) -> Iterator[Self]:
        """A kept `cls(tables, queries, config, *settings)`, ready for its first step on these `queries`."""
        models, (count, positions) = tables.counted(config.mmi_weight_at(0)), queries.ids.shape
        shape = room(count, positions)
        key: Hashable = cls, shape, config.unseeded, tuple(models[0].openers), settings
        with kept(tables, models, lambda: cls(tables, queries, config, *settings), key) as loop:
            if count < shape[0]:
                loop.asked.lengths.zero_()
            fill(loop.asked[:2], queries[:2])
            if queries.spellings is None:
                loop.run(loop._encode, tables, positions + -positions % (shape[1] // 4))
            else:  # Their number is a shape too.
                loop._begin(tables, queries)
            yield loop

    def _encode(self, tables: Tables, positions: int) -> None:
        ids, lengths = self.asked.ids[:, :positions], self.asked.lengths.clamp(min=1)
        self._begin(tables, Tokens(ids, lengths, places=torch.arange(ids.numel(), device=self.device)))

    def _begin(self, tables: Tables, queries: Tokens) -> None:
        self.load(tables.start(queries, self.config))
        self.words.fill_(GO)
        self.replies.fill_(PAD)
        self.alive.copy_(self.asked.lengths[self.queries] > 0)
        self.reset()

    @abstractmethod
    def reset(self) -> None:
        """Queue the rest of a search's start. The first rows hold the queries' states."""

    def blocked(self, replies: Tensor) -> Tensor:
        return blocked_after(replies, self.config.no_repeat_ngram, self.openers)
