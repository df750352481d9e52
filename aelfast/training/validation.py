"""Scores on the validation pairs. The batches, and so the scores, are the same on any number of processes."""

import math
from collections import Counter
from collections.abc import Callable
from itertools import chain, pairwise
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from aelfast.decoding import DecodeConfig, Decoder
from aelfast.evaluation import metrics
from aelfast.runs.config import TrainingConfig
from aelfast.text.batches import Batch
from aelfast.text.pairs import PairSet
from aelfast.training.checkpoints import Scores
from aelfast.training.cluster import Cluster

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

    def perplexity(self, loss: Callable[[np.ndarray], tuple[Tensor, int]]) -> float:
        """From `loss`, which gives some rows' summed loss and their number of tokens."""
        total, count = np.sum(
            self.map(lambda rows: [float(value) for value in loss(rows)], self.rows), axis=0
        )
        return perplexity(float(total / count))

    def replies(self, decoder: Decoder, decoding: DecodeConfig) -> list[list[int]]:
        """The ids of the reply to each of `reply_rows`."""

        def answer(rows: np.ndarray) -> list[list[int]]:
            found = decoder.reply(self.batch(rows).query, decoding, np.random.default_rng(rows))
            return [list(hypothesis.ids) for hypothesis in found]

        return list(chain.from_iterable(self.map(answer, self.reply_rows)))

    def reply_scores(self, decoder: Decoder, decoding: DecodeConfig) -> Scores:
        """Diversity, length, repetition and relevance, on the model's own units and embeddings."""
        replies = self.replies(decoder, decoding)
        real = self.pairs.batch(self.reply_rows).reply
        references = [ids[: n - 1] for ids, n in zip(real.ids.tolist(), real.lengths.tolist(), strict=True)]
        used = sorted(set(chain(*replies, *references)))
        table = decoder.tables.models[0].embedding.weight.detach()[used].cpu().numpy()
        bigrams = [list(pairwise(reply)) for reply in replies]
        count = sum(map(len, bigrams))
        return {
            "dist_2": metrics.distinct(replies, 2).value if count else 0.0,
            "length": metrics.length(replies).value,
            "commonest_share": max(Counter(map(tuple, replies)).values()) / len(replies),
            "repetition": sum(len(own) - len(set(own)) for own in bigrams) / max(count, 1),
            "match": metrics.match(replies, references, dict(zip(used, table, strict=True))).value,
        }
