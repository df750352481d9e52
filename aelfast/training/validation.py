"""Scores on the validation pairs. The batches, and so the scores, are the same on any number of processes."""

import math
from collections import Counter
from collections.abc import Callable
from itertools import chain
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from aelfast.decoding import DecodeConfig, Decoder
from aelfast.evaluation import metrics
from aelfast.evaluation.intervals import Score
from aelfast.runs.config import TrainingConfig
from aelfast.text.batches import Batch
from aelfast.text.pairs import PairSet
from aelfast.training.checkpoints import Scores
from aelfast.training.cluster import Cluster, Losses

R = TypeVar("R")

BATCH_SIZE = 128


def perplexity(loss_per_token: float) -> float:
    return math.inf if loss_per_token > 700 else math.exp(loss_per_token)


class Validation:
    """A fixed sample of `pairs`, of which the first `reply_count` are also answered."""

    def __init__(self, pairs: PairSet, config: TrainingConfig, cluster: Cluster) -> None:
        self.pairs, self.cluster = pairs, cluster
        # Files are often in conversation order, so their first lines are no fair sample.
        self.rows = np.random.default_rng(0).permutation(len(pairs))[: config.valid_pairs]
        self.reply_rows = self.rows[: config.valid_replies]

    def map(self, work: Callable[[np.ndarray], R], rows: np.ndarray) -> list[R]:
        """`work` on each batch of `rows`."""

        def run(start: int) -> R:
            self.cluster.seed(start)
            with torch.no_grad(), self.cluster.autocast():
                return work(rows[start : start + BATCH_SIZE])

        return self.cluster.map(run, range(0, len(rows), BATCH_SIZE))

    def batch(self, rows: np.ndarray) -> Batch:
        return self.pairs.batch(rows).to(self.cluster.device)

    def perplexity(self, loss: Callable[[np.ndarray], tuple[Tensor, int]], limit: int | None = None) -> float:
        """From `loss`, which gives some rows' summed loss and number of tokens. On `limit` rows at most."""
        sums = self.map(lambda rows: [float(value) for value in loss(rows)], self.rows[:limit])
        total, count = np.sum(sums, axis=0)
        return perplexity(float(total / count))

    def means(self, losses: Callable[[np.ndarray], Losses], rows: np.ndarray) -> Scores:
        """From `losses`, which gives the means over some of the `rows`."""
        found = self.map(lambda own: (len(own), {k: float(v) for k, v in losses(own).items()}), rows)
        return {name: sum(count * own[name] for count, own in found) / len(rows) for name in found[0][1]}

    def replies(self, decoder: Decoder, decoding: DecodeConfig, limit: int | None = None) -> list[list[int]]:
        """The ids of the reply to each of `reply_rows`, or of the first `limit`."""

        def answer(rows: np.ndarray) -> list[list[int]]:
            found = decoder.reply(self.batch(rows).query, decoding, np.random.default_rng(rows))
            return [list(hypothesis.ids) for hypothesis in found]

        return list(chain.from_iterable(self.map(answer, self.reply_rows[:limit])))

    def reply_scores(self, decoder: Decoder, decoding: DecodeConfig) -> dict[str, Score]:
        """Diversity, length, repetition and relevance, on the model's own units and embeddings."""
        replies = self.replies(decoder, decoding)
        real = self.pairs.batch(self.reply_rows).reply
        references = [ids[: n - 1] for ids, n in zip(real.ids.tolist(), real.lengths.tolist(), strict=True)]
        used = sorted(set(chain(*replies, *references)))
        table = decoder.tables.models[0].embedding.weight.detach()[used].cpu().numpy()
        has_bigrams = max(map(len, replies)) > 1
        return {
            "dist_2": metrics.distinct(replies, 2) if has_bigrams else Score(0.0),
            "length": metrics.length(replies),
            "commonest_share": Score(max(Counter(map(tuple, replies)).values()) / len(replies)),
            "repetition": metrics.repetition(replies) if has_bigrams else Score(0.0),
            "match": metrics.match(replies, references, dict(zip(used, table, strict=True))),
        }
