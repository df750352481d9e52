"""The best of several guided samples, by the matcher's score and the generator's."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import chain, islice, pairwise

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from aelfast.decoding.config import DecodeConfig
from aelfast.decoding.rules import Hypothesis, to_tokens
from aelfast.decoding.sampling import sample
from aelfast.decoding.scorer import Tables
from aelfast.models.matcher import Matcher
from aelfast.nn.packed_tables import freeze
from aelfast.text.batches import Tokens
from aelfast.text.vocabulary import SPECIALS

# How many of the matcher's words, and of the query's own, guide a query's samples.
MATCHED_WORDS, COPIED_WORDS = 64, 16


class Reranker:
    """For a generator and a `matcher` whose weights no longer change."""

    def __init__(self, tables: Tables, matcher: Matcher, tolerance: float | None = None) -> None:
        self.tables, self.matcher = tables, matcher
        # The softmax's bias starts at each word's log frequency, and stays near it.
        self.prior = tables.models[0].projection.bias.detach().log_softmax(0)
        dtype = tables.outputs[0].weight.dtype
        self.directions = freeze(F.normalize(matcher.replies), self.prior, dtype, tolerance)

    def n_best(self, queries: Tokens, config: DecodeConfig) -> list[list[Hypothesis]]:
        """For each query, the `config.n_best` best distinct samples, best first.

        A query's random numbers follow from its own ids, so it gets the same replies in any batch.
        """
        count = max(config.best_of, config.n_best)
        sampling = replace(config, n_best=count, temperature=config.best_of_temperature, top_k=0, top_p=1.0)
        asked = [ids[:n] for ids, n in zip(queries.ids.tolist(), queries.lengths.tolist(), strict=True)]
        vectors = self.matcher.encode_queries(queries.ids)
        streams = [np.random.default_rng([config.seed, *ids]) for ids in asked]
        # The longest eighth of the samples would take a quarter of the steps.
        spare = min(count // 8, count - config.n_best)
        drawn = sample(
            self.tables, queries, sampling, streams, self.boosts(queries.ids, vectors, config), spare
        )
        distinct = [list({tuple(reply.ids): reply for reply in replies}.values()) for replies in drawn]
        cosines = iter(self._cosines(vectors, distinct))
        return [
            _ranked(query, replies, islice(cosines, len(replies)), config)[: config.n_best]
            for query, replies in zip(asked, distinct, strict=True)
        ]

    def boosts(self, ids: Tensor, vectors: Tensor, config: DecodeConfig) -> tuple[Tensor, Tensor]:
        """The words (B, K) that guide the queries `ids` (B, S), and the logs (B, K) of their factors."""
        matched = self.directions.topk(config.guidance * vectors, min(MATCHED_WORDS, len(self.prior)))[1]
        ids = F.pad(ids, (0, COPIED_WORDS))
        surprisal = -self.prior[ids] * (ids >= SPECIALS)
        own = ids.gather(1, surprisal.argsort(dim=1, descending=True, stable=True)[:, :COPIED_WORDS])
        words = torch.cat([matched, own], dim=1).sort().values
        cosines = (F.normalize(F.embedding(words, self.matcher.replies), dim=2) * vectors[:, None]).sum(2)
        copied = (words[..., None] == own[:, None]).any(2)
        boosts = config.guidance * cosines - config.copy_weight * self.prior[words] * copied
        first = words != F.pad(words[:, :-1], (1, 0))
        return words, boosts.clamp(min=0) * (first & (words >= SPECIALS))

    def _cosines(self, vectors: Tensor, replies: list[list[Hypothesis]]) -> list[float]:
        """Of each query's `replies` with its own of `vectors`, in one list."""
        if not any(replies):
            return []
        owners = torch.from_numpy(np.arange(len(replies)).repeat([len(own) for own in replies]))
        encoded = self.matcher.encode_replies(to_tokens(list(chain(*replies))).ids.to(vectors.device))
        return (encoded * vectors[owners]).sum(1).tolist()


def _ranked(
    query: list[int], replies: list[Hypothesis], cosines: Iterable[float], config: DecodeConfig
) -> list[Hypothesis]:
    scored = (
        Hypothesis(
            ids,
            config.matcher_weight * cosine
            + log_prob / (len(ids) + 1)
            - config.echo_penalty * _stale_bigrams(ids, query),
        )
        for (ids, log_prob), cosine in zip(replies, cosines, strict=True)
    )
    return sorted(scored, key=lambda reply: -reply.score)


def _stale_bigrams(reply: Sequence[int], query: Sequence[int]) -> int:
    """How many of the reply's bigrams are in the query, or earlier in the reply."""
    bigrams = list(pairwise(reply))
    return len(bigrams) - len(set(bigrams).difference(pairwise(query)))
