"""Weighted decoding: sampling in which a few words, chosen for each query, are made likelier."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from aelfast.models.generator import Generator


class Guide(NamedTuple):
    """Multiplies the probabilities of K words for each of B queries, until a reply has said them.

    The guided distribution is a mixture of the plain one and of the K words' extra mass. So a word is drawn
    as usual, by one sweep for all queries, and then replaced with the extra mass's share of the whole.
    """

    # With a row for each of a query's N samples, where the search runs:
    words: Tensor  # (B N, K)
    extra: Tensor  # (B N, K): the factors, less 1
    # On the model's device:
    weight: Tensor  # (B, F, K)
    bias: Tensor  # (B, 1, K)
    features: Tensor  # (B, N, F)

    @classmethod
    def of(
        cls, model: Generator, words: Tensor, boosts: Tensor, samples: int, device: torch.device | str
    ) -> "Guide":
        """The factors of `words` (B, K) are exp(`boosts`). The search runs on `device`."""
        weight, bias = F.embedding(words, model.projection.weight).mT, model.projection.bias[words][:, None]
        words, extra = words.to(device), boosts.to(device).double().expm1()
        features = weight.new_zeros(len(words), samples, weight.shape[1])
        return cls(
            words.repeat_interleave(samples, 0), extra.repeat_interleave(samples, 0), weight, bias, features
        )

    def blank(self, queries: int) -> "Guide":
        """Room for that many queries."""
        count = len(self.weight)
        return Guide(*(part.new_zeros(len(part) // count * queries, *part.shape[1:]) for part in self))

    def redraw(
        self,
        model: Generator,
        features: Tensor,
        temperature: float,
        slots: Tensor,
        log_probs: Tensor,
        words: Tensor,
        uniform: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Turn the plain draws (R,) of the samples numbered `slots` into guided ones.

        The log-probabilities stay those of the plain distribution.
        """
        odds = self._log_odds(model, features, slots.to(features.device), words.to(features.device))
        candidates, extra = self.words.index_select(0, slots), self.extra.index_select(0, slots)
        log_probs = log_probs[:, None]
        options = log_probs + odds.to(slots.device) / temperature
        mass = (options.exp() * extra).cumsum(1)
        picks = (mass <= uniform[:, None] * (1 + mass[:, -1:])).sum(1, keepdim=True)
        # The pick after the last candidate is the plain draw.
        log_probs = torch.cat([options, log_probs], dim=1).gather(1, picks)
        words = torch.cat([candidates, words[:, None]], dim=1).gather(1, picks)
        self.extra.index_copy_(0, slots, extra.masked_fill_(candidates == words, 0))
        return log_probs[:, 0], words[:, 0]

    def _log_odds(self, model: Generator, features: Tensor, slots: Tensor, words: Tensor) -> Tensor:
        """(R, K): the log of each candidate's probability over that of the word that was drawn."""
        self.features.flatten(0, 1).index_copy_(0, slots, features)
        logits = torch.baddbmm(self.bias, self.features, self.weight).flatten(0, 1).index_select(0, slots)
        own = (features * F.embedding(words, model.projection.weight)).sum(1) + model.projection.bias[words]
        return logits - own[:, None]
