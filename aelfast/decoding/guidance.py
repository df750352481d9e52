"""Weighted decoding: sampling in which a few words, chosen for each query, are made likelier."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from aelfast.decoding.scorer import Scorer


class Guide:
    """Multiplies the probabilities of a query's `words` (B, K) by exp(`boosts`), until a reply has said them.

    The guided distribution is a mixture of the plain one and of the K words' extra mass. So a word is drawn
    as usual, by one sweep for all queries, and then replaced with the extra mass's share of the whole.
    """

    def __init__(self, scorer: Scorer, words: Tensor, boosts: Tensor) -> None:
        self.scorer, self.layer = scorer, scorer.tables.models[0].projection
        self.weight, self.bias = F.embedding(words, self.layer.weight).mT, self.layer.bias[words][:, None]
        samples = scorer.config.n_best
        # A row for each sample of each query.
        self.words = words.cpu().numpy().repeat(samples, axis=0)
        self.extra = np.expm1(boosts.cpu().numpy().astype(np.float64)).repeat(samples, axis=0)
        self.features = self.weight.new_zeros(len(words), samples, self.weight.shape[1])

    def redraw(
        self, slots: np.ndarray, log_probs: np.ndarray, words: np.ndarray, uniform: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Turn the plain draws (R,) of the samples numbered `slots` into guided ones.

        The log-probabilities stay those of the plain distribution.
        """
        candidates, rows = self.words[slots], np.arange(len(slots))
        options = log_probs[:, None] + self._log_odds(slots, words)
        mass = (np.exp(options) * self.extra[slots]).cumsum(1)
        picks = (mass <= uniform[:, None] * (1 + mass[:, -1:])).sum(1)
        # The pick after the last candidate is the plain draw.
        log_probs = np.column_stack([options, log_probs])[rows, picks]
        words = np.column_stack([candidates, words])[rows, picks]
        self.extra[slots] *= candidates != words[:, None]
        return log_probs, words

    def _log_odds(self, slots: np.ndarray, words: np.ndarray) -> np.ndarray:
        """(R, K): the log of each candidate's probability over that of the word that was drawn."""
        features = self.scorer.features[0]
        rows, drawn = (torch.from_numpy(part).to(features.device) for part in (slots, words))
        self.features.flatten(0, 1).index_copy_(0, rows, features)
        logits = torch.baddbmm(self.bias, self.features, self.weight).flatten(0, 1).index_select(0, rows)
        own = (features * F.embedding(drawn, self.layer.weight)).sum(1) + self.layer.bias[drawn]
        return (logits - own[:, None]).cpu().numpy() / self.scorer.config.temperature
