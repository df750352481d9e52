"""Scores of the next word for a changing set of unfinished replies."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from aelfast.decoding.config import DecodeConfig
from aelfast.models.generator import Generator
from aelfast.ops.linear_cross_entropy import linear_cross_entropy
from aelfast.ops.linear_sample import sample_with
from aelfast.ops.linear_topk import linear_topk
from aelfast.text.batches import Tokens
from aelfast.text.vocabulary import GO


class Tables:
    """The output layers of a generator and, after it, of MMI's language model, in the sweeps' `dtype`."""

    def __init__(self, models: list[Generator], dtype: torch.dtype) -> None:
        self.models = models
        self.dtype = dtype
        self.weights = [model.projection.weight.detach().to(dtype) for model in models]
        self.biases = [model.projection.bias.detach() for model in models]

    @cached_property
    def joined(self) -> Tensor:
        """(V, F + F'): both weights side by side, so that one sweep adds their logits."""
        return torch.cat(self.weights, dim=1)


class Scorer:
    """log p(word | query, reply so far), less MMI's weighted log p_LM over a reply's first words.

    It starts with a row per query. The search around it runs on the host, so it takes and gives arrays.
    """

    def __init__(self, tables: Tables, queries: Tokens, config: DecodeConfig) -> None:
        self.tables, self.config = tables, config
        self.device = queries.ids.device
        self.vocabulary_size = len(tables.biases[0])
        self.states = [model.start(queries) for model in tables.models]
        self.features: list[Tensor] = []
        self.length = -1
        self.advance(np.arange(len(queries.ids)), np.full(len(queries.ids), GO))

    @property
    def penalised(self) -> bool:
        """Whether the language model counts for the next word, whose score may then be positive."""
        return self.config.mmi_weight > 0 and self.length < self.config.mmi_words

    def advance(self, parents: np.ndarray, words: np.ndarray) -> None:
        """Replace the rows by those of `parents` (R,), each followed by one of `words` (R,)."""
        self.length += 1
        rows, ids = self._tensor(parents), self._tensor(words)
        states = self.states[: 2 if self.penalised else 1]
        steps = [
            self.tables.models[index].step(ids, state.select(rows)) for index, state in enumerate(states)
        ]
        self.features = [features.to(self.tables.dtype) for features, _ in steps]
        self.states = [state for _, state in steps]

    def select(self, rows: np.ndarray) -> None:
        """Keep `rows` (R,), which may repeat."""
        index = self._tensor(rows)
        self.features = [features[index] for features in self.features]
        self.states = [state.select(index) for state in self.states]

    def of(self, words: np.ndarray) -> np.ndarray:
        """The score (R,) of one of `words` (R,) for each row."""
        targets = self._tensor(words)
        losses = [
            linear_cross_entropy(features, weight, targets, linear_bias=bias, reduction="none").cpu().numpy()
            for features, weight, bias in zip(
                self.features, self.tables.weights, self.tables.biases, strict=False
            )
        ]
        return self.config.mmi_weight * losses[1] - losses[0] if self.penalised else -losses[0]

    def top(self, k: int) -> tuple[np.ndarray, np.ndarray]:
        """The scores (R, k) and ids (R, k) of each row's best words, best first."""
        features, weight, bias = self._layer()
        best = linear_topk(features, weight, min(k, self.vocabulary_size), bias)
        scores, words = (part.cpu().numpy() for part in best)
        if self.penalised:
            # The joined softmax has MMI's scores but for a constant per row, which any one word reveals.
            scores = scores - scores[:, :1] + self.of(words[:, 0])[:, None]
        return scores, words

    def draw(
        self, uniforms: np.ndarray, banned: np.ndarray, rows: slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """Log-probabilities and ids drawn for `rows` from the tempered softmax of the words not `banned`."""
        features, weight, bias = self._layer()
        bias = bias.index_fill(0, self._tensor(banned), -torch.inf)
        drawn = sample_with(
            self._tensor(uniforms[rows]), features[rows], weight, bias, self.config.temperature
        )
        return drawn[0].cpu().numpy(), drawn[1].cpu().numpy()

    def _layer(self) -> tuple[Tensor, Tensor, Tensor]:
        """Features, weight and bias of a linear layer whose logits are the scores plus a constant per row."""
        biases, scale = self.tables.biases, -self.config.mmi_weight
        if not self.penalised:
            return self.features[0], self.tables.weights[0], biases[0]
        features = torch.cat([self.features[0], scale * self.features[1]], dim=1)
        return features, self.tables.joined, biases[0].add(biases[1], alpha=scale)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.device)
